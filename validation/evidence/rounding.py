"""Recover draws that were rounded onto a bound, such as a probability saved as exactly 1."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from custom_steps.toolkit import Target, Variable, accept, log_uniforms

MIN_ROUNDED_MAGNITUDE = 15  # No smaller value rounds onto a bound, even in float32.
STEP_SCALES = np.geomspace(1, 1e5, 400)
"""On the log scale a tail has length 1 / shape: 1,000 under a Gamma(0.001, 0.001) prior."""


def resample_rounded_draws(
    target: Target, variables: Sequence[Variable], points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Resample rounded coordinates in place, by random-walk Metropolis beyond the rounding point.

    Such a draw is censored at the last representable value. Keeping it there would collapse the
    whole tail onto one point.
    """
    for variable, direction in product(variables, (-1, 1)):
        if not variable.transformed:
            continue
        for column in range(variable.columns.start, variable.columns.stop):
            rows = np.flatnonzero(direction * points[:, column] > MIN_ROUNDED_MAGNITUDE)
            outermost = rows[np.argsort(direction * points[rows, column])[-1:]]
            if (
                len(rows)
                and _is_saturated(target, variable, points[outermost], column, direction).all()
            ):
                rows = rows[_is_saturated(target, variable, points[rows], column, direction)]
                points[rows] = _sample_tail(target, points[rows], column, direction, rng)
    return points


def _is_saturated(
    target: Target, variable: Variable, points: np.ndarray, column: int, direction: int
) -> np.ndarray:
    """Return a mask of the `points` where a step in `direction` leaves `variable` unchanged."""
    shifted = points.copy()
    shifted[:, column] += direction
    values, shifted_values = (
        target.constrain(x, [variable.name])[variable.name] for x in (points, shifted)
    )
    is_equal = np.abs(shifted_values - values) <= np.maximum(2 * np.spacing(np.abs(values)), 1e-300)
    return is_equal.reshape(len(points), -1).all(axis=1)


def _sample_tail(
    target: Target, points: np.ndarray, column: int, direction: int, rng: np.random.Generator
) -> np.ndarray:
    threshold = (direction * points[:, column]).min()
    current = target.log_density(points)
    for scale in rng.permutation(STEP_SCALES):
        candidates = points.copy()
        candidates[:, column] += scale * rng.standard_normal(len(points))
        proposed = target.log_density(candidates)
        accepted = accept(proposed - current, log_uniforms(rng, len(points)))
        accepted &= (direction * candidates[:, column] >= threshold) & np.isfinite(proposed)
        points[accepted], current[accepted] = candidates[accepted], proposed[accepted]
    return points
