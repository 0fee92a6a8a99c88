"""The mode searches of one run: their effort, their results, and their warnings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from custom_steps.deadline import NO_DEADLINE, Deadline
from custom_steps.search.mode_search import DEFAULT_CHAIN_EVALUATIONS, find_modes
from custom_steps.search.problem import SearchProblem
from custom_steps.search.result import ModeSearchResult

_MAX_EFFORT = 1000  # Takes minutes on the cheapest model, and gigabytes for the SMC stages.
_START_COUNT = 4


@dataclass
class ModeSearcher:
    """Runs searches with a budget proportional to `effort` and the chains' `evaluations`."""

    effort: float = 1.0
    evaluations: float = DEFAULT_CHAIN_EVALUATIONS
    results: list[tuple[np.ndarray, ModeSearchResult]] = field(default_factory=list)
    """The results with which draws can be compared, each with the columns that it describes."""
    earlier_results: Sequence[tuple[np.ndarray, ModeSearchResult]] = ()
    """The `results` of an earlier warmup on the same data, which need not be searched for again."""

    def __post_init__(self) -> None:
        check_search_effort(self.effort)

    def search(
        self,
        problem: SearchProblem,
        columns: np.ndarray,
        starts: np.ndarray,
        rng: np.random.Generator,
        deadline: Deadline = NO_DEADLINE,
    ) -> ModeSearchResult:
        """Search `problem`, the density of `columns`, from `starts` of positive density."""
        evaluations = self.evaluations / problem.relative_cost
        result = self._find_earlier_result(problem, columns) or find_modes(
            problem, starts, rng, self.effort, evaluations, deadline
        )
        if problem.is_full_posterior or result.has_unbounded_density or not result.is_complete:
            self.results.append((columns, result))
        return result

    def _find_earlier_result(
        self, problem: SearchProblem, columns: np.ndarray
    ) -> ModeSearchResult | None:
        for earlier_columns, result in self.earlier_results if problem.is_full_posterior else ():
            is_same = (
                np.array_equal(earlier_columns, columns) and result.symmetry is problem.symmetry
            )
            if is_same and result.is_complete and not result.has_unbounded_density:
                return result
        return None

    def get_warning(self, points: np.ndarray) -> str | None:
        """Return a warning if the draws `points` miss a mode, or if a search was inconclusive."""
        warnings = (result.get_warning(points[:, columns]) for columns, result in self.results)
        return next(filter(None, warnings), None)


def check_search_effort(effort: object) -> None:
    """Raise a ValueError if `effort` is not a valid `search_effort`."""
    is_number = isinstance(effort, int | float | np.number) and not isinstance(effort, bool)
    if not (is_number and 1 <= effort <= _MAX_EFFORT):  # type: ignore[operator]
        raise ValueError(f"search_effort must be from 1 to {_MAX_EFFORT}, not {effort!r}")


def select_start_rows(points: np.ndarray) -> np.ndarray:
    """Return evenly spaced rows of the draws `points`, to start a search from."""
    return points[np.linspace(0, len(points) - 1, _START_COUNT).astype(int)]
