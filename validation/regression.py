"""Summaries of a regression from a formula, which need only its result."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_models import layout
from ppl_models.families import LOGISTIC
from ppl_models.linear_predictor import (
    get_auxiliary_draws,
    get_group_effects,
    iterate_linear_predictor,
    thin_posterior,
)
from validation.precision import format_columns

HEADINGS = {
    "lower": "2.5%",
    "upper": "97.5%",
    "odds_ratio": "odds ratio",
    "odds_ratio_lower": "2.5%",
    "odds_ratio_upper": "97.5%",
    "rate_ratio": "rate ratio",
    "rate_ratio_lower": "2.5%",
    "rate_ratio_upper": "97.5%",
}
# Enough for the mean and interval of a rate in a picture.
RATE_DRAWS = 400
RATE_ROWS = 20_000
RATE_BINS = 10


def is_regression(idata: Any) -> bool:
    """Return whether a result is that of a model from `ppl_models.regression_formula`."""
    required = {"constant_data": "prior_width", "observed_data": "y"}
    if not isinstance(idata, xr.DataTree) or not {"posterior", *required} <= set(idata.children):
        return False
    main = "beta" if "X" in idata["constant_data"] else layout.SD[0]
    return main in idata["posterior"] and all(name in idata[g] for g, name in required.items())


def has_likelihood_variables(idata: xr.DataTree) -> bool:
    """Return whether a regression's result kept every variable that its likelihood needs."""
    posterior, effects = idata["posterior"], get_group_effects(idata["posterior"])
    grouped = any(
        str(name).endswith(layout.get_index_name("")) for name in idata["constant_data"].data_vars
    )
    required = filter(None, [*effects, layout.get_family(idata).auxiliary])
    return grouped == bool(effects) and all(name in posterior for name in required)


def get_parameters(idata: xr.DataTree) -> list[str]:
    """List the variables in original units: coefficients, sds, correlations and effects."""
    posterior = idata["posterior"]
    names = ["beta", layout.get_family(idata).auxiliary, layout.SD[0], layout.CORRELATION[0]]
    return [name for name in [*names, *get_group_effects(posterior)] if name and name in posterior]


def summarize_intervals(draws: Any) -> pd.DataFrame:
    """Return the mean, sd and central 95% interval of each element of a vector."""
    values = draws.transpose("chain", "draw", ...)
    labels, values = values[values.dims[2]].values, values.values.reshape(-1, values.shape[2])
    lower, upper = np.quantile(values, [0.025, 0.975], axis=0)
    columns = {"mean": values.mean(0), "sd": values.std(0, ddof=1), "lower": lower, "upper": upper}
    return pd.DataFrame(columns, labels)


def summarize_coefficients(idata: xr.DataTree) -> pd.DataFrame:
    """Return each coefficient's mean, sd and central 95% interval, and its odds or rate ratio.

    The ratio is the posterior median, which unlike the mean commutes with ``exp``.
    """
    if "beta" not in idata["posterior"]:
        return pd.DataFrame()
    beta = idata["posterior"]["beta"]
    table = summarize_intervals(beta)
    if ratio := layout.get_family(idata).ratio:
        with np.errstate(over="ignore"):
            table[ratio] = np.exp(beta.median(["chain", "draw"]).to_numpy())
            table[[f"{ratio}_lower", f"{ratio}_upper"]] = np.exp(table[["lower", "upper"]])
    return table


def summarize_auxiliary(idata: xr.DataTree) -> pd.DataFrame:
    """Return the median and central 95% interval of ``sigma`` or ``alpha``; else an empty table.

    Under its default prior, ``alpha`` has no posterior mean.
    """
    name = layout.get_family(idata).auxiliary
    if not name or name not in idata["posterior"]:
        return pd.DataFrame()
    quantiles = np.quantile(idata["posterior"][name], [0.5, 0.025, 0.975])
    return pd.DataFrame([quantiles], [name], ["median", "lower", "upper"])


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Write one of these tables as text, under the headings that people read."""
    ratios = table.filter(like="_ratio")
    parts = [format_columns(table.drop(columns=ratios.columns))]
    if len(ratios.columns):
        # exp(Intercept) can be far smaller than any ratio, and does not set their precision.
        spread = ratios.iloc[:, 0] * table["sd"].clip(upper=1)
        parts.append(
            format_columns(ratios, spread.mask((table.index == "Intercept") & (len(table) > 1)))
        )
    return pd.concat(parts, axis=1).rename(columns=HEADINGS)


def summarize_group_parameters(idata: xr.DataTree) -> dict[str, pd.DataFrame]:
    """Return the interval tables of the groups' ``sd`` and ``correlation``, where there are any."""
    posterior, names = (
        idata["posterior"],
        {"sd": layout.SD[0], "correlation": layout.CORRELATION[0]},
    )
    return {
        kind: summarize_intervals(posterior[name])
        for kind, name in names.items()
        if name in posterior
    }


