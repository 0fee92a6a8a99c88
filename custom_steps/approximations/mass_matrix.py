"""HMC's mass matrix, as a linear map that makes the posterior nearly standard normal.

The fit minimises the Fisher divergence, the mean of |z + gradient|^2 in the new coordinates z, as
the adaptation of nutpie does. For a normal posterior it is exact from any points that span the
space, in equilibrium or not: gradients determine the narrow directions, and draws the wide ones.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from custom_steps.internals import Indices, Matrix, Vector, jit_entry_point, jit_internal

_MIN_VARIANCE_PRODUCT = 1e-20
"""Below this product of variances, a gradient varies by rounding error alone."""


@dataclass(frozen=True)
class MassMatrixOptions:
    """The settings of `fit_mass_matrix`."""

    min_draws: int = 30
    """From fewer draws, only the scales are fitted."""
    max_subspace_size: int = 256
    """A larger eigenproblem would cost more than the tuning steps."""
    ridge: float = 1e-5
    min_variance_ess: float = 20
    """The ESS at which a coordinate's sample variance is trusted."""
    min_variance_ratio: float = 1.4
    min_costly_variance_ratio: float = 4.0
    cheap_elements: int = 2**15
    """A direction is kept if its variance is off by `min_variance_ratio`, or, once the directions
    have this many elements, by `min_costly_variance_ratio`."""
    min_series_size: int = 40
    """Directions suffice for a shorter series."""
    max_lag: int = 4
    """Covers a random walk of four interleaved components."""
    min_lag_gain: float = 0.3
    """How much each lag must lower the log residual variance, beyond chance."""


_DEFAULT_OPTIONS = MassMatrixOptions()


