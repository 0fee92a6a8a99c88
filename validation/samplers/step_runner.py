"""Run a PyMC step method, which may tune itself and remember its past."""

from collections.abc import Callable, Sequence
from typing import get_args

import numpy as np
import pymc as pm
from pymc.step_methods.arraystep import ArrayStep, ArrayStepShared, GradientSharedStep
from pymc.step_methods.compound import BlockedStep, CompoundStep, flatten_steps

from .runner import Batch, KernelProfile, Reset, Runner, preserve_global_rngs, seed_global_rngs
from .simulation import Replica
from .snapshot import Snapshot

type Step = BlockedStep | CompoundStep
MakeStep = Callable[[pm.Model], Step | Sequence[Step]]

_MIN_TUNING_STEPS = 300
# What a step of each kind costs, in evaluations of the density. Timing it would make the verdict
# depend on the machine.
_COSTS = {GradientSharedStep: 8, ArrayStepShared: 4, ArrayStep: 4, object: 1}


class StepRunner(Runner):
    """A step method, built on a copy of the model whose data can be replaced.

    `population` holds rows for the other chains of a population step.
    """

    def __init__(
        self,
        make_step: MakeStep,
        model: pm.Model,
        population: np.ndarray,
        data: np.ndarray | None = None,
    ) -> None:
        self._arguments = make_step, model, population
        self._replica = Replica(model)
        self.dimension = self._replica.size
        if data is not None:
            self._replica.set_data(data)
        with self._replica.model as copy:
            self._step = _combine_steps(make_step(copy), copy)
        self._methods = flatten_steps(self._step)
        for method in self._methods:
            if hasattr(method, "link_population"):
                # Other chains that stand still leave a population step a fixed kernel.
                method.link_population([self._replica.point(row) for row in population], 0)
        self.default_tune = max(
            _MIN_TUNING_STEPS, *(m.default_tune_steps or 0 for m in self._methods)
        )
        self._cost = sum(
            max(cost for kind, cost in _COSTS.items() if isinstance(method, kind))
            for method in self._methods
        )
        self._as_built = Snapshot(self._methods)

    def run_chain(self, start: np.ndarray, states: np.ndarray) -> int:
        self._replica.set_data(start)
        point = self._replica.point(start)
        for state in states:
            point, _ = self._step.step(point)
            self._replica.ravel(point, state)
        return self._cost * len(states)

    def initialise(self, rng: np.random.Generator, rewind: bool = True) -> None:
        if rewind:
            self._as_built.restore()
        self._reseed(rng)

    def tune(
        self, tuning_row: np.ndarray, steps: int, draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        self._replica.set_data(tuning_row)
        self._step.setup_chain(rng.spawn(1)[0], steps, draws)
        last = super().tune(tuning_row, steps, draws, rng)
        self._step.stop_tuning()
        return last

    def run_chains(self, batch: Batch, states: np.ndarray, rng: np.random.Generator) -> None:
        for (run, arm), length in np.ndenumerate(batch.lengths):
            self._reset(batch.reset, rng, length)
            self.run_chain(batch.starts[run], states[run, arm, :length])

    def build_profile(
        self, chain: np.ndarray, evaluations: float, trials: np.ndarray
    ) -> KernelProfile:
        """Find the weakest reset after which a step is independent of its history.

        A step may rightly keep the density of the point that it last returned. It would then
        misjudge the first move of a run that starts elsewhere.
        """
        tuned, rewind = Snapshot(self._methods), not self._repeats_random_numbers(trials[-20:, 0])

        def step_after(reset: Reset, seed: int, past: int) -> bytes:
            rng = np.random.default_rng(seed)
            tuned.restore()
            for row, steps in ((trials[seed, past], 2), (trials[seed, 0], 1)):
                self._reseed(rng)
                self._reset(reset, rng, steps)
                self.run_chain(row, states := np.empty((steps, self.dimension)))
            return states.tobytes()

        seeds = range(len(trials))
        for reset in get_args(Reset)[: None if rewind else -1]:
            if all(step_after(reset, seed, 1) == step_after(reset, seed, 2) for seed in seeds):
                return KernelProfile(chain, evaluations, reset, rewind)
        # If even the same past leads elsewhere, the cause is a generator out of reach.
        repeats = ([step_after(reset, seed, 1) for _ in range(3)] for seed in seeds[-40:])
        hidden = sum(second != third for _, second, third in repeats) <= 2
        return KernelProfile(chain, evaluations, reset, rewind, hidden)

    @preserve_global_rngs()
    def follows_data(self, pairs: np.ndarray) -> bool:
        if not super().follows_data(pairs):
            return False
        # Only a part of the data may have been read once, when the step was built.
        starts, rebuilt = pairs[:, 0], StepRunner(*self._arguments, data=pairs[0, 1])
        return np.array_equal(self.simulate_end_states(starts), rebuilt.simulate_end_states(starts))

    def _repeats_random_numbers(self, starts: np.ndarray) -> bool:
        """Return whether rewinding repeats the step's random numbers, as it does a JAX key's."""
        twice = self.simulate_end_states(np.repeat(starts, 2, axis=0)).reshape(len(starts), 2, -1)
        first, second = twice[:, 0], twice[:, 1]
        moved = (first != starts[:, : self.dimension]) & (first != np.round(first))
        return bool((moved & (first == second)).any())

    def _reseed(self, rng: np.random.Generator) -> None:
        """Reseed the steps' generators, private ones too, from `rng` alone."""
        seed_global_rngs(rng)
        for method in self._methods:
            for value in vars(method).values():
                if isinstance(value, np.random.Generator):
                    bits = value.bit_generator
                    bits.state = type(bits)(rng.integers(2**63)).state

    def _reset(self, reset: Reset, rng: np.random.Generator, steps: int) -> None:
        if reset == "everything":
            self.initialise(rng)
        if reset != "nothing":
            self._step.setup_chain(rng.spawn(1)[0], 0, int(steps))
            self._step.stop_tuning()


def _combine_steps(made: object, model: pm.Model) -> Step:
    steps = list(made) if isinstance(made, Sequence) else [made]
    if not steps or not all(isinstance(step, BlockedStep | CompoundStep) for step in steps):
        raise TypeError(f"make_step must return a PyMC step method or a list of them: got {made!r}")
    combined = CompoundStep(steps)
    own = {*model.value_vars, *model.free_RVs}
    if foreign := [str(var) for var in combined.vars if var not in own]:
        raise ValueError(
            f"The step samples {', '.join(foreign)} of another model. make_step must build it on "
            "the model that it is given, a copy whose data are replaced for each run."
        )
    return combined
