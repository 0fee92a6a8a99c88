"""Independent, overdispersed start points (Gelman and Rubin 1992)."""

import numpy as np

from custom_steps.search.feasible import find_feasible_point
from custom_steps.target import Target

JITTER = 2.0  # The half-width of the uniform starts, as in Stan.
MAX_STRATIFIED_SIZE = 3
MAX_REPAIR_COUNT = 4


def draw_dispersed_starts(
    target: Target, fallback: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return up to `count` rows of positive density, around `fallback` if the prior is improper.

    Most are prior draws. A quarter have their continuous coordinates near `fallback` instead,
    since a chain may not return from the draws of a vague prior.
    """
    draws = target.draw_prior(rng, count, target.variables, fallback)
    points = np.tile(fallback, (count, 1))
    widths = np.full((count, target.size), JITTER)
    widths[len(draws) :: 2] *= 1 + np.abs(fallback)
    points += ~target.discrete * widths * rng.uniform(-1, 1, points.shape)
    is_jittered = (np.arange(len(draws)) % 4 == 3)[:, None] & ~target.discrete
    points[: len(draws)] = np.where(is_jittered, points[: len(draws)], draws)
    stratified = _stratify_choices(target, points, rng)
    is_feasible = np.isfinite(target.evaluate_or_neg_inf(stratified))
    points[is_feasible] = stratified[is_feasible]
    for row in np.flatnonzero(~is_feasible):
        is_feasible[row] = np.isfinite(target.evaluate_or_neg_inf(points[row, None])[0])
    for row in np.flatnonzero(~is_feasible)[:MAX_REPAIR_COUNT]:
        points[row] = find_feasible_point(target, points[row], target.variables, rng)
        is_feasible[row] = np.isfinite(target.evaluate_or_neg_inf(points[row, None])[0])
    return points[is_feasible]


def _stratify_choices(target: Target, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Spread short discrete variables evenly over their values, whatever their prior."""
    points = points.copy()
    for variable in target.variables:
        if variable.discrete and variable.size <= MAX_STRATIFIED_SIZE:
            for column in range(variable.columns.start, variable.columns.stop):
                if value_count := target.period[column]:
                    levels = (rng.permutation(len(points)) + rng.random()) / len(points)
                    points[:, column] = target.lower[column] + np.floor(levels * value_count)
    return points
