"""Laplace approximations by Newton's method with finite differences, in batches.

Differences are taken along a basis that is rescaled until the posterior is about standard normal
in it. They are then accurate for any units and correlations, and no gradient has to be compiled.
Each row of a batch is an independent maximisation with its own basis.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from custom_steps.deadline import BudgetExceededError

LogDensity = Callable[[np.ndarray], np.ndarray]
"""Maps points of shape (count, size) to log densities of shape (count,)."""

# The order statistics 1, 6 and 10 of 12 normal draws are near the median and 2.2 sd apart.
_TEST_DRAW_COUNT, _TEST_RANKS, _TEST_RANGE_SDS = 12, [1, 6, 10], 2.2


@dataclass(frozen=True)
class NewtonOptions:
    """The settings of `fit_laplace`, `fit_laplace_batch` and `run_gradient_ascent`."""

    difference_step: float = 0.25
    """In standard deviations: large enough to smooth kinks and the noise of an ODE solver."""
    max_iterations: int = 40
    max_batch_iterations: int = 16
    """Lower, since the rows of a batch that converge slowly are on ridges or plateaus."""
    max_dense_size: int = 300
    """In more dimensions the Hessian is diagonal: its cross terms would cost more than the run."""
    tolerance: float = 0.1
    tolerance_per_coordinate: float = 0.01
    """A smaller gain in log density means a point within half a standard deviation of the mode."""
    min_stable_curvature: float = 0.2
    min_unstable_iterations: int = 6
    """A row with a curvature under `min_stable_curvature` runs at least this many iterations."""
    min_curvature: float = 1e-4
    max_curvature: float = 1e12
    max_boundary_curvature: float = 1e3
    """These three bounds keep the basis invertible."""
    curvature_tolerance: float = 16
    """An axis is rescaled unless its curvature is within this factor of 1."""
    max_rescalings: int = 8
    rescaling_range: tuple[float, float] = (1e-2, 1e6)
    """An axis shrinks faster than it grows, since a long step may leave the basin."""
    coordinates_per_gradient_step: int = 6
    """A gradient costs 2 n evaluations and a Hessian n^2 / 2, so n / 6 steps add two thirds."""
    min_squared_gradient: float = 0.02
    gradient_step_tolerance: float = 0.01
    """Below either, gradient ascent is within a seventh of a standard deviation of the mode."""
    max_line_trials: int = 12
    expansion_factor: float = 3.0
    backtracking_factor: float = 0.25
    min_gain_to_expand: float = 2
    """The line search so spans seven orders of magnitude, and takes one trial near the mode."""
    compared_iterates: int = 8
    selection_margin: float = 0.5
    """An earlier iterate is selected only if its log mass exceeds the last one's by this much."""


_DEFAULT_OPTIONS = NewtonOptions()


class LaplaceFits(NamedTuple):
    """Normal approximations, one in each row."""

    centres: np.ndarray
    bases: np.ndarray
    """Square roots of the covariance matrices."""
    log_masses: np.ndarray
    log_weight_sds: np.ndarray
    """The spread of the log importance weights of a few draws: 0 for a normal posterior."""
    modes: np.ndarray
    """The last iterates, which may differ from the `centres`."""

    def take(self, rows: np.ndarray | list[int]) -> LaplaceFits:
        """Return the given `rows`."""
        return LaplaceFits(*(array[rows] for array in self))

    def concatenate(self, other: LaplaceFits) -> LaplaceFits:
        """Return these rows followed by those of `other`."""
        return LaplaceFits(*map(np.concatenate, zip(self, other, strict=True)))


