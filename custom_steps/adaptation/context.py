"""The warmup context: the start positions, the mode searches, the deadline and the progress."""

from collections.abc import Callable, Sequence

import numpy as np

from custom_steps.approximations.laplace import LogDensity
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.deadline import NO_DEADLINE, Deadline
from custom_steps.search.result import ModeSearchResult
from custom_steps.search.searcher import ModeSearcher
from custom_steps.spaces.space import Space

type PhaseCallback = Callable[[str], None]
"""Receives the name of each phase of warmup as it begins, such as "Searching for modes"."""

# The first chain's mode is random, since the chains of a step method search separately.
_MODE_OFFSET_RANGE = 2**16
_SEARCH_TIME_FRACTION = 0.7  # Of the remaining time; the rest is for fitting and tuning.


def ignore_phase(name: str) -> None:
    """Report nothing: the default `PhaseCallback`."""


def _get_key(space: Space) -> tuple[type, bytes]:
    return type(space), space.block.columns.tobytes()


class WarmupContext:
    """What `Adaptation.init` receives. An adaptation may move the `positions`.

    Parameters
    ----------
    positions
        A row of positive density for each chain.
    pinned
        A mask of the chains whose start the user gave, which must not be moved.
    rngs
        A generator for each chain.
    tunes
        Whether there are tuning steps. Without them no search runs.
    searcher
        Sets the search effort, and records the results.
    deadline
        When warmup must end. A phase that reaches it stops and keeps its results so far.
    report_phase
        Called with the name of each phase as it begins.
    target_accept
        The acceptance rate to which HMC tunes its step size, if not its default.
    """

    def __init__(
        self,
        positions: np.ndarray,
        pinned: np.ndarray,
        rngs: Sequence[np.random.Generator],
        tunes: bool,
        searcher: ModeSearcher,
        deadline: Deadline = NO_DEADLINE,
        report_phase: PhaseCallback = ignore_phase,
        target_accept: float | None = None,
    ) -> None:
        self.target_accept = target_accept
        self.positions, self.pinned, self.rngs, self.tunes = positions.copy(), pinned, rngs, tunes
        self.searcher, self.deadline, self.report_phase = searcher, deadline, report_phase
        self._search_results: dict[tuple[type, bytes], ModeSearchResult] = {}
        self._applied_result_ids: set[int] = set()
        self._pilot_points = self.positions[:0]
        self.marginal_space: Space | None = None
        """The approximate marginal to whose modes the chains were last moved."""

    def create_unpinned(self, positions: np.ndarray, pilot_points: np.ndarray) -> WarmupContext:
        """Return a context at `positions`, whose searches also start from `pilot_points`."""
        context = WarmupContext(
            np.broadcast_to(positions, self.positions.shape),
            np.zeros_like(self.pinned),
            self.rngs,
            self.tunes,
            self.searcher,
            self.deadline,
            self.report_phase,
            self.target_accept,
        )
        context._pilot_points = pilot_points
        return context

    def search_modes(self, space: Space, start: np.ndarray | None = None) -> ModeSearchResult:
        """Search `space` for modes, from `start` or else the `positions`. The result is cached."""
        block, positions = space.block, self.positions if start is None else start[None]
        if (key := _get_key(space)) not in self._search_results:
            starts = space.get_coordinates(np.vstack([positions, self._pilot_points]))
            if self.tunes:
                self.report_phase("Searching for modes")
                problem = space.create_search_problem(positions[0])
                result = self.searcher.search(
                    problem,
                    block.columns,
                    starts,
                    self.rngs[0],
                    self.deadline.allocate(_SEARCH_TIME_FRACTION),
                )
            else:
                unit_normal = TMixture.from_normals([1], starts[:1], [np.eye(block.size)])
                result = ModeSearchResult(unit_normal)
            self._search_results[key] = result
        return self._search_results[key]

    def discard_search(self, space: Space) -> None:
        """Forget the cached search of `space`, whose density has been superseded."""
        self.withdraw_search(space)
        result = self._search_results.pop(_get_key(space))
        self._applied_result_ids.discard(id(result))

    def has_complete_search(self, space: Space) -> bool:
        """Return False if `space` was searched, and the search was cut short."""
        result = self._search_results.get(_get_key(space))
        return result is None or result.is_complete

    def withdraw_search(self, space: Space) -> None:
        """Exclude the search of `space` from the run's warnings, as its kernel is not used."""
        result = self._search_results.get(_get_key(space))
        self.searcher.results[:] = [item for item in self.searcher.results if item[1] is not result]

    def initialize_at_modes(self, space: Space) -> ModeSearchResult:
        """Search `space` for modes and, on the first call, move the chains to them."""
        result = self.search_modes(space)
        if result.log_density and id(result) not in self._applied_result_ids:
            self._applied_result_ids.add(id(result))
            self._move_chains(space, result, result.log_density)
            self.marginal_space = space if space.approximates_marginal else self.marginal_space
        return result

    def _move_chains(self, space: Space, result: ModeSearchResult, log_density: LogDensity) -> None:
        # Warmup need not be a Markov chain, so it skips the transient from a distant start.
        mode_offset = int(self.rngs[0].integers(_MODE_OFFSET_RANGE))
        for chain in np.flatnonzero(~self.pinned).tolist():
            rng, position = self.rngs[chain], self.positions[chain]
            start = result.draw_start(mode_offset + chain, rng)
            old_value, new_value = log_density(
                np.vstack([space.get_coordinates(position[None]), start])
            )
            if new_value > (-np.inf if result.mode_mixture else old_value):
                position = space.complete_position(start, position, rng)
            if space.block.target.evaluate_or_neg_inf(position[None])[0] > -np.inf:
                self.positions[chain] = position
