"""Covering SMC particles with normal distributions, for mass that no Laplace approximation fits.

Clusters are bisected by 2-means while BIC improves, as in X-means (Pelleg and Moore 2000).
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CoveringOptions:
    """The settings of `cover_points`."""

    lloyd_iterations: int = 6
    min_surplus_points: int = 8
    """The number of distinct points that a covariance needs in excess of the dimension."""
    points_per_draw: float = 2
    """SMC particles are correlated: about this many count as one independent draw."""


_DEFAULT_OPTIONS = CoveringOptions()


def cover_points(
    points: np.ndarray, options: CoveringOptions = _DEFAULT_OPTIONS
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Cluster distinct `points`; return the mean and Cholesky factor of each cluster."""
    count, size = points.shape

    def can_fit(part: np.ndarray) -> bool:
        return len(part) >= size + options.min_surplus_points and bool(np.ptp(part, axis=0).all())

    if not can_fit(points):
        return []
    mean, factor = _fit_normal(points)
    parameter_count = size * (size + 3) / 2
    best_gain, best_parts = options.points_per_draw * parameter_count / 2 * np.log(count), []
    for mask in _propose_splits((points - mean) / points.std(axis=0), options.lloyd_iterations):
        parts = [points[mask], points[~mask]]
        if all(map(can_fit, parts)):
            gain = sum(
                len(part) * (np.log(len(part) / count) + _get_log_volume_ratio(factor, part))
                for part in parts
            )
            if gain > best_gain:
                best_gain, best_parts = gain, parts
    normals = [normal for part in best_parts for normal in cover_points(part, options)]
    return normals or [(mean, factor)]


def _fit_normal(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mean and a Cholesky factor, with the correlations slightly regularised."""
    count, size = points.shape
    mean, sds = points.mean(axis=0), points.std(axis=0)
    scaled = (points - mean) / sds
    correlations = (scaled.T @ scaled + size / count * np.eye(size)) / count
    return mean, sds[:, None] * np.linalg.cholesky(correlations)


def _get_log_volume_ratio(factor: np.ndarray, part: np.ndarray) -> float:
    """Return the log determinant of `factor` minus that of the normal fitted to `part`."""
    return np.log(factor.diagonal() / _fit_normal(part)[1].diagonal()).sum()


def _propose_splits(scaled: np.ndarray, iteration_count: int) -> list[np.ndarray]:
    """Return 2-means masks along the first principal axis and the coordinate of least kurtosis."""
    axis = np.linalg.eigh(scaled.T @ scaled)[1][:, -1]
    masks = []
    for values in (scaled @ axis, scaled[:, (scaled**4).mean(axis=0).argmin()]):
        threshold = 0.0
        for _ in range(iteration_count):
            threshold = (values[values > threshold].mean() + values[values <= threshold].mean()) / 2
        masks.append(values > threshold)
    return masks
