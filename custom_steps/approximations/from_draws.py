"""Fitting normal distributions to posterior draws whose log densities are known."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import softmax

from custom_steps.approximations.normal_mixture import NormalMixture

MIN_MODE_POINTS = 10
"""A mode with fewer draws gets no component."""


@dataclass(frozen=True)
class NormalFitOptions:
    """The settings of `fit_normals`."""

    shrinkages: tuple[float, ...] = (1e-12, 0.001, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0)
    max_coefficients: int = 250
    max_rows: int = 3000
    """These two bound the regression of the log density on a quadratic."""
    max_residual_sd: float = 0.02
    """With smaller residuals, that regression is trusted even with few rows."""


_DEFAULT_OPTIONS = NormalFitOptions()


def fit_normals(
    points: np.ndarray,
    log_density: np.ndarray,
    labels: np.ndarray,
    fallback_sd: np.ndarray,
    widening: float = 1.0,
    options: NormalFitOptions = _DEFAULT_OPTIONS,
) -> NormalMixture:
    """Fit a normal to the draws of each mode.

    Parameters
    ----------
    points : ndarray of shape (n, size)
    log_density, labels : ndarray of shape (n,)
        Each draw's unnormalised log density, and the index of its mode.
    spare_sd : ndarray of shape (size,)
        The standard deviation used for a coordinate that is constant in these draws.
    widening : float
        Multiplies every scale.
    """
    counts = np.bincount(labels)
    kept = np.flatnonzero(counts >= np.minimum(MIN_MODE_POINTS, counts.max()))
    modes = [(points[labels == k], log_density[labels == k]) for k in kept]
    means, roots = zip(*(_fit_normal(*mode, fallback_sd, options) for mode in modes), strict=True)
    weights = counts[kept] / counts[kept].sum()
    factors = widening * np.array(roots).mT
    fit = NormalMixture(weights, np.array(means), factors)
    if len(kept) > 1:
        # Chains cross between modes slowly, so densities estimate masses better than counts do.
        # For log-normal weights w, the mass is exp(mean(log w) - var(log w) / 2).
        log_weights = [values - fit.log_density(rows) for rows, values in modes]
        if max(map(np.std, log_weights)) < 1:
            log_masses = np.log(weights) + [
                mode_weights.mean() - mode_weights.var() / 2 for mode_weights in log_weights
            ]
            return NormalMixture(
                softmax(np.maximum(log_masses - log_masses.max(), -30)), fit.means, factors
            )
    return fit


def _fit_normal(
    points: np.ndarray, log_density: np.ndarray, fallback_sd: np.ndarray, options: NormalFitOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and root such that ``mean + z @ root`` fits `points`, for normal z."""
    mean = points.mean(axis=0)
    sd = np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), fallback_sd)
    scaled = (points - mean) / sd
    variances, axes = _get_principal_axes(scaled)
    shrinkage = _select_shrinkage(scaled, np.array(options.shrinkages))
    axis_sds = np.sqrt((1 - shrinkage) * variances + shrinkage)
    root = axis_sds[:, None] * axes.T * sd
    rows = slice(None, None, -(-len(points) // options.max_rows))
    shift, scaling = _match_curvature(scaled[rows] @ (axes / axis_sds), log_density[rows], options)
    return mean + shift @ root, scaling @ root


def _get_principal_axes(scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    return variances.clip(0), axes


def _select_shrinkage(scaled: np.ndarray, candidates: np.ndarray) -> float:
    """Select the shrinkage of the correlations, by the likelihood of a held-out half."""
    first, second = np.array_split(scaled, 2)
    variances, axes = _get_principal_axes(first)
    held_out = np.square(second @ axes).mean(axis=0)
    shrunk = np.outer(1 - candidates, variances) + candidates[:, None]
    return candidates[(np.log(shrunk) + held_out / shrunk).sum(axis=1).argmin()]


def _match_curvature(
    z: np.ndarray, log_density: np.ndarray, options: NormalFitOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Correct a standard normal by regressing the log density on a quadratic in z.

    Moments carry the chains' Monte Carlo error, while the densities are exact. The correction is
    kept only when it is small, which is when the posterior is close to normal.
    """
    row_count, size = z.shape
    unchanged = np.zeros(size), np.eye(size)
    coefficient_count = (size + 1) * (size + 2) // 2
    if coefficient_count > min(options.max_coefficients, row_count / 3):
        return unchanged
    i, j = np.triu_indices(size)
    design = np.vstack([np.ones(row_count), z.T, z.T[i] * z.T[j]])
    gram = design @ design.T + 1e-9 * row_count * np.eye(
        len(design)
    )  # singular if few draws are distinct
    centred = log_density - log_density.mean()
    coefficients = cho_solve(cho_factor(gram), design @ centred)
    if (
        coefficient_count > row_count / 10
        and np.std(centred - coefficients @ design) > options.max_residual_sd
    ):
        return unchanged
    upper = np.zeros((size, size))
    upper[i, j] = coefficients[size + 1 :]
    precisions, axes = np.linalg.eigh(-(upper + upper.T))
    if precisions.min() < 0.5 or precisions.max() > 2:
        return unchanged
    shift = axes @ (coefficients[1 : size + 1] @ axes / precisions)
    return unchanged if np.abs(shift).max() > 0.5 else (shift, (axes / np.sqrt(precisions)).T)
