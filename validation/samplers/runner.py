"""Run a kernel for a few steps from many starts, each with its own data."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

# What is done to the kernel between two runs, from the least to the most.
Reset = Literal["nothing", "setup_chain", "everything"]

_CHAIN_LENGTH = 400


@dataclass(frozen=True)
class Batch:
    """Runs that share one tuning. Rows hold parameters and then data."""

    tuning_row: np.ndarray  # the row to tune on
    starts: np.ndarray
    lengths: np.ndarray  # (runs, arms): the steps of each arm that leaves from the start
    tune: int | None
    reset: Reset
    rewind: bool  # whether to begin from the kernel as it was built
    seed: int


@dataclass(frozen=True)
class PilotJob:
    """The rows on which a pilot run profiles a kernel."""

    tuning_row: np.ndarray
    trials: np.ndarray  # (trials, 3, columns): a start, and two rows to visit before it
    tune: int | None


@dataclass(frozen=True)
class KernelProfile:
    """A kernel's cost and statefulness, as measured by a pilot run."""

    chain: np.ndarray  # on the data that the kernel was tuned for
    evaluations: float  # of the density, for each step
    reset: Reset = "nothing"
    rewind: bool = True
    has_hidden_state: bool = False  # whether it retains state after every kind of reset


@contextmanager
def preserve_global_rngs() -> Iterator[None]:
    """Put NumPy's and Python's global generators back as they were before any reseeding."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


class Runner(ABC):
    """A kernel under test, on parameters of some dimension."""

    dimension: int
    default_tune = 0

    @abstractmethod
    def run_chain(self, start: np.ndarray, states: np.ndarray) -> int:
        """Fill `states` with successive steps, on the start's data; count density evaluations."""

    @abstractmethod
    def initialise(self, rng: np.random.Generator, rewind: bool = True) -> None:
        """Reinitialise the kernel, so that a job's result is independent of worker and order."""

    def tune(
        self, tuning_row: np.ndarray, steps: int, draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Take tuning steps on the data of `tuning_row`, and return the row where they ended."""
        states = np.tile(tuning_row[: self.dimension], (1 + steps, 1))
        self.run_chain(tuning_row, states[1:])
        return np.concatenate([states[-1], tuning_row[self.dimension :]])

    def run_chains(self, batch: Batch, states: np.ndarray, rng: np.random.Generator) -> None:
        """Fill `states`, of shape (runs, arms, steps, parameters), as far as each arm goes."""
        for (run, arm), length in np.ndenumerate(batch.lengths):
            self.run_chain(batch.starts[run], states[run, arm, :length])

    def build_profile(
        self, chain: np.ndarray, evaluations: float, trials: np.ndarray
    ) -> KernelProfile:
        """Determine which state the tuned kernel retains between runs."""
        return KernelProfile(chain, evaluations)

    @preserve_global_rngs()
    def run(self, batch: Batch) -> np.ndarray:
        """Return the states visited. An arm shorter than the longest is padded with its start."""
        rng = np.random.default_rng(batch.seed)
        self.initialise(rng, batch.rewind)
        if batch.reset != "everything":
            self.tune(
                batch.tuning_row, self._get_tuning_steps(batch.tune), int(batch.lengths.sum()), rng
            )
        states = np.empty((*batch.lengths.shape, batch.lengths.max(), self.dimension))
        states[:] = batch.starts[:, None, None, : self.dimension]
        self.run_chains(batch, states, rng)
        return states

    @preserve_global_rngs()
    def profile_kernel(self, job: PilotJob) -> KernelProfile:
        """Run a pilot chain, and return the kernel's cost and the reset that it needs."""
        rng, chain = np.random.default_rng(0), np.empty((_CHAIN_LENGTH, self.dimension))
        self.initialise(rng)
        last = self.tune(job.tuning_row, self._get_tuning_steps(job.tune), len(chain), rng)
        return self.build_profile(chain, self.run_chain(last, chain) / len(chain), job.trials)

    @preserve_global_rngs()
    def follows_data(self, pairs: np.ndarray) -> bool:
        """Return whether the kernel is seen to use each run's own data.

        `pairs` has shape (trials, 2, columns), with the same parameters and other data in each
        pair. Nothing can be seen of a kernel whose random numbers cannot be replayed.
        """
        first, other, again = (self.simulate_end_states(pairs[:, side]) for side in (0, 1, 0))
        # A coordinate that moves, but alike under all data, may be reading a stale copy of them.
        moves = (first != pairs[:, 0, : self.dimension]).any(axis=0)
        return np.array_equal(first, again) and bool((first != other).any(axis=0)[moves].all())

    def simulate_end_states(self, starts: np.ndarray) -> np.ndarray:
        """Return the state after three untuned steps from each start, with fixed random numbers."""
        states = np.empty((len(starts), 3, self.dimension))
        for seed, start in enumerate(starts):
            self.initialise(rng := np.random.default_rng(seed))
            self.run_chain(self.tune(start, 0, states.shape[1], rng), states[seed])
        return np.nan_to_num(states[:, -1])

    def _get_tuning_steps(self, steps: int | None) -> int:
        return self.default_tune if steps is None else steps


def seed_global_rngs(rng: np.random.Generator) -> None:
    """Seed what is behind `np.random.normal`, SciPy's `rvs` and `random.random`."""
    np.random.seed(seed := int(rng.integers(2**32)))  # noqa: NPY002
    random.seed(seed + 1)
