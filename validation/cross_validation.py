"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (PSIS-LOO)."""

import warnings
from collections.abc import Iterable, Mapping

import arviz_base
import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.utils import ELPDDataLOO

from ppl_models.linear_predictor import thin_posterior
from validation.regression import iterate_log_likelihood

LOO_DRAWS = 4000
MAX_ROWS = 50_000
MAX_TRIALS = 5_000_000
LIMIT_REASON = f"the table has more than {MAX_ROWS:,} rows or {MAX_TRIALS:,} trials"
# Importance weights within this factor of their mean are bounded, and need no smoothing.
MAX_UNSMOOTHED_WEIGHT = 5


def compute_loo(idata: xr.DataTree) -> ELPDDataLOO:
    """Score each trial of a regression, as in the table with counts and weights written out."""
    posterior = thin_posterior(idata, LOO_DRAWS)
    return compute_blockwise_loo(iterate_log_likelihood(idata, posterior), posterior.sizes["chain"])


def compute_blockwise_loo(
    blocks: Iterable[tuple[np.ndarray, np.ndarray]], chain_count: int
) -> ELPDDataLOO:
    """Compute PSIS-LOO in blocks, so that no matrix of all draws by all observations is held.

    Each block has log likelihoods, observations by draws, and how often each observation occurs.
    ArviZ smooths the uneven weights. The Pareto k of the other observations is NaN.

    References
    ----------
    Vehtari, Gelman and Gabry (2017), Statistics and Computing 27, 1413-1432.
    """
    scores, all_repeats = [], []
    for pointwise, repeats in blocks:
        minimum, maximum = pointwise.min(axis=1), pointwise.max(axis=1)
        mean_weight = np.exp(minimum[:, None] - pointwise).mean(axis=1)
        fitted = maximum + np.log(np.exp(pointwise - maximum[:, None]).mean(axis=1))
        elpd, pareto_k = minimum - np.log(mean_weight), np.full(len(pointwise), np.nan)
        if (is_uneven := mean_weight * MAX_UNSMOOTHED_WEIGHT < 1).any():
            values = pointwise[is_uneven].T.reshape(chain_count, -1, is_uneven.sum())
            groups = {"log_likelihood": {"y": values}}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Estimated shape parameter of Pareto")
                # ArviZ suspects a summed likelihood if it is passed one observation.
                warnings.filterwarnings("ignore", "The point-wise LOO is the same")
                smoothed = arviz_stats.loo(arviz_base.from_dict(groups), pointwise=True, reff=1.0)
            elpd[is_uneven], pareto_k[is_uneven] = smoothed.elpd_i, smoothed.pareto_k
        scores.append([elpd, pareto_k, fitted])
        all_repeats.append(repeats)
    elpd, pareto_k, fitted = np.repeat(np.hstack(scores), np.concatenate(all_repeats), axis=1)
    draw_count = pointwise.shape[1]
    good_k = min(1 - 1 / np.log10(draw_count), 0.7)
    return ELPDDataLOO(
        elpd=elpd.sum(),
        se=np.sqrt(len(elpd) * elpd.var(ddof=1)) if len(elpd) > 1 else np.nan,
        p=fitted.sum() - elpd.sum(),
        n_samples=draw_count,
        n_data_points=len(elpd),
        scale="log",
        warning=bool((pareto_k > good_k).any()),
        good_k=good_k,
        elpd_i=xr.DataArray(elpd, dims="trial"),
        pareto_k=xr.DataArray(pareto_k, dims="trial"),
    )


def is_within_limits(trials: np.ndarray) -> bool:
    """Return whether LOO is computed for rows with these numbers of `trials`."""
    return len(trials) <= MAX_ROWS and trials.sum() <= MAX_TRIALS


def compare_loo(scores: Mapping[str, ELPDDataLOO]) -> pd.DataFrame:
    """Rank the `scores` with ArviZ's ``compare``, and count the trials with a high Pareto k."""
    table = arviz_stats.compare(dict(scores), method="pseudo-BMA", round_to="none")
    high_k_counts = {
        name: int((score.pareto_k > score.good_k).sum()) for name, score in scores.items()
    }
    table = table[["elpd", "se", "p", "elpd_diff", "dse"]].assign(doubtful_rows=high_k_counts)
    return table.rename(columns={"p": "p_loo", "elpd_diff": "difference", "dse": "difference_se"})