class MassMatrix(NamedTuple):
    """x = (I - L)^-1 S (I + U' (sqrt(V) - 1) U) z, where S is diagonal and L sparse.

    The `links` L regress a coordinate on its predecessors, which suits a time series. The rows of U
    are orthonormal `directions`, and V holds the remaining `variances` along them.
    """

    scales: Vector
    children: Indices
    parents: Indices
    links: Vector
    directions: Matrix
    variances: Vector

    @classmethod
    def from_scales(cls, scales: np.ndarray) -> MassMatrix:
        """Create the diagonal map with these `scales`."""
        no_indices, empty = np.empty(0, np.int64), np.empty(0)
        return cls(
            np.array(scales, float),
            no_indices,
            no_indices,
            empty,
            np.empty((0, len(scales))),
            empty,
        )

    @classmethod
    def from_covariance(cls, covariance: np.ndarray) -> MassMatrix:
        """Create the map that whitens `covariance`."""
        scales = np.sqrt(covariance.diagonal())
        variances, vectors = np.linalg.eigh(covariance / np.outer(scales, scales))
        return cls.from_scales(scales)._replace(
            directions=vectors.T.copy(), variances=np.maximum(variances, _MIN_VARIANCE_PRODUCT)
        )

    @classmethod
    def from_arrays(cls, scales: np.ndarray, children: np.ndarray, *rest: np.ndarray) -> MassMatrix:
        """Rebuild an instance from its saved arrays, which are all of floats."""
        return cls(scales, children.astype(np.int64), rest[0].astype(np.int64), *rest[1:])

    def whiten(self, points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return rows of `points` and `gradients` in the coordinates z."""
        points, gradients = np.array(points, order="C"), np.array(gradients, order="C")
        _whiten_rows(self, points, gradients)
        return points, gradients


@jit_internal(borrows=True, forceinline=True)
def apply_factor(mass_matrix: MassMatrix, vector: Vector) -> None:
    """Multiply by (I - L)^-1 S, in place."""
    for index in range(len(vector)):
        vector[index] *= mass_matrix.scales[index]
    for link in range(len(mass_matrix.links)):
        child, parent = np.uint64(mass_matrix.children[link]), np.uint64(mass_matrix.parents[link])
        vector[child] += mass_matrix.links[link] * vector[parent]


@jit_internal(borrows=True, forceinline=True)
def apply_factor_transpose(mass_matrix: MassMatrix, vector: Vector) -> None:
    """Multiply by the transpose of (I - L)^-1 S, in place."""
    for link in range(len(mass_matrix.links) - 1, -1, -1):
        child, parent = np.uint64(mass_matrix.children[link]), np.uint64(mass_matrix.parents[link])
        vector[parent] += mass_matrix.links[link] * vector[child]
    for index in range(len(vector)):
        vector[index] *= mass_matrix.scales[index]


@jit_internal(borrows=True, fastmath={"contract", "reassoc"})
def scale_directions(mass_matrix: MassMatrix, power: float, vector: Vector, out: Vector) -> None:
    """Multiply by I + U' (V^power - 1) U."""
    for index in range(len(vector)):
        out[index] = vector[index]
    for direction_index in range(len(mass_matrix.variances)):
        direction, variance, projection = (
            mass_matrix.directions[direction_index],
            mass_matrix.variances[direction_index],
            0.0,
        )
        for index in range(len(vector)):
            projection += direction[index] * vector[index]
        projection *= (variance if power == 1 else variance**power) - 1
        for index in range(len(vector)):
            out[index] += projection * direction[index]


@jit_entry_point
def _whiten_rows(mass_matrix: MassMatrix, points: np.ndarray, gradients: np.ndarray) -> None:
    buffer = np.empty(points.shape[1])
    for row in range(len(points)):
        for index in range(len(buffer)):
            buffer[index] = points[row, index] / mass_matrix.scales[index]
        for link in range(len(mass_matrix.links)):
            child, parent = mass_matrix.children[link], mass_matrix.parents[link]
            buffer[child] -= (
                mass_matrix.links[link] * points[row, parent] / mass_matrix.scales[child]
            )
        scale_directions(mass_matrix, -0.5, buffer, points[row])
        for index in range(len(buffer)):
            buffer[index] = gradients[row, index]
        apply_factor_transpose(mass_matrix, buffer)
        scale_directions(mass_matrix, 0.5, buffer, gradients[row])


def fit_mass_matrix(
    points: np.ndarray,
    gradients: np.ndarray,
    previous: MassMatrix,
    hit_boundary: bool,
    options: MassMatrixOptions = _DEFAULT_OPTIONS,
) -> tuple[MassMatrix, float, float]:
    """Fit a mass matrix to `points` and `gradients`, both of shape (chains, draws, size).

    Each chain is centred on its own mean, since the chains may be in different modes. The last
    third of each is held out, to measure the variances along directions fitted to the rest.
    With `hit_boundary`, the posterior may be far narrower than its gradients imply.

    Returns
    -------
    The mass matrix, the divergence of `previous`, and its own. The divergence is the product of the
    standard deviations of the whitened draws and gradients, which is 1 at best.
    """
    chains, draws, size = points.shape
    held_out = np.tile(np.arange(draws) >= 2 * draws // 3, chains)
    x, g = ((a - a.mean(axis=1, keepdims=True)).reshape(-1, size) for a in (points, gradients))
    diagonal = _fit_scales(MassMatrix.from_scales(previous.scales), x, g, hit_boundary, options)
    candidates = [diagonal]
    if len(x) >= options.min_draws:
        if size >= options.min_series_size and len(
            (autoregressive := _fit_autoregression(diagonal, x, options)).links
        ):
            candidates.append(_fit_scales(autoregressive, x, g, hit_boundary, options))
        candidates = [
            _fit_directions(candidate, x, g, held_out, hit_boundary, options)
            for candidate in candidates
        ]
    previous_divergence, *divergences = (
        _compute_divergence(candidate, x[held_out], g[held_out])
        for candidate in (previous, *candidates)
    )
    return candidates[np.argmin(divergences)], previous_divergence, min(divergences)


def _compute_divergence(
    mass_matrix: MassMatrix, points: np.ndarray, gradients: np.ndarray
) -> float:
    x, g = mass_matrix.whiten(points, gradients)
    return float(np.sqrt(x.var(axis=0).mean() * g.var(axis=0).mean()))


def _estimate_variances(
    x: np.ndarray, g: np.ndarray, hit_boundary: bool, options: MassMatrixOptions
) -> np.ndarray:
    """Return sd(x) / sd(g) for each column, bounded at a boundary; or 1 where x is constant."""
    point_moments, gradient_moments = np.mean(x * x, axis=0), np.mean(g * g, axis=0)
    flat = ~(point_moments * gradient_moments > _MIN_VARIANCE_PRODUCT)
    variances = np.sqrt(point_moments / np.where(flat, 1, gradient_moments))
    if hit_boundary or flat.any():
        # Stein's identity bounds that by the variance of x, but it fails at a boundary.
        well_sampled = (
            np.sum(np.diff(x, axis=0) ** 2, axis=0) > 4 * options.min_variance_ess * point_moments
        )
        bounds = np.where(
            well_sampled,
            point_moments,
            np.maximum(point_moments, np.where(flat, 1, options.min_variance_ratio)),
        )
        variances = np.where(
            flat, bounds, np.minimum(variances, bounds) if hit_boundary else variances
        )
    return np.where((variances > 0) & (variances < np.inf), variances, 1)


def _fit_scales(
    mass_matrix: MassMatrix,
    x: np.ndarray,
    g: np.ndarray,
    hit_boundary: bool,
    options: MassMatrixOptions,
) -> MassMatrix:
    variances = _estimate_variances(*mass_matrix.whiten(x, g), hit_boundary, options)
    return mass_matrix._replace(scales=mass_matrix.scales * np.sqrt(variances))


def _fit_autoregression(
    mass_matrix: MassMatrix, x: np.ndarray, options: MassMatrixOptions
) -> MassMatrix:
    """Regress each coordinate on as many predecessors as reduce its residual variance."""
    (count, size), max_lag = x.shape, options.max_lag
    sd = np.sqrt(np.mean(x * x, axis=0)) + 1e-300
    padded = np.hstack([np.zeros((count, 2 * max_lag)), x / sd])
    moments = np.zeros((size, max_lag + 1, max_lag + 1))
    for offset in range(max_lag + 1):
        shifted = padded[:, max_lag - offset :][:, : size + max_lag]
        products = np.einsum("ni,ni->i", padded[:, max_lag:], shifted) / count
        for first_lag in range(max_lag + 1 - offset):
            result = products[max_lag - first_lag :][:size] + (0 if offset else 1e-10)
            moments[:, first_lag, first_lag + offset] = moments[
                :, first_lag + offset, first_lag
            ] = result
    best, links = np.zeros(size), np.zeros((size, max_lag))
    for lags in range(1, max_lag + 1):
        gram, cross = moments[:, 1 : lags + 1, 1 : lags + 1], moments[:, 1 : lags + 1, 0]
        slopes = np.linalg.solve(gram, cross[..., None])[..., 0]
        residual_variances = np.maximum(1 - (slopes * cross).sum(axis=1), 1e-10)
        gain = -np.log(residual_variances) - lags * (options.min_lag_gain + 10 / count)
        links[gain > best, :lags] = slopes[gain > best]
        best = np.maximum(best, gain)
    children, lag = map(np.ascontiguousarray, np.nonzero(links))
    parents = children - lag - 1
    slopes = links[children, lag] * sd[children] / sd[parents]
    return mass_matrix._replace(children=children, parents=parents, links=slopes)


def _fit_directions(
    mass_matrix: MassMatrix,
    x: np.ndarray,
    g: np.ndarray,
    held_out: np.ndarray,
    hit_boundary: bool,
    options: MassMatrixOptions,
) -> MassMatrix:
    x, g = mass_matrix.whiten(x, g)
    directions = _solve_directions(x[~held_out], g[~held_out], options)
    variances = _estimate_variances(
        x[held_out] @ directions.T, g[held_out] @ directions.T, hit_boundary, options
    )
    median = np.median(variances)
    variances /= median
    ratios = np.maximum(variances, 1 / variances)
    order = np.argsort(-ratios)
    cheap = np.arange(len(order)) * x.shape[1] < options.cheap_elements
    kept = order[
        ratios[order]
        > np.where(cheap, options.min_variance_ratio, options.min_costly_variance_ratio)
    ]
    return mass_matrix._replace(
        scales=mass_matrix.scales * np.sqrt(median),
        directions=np.ascontiguousarray(directions[kept]),
        variances=variances[kept],
    )


def _solve_directions(x: np.ndarray, g: np.ndarray, options: MassMatrixOptions) -> np.ndarray:
    """Return, in rows, the eigenvectors of the C that solves C cov(g) C = cov(x)."""
    count, size = x.shape
    if size <= min(2 * count, options.max_subspace_size):
        basis = np.eye(size)
    else:
        basis = np.linalg.qr(
            np.hstack(
                [_get_principal_directions(rows, options.max_subspace_size) for rows in (x, g)]
            )
        )[0]
    x, g = x @ basis, g @ basis
    point_moments, gradient_moments = (a.T @ a / count for a in (x, g))
    ridge = (
        options.ridge
        * np.sqrt(np.median(np.diag(point_moments)) * np.median(np.diag(gradient_moments)))
        + 1e-100
    )
    values, vectors = np.linalg.eigh(gradient_moments)
    root = np.sqrt(np.maximum(values, 0) + ridge)
    point_moments = (
        root[:, None] * (vectors.T @ point_moments @ vectors + ridge * np.eye(len(root))) * root
    )
    values, rotation = np.linalg.eigh(point_moments)
    solution = (rotation * np.sqrt(np.maximum(values, 0))) @ rotation.T / root[:, None] / root
    return (basis @ (vectors @ np.linalg.eigh(solution)[1])).T


def _get_principal_directions(rows: np.ndarray, count: int) -> np.ndarray:
    """Return, in columns, the leading `count` // 2 principal directions of `rows`."""
    rows = rows[:: 1 + len(rows) // (2 * count)]
    result = rows.T @ np.linalg.eigh(rows @ rows.T)[1][:, -count // 2 :]
    return result / (np.linalg.norm(result, axis=0) + 1e-300)
