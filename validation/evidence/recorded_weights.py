"""The log integral from the importance weights that a run with a surrogate has recorded."""

import numpy as np
import xarray as xr

from custom_steps.toolkit import LOG_WEIGHT_ERROR_ATTRIBUTE, LOG_WEIGHT_STATISTIC, Target

from .averages import Estimate, check_tail, estimate_log_mean
from .given_draws import MIN_ESS, list_recorded_warnings

_MAX_PARETO_K = 0.7
_MAX_HARMLESS_SHARE = 0.01  # Of the total weight. Below it, the largest weights matter little.


def estimate_from_recorded_weights(
    idata: xr.DataTree, target: Target, points: np.ndarray
) -> Estimate | None:
    """Average the candidates' weights, or return None unless they are of `target` and its draws.

    The candidates are independent draws of a known density, so this is importance sampling. The
    model is evaluated at three of `points`, which have shape (chains, draws, size).
    """
    statistics = idata["sample_stats"].to_dataset() if "sample_stats" in idata.children else None
    if statistics is None or not {LOG_WEIGHT_STATISTIC, "lp"} <= set(statistics):
        return None
    statistics = statistics.reindex({dim: idata["posterior"][dim] for dim in ("chain", "draw")})
    log_weights, log_densities = (
        statistics[name].transpose("chain", "draw").to_numpy().ravel()
        for name in (LOG_WEIGHT_STATISTIC, "lp")
    )
    error = statistics.attrs.get(LOG_WEIGHT_ERROR_ATTRIBUTE)
    if error is None or np.isnan(log_weights).any():
        return None
    rows = np.linspace(0, len(log_weights) - 1, 3).astype(int)
    actual = target.log_density(points.reshape(len(log_weights), -1)[rows])
    if not np.allclose(actual, log_densities[rows], rtol=1e-9, atol=1e-4):
        return None
    estimate, warnings = estimate_log_mean(log_weights), list_recorded_warnings(idata)
    shares = np.exp(log_weights - estimate.value) / len(log_weights)
    if (ess := 1 / (shares @ shares)) < MIN_ESS:
        warnings.append(f"the importance weights have an ESS of {ess:.0f}; sample for longer")
    elif shares.max() > _MAX_HARMLESS_SHARE:
        warnings += check_tail(log_weights, "importance weights", _MAX_PARETO_K)
    if nan_count := statistics.attrs.get("nan_densities"):
        warnings.append(f"the log density was NaN at {nan_count:,} points, which count as zero")
    return (estimate + Estimate(0.0, float(error))).with_warnings(*warnings)
