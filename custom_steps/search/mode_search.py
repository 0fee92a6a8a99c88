"""The search for modes: the initial search and, if there may be more to find, the full search."""

from dataclasses import dataclass, field, replace

import numpy as np

from custom_steps.approximations.laplace import LaplaceFits, LogDensity, fit_laplace
from custom_steps.deadline import NO_DEADLINE, BudgetExceededError, Deadline, limit_evaluations
from custom_steps.search.full_search import MAX_SMC_SIZE, FullSearch, FullSearchOptions
from custom_steps.search.initial_search import InitialSearchOptions, run_initial_search
from custom_steps.search.mode_mixture import MAX_GAUSSIAN_SD, ModeMixture
from custom_steps.search.problem import SearchProblem
from custom_steps.search.result import ModeSearchResult

DEFAULT_CHAIN_EVALUATIONS = 8000
"""Those of a default run: four chains of 1,000 tuning steps and 1,000 draws."""


@dataclass(frozen=True)
class SearchOptions:
    """The settings of `find_modes`."""

    initial: InitialSearchOptions = field(default_factory=InitialSearchOptions)
    full: FullSearchOptions = field(default_factory=FullSearchOptions)
    budget_seconds: float = 0.4
    budget_runs: float = 2
    """The full search gets the evaluations of this many estimated seconds or runs, if more."""
    max_seconds: float = 20
    max_runs: float = 50
    """Both searches together stop after the evaluations of this many estimated seconds or runs."""
    overhead_seconds: float = 6e-7
    overhead_seconds_per_coordinate: float = 4e-8
    """What the search's own arithmetic adds to an evaluation."""
    singular_log_mass_ratio: float = 5
    singular_width: float = 1e-11
    """A mode is a singularity if it outweighs the first by that log ratio, and is of this relative
    width, at which only a few digits of a float vary."""


_DEFAULT_OPTIONS = SearchOptions()


@np.errstate(all="ignore")
def find_modes(
    problem: SearchProblem,
    starts: np.ndarray,
    rng: np.random.Generator,
    effort: float = 1.0,
    evaluations: float = DEFAULT_CHAIN_EVALUATIONS,
    deadline: Deadline = NO_DEADLINE,
    options: SearchOptions = _DEFAULT_OPTIONS,
) -> ModeSearchResult:
    """Approximate a posterior by a mixture with a component at each mode that is found.

    Parameters
    ----------
    starts
        Rows of positive density.
    effort
        Multiplies the budget. Above 1, the full search runs whatever the initial search finds.
    evaluations
        About how many the chains will make.
    deadline
        When to stop. The result then has the modes found so far, and is not `is_complete`.
    """
    overhead = options.overhead_seconds + options.overhead_seconds_per_coordinate * problem.size
    seconds, log_density = problem.seconds_per_evaluation + overhead, problem.log_density
    max_count = effort * max(options.max_seconds / seconds, options.max_runs * evaluations)
    problem = replace(
        problem, log_density=limit_evaluations(deadline.limit(log_density), max_count)
    )
    initial = run_initial_search(problem, starts, effort * evaluations, rng, options.initial)
    is_non_gaussian = bool(initial.modes.log_weight_sds[0] >= MAX_GAUSSIAN_SD)
    result = ModeSearchResult(initial.fit, None, is_non_gaussian, is_complete=initial.is_complete)
    may_have_more = initial.has_unexplained_mass or problem.may_be_multimodal or effort > 1
    if initial.is_complete and (
        len(initial.modes.centres) > 1 or (may_have_more and problem.size <= MAX_SMC_SIZE)
    ):
        budget = max(options.budget_seconds / seconds, options.budget_runs * evaluations)
        try:
            full = FullSearch(problem, initial, rng, options.full).run(budget, effort)
            found = full.mode_mixture
            if (
                full.is_complete
                and found
                and _is_singular(problem.log_density, initial.modes, found, options)
            ):
                result = replace(result, is_non_gaussian=True, has_unbounded_density=True)
            else:
                result = full
        except BudgetExceededError:
            result = replace(result, is_complete=False)
    return replace(result, log_density=log_density, symmetry=problem.symmetry)


def _is_singular(
    log_density: LogDensity, initial: LaplaceFits, found: ModeMixture, options: SearchOptions
) -> bool:
    """Return whether the heaviest mode, unlike the first, is narrower than floats can resolve.

    That happens where a mixture's component collapses onto tied data, and the density is unbounded.
    """
    if not found.log_mass > initial.log_masses[0] + options.singular_log_mass_ratio:
        return False
    heaviest = found.mixture.weights.argmax()
    start, basis = found.mixture.means[heaviest], found.mixture.factors[heaviest]
    if log_density(start[None])[0] == -np.inf:
        start = found.sample[0][found.sample[1].argmax()]
    mode = fit_laplace(log_density, start, basis, np.random.default_rng(0)).modes[0]

    def is_unresolved(point: np.ndarray) -> bool:
        factors = 1 + options.singular_width * np.array([[0], [1], [-1]])
        value, *neighbours = log_density(point * factors)
        return bool(value - max(neighbours) > 1)

    return is_unresolved(mode) and not is_unresolved(initial.modes[0])