def estimate_laplace_evaluations(size: int) -> int:
    """Return the typical cost of one fit: 8 iterations, each a Hessian and a line search."""
    return 8 * (size * (size + 3) // 2 + 5)


def fit_laplace(
    log_density: LogDensity,
    start: np.ndarray,
    basis: np.ndarray,
    rng: np.random.Generator,
    options: NewtonOptions = _DEFAULT_OPTIONS,
) -> LaplaceFits:
    """Run Newton's method from `start`, and return the best normal approximation on its path.

    That is usually the last. But the density of a hierarchical model may be unbounded in a funnel
    that holds no mass, so the iterates are compared by their draws, as in Pathfinder (Zhang,
    Carpenter, Gelman and Vehtari 2022). If `log_density` exceeds its budget, the result is the last
    iterate, with a log mass of -inf.
    """
    optimizer, path = _Optimizer(log_density, options), []
    try:
        for iterate in optimizer.iterate_newton(start[None], basis[None], options.max_iterations):
            path.append(iterate)
        compared = [*path[: 0 : -max(1, len(path) // options.compared_iterates)], path[0]]
        centres, bases = map(np.concatenate, zip(*compared, strict=True))
        fits = _score_fits(log_density, centres, bases, rng)
    except BudgetExceededError:
        centres, bases = path[-1] if path else (start[None], basis[None])
        return LaplaceFits(centres, bases, np.array([-np.inf]), np.array([np.inf]), centres)
    best = int(fits.log_masses.argmax())
    best = best if fits.log_masses[best] > fits.log_masses[0] + options.selection_margin else 0
    return fits.take([best])._replace(modes=fits.centres[:1])


def fit_laplace_batch(
    log_density: LogDensity,
    starts: np.ndarray,
    bases: np.ndarray,
    rng: np.random.Generator,
    options: NewtonOptions = _DEFAULT_OPTIONS,
) -> LaplaceFits:
    """Return the Laplace approximation reached from each of `starts`, all of positive density."""
    optimizer = _Optimizer(log_density, options)
    *_, (points, bases) = optimizer.iterate_newton(starts, bases, options.max_batch_iterations)
    return _score_fits(log_density, points, bases, rng)


def run_gradient_ascent(
    log_density: LogDensity,
    points: np.ndarray,
    values: np.ndarray,
    bases: np.ndarray,
    max_steps: int,
    options: NewtonOptions = _DEFAULT_OPTIONS,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `points` and their log densities `values` after ascent preconditioned by `bases`."""
    return _Optimizer(log_density, options).ascend(points, values, bases, max_steps)


def _score_fits(
    log_density: LogDensity, centres: np.ndarray, bases: np.ndarray, rng: np.random.Generator
) -> LaplaceFits:
    """Estimate each normal's log mass, and its error, from order statistics of log weights."""
    size = centres.shape[1]
    normals = rng.standard_normal((_TEST_DRAW_COUNT, size))
    values = _evaluate_array(log_density, centres[:, None] + normals @ bases.mT)
    log_weights = values + (normals**2).sum(1) / 2
    log_volumes = np.linalg.slogdet(bases)[1] + size / 2 * np.log(2 * np.pi)
    low, median, high = np.sort(log_weights)[:, _TEST_RANKS].T + log_volumes
    sds = np.nan_to_num((high - low) / _TEST_RANGE_SDS, nan=np.inf)
    return LaplaceFits(centres, bases, np.where(median < np.inf, median, -np.inf), sds, centres)


def _evaluate_array(log_density: LogDensity, points: np.ndarray) -> np.ndarray:
    return log_density(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])


class _Optimizer:
    """`forward` and `backward` are the log densities one difference step along each axis."""

    def __init__(self, log_density: LogDensity, options: NewtonOptions) -> None:
        self._log_density, self._options = log_density, options
        self._step = options.difference_step

    def iterate_newton(
        self, points: np.ndarray, bases: np.ndarray, max_iterations: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the points and their bases at the start, and after each iteration."""
        options, size, rows = self._options, points.shape[1], np.arange(len(points))
        tolerance = options.tolerance + options.tolerance_per_coordinate * size
        for iteration in range(max_iterations):
            # Evaluated again, since an approximate marginal improves as the iterates move.
            value = self._log_density(point := points[rows])
            basis, forward, backward = self._rescale_axes(point, value, bases[rows])
            if iteration == 0:
                yield points, basis
            curvatures, axes = np.linalg.eigh(
                self._estimate_hessians(point, value, basis, forward, backward)
            )
            scaling = axes / np.sqrt(np.maximum(np.abs(curvatures), options.min_curvature))[:, None]
            basis = basis @ scaling
            gradients = self._estimate_gradients(value, forward, backward)
            steps = (gradients[:, None] @ scaling @ basis.mT)[:, 0]
            point, new_value = self._search_line(point, value, steps)
            point, new_value = self.ascend(
                point, new_value, basis, size // options.coordinates_per_gradient_step
            )
            points, bases = points.copy(), bases.copy()
            points[rows], bases[rows] = point, basis
            yield points, bases
            stable = curvatures[:, 0] > options.min_stable_curvature
            stable |= iteration + 1 >= options.min_unstable_iterations
            rows = rows[~(stable & (new_value - value < tolerance))]
            if not len(rows):
                return

    def ascend(
        self, points: np.ndarray, values: np.ndarray, bases: np.ndarray, max_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the points and their log densities after at most `max_steps` gradient steps."""
        points, values, rows = points.copy(), values.copy(), np.arange(len(points))
        for _ in range(max_steps):
            neighbours = self._evaluate_neighbours(points[rows], bases[rows])
            gradients = self._estimate_gradients(values[rows], *neighbours)
            active = (gradients**2).sum(axis=1) > self._options.min_squared_gradient
            rows, old_values = rows[active], values[rows[active]]
            points[rows], values[rows] = self._search_line(
                points[rows], old_values, (bases[rows] @ gradients[active, :, None])[..., 0]
            )
            rows = rows[values[rows] > old_values + self._options.gradient_step_tolerance]
            if not len(rows):
                break
        return points, values

    def _evaluate_neighbours(
        self, points: np.ndarray, bases: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        offsets = self._step * bases.mT
        neighbours = points[:, None] + np.stack([offsets, -offsets])
        forward, backward = _evaluate_array(self._log_density, neighbours)
        return forward, backward

    def _estimate_gradients(
        self, values: np.ndarray, forward: np.ndarray, backward: np.ndarray
    ) -> np.ndarray:
        central = (forward - backward) / (2 * self._step)
        if np.isfinite(central).all():
            return central
        # At a boundary of the support, use the one-sided difference if it points inwards.
        inward = np.maximum(forward - values[:, None], 0) - np.maximum(
            backward - values[:, None], 0
        )
        return np.where(np.isfinite(central), central, inward / self._step)

    def _estimate_curvatures(
        self, values: np.ndarray, forward: np.ndarray, backward: np.ndarray
    ) -> np.ndarray:
        curvatures = (2 * values[:, None] - forward - backward) / self._step**2
        # At one boundary the slope sets the scale; between two, the step was too long.
        slopes = (np.maximum(forward, backward) - values[:, None]) / self._step
        fallback = np.fmin(slopes**2, self._options.max_boundary_curvature)
        return np.where(np.isfinite(curvatures), curvatures, fallback)

    def _rescale_axes(
        self, points: np.ndarray, values: np.ndarray, bases: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scale `bases` in place to curvatures near 1; return them, `forward` and `backward`."""
        options = self._options
        forward, backward = self._evaluate_neighbours(points, bases)
        for _ in range(options.max_rescalings):
            curvatures = np.abs(self._estimate_curvatures(values, forward, backward))
            # A steep linear tail has no curvature at any scale, so its axis is not lengthened.
            flat = (curvatures < 1 / options.curvature_tolerance) & (np.abs(forward - backward) < 1)
            misscaled = (curvatures > options.curvature_tolerance) | flat
            if not len(rows := np.flatnonzero(misscaled.any(axis=1))):
                break
            factors = np.where(misscaled, np.clip(curvatures, *options.rescaling_range) ** -0.5, 1)
            bases[rows] *= factors[rows, None]
            forward[rows], backward[rows] = self._evaluate_neighbours(points[rows], bases[rows])
        return bases, forward, backward

    def _estimate_hessians(
        self,
        points: np.ndarray,
        values: np.ndarray,
        bases: np.ndarray,
        forward: np.ndarray,
        backward: np.ndarray,
    ) -> np.ndarray:
        """Return the lower triangles of the negative Hessians."""
        size, bound = points.shape[1], self._options.max_curvature
        diagonals = np.clip(self._estimate_curvatures(values, forward, backward), -bound, bound)
        hessians = diagonals[:, None] * np.eye(size)
        if 1 < size <= self._options.max_dense_size:
            rows, columns = np.nonzero(np.tri(size, k=-1))
            offsets = self._step * bases.mT
            corners = _evaluate_array(
                self._log_density, points[:, None] + offsets[:, rows] + offsets[:, columns]
            )
            cross = forward[:, rows] + forward[:, columns] - corners - values[:, None]
            cross /= self._step**2
            hessians[:, rows, columns] = np.where(np.abs(cross) < bound, cross, 0)
        return hessians

    def _search_line(
        self, points: np.ndarray, values: np.ndarray, steps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Expand each step while the log density increases, or backtrack until it does."""
        options, best_points, best_values = self._options, points.copy(), values.copy()
        # An extreme first step could give an ODE solver parameters on which it never returns.
        relative_steps = (np.abs(steps) / (2 + 2 * np.abs(points))).max(axis=1, initial=0)
        lengths = 1 / np.maximum(1, relative_steps)
        capped = lengths < 1
        rows, factors = np.arange(len(points)), np.empty(0)
        for trial_index in range(options.max_line_trials):
            if not len(rows):
                break
            trials = points[rows] + lengths[rows, None] * steps[rows]
            trial_values = self._log_density(trials)
            improved = trial_values > best_values[rows]
            best_points[rows[improved]] = trials[improved]
            best_values[rows[improved]] = trial_values[improved]
            if trial_index == 0:
                factors = np.where(improved, options.expansion_factor, options.backtracking_factor)
            active = improved == (factors[rows] > 1)
            if trial_index == 0:
                active &= ~improved | capped | (trial_values - values > options.min_gain_to_expand)
            rows = rows[active]
            lengths *= factors
        return best_points, best_values
