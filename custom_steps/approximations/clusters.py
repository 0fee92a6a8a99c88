"""Divisive clustering of draws into modes, at density valleys of one-dimensional projections.

Unimodal draws have no such valley, however skewed or heavy-tailed, and remain one cluster.
"""

from dataclasses import dataclass

import numpy as np

from custom_steps.approximations.from_draws import MIN_MODE_POINTS, fit_normals


@dataclass(frozen=True)
class ClusterOptions:
    """The settings of `label_modes`."""

    max_points: int = 4000
    max_modes: int = 64
    valley_ratios: tuple[tuple[int, float], ...] = ((MIN_MODE_POINTS, 15.0), (40, 3.5))
    """Pairs of a span of order statistics and a ratio of spacings that is rare by chance."""
    min_gain: float = 0.05
    """The increase in the mean log density of held-out draws that justifies a mixture."""


_DEFAULT_OPTIONS = ClusterOptions()


def label_modes(
    points: np.ndarray, log_density: np.ndarray, options: ClusterOptions = _DEFAULT_OPTIONS
) -> np.ndarray:
    """Return the index of each row's mode, which is 0 throughout if there is only one."""
    moved = np.flatnonzero(np.append(True, (points[1:] != points[:-1]).any(axis=1)))
    rows = moved[:: -(-len(moved) // options.max_points)]
    sample, values = points[rows], log_density[rows]
    labels, pending = np.zeros(len(rows), int), [0]
    while pending and labels.max() + 1 < options.max_modes:
        members = np.flatnonzero(labels == pending[0])
        if (upper_side := _split_at_valley(sample[members], values[members], options)) is None:
            pending.pop(0)
        else:
            labels[members[upper_side]] = new = labels.max() + 1
            pending = [*pending[1:], pending[0], new]
    if labels.any():
        sd = points.std(axis=0)
        mixture, single = (
            fit_normals(sample[::2], values[::2], assignment[::2], sd)
            for assignment in (labels, 0 * labels)
        )
        gains = mixture.log_density(sample[1::2]) - single.log_density(sample[1::2])
        # Clipped, or a few draws in a tail would dominate the mean.
        if np.maximum(gains, -points.shape[1] - 2).mean() > options.min_gain:
            return fit_normals(sample, values, labels, sd).get_log_terms(points).argmax(axis=0)
    return np.zeros(len(points), int)


def _split_at_valley(
    points: np.ndarray, values: np.ndarray, options: ClusterOptions
) -> np.ndarray | None:
    """Return a mask of the `points` on one side of the deepest valley, or None without one."""
    if len(points) <= 2 * MIN_MODE_POINTS + 1:
        return None
    centred = points - points.mean(axis=0)
    scaled = centred / np.maximum(centred.std(axis=0), 1e-300)
    axes = np.linalg.eigh(scaled.T @ scaled)[1]
    # The log density separates a spike from a concentric slab, which no direction does.
    projections = np.vstack([scaled.T, axes.T @ scaled.T, values])
    ordered = np.sort(projections)
    max_depth, best_split = 1.0, None
    for span, min_ratio in options.valley_ratios:
        if len(points) <= 2 * span + 1:
            continue
        # The spacing of order statistics is wide where the density is low.
        stride = span // 5
        knots = ordered[:, ::stride]
        widths = knots[:, 5:] - knots[:, :-5]
        before = np.minimum.accumulate(widths, axis=1)
        after = np.minimum.accumulate(widths[:, ::-1], axis=1)[:, ::-1]
        peak_widths = np.maximum(before, after)
        depths = np.divide(
            widths, min_ratio * peak_widths, out=np.zeros_like(peak_widths), where=peak_widths > 0
        )
        projection_index, start = np.unravel_index(depths.argmax(), depths.shape)
        if depths[projection_index, start] > max_depth:
            valley = ordered[projection_index, start * stride :][: span + 1]
            max_depth = depths[projection_index, start]
            best_split = projections[projection_index] > valley[np.diff(valley).argmax()]
    return best_split
