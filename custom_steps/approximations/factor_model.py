"""An approximation of one mode, in any number of continuous and discrete coordinates.

The continuous coordinates are ``means + loadings @ z[factors] + scales * z``, for standard normal
z. The first few, the factors, thus have a full covariance, and the others are independent given
them. The discrete coordinates are independent, each with a histogram.
"""

from typing import NamedTuple

import numpy as np

from custom_steps.internals import Matrix, Vector

BIN_COUNT = 32
PSEUDO_COUNT = 0.1  # Shared among the bins of one coordinate, so that each can be proposed.
MIN_LOADING_Z_SCORE = 3.0
MIN_SCALE_RATIO = 1e-4  # Of a residual to its coordinate's sd.


class FactorModel(NamedTuple):
    """Row i of `loadings` is zero from column i on."""

    means: Vector
    scales: Vector
    loadings: Matrix
    origins: Vector
    """The smallest value in each discrete coordinate's first bin."""
    bin_widths: Vector
    probabilities: Matrix

    @classmethod
    def from_draws(
        cls, continuous: np.ndarray, discrete: np.ndarray, factor_count: int, supports: np.ndarray
    ) -> FactorModel:
        """Fit to consecutive draws. `supports` has the discrete lower bounds and value counts."""
        return cls(*_fit_normal(continuous, factor_count), *_fit_histograms(discrete, *supports))

    @property
    def entropy(self) -> float:
        """An upper bound on the entropy of the distribution that it was fitted to."""
        logs = np.log(np.maximum(self.probabilities, 1e-300) / self.bin_widths[:, None])
        normal = np.log(self.scales).sum() + len(self.scales) * np.log(2 * np.pi * np.e) / 2
        return float(normal - (self.probabilities * logs).sum())


def _fit_normal(draws: np.ndarray, factor_count: int) -> tuple[np.ndarray, ...]:
    """Regress on one factor after another, keeping only the loadings that exceed their noise."""
    means = draws.mean(axis=0)
    residuals = draws - means
    floors = np.maximum(MIN_SCALE_RATIO * residuals.std(axis=0), 1e-12 * (1 + np.abs(means)))
    loadings = np.zeros((draws.shape[1], factor_count))
    for index in range(factor_count):
        factor = residuals[:, index] / max(residuals[:, index].std(), floors[index])
        later = residuals[:, index + 1 :]
        slopes, sds = factor @ later / len(draws), later.std(axis=0) + 1e-300
        # Bartlett's variance of the correlation between two first-order autoregressions.
        product = np.clip(_get_lag_correlation(factor) * _get_lag_correlation(later), 0, 0.98)
        noise = np.sqrt((1 + product) / (1 - product) / len(draws))
        correlations = np.clip(np.abs(slopes) / sds, 0, 1 - 1e-9)
        slopes *= np.arctanh(correlations) > MIN_LOADING_Z_SCORE * noise
        loadings[index + 1 :, index] = slopes
        later -= np.outer(factor, slopes)
    return means, np.maximum(residuals.std(axis=0), floors), loadings


def _get_lag_correlation(centred: np.ndarray) -> np.ndarray:
    return (centred[1:] * centred[:-1]).sum(axis=0) / (np.square(centred).sum(axis=0) + 1e-300)


def _fit_histograms(
    draws: np.ndarray, lower: np.ndarray, value_counts: np.ndarray
) -> tuple[np.ndarray, ...]:
    padding = np.ceil(np.ptp(draws, axis=0) / 2) + 1
    is_small = (value_counts > 0) & (value_counts <= BIN_COUNT)
    origins = np.where(is_small, lower, draws.min(axis=0) - padding)
    lengths = np.where(is_small, value_counts, draws.max(axis=0) + padding + 1 - origins)
    widths = np.ceil(lengths / BIN_COUNT)
    is_used = np.arange(BIN_COUNT) < np.ceil(lengths / widths)[:, None]
    bins = ((draws - origins) // widths).astype(int) + BIN_COUNT * np.arange(len(origins))
    counts = np.bincount(bins.ravel(), minlength=is_used.size).reshape(is_used.shape)
    counts = counts + PSEUDO_COUNT * is_used / is_used.sum(axis=1, keepdims=True)
    return origins, widths, counts / counts.sum(axis=1, keepdims=True)
