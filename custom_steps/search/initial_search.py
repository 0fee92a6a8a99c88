"""The initial search: one Laplace approximation, and a cheap multistart test for other modes."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from custom_steps.approximations.importance_sampling import adapt_proposal, get_min_fit_size
from custom_steps.approximations.laplace import (
    LaplaceFits,
    LogDensity,
    fit_laplace,
    fit_laplace_batch,
    run_gradient_ascent,
)
from custom_steps.approximations.refit import refit_mixture
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.deadline import BudgetExceededError
from custom_steps.search.mode_mixture import MAX_GAUSSIAN_SD, UNEXPLAINED_LOG_RATIO
from custom_steps.search.problem import ReferenceDistribution, SearchProblem

MIN_VALLEY_DEPTH = 0.5  # In log density; exceeds the noise of an ODE solver.
# Denser at the ends, since a basin may be narrow.
_SEGMENT_POSITIONS = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1])[:, None]


@dataclass(frozen=True)
class InitialSearchOptions:
    """The settings of `run_initial_search`."""

    budget_fraction: float = 0.2
    """The evaluations for the multistart test, as a fraction of those of the chains."""
    start_count_range: tuple[int, int] = (4, 32)
    """The maximum detects a basin with a tenth of the prior's mass with probability 0.9."""
    ascent_steps: int = 2
    draws_per_start: int = 4
    max_other_modes: int = 3
    """One other mode suffices to trigger the full search."""
    first_point_draws: int = 8
    """Among this many prior draws, one has scales at which the fit of the groups converges."""
    broad_scales: tuple[float, ...] = (2.0, 10.0, 50.0)
    python_broad_scales: tuple[float, ...] = (1.0, 3.0, 10.0)
    """The scales of the broad reference distribution, in units of 1 + |start|."""
    min_feasible_fraction: float = 0.1
    """The prior is not used if fewer of its draws have positive density, as under an ordering."""
    min_unexplained_log_weight: float = -1
    """Less unexplained mass, relative to the mode's, is a long tail that tuning will cover."""
    funnel_log_ratio: float = 5
    """A mode that exceeds the centre of mass by this, plus size / 2, is in a funnel's neck."""
    max_log_deficit: float = 15
    min_squared_distance: float = 4
    """On an approximate density, another mode must be within `max_log_deficit` of the first, and
    `min_squared_distance` variances from it for each coordinate."""
    max_refits: int = 12
    target_efficiency: float = 0.2
    """The importance sampling efficiency from which the chains' tuning takes over."""


_DEFAULT_OPTIONS = InitialSearchOptions()


class InitialSearchResult(NamedTuple):
    """The result of `run_initial_search`."""

    modes: LaplaceFits
    """The mode of the basin of the chains' starts, then any others."""
    fit: TMixture
    """An approximation of the mass around the first mode."""
    reference: ReferenceDistribution
    """The prior if it can be sampled, and otherwise a broad distribution."""
    has_unexplained_mass: bool
    """Whether the first mode is in a funnel's neck, or reference draws show mass outside `fit`."""
    is_complete: bool = True
    """False if the log density exceeded its budget before the test for other modes ended."""


def run_initial_search(
    problem: SearchProblem,
    starts: np.ndarray,
    chain_evaluations: float,
    rng: np.random.Generator,
    options: InitialSearchOptions = _DEFAULT_OPTIONS,
) -> InitialSearchResult:
    """Maximise from `starts`, then take a few gradient steps from overdispersed points."""
    log_density, size = problem.log_density, problem.size
    first_point = starts[0]
    with suppress(BudgetExceededError):  # The test for other modes raises it again.
        first_point = _select_first_point(problem, starts, rng, options)
    first = problem.select_representatives(
        fit_laplace(problem.extend_to_orbits(log_density), first_point, np.eye(size), rng)
    )
    fit, log_mass = TMixture.from_normals([1], first.centres, first.bases), first.log_masses[0]
    if first.log_weight_sds[0] >= MAX_GAUSSIAN_SD:
        fit, samples = adapt_proposal(
            fit,
            log_density,
            rng,
            [get_min_fit_size(size)] * options.max_refits,
            lambda fit, samples: refit_mixture(fit, *samples[-1].tempered),
            lambda samples: samples[-1].efficiency > options.target_efficiency,
        )
        log_mass = samples[-1].log_mass if samples else log_mass
    try:
        return _run_multistart(
            problem, starts, first, fit, log_mass, chain_evaluations, rng, options
        )
    except BudgetExceededError:
        reference = _create_broad_reference(starts[0], options.broad_scales)
        return InitialSearchResult(first, fit, reference, False, is_complete=False)


