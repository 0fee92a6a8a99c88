"""Shrinkage of a noisy mean and covariance (positive-part James-Stein; James and Stein 1961)."""

import numpy as np

# In one refit, so that a few outlying points cannot collapse a component.
_MAX_LOG_VARIANCE_CHANGE = np.log(100)


def shrink_moments(
    mean: np.ndarray, covariance: np.ndarray, ess: float
) -> tuple[np.ndarray, np.ndarray]:
    """Shrink `mean` to zero and `covariance` to the identity; return a mean and a Cholesky factor.

    The estimates are in coordinates in which the previous fit is standard. The mean, the log
    variances and the correlations each get a shrinkage factor, from the sampling variance of `ess`
    independent draws. A good Laplace approximation in many dimensions thus survives a short window.
    """
    size, bound = len(mean), _MAX_LOG_VARIANCE_CHANGE
    variances = np.maximum(covariance.diagonal(), 1e-300)
    log_variances = np.clip(np.log(variances), -bound, bound)
    correlations = covariance / np.sqrt(variances)[:, None] / np.sqrt(variances)
    np.fill_diagonal(correlations, 0)
    correlations = _shrink_values(correlations, size * (size - 1) / ess) * (1 - 0.5 / ess)
    np.fill_diagonal(correlations, 1)
    sds = np.exp(_shrink_values(log_variances, 2 * size / ess) / 2)
    return _shrink_values(mean, size / ess), sds[:, None] * np.linalg.cholesky(correlations)


def _shrink_values(values: np.ndarray, total_variance: float) -> np.ndarray:
    squared_norm = np.vdot(values, values)
    return values * (1 - total_variance / squared_norm if squared_norm > total_variance else 0.0)