def summarize_groups(idata: xr.DataTree) -> pd.DataFrame:
    """Join the `summarize_group_parameters` under labels such as ``sd(1|site)``."""
    tables = summarize_group_parameters(idata).items()
    return pd.concat(table.rename(index=f"{kind}({{}})".format) for kind, table in tables)


def summarize_effects(idata: xr.DataTree) -> dict[str, pd.DataFrame]:
    """Return the interval table of each effect, such as ``1|site``, with a row for each group."""
    posterior = idata["posterior"]
    return {
        name: summarize_intervals(posterior[name])
        for name in get_group_effects(posterior)
        if name in posterior
    }


def compute_binned_rates(idata: xr.DataTree) -> pd.DataFrame:
    """Return ``predicted`` and ``observed`` means in bins of rows with similar predictions.

    ``lower`` and ``upper`` bound the central 95% of the means that the model expects to observe.
    A long table is represented by a random part of its rows.
    """
    rng, data = np.random.default_rng(0), sample_row_data(idata)
    posterior, trials = thin_posterior(idata, RATE_DRAWS), data["trials"]
    family = layout.get_family(idata)
    auxiliary = get_auxiliary_draws(posterior, family)

    def predict_mean(draws: xr.Dataset) -> np.ndarray:
        blocks = iterate_linear_predictor(draws, data)
        return np.concatenate([family.compute_mean(eta).mean(axis=1) for _, eta in blocks])

    mean = predict_mean(posterior)
    # A small group's effect follows its outcomes, so binning by it would fake a misfit.
    common = (
        predict_mean(posterior.drop_vars(layout.SD[0])) if get_group_effects(posterior) else mean
    )
    # Bins hold about equal numbers of trials, and rows that are alike share one.
    _, rank = np.unique((common / (np.abs(common).max() or 1)).round(12), return_inverse=True)
    weight = np.bincount(rank, trials)
    bins = ((weight.cumsum() - weight / 2) / weight.sum() * RATE_BINS).astype(int)
    member = np.eye(RATE_BINS)[bins[rank] if len(weight) > RATE_BINS else rank].T
    member = member[member.any(axis=1)]
    replicated: Any = sum(
        member[:, rows] @ family.simulate(rng, eta, auxiliary, trials[rows, None])
        for rows, eta in iterate_linear_predictor(posterior, data)
    )
    lower, upper = np.quantile(replicated, [0.025, 0.975], axis=1)
    counts = {"predicted": member @ (mean * trials), "observed": member @ data["y"]}
    return pd.DataFrame(counts | {"lower": lower, "upper": upper}).div(member @ trials, axis=0)


def replicate_outcomes(
    idata: xr.DataTree, max_draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return observed outcomes, and posterior predictive draws of them, shaped draws by rows."""
    data, family = sample_row_data(idata), layout.get_family(idata)
    posterior = thin_posterior(idata, max_draws)
    auxiliary = get_auxiliary_draws(posterior, family)
    blocks = [
        family.simulate(rng, eta, auxiliary, data["trials"][rows, None])
        for rows, eta in iterate_linear_predictor(posterior, data)
    ]
    return data["y"], np.vstack(blocks).T


def iterate_log_likelihood(
    idata: xr.DataTree, posterior: xr.Dataset
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of trials' log likelihoods, trials by draws, and how often each trial occurs.

    A row of the logistic family yields one success and one failure, where it has them.
    """
    data, family = get_row_data(idata), layout.get_family(idata)
    auxiliary = get_auxiliary_draws(posterior, family)
    for rows, eta in iterate_linear_predictor(posterior, data):
        y, repeats = data["y"][rows], data["trials"][rows]
        if family == LOGISTIC:
            counts = np.column_stack([y, repeats - y]).astype(np.int64)
            row, is_failure = np.nonzero(counts)
            y, eta, repeats = 1 - is_failure, eta[row], counts[row, is_failure]
        yield family.compute_log_density(y[:, None], eta, auxiliary), repeats


def sample_row_data(idata: xr.DataTree) -> dict[str, np.ndarray]:
    """Return `get_row_data`, for a random subset of the rows of a long table."""
    data = get_row_data(idata)
    if len(data["y"]) <= RATE_ROWS:
        return data
    chosen = np.random.default_rng(0).choice(len(data["y"]), RATE_ROWS, replace=False)
    return {name: values[chosen] for name, values in data.items()}


def get_row_data(idata: xr.DataTree) -> dict[str, np.ndarray]:
    """Return the data that the result records for each row, with rows on the first axis."""
    y = idata["observed_data"]["y"].to_numpy()
    arrays = idata["constant_data"].data_vars
    data = {
        str(name): arrays[name].transpose(f"{name}_dim_0", ..., missing_dims="ignore").to_numpy()
        for name in arrays
        if name not in ("prior_width", layout.FAMILY[0])
    }
    return {"trials": np.ones(len(y), np.int64)} | data | {"y": y}
