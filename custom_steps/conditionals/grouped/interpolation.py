"""The group conditional's fit as a deterministic function of the variables that are not effects.

Near the centre of the shared parameters the fit is interpolated linearly along each axis. Further
out, as in a funnel's neck, and at discrete values that have no nodes, Newton's method refines it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.covariance_transform import transform_forward
from custom_steps.conditionals.grouped.layout import SparsityPattern
from custom_steps.internals import Indices, Matrix, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction, no_op
from custom_steps.target.rewrites.simd import simd_exp

_NEWTON_ITERATIONS = 6
_MAX_EXTRAPOLATION = 4.0
"""In standard deviations. Beyond it and the trust radius, the interpolant is held constant."""
_MAX_LOG_SCALE = 150.0


@dataclass(frozen=True)
class NodeOptions:
    """The placement of the nodes, and the region in which the interpolant is trusted."""

    node_distance: float = 1.3
    """In standard deviations. This secant minimises the error for a parabola under a normal."""
    continuation_fractions: tuple[float, ...] = (0.05, 0.3, 1.0)
    """Of that distance. Secant continuation through them keeps a group in the same narrow mode."""
    test_point_count: int = 6
    newton_tolerance_per_effect: float = 0.02
    """The remaining error is its square. For a normal conditional one iteration is exact."""
    max_trust_radius: float = 3.0
    """Relative to the distance of the test points."""


_OPTIONS = NodeOptions()


class InterpolationNodes(NamedTuple):
    """The fit at a centre of the shared parameters, and its one-sided slopes along each axis.

    Fits are interpolated in the units of `rescale_fits`: a coefficient B_ij is divided by the
    ratio of scales s_i / s_j, and some means by their scales. That is nearly linear where effects
    are multiplied by an sd.
    """

    assignment: Vector
    """The values of the conditional's discrete columns."""
    centre: Vector
    factor: Matrix
    """A triangular square root of the shared parameters' covariance."""
    whitening: Matrix
    """The inverse of `factor`."""
    fit: Vector
    slopes: Matrix
    """Two rows for each whitened axis: the positive direction, then the negative."""
    mean_is_scaled: Vector
    """1 for each effect whose mean is divided by its scale, otherwise 0."""
    squared_trust_radius: float
    newton_tolerance: float

    def get_central_fit(self, pattern: SparsityPattern) -> np.ndarray:
        """Return the fit at the centre."""
        return rescale_fits(pattern, self.fit, self.mean_is_scaled, -1)


def rescale_fits(
    pattern: SparsityPattern, fits: np.ndarray, mean_is_scaled: np.ndarray, direction: int = 1
) -> np.ndarray:
    """Convert rows of fits to the units of interpolation, or back if `direction` is -1."""
    size, pair_count = len(mean_is_scaled), pattern.row_starts[-1]
    rows, columns = pattern.pair_rows[:pair_count], pattern.pair_columns[:pair_count]
    log_scales = fits[..., size : 2 * size].clip(-_MAX_LOG_SCALE, _MAX_LOG_SCALE)
    log_ratios = log_scales[..., rows] - log_scales[..., columns]
    log_units = np.concatenate([mean_is_scaled * log_scales, 0 * log_scales, log_ratios], axis=-1)
    return fits * np.exp(-direction * log_units)


