"""Geweke's test that a chain starts where it ends, calibrated for short and slow chains."""

from typing import Any

import numpy as np
import xarray as xr
from scipy import linalg, special

from custom_steps.toolkit import compute_autocovariance
from validation.diagnostics.draws import Names, get_posterior, is_constant

MIN_FIRST_DRAWS = 10
MIN_LAST_DRAWS = 50
MIN_LAST_ESS = 15
MAX_BLOCKS = 2000


def geweke(
    idata: Any, first: float = 0.1, last: float = 0.5, *, var_names: Names = None
) -> xr.Dataset:
    """Compare the mean of each chain's start with the mean of its end (Geweke, 1992).

    The autocorrelation time comes from an autoregression on the last window alone, after removing
    a linear trend, so that a drift cannot hide by inflating its own standard error. The
    uncertainty of that time enters through Student's t, which is then mapped to a normal score.

    Parameters
    ----------
    idata
        Any ArviZ result, or an array of chains by draws.
    first, last
        The fractions of each chain in the two windows.
    var_names
        The variables to test; all by default.

    Returns
    -------
    xarray.Dataset
        z for each variable and chain, standard normal for a stationary chain. It is NaN for a
        chain that cannot be tested, and the variable's ``attrs["reason"]`` then says why.
    """
    if not (first > 0 and last > 0 and first + last <= 1):
        raise ValueError(
            f"first and last must be positive and add up to at most 1, not {first} and {last}"
        )
    scores = {}
    for name, array in get_posterior(idata, var_names).items():
        chains = np.moveaxis(array.values, 1, -1)
        z, reasons = zip(
            *(
                compute_geweke_z(chains[index], first, last)
                for index in np.ndindex(chains.shape[:-1])
            ),
            strict=True,
        )
        scores[name] = array.isel(draw=0, drop=True).copy(data=np.reshape(z, chains.shape[:-1]))
        reason = "; ".join(sorted(set(reasons) - {""}))
        scores[name].attrs = {"reason": reason} if reason else {}
    return xr.Dataset(scores)


def compute_geweke_z(chain: np.ndarray, first: float = 0.1, last: float = 0.5) -> tuple[float, str]:
    """Return one chain's z and an empty string, or NaN and the reason."""
    n_early, n_late = int(first * len(chain)), int(last * len(chain))
    if n_early < MIN_FIRST_DRAWS or n_late < MIN_LAST_DRAWS:
        return np.nan, f"too short: the windows need {MIN_FIRST_DRAWS} and {MIN_LAST_DRAWS} draws"
    early, late = chain[:n_early].astype(float), chain[-n_late:].astype(float)
    if not (np.isfinite(early).all() and np.isfinite(late).all()):
        return np.nan, "not finite: the chain holds NaN or infinite draws"
    if is_constant(late):
        return np.nan, "constant: the chain does not move in its last window"

    # Block means keep both means, and bring a long chain's long lags within the model's reach.
    block = max(1, min(n_late // MAX_BLOCKS, n_early // MIN_FIRST_DRAWS))
    early, late = ((window - late.mean()) / np.ptp(late) for window in (early, late))
    difference = early.mean()
    early, late = (w[: len(w) // block * block].reshape(-1, block).mean(1) for w in (early, late))
    times = np.linspace(-1, 1, len(late))
    late = late - late.mean() - times * (times @ late) / (times @ times)
    time, freedom = _estimate_autocorrelation_time(late)
    if not len(late) / time >= MIN_LAST_ESS:
        return np.nan, (
            f"too short: the last window holds fewer than {MIN_LAST_ESS} effective draws"
        )
    # One draw from a heavy tail must not pass for a drift, nor a distant start for a heavy tail:
    # the first window's variance counts only as far as the last window's kurtosis allows.
    kurtosis = max(3, np.mean(late**4) / late.var() ** 2)
    early_variance = min(early.var(), late.var() * (kurtosis / 3) ** 4)
    variance = np.average([early_variance, late.var()], weights=[len(early), len(late)])
    freedom = 1 / (1 / freedom + (kurtosis - 3) * time / (2 * len(late)))
    t = difference / np.sqrt(variance * time * (1 / len(early) + 1 / len(late)))
    tail = max(special.stdtr(freedom, -abs(t)), np.finfo(float).tiny)
    return float(-np.sign(t) * special.ndtri(tail)), ""


def _estimate_autocorrelation_time(series: np.ndarray) -> tuple[float, float]:
    """Return the autocorrelation time and degrees of freedom of the minimum-AIC autoregression."""
    n = len(series)
    if series.std() < 1e-12:
        return np.nan, np.nan
    orders = np.arange(int(min(10 * np.log10(n), n / 10)) + 1)
    # Row p of the inverse Cholesky factor is the Yule-Walker filter (-phi_p, ..., -phi_1, 1)
    # over its innovation sd, so its sum is the spectral density at zero to the power -1/2.
    covariances = compute_autocovariance(series[None])
    factor = np.linalg.cholesky(linalg.toeplitz(covariances[orders] / covariances[0]))
    sums = linalg.solve_triangular(factor, np.ones(len(orders)), lower=True)
    order = np.argmin(n * np.log(factor.diagonal()) + orders)
    # By the delta method, the log spectral density has variance 2 / freedom.
    freedom = n / (1 + 2 * np.sum((sums[:order] / sums[order]) ** 2))
    time = sums[order] ** -2
    # Fitted to a detrended series, a coefficient near 1 comes out about 7 / n too small.
    return time * (1 + 3.5 * time / n), freedom
