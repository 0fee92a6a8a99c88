"""Rank diagnostics and the Pareto tail fit, which are tested to equal ArviZ's.

Importing ArviZ takes one to two seconds, many times longer than sampling a small model.
"""

from typing import Any

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import ndtri, softmax


def compute_ess_and_rhat(
    values: np.ndarray, tail: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute bulk ESS, tail ESS and rank-normalised split R-hat (Vehtari et al. 2021).

    The values are ArviZ's, with the tails at 5% and 95%. Ranking is most of their cost, so it is
    done here, once for both the bulk ESS and R-hat. Unlike in ArviZ, a quantity that never changes
    gets an ESS of NaN, and a single chain gets the R-hat of its two halves.

    Parameters
    ----------
    values
        Draws of shape (chains, draws, quantities).
    tail
        Whether to compute the tail ESS, which is a third of the cost; it is NaN otherwise.
    """
    chains, draws, count = values.shape
    diagnostics = np.full((3, count), np.nan)
    half = draws // 2
    if half < 2:
        return diagnostics[0], diagnostics[1], diagnostics[2]
    size = 2 * chains * half
    # Tied values share their mean rank, which is a multiple of one half.
    scores = ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))
    for index in range(count):
        unsplit = values[..., index].astype(float)
        split = np.concatenate([unsplit[:, :half], unsplit[:, -half:]])
        if not np.isfinite(unsplit).all() or np.ptp(split) == 0:
            continue
        bulk = _rank_normalize(split, scores)
        folded = _rank_normalize(np.abs(split - np.median(split)), scores)
        tails: Any = split <= np.quantile(unsplit, [0.05, 0.95])[:, None, None] if tail else []
        with np.errstate(divide="ignore", invalid="ignore"):
            ess = _compute_ess(np.stack([bulk, *tails]))
            rhat = _compute_rhat(np.stack([bulk, folded]))
        diagnostics[:, index] = ess[0], ess[1:].min() if tail else np.nan, np.fmax(*rhat)
    return diagnostics[0], diagnostics[1], diagnostics[2]


def compute_mean_ess(values: np.ndarray) -> float:
    """Return the ESS of the mean of (chains, draws) `values`, or NaN for under four draws."""
    half = values.shape[1] // 2
    if half < 2 or not np.isfinite(values).all():
        return np.nan
    scaled = (values - values.mean()) / (np.ptp(values) or 1)
    return float(_compute_ess(np.concatenate([scaled[:, :half], scaled[:, -half:]])[None])[0])


def compute_autocovariance(series: np.ndarray) -> np.ndarray:
    """Return the autocovariance at every lag of (..., chains, draws), averaged over chains."""
    draws = series.shape[-1]
    length = next_fast_len(2 * draws, real=True)
    spectra = rfft(series - series.mean(axis=-1, keepdims=True), length)
    return irfft((spectra.real**2 + spectra.imag**2).mean(axis=-2), length)[..., :draws] / draws


def _compute_rhat(series: np.ndarray) -> np.ndarray:
    within, between = (
        series.var(axis=2, ddof=1).mean(axis=1),
        series.mean(axis=2).var(axis=1, ddof=1),
    )
    return np.sqrt(between / within + 1 - 1 / series.shape[2])


def _compute_ess(series: np.ndarray) -> np.ndarray:
    """Return the ESS of each of (series, chains, draws), by Geyer's initial monotone sequence."""
    _, chains, draws = series.shape
    means, covariances = series.mean(axis=2), compute_autocovariance(series)
    results = np.full(len(series), float(chains * draws))
    for k in np.flatnonzero((total := covariances[:, 0] + means.var(axis=1, ddof=1)) > 1e-20):
        rho = 1 - (covariances[k, 0] * draws / (draws - 1) - covariances[k]) / total[k]
        rho[0] = 1
        pairs = rho[: 2 * max((draws - 1) // 2, 1)].reshape(-1, 2).sum(axis=1)
        end = int(np.append(pairs[:-1] <= 0, True).argmax())
        # The first term of the pair that ends the sequence reduces antithetic chains' variance.
        last = rho[2 * end] if pairs[end] >= 0 else max(rho[2 * end], 0)
        autocorrelation_time = 2 * np.minimum.accumulate(pairs[:end]).sum() - 1 + last
        results[k] /= max(autocorrelation_time, 1 / np.log10(chains * draws))
    return results


def _rank_normalize(values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    flat = values.ravel()
    order = np.argsort(flat)
    ordered = flat[order]
    edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    result = np.empty(flat.size)
    result[order] = np.repeat(scores[edges[:-1] + edges[1:] - 1], np.diff(edges))
    return result.reshape(values.shape)


def estimate_pareto_k(log_weights: np.ndarray) -> float:
    """Estimate the Pareto shape of importance weights' right tail (Vehtari et al. 2024).

    Their variance is finite only below 0.5, and estimates fail in practice above 0.7. The result
    is NaN for under 25 positive weights, and -inf where the largest are all equal.
    """
    finite = np.ravel(log_weights)[np.isfinite(np.ravel(log_weights))]
    if finite.size < 25:
        return np.nan
    weights = np.exp(finite - finite.max())
    tail = int(min(finite.size / 5, 3 * np.sqrt(finite.size)))
    largest = np.sort(np.partition(weights, -tail - 1)[-tail - 1 :])
    if largest[1] > 1 - 1e-9:
        return -np.inf
    with np.errstate(all="ignore"):
        shape = _fit_pareto_shape(largest[1:] - largest[0])
    # The fit fails if a few weights are so large that the others underflow.
    return np.inf if np.isnan(shape) and largest[tail // 2] < 1e-6 else shape


def _fit_pareto_shape(excesses: np.ndarray) -> float:
    """Fit sorted excesses by Zhang and Stephens (2009), with a prior of weight 10 at 0.5."""
    count = len(excesses)
    size, quartile = 30 + int(np.sqrt(count)), excesses[int(count / 4 + 0.5) - 1]
    rates = 1 / excesses[-1] + (1 - np.sqrt(size / np.arange(0.5, size))) / (3 * quartile)
    shapes = np.log1p(-np.outer(rates, excesses)).mean(axis=1)
    rate = softmax(count * (np.log(-rates / shapes) - shapes - 1)) @ rates
    return float((np.log1p(-rate * excesses).sum() + 10 * 0.5) / (count + 10))