def _run_multistart(
    problem: SearchProblem,
    starts: np.ndarray,
    first: LaplaceFits,
    fit: TMixture,
    log_mass: float,
    chain_evaluations: float,
    rng: np.random.Generator,
    options: InitialSearchOptions,
) -> InitialSearchResult:
    """Look for mass and modes outside `fit`, the approximation of the `first` mode."""
    log_density, size = problem.log_density, problem.size
    cost = options.ascent_steps * (2 * size + 3) + len(_SEGMENT_POSITIONS)
    cost += 2 * options.draws_per_start
    start_count = int(
        np.clip(options.budget_fraction * chain_evaluations / cost, *options.start_count_range)
    )
    draw_count = options.draws_per_start * start_count
    broad = _create_broad_reference(
        starts[0], options.python_broad_scales if problem.calls_python else options.broad_scales
    )
    for reference in filter(None, (problem.prior, broad)):
        draws = reference.draw(rng, draw_count)
        values = log_density(draws)
        if (feasible := values > -np.inf).sum() > options.min_feasible_fraction * draw_count:
            break
    draws, values = draws[feasible], values[feasible]
    log_ratios = values - log_mass - fit.log_density(draws)
    mode_value, centre_value = log_density(np.vstack([first.modes, fit.means]))
    has_unexplained_mass = bool(mode_value - centre_value > size / 2 + options.funnel_log_ratio)
    if (unexplained := log_ratios > UNEXPLAINED_LOG_RATIO).any():
        log_weights = values[unexplained] - reference.log_density(draws[unexplained])
        log_weight = logsumexp(log_weights[log_weights < np.inf], b=1 / len(feasible)) - log_mass
        has_unexplained_mass |= bool(log_weight > options.min_unexplained_log_weight)

    # A third of the points are the least explained draws, a third are arbitrary draws, and a third
    # lie beyond the prior, which the data may contradict.
    third = start_count // 3
    distant = (reference if problem.calls_python else broad).draw(
        rng, options.draws_per_start * third
    )
    points = np.concatenate(
        [
            starts[1:],
            draws[np.argsort(-log_ratios)[:third]],
            draws[:third],
            -first.centres,
            distant[np.argsort(fit.log_density(distant) - log_density(distant))[:third]],
        ]
    )
    if problem.sign_flips is not None:
        points = np.concatenate([points, problem.sign_flips * first.modes])
        points = points[log_density(points) > mode_value - size - options.max_log_deficit]
        points = points[find_points_in_other_basins(log_density, points, first.modes)]
    others = _find_other_modes(problem, points, first, rng, options)
    if problem.sign_flips is not None:
        # The error of an approximate density is no reason for a full search.
        has_unexplained_mass = False
        if len(others.modes):
            distances = fit.get_squared_distances(others.modes).min(axis=0)
            others = others.take(np.flatnonzero(distances > options.min_squared_distance * size))
        others = others.take(others.log_masses > log_mass - options.max_log_deficit)
    return InitialSearchResult(first.concatenate(others), fit, reference, has_unexplained_mass)


def find_points_in_other_basins(
    log_density: LogDensity, points: np.ndarray, mode: np.ndarray
) -> np.ndarray:
    """Return a mask of the `points` that a valley separates from `mode` (the hill-valley test)."""
    segments = points[:, None] + np.vstack([0, _SEGMENT_POSITIONS]) * (mode - points)[:, None]
    values = log_density(segments.reshape(-1, points.shape[1])).reshape(segments.shape[:2])
    return (np.maximum.accumulate(values, axis=1) - values > MIN_VALLEY_DEPTH).any(axis=1)


def _select_first_point(
    problem: SearchProblem,
    starts: np.ndarray,
    rng: np.random.Generator,
    options: InitialSearchOptions,
) -> np.ndarray:
    median = np.median(starts, axis=0)
    if problem.sign_flips is None:
        return median if problem.log_density(median[None])[0] > -np.inf else starts[0]
    # An approximate marginal underestimates, so it is most accurate where it is highest.
    draws = [problem.prior.draw(rng, options.first_point_draws)] if problem.prior else []
    points = np.vstack([starts[0], median, *draws])
    return points[problem.log_density(points).argmax()]


def _create_broad_reference(centre: np.ndarray, scales: tuple[float, ...]) -> ReferenceDistribution:
    factors, count = np.multiply.outer(scales, np.diag(1 + np.abs(centre))), len(scales)
    mixture = TMixture.from_normals(np.full(count, 1 / count), [centre] * count, factors)
    return ReferenceDistribution(mixture.draw, mixture.log_density)


def _find_other_modes(
    problem: SearchProblem,
    points: np.ndarray,
    first: LaplaceFits,
    rng: np.random.Generator,
    options: InitialSearchOptions,
) -> LaplaceFits:
    """Maximise from the best `points` outside the basin of `first`; return fits that stay out."""
    log_density = problem.extend_to_orbits(problem.log_density)
    values = log_density(points)
    points, values = points[values > -np.inf], values[values > -np.inf]
    bases = np.broadcast_to(first.bases, (len(points), *first.bases.shape[1:]))
    points, values = run_gradient_ascent(log_density, points, values, bases, options.ascent_steps)
    points = points[np.argsort(-values)]
    points = points[find_points_in_other_basins(log_density, points, first.modes)]
    if not len(points := points[: options.max_other_modes]):
        return first.take([])
    fits = problem.select_representatives(
        fit_laplace_batch(log_density, points, bases[: len(points)], rng)
    )
    return fits.take(find_points_in_other_basins(log_density, fits.modes, first.modes))