@np.errstate(all="ignore")
def place_nodes(
    conditional: GroupConditional,
    position: np.ndarray,
    centre: np.ndarray,
    factor: np.ndarray,
    start: np.ndarray,
) -> InterpolationNodes:
    """Fit at nodes around `centre`, given the rest of `position`, from the fit `start`.

    `factor` is a square root of the covariance of the transformed shared parameters.
    """
    count, size, pattern = len(centre), conditional.layout.size, conditional.layout.pattern
    if count:
        # A triangular root gives the last parameters, which are often the scales, their own axes.
        factor = np.linalg.qr(factor[::-1].T, mode="r").T[::-1, ::-1]
        factor = factor * np.sign(factor.diagonal())

    def refine(whitened: np.ndarray, starts: np.ndarray) -> np.ndarray:
        points = conditional.embed_shared(centre + whitened @ factor.T, position)
        return conditional.refine(points, starts)[0]

    (central_fit,) = refine(np.zeros((1, count)), start)
    axes = np.kron(np.eye(count), [[1], [-1]])
    node_fits, last_fraction = np.tile(central_fit, (len(axes), 1)), 1.0
    for fraction in (1.0,) if conditional.is_log_concave else _OPTIONS.continuation_fractions:
        node_fits[:, :size] += (node_fits - central_fit)[:, :size] * (fraction / last_fraction - 1)
        node_fits = refine(fraction * _OPTIONS.node_distance * axes, node_fits)
        last_fraction = fraction
    node_fits = np.vstack([central_fit, node_fits])
    test_points, test_distance = _draw_test_points(count), np.sqrt(count) + 1

    def compute_slopes(mean_is_scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rescaled = rescale_fits(pattern, node_fits, mean_is_scaled)
        return rescaled[0], (rescaled[1:] - rescaled[0]) / _OPTIONS.node_distance

    def interpolate(mean_is_scaled: np.ndarray) -> np.ndarray:
        intercept, slopes = compute_slopes(mean_is_scaled)
        rescaled = intercept + np.maximum(test_points @ axes.T, 0) @ slopes
        return rescale_fits(pattern, rescaled, mean_is_scaled, -1)

    estimates = np.array([interpolate(np.zeros(size)), interpolate(np.ones(size))])
    exact = refine(test_points, estimates[0])
    mean_errors = (estimates - exact)[..., :size] / np.exp(exact[:, size : 2 * size])
    unscaled_errors, scaled_errors = np.square(mean_errors).sum(axis=1)
    mean_is_scaled = 1.0 * (scaled_errors < unscaled_errors)
    pairs = zip(interpolate(mean_is_scaled), exact, strict=True)
    errors = [_compute_fit_error(pattern, *pair) for pair in pairs]
    # The interpolant's error is quadratic in the distance, and a fit error is its square. A
    # costlier Newton fit justifies more rejections.
    error_ratio = np.sqrt(conditional.evaluations_per_fit) / max([1e-9, *errors])
    trust_radius = test_distance * min(_OPTIONS.max_trust_radius, error_ratio**0.25)
    return InterpolationNodes(
        position[conditional.discrete_columns],
        centre.copy(),
        np.ascontiguousarray(factor),
        np.ascontiguousarray(np.linalg.inv(factor)),
        *compute_slopes(mean_is_scaled),
        mean_is_scaled,
        float(trust_radius**2),
        1e300 if conditional.is_normal else 1 + _OPTIONS.newton_tolerance_per_effect * size,
    )


def _draw_test_points(count: int) -> np.ndarray:
    """Return antithetic pairs, one standard deviation beyond the typical radius."""
    shape = _OPTIONS.test_point_count // 2 * bool(count), count
    directions = np.random.default_rng(0).standard_normal(shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return (np.sqrt(count) + 1) * np.vstack([directions, -directions])


def _compute_fit_error(pattern: SparsityPattern, estimate: np.ndarray, exact: np.ndarray) -> float:
    """Return the variance of the log ratio of the two fits' densities."""
    size, pair_count = len(pattern.columns), pattern.row_starts[-1]
    rows, columns = pattern.pair_rows[:pair_count], pattern.pair_columns[:pair_count]
    means, log_scales, coefficients = np.split(estimate - exact, [size, 2 * size])
    scales = np.exp(exact[size : 2 * size])
    means += np.bincount(rows, exact[2 * size :] * means[columns], size)
    errors = means / scales, np.sqrt(2) * log_scales, coefficients * scales[columns] / scales[rows]
    return float(np.nan_to_num(sum(error @ error for error in errors), nan=np.inf))


def bind_fit_function(
    conditional: GroupConditional, node_sets: Sequence[InterpolationNodes], solver: BoundFunction
) -> BoundFunction:
    """Return a compiled ``(point, fit, scales)`` that writes the fit at `point` and its scales.

    It uses the one of `node_sets` that has the discrete values of `point`, or else the first. The
    effects of `point` may be overwritten.
    """
    records = [BoundFunction(no_op, nodes) for nodes in node_sets]
    record = _FitFunction(
        records,
        np.array([bound.handle for bound in records]),
        solver,
        conditional.layout.pattern,
        conditional.discrete_columns,
        conditional.shared_columns,
        conditional.transform_pairs,
        np.empty(len(conditional.shared_columns)),
    )
    return BoundFunction(_compute_fit, record)


class _FitFunction(NamedTuple):
    node_sets: object
    """Keeps the handles valid."""
    node_handles: Indices
    newton: BoundFunction
    pattern: SparsityPattern
    discrete_columns: Indices
    shared_columns: Indices
    transform_pairs: Indices
    shared_values: Vector


@jit_internal(borrows=True)
def find_node_set(node_handles: Indices, discrete_columns: Indices, point: Vector) -> int:
    """Return the index of the nodes that have the discrete values of `point`, or -1."""
    for index in range(len(node_handles)):
        assignment, matches = unpack_record(InterpolationNodes, node_handles[index])[0], True
        for element in range(len(discrete_columns)):
            matches &= assignment[element] == point[discrete_columns[element]]
        if matches:
            return index
    return -1


@jit_internal(borrows=True)
def _compute_fit(handle: int, point: Vector, fit: Vector, scales: Vector) -> float:
    self = unpack_record(_FitFunction, handle)
    index = find_node_set(self.node_handles, self.discrete_columns, point)
    nodes = unpack_record(InterpolationNodes, self.node_handles[max(index, 0)])
    for element in range(len(self.shared_columns)):
        self.shared_values[element] = point[self.shared_columns[element]]
    transform_forward(self.transform_pairs, self.shared_values)
    squared_distance = _interpolate(nodes, self.pattern, self.shared_values, fit, scales)
    if index < 0 or not squared_distance < nodes.squared_trust_radius:
        call_bound(self.newton, (point, fit, nodes.newton_tolerance, _NEWTON_ITERATIONS))
        _update_scales(fit, scales)
    return 0.0


@jit_internal(borrows=True, fastmath={"contract"})
def _interpolate(
    nodes: InterpolationNodes, pattern: SparsityPattern, values: Vector, fit: Vector, scales: Vector
) -> float:
    """Write the interpolated fit; return the squared distance of `values` from the centre."""
    for k in range(len(fit)):
        fit[k] = nodes.fit[k]
    squared_distance, size = 0.0, len(scales)
    max_distance = max(_MAX_EXTRAPOLATION, np.sqrt(nodes.squared_trust_radius))
    for axis in range(len(values)):
        coordinate = 0.0
        for j in range(len(values)):
            coordinate += nodes.whitening[axis, j] * (values[j] - nodes.centre[j])
        squared_distance += coordinate**2
        distance = min(abs(coordinate), max_distance)
        slopes = nodes.slopes[2 * axis + (coordinate < 0)]
        for k in range(len(fit)):
            fit[k] += distance * slopes[k]
    _update_scales(fit, scales)
    for i in range(size):
        fit[i] *= scales[i] if nodes.mean_is_scaled[i] else 1.0
    for pair in range(len(fit) - 2 * size):
        fit[2 * size + pair] *= scales[pattern.pair_rows[pair]] / scales[pattern.pair_columns[pair]]
    return squared_distance


@jit_internal(borrows=True, fastmath={"contract"})
def _update_scales(fit: Vector, scales: Vector) -> None:
    log_scales = fit[len(scales) :]
    for i in range(len(scales)):
        log_scales[i] = min(max(log_scales[i], -_MAX_LOG_SCALE), _MAX_LOG_SCALE)
        scales[i] = simd_exp(log_scales[i])
