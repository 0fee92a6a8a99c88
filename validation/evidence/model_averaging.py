"""Inclusion Bayes factors and estimates averaged over models.

References
----------
Hoeting, Madigan, Raftery and Volinsky (1999), Bayesian model averaging: a tutorial.
Hinne, Gronau, van den Bergh and Wagenmakers (2020), A conceptual introduction to Bayesian model
averaging.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from custom_steps.toolkit import compute_mean_ess
from validation.diagnostics import draws

MIN_ESS = 100
INTERVAL = 0.025, 0.975
_NEGLIGIBLE_PROBABILITY = 1e-3


def compute_inclusion(table: pd.DataFrame, terms: Mapping[str, Collection[str]]) -> pd.DataFrame:
    """Return the inclusion Bayes factor of each term that some but not all models have.

    `table` is that of an `EvidenceComparison`.
    """
    _require_all_models("terms", terms, table)
    if any(isinstance(model_terms, str) for model_terms in terms.values()):
        raise TypeError('terms must map each model to a list of terms, such as ["age", "sex"].')
    prior, mcse = table["prior"].to_numpy(), table["mcse"].to_numpy()
    log_posterior = table["log_bayes_factor"].to_numpy() + np.log(prior)
    rows = {}
    for term in dict.fromkeys(term for model_terms in terms.values() for term in model_terms):
        included = np.array([term in terms[name] for name in table.index])
        if included.all():
            continue
        log_odds = logsumexp(log_posterior[included]) - logsumexp(log_posterior[~included])
        log_factor = log_odds - np.log(prior[included].sum() / prior[~included].sum())
        # By the delta method, each evidence's error counts by its weight within its own side.
        errors = [softmax(log_posterior[side]) * mcse[side] for side in (included, ~included)]
        with np.errstate(over="ignore"):
            rows[term] = (
                prior[included].sum(),
                table["probability"].to_numpy()[included].sum(),
                log_factor,
                np.linalg.norm(np.concatenate(errors)),
                np.exp(log_factor),
                table["reliable"].all(),
            )
    columns = ["prior", "probability", "log_bayes_factor", "mcse", "bayes_factor", "reliable"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns)


def average_estimates(
    table: pd.DataFrame, idatas: Mapping[str, Any], var_names: str | Sequence[str] | None
) -> pd.DataFrame:
    """Summarise each element of `var_names` under the mixture of the models' posteriors.

    An element that a model lacks is zero in that model, as an omitted coefficient is.
    """
    _require_all_models("idatas", idatas, table)
    names = [var_names] if isinstance(var_names, str) else list(var_names or ())
    if not names:
        raise ValueError('With idatas, pass the variables to average, as in var_names=["beta"].')
    values: dict[str, dict[str, np.ndarray]] = {}
    missing = set(names)
    for model_name, idata in idatas.items():
        posterior = draws.get_posterior(idata)
        present = [name for name in names if name in posterior.data_vars]
        missing.difference_update(present)
        for quantity in draws.split_quantities(posterior[present]):
            values.setdefault(quantity.label, {})[model_name] = quantity.values
    if missing:
        raise ValueError(f"var_names has {sorted(missing)}, of which no model has draws.")
    rows = {label: _summarise_mixture(table, by_model) for label, by_model in values.items()}
    columns = ["mean", "sd", "lower", "upper", "mcse", "probability", "reliable"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns)


def _summarise_mixture(table: pd.DataFrame, values: Mapping[str, np.ndarray]) -> tuple[Any, ...]:
    probabilities = table["probability"].to_numpy()
    probability = probabilities[table.index.isin(list(values))].sum()
    if not np.isfinite(probabilities).all():
        return (*[np.nan] * 6, False)
    samples = [values.get(name, np.zeros((1, 1))) for name in table.index]
    means = np.array([sample.mean() for sample in samples])
    variances = np.array([sample.var() for sample in samples])
    ess = np.array([compute_mean_ess(sample) if np.ptp(sample) else np.inf for sample in samples])
    mean = probabilities @ means
    sd = np.sqrt(probabilities @ (variances + (means - mean) ** 2))
    # The errors of the means within models, and by the delta method those of the evidences.
    errors = np.sqrt(variances / ess + ((means - mean) * table["mcse"].to_numpy()) ** 2)
    sizes = [sample.size for sample in samples]
    lower, upper = np.quantile(
        np.concatenate(samples, axis=None),
        INTERVAL,
        weights=np.repeat(probabilities / sizes, sizes),
        method="inverted_cdf",
    )
    reliable = table["reliable"].all() and all(
        ess[probabilities > _NEGLIGIBLE_PROBABILITY] >= MIN_ESS
    )
    return mean, sd, lower, upper, np.linalg.norm(probabilities * errors), probability, reliable


def _require_all_models(argument: str, mapping: object, table: pd.DataFrame) -> None:
    if not isinstance(mapping, Mapping) or set(mapping) != set(table.index):
        raise ValueError(f"{argument} must have one entry for each of {list(table.index)}.")
