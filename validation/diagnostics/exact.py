"""Compare draws with an exact distribution, within their Monte Carlo error."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from custom_steps.toolkit import compute_mean_ess, get_sampler_warnings
from validation.diagnostics import draws
from validation.diagnostics.draws import Quantity, format_labels
from validation.results import Result, Verdict

FALSE_ALARM_RATE = 0.002
PROBABILITIES = (0.025, 0.25, 0.5, 0.75, 0.975)


@dataclass(frozen=True, repr=False, eq=False)
class ExactComparison(Result):
    """What `compare_to_exact` found.

    Attributes
    ----------
    verdict
        ``"pass"``, ``"fail"``, or ``"inconclusive"`` if the ESS is too low.
    reason
        The grounds for the verdict, in words.
    table
        Indexed by ``quantity`` and ``statistic`` (``"mean"``, ``"sd"``, ``"2.5%"``, ...), with the
        columns ``sampled``, ``exact``, ``mcse``, ``z`` and ``ess``.
    """

    verdict: Verdict
    reason: str
    table: pd.DataFrame

    def headline(self) -> str:
        return f"Against the exact answer: {self.verdict}. {self.reason}"

    def details(self) -> pd.DataFrame:
        return self.table.round({"z": 2, "ess": 0})


def compare_to_exact(
    idata: Any, exact: Mapping[str, Any], *, min_ess: float = 200
) -> ExactComparison:
    """Test the draws' mean, sd and five quantiles against exact distributions.

    Each is tested as an expectation (a quantile through the fraction of draws up to the exact one),
    at a level that allows for the number of tests. The mean is not tested where the exact
    variance is infinite, nor the sd where the fourth moment is.

    Parameters
    ----------
    idata
        Any ArviZ result.
    exact
        Maps a variable, or one element such as ``"beta[age]"``, to a frozen SciPy distribution,
        continuous or discrete. For an array, give one distribution for all its elements, a
        sequence of them, or one with arrays as parameters.
    min_ess
        The effective sample size under which a quantity can neither pass nor fail.
    """
    pairs = pair_with_exact(draws.get_posterior(idata), exact)
    if not pairs:
        raise ValueError("exact is empty: give at least one {name: distribution}")
    # Missing moments and chains that never moved give NaN, which the verdict allows for.
    with np.errstate(all="ignore"):
        tables = [
            _compare_statistics(scalar, distribution) for scalar, distribution in pairs.items()
        ]
    table = pd.concat(
        tables,
        keys=[scalar.label for scalar in pairs],
        names=["quantity", "statistic"],
    )
    mixed = table["ess"] >= min_ess
    # Student's t, because an effective sample size is itself estimated, from few independent parts.
    limit = -special.stdtrit(
        table["ess"].clip(min_ess).to_numpy() / 5, FALSE_ALARM_RATE / 2 / len(table)
    )
    wrong = table[mixed & (table["z"].abs() > limit)]
    impossible = [
        scalar.label
        for scalar, distribution in pairs.items()
        if not scalar.finite or (scalar.values != scalar.values.clip(*distribution.support())).any()
    ]
    if len(wrong):
        worst = wrong.iloc[wrong["z"].abs().argmax()]
        label, statistic = wrong.index[wrong["z"].abs().argmax()]
        reason = (
            f"The draws of {format_labels(wrong.index.unique('quantity'))} differ from it. The "
            f"{statistic.replace('%', '% quantile')} of {label} is {worst['sampled']:.6g}, not "
            f"{worst['exact']:.6g}: {abs(worst['z']):.3g} Monte Carlo errors away."
        )
        return ExactComparison("fail", reason, table)
    if impossible:
        reason = f"Some draws of {format_labels(impossible)} are NaN or lie outside its support."
        return ExactComparison("fail", reason, table)
    warnings = get_sampler_warnings(idata)
    if not mixed.all():
        slow = format_labels(table[~mixed].index.unique("quantity"))
        warnings.append(
            f"Too few effective draws to test {slow}: {table['ess'].min():,.0f}, where "
            f"{min_ess:,.0f} are needed. " + draws.get_mixing_advice(idata)
        )
    if warnings:
        return ExactComparison("inconclusive", " ".join(warnings), table)
    reason = (
        f"All {table['z'].count()} statistics agree within Monte Carlo error (largest |z| "
        f"{table['z'].abs().max():.1f}, from at least {table['ess'].min():,.0f} effective draws)."
    )
    return ExactComparison("pass", reason, table)


def pair_with_exact(dataset: xr.Dataset, exact: Mapping[str, Any]) -> dict[Quantity, Any]:
    """Map each scalar that `exact` covers to its marginal distribution."""
    scalars = draws.split_quantities(dataset)
    pairs: dict[Quantity, Any] = {}
    for name, given in exact.items():
        chosen = draws.select_quantities(scalars, name)
        marginals = _split_marginals(name, given)
        shape = dataset[name].shape[2:] if name in dataset else ()
        try:
            spread = np.broadcast_to(marginals, (1, *shape)).ravel()
        except ValueError:
            raise ValueError(
                f"{name} has shape {shape}, but its exact distributions have {marginals.shape}"
            ) from None
        pairs.update(zip(chosen, spread, strict=True))
    return pairs


def _split_marginals(name: str, given: Any) -> np.ndarray:
    if isinstance(given, list | tuple | np.ndarray):
        return np.array([_split_marginals(name, part).tolist() for part in given])
    if not hasattr(given, "dist") or np.isnan(given.support()).any():
        raise ValueError(
            f"The exact answer for {name} must be a frozen univariate SciPy distribution with "
            f"valid parameters, such as scipy.stats.norm(0, 1), or a list of them; not {given!r}"
        )
    if np.ndim(given.support()[0]) == 0:
        return np.array(given)
    return np.vectorize(given.dist, otypes=[object])(*given.args, **given.kwds)


def _compare_statistics(scalar: Quantity, distribution: Any) -> pd.DataFrame:
    values = scalar.values
    mean, variance, kurtosis = map(float, distribution.stats("mvk"))
    sd, points = np.sqrt(variance), distribution.ppf(PROBABILITIES)
    probabilities = distribution.cdf(points)
    # Each statistic as a function of the draws whose exact mean is 0, with its exact sd.
    tests = [
        ((values - mean) / sd, 1 if np.isfinite(sd) else np.nan),
        (((values - mean) / sd) ** 2 - 1, np.sqrt(kurtosis + 2)),
        *(
            ((values <= x) - p, np.sqrt(p * (1 - p)))
            for x, p in zip(points, probabilities, strict=True)
        ),
    ]
    offset, spread, sizes = np.full((3, len(tests)), np.nan)
    for index, (deviation, exact_sd) in enumerate(tests):
        if np.isfinite(exact_sd):
            # Either sd alone is too small for draws with too few, or too many, rare values.
            offset[index], spread[index] = deviation.mean(), max(exact_sd, deviation.std())
            sizes[index] = compute_mean_ess(deviation)
    # A tail hardly visited cannot show how slowly it mixes, so the minimum ESS serves for all.
    ess = 0.0 if scalar.constant or np.isnan(sizes).all() else np.nanmin(sizes)
    error = spread / np.sqrt(ess)
    low, high = distribution.ppf(np.clip(PROBABILITIES + np.outer([-1, 1], error[2:]), 0, 1))
    quantiles = np.quantile(values, PROBABILITIES, method="inverted_cdf")
    columns = {
        "sampled": [values.mean(), values.std(), *quantiles],
        "exact": [mean, sd, *points],
        "mcse": [error[0] * sd, error[1] * sd / 2, *(high - low) / 2],
        # Too many draws below the exact quantile mean that the sampled one is too low.
        "z": offset / error * [1, 1, *[-1] * len(points)],
        "ess": ess,
    }
    return pd.DataFrame(columns, ["mean", "sd", *(f"{100 * p:g}%" for p in PROBABILITIES)])
