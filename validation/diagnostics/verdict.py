"""One verdict on a run, from effective sample sizes, R-hat, Geweke's test and the sampler."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from custom_steps.toolkit import (
    FALSE_ALARM_RATE,
    MixingSummary,
    compute_autocovariance,
    compute_ess_and_rhat,
    compute_mean_ess,
    get_sampler_warnings,
    get_statistic,
)
from validation.diagnostics import draws
from validation.diagnostics.draws import Names, Quantity, format_labels
from validation.diagnostics.motion import classify_constants
from validation.diagnostics.stationarity import compute_geweke_z
from validation.results import Result, Verdict

NEGLIGIBLE_AUTOCORRELATION = 0.05
COLUMNS = ["mean", "sd", "mcse_mean", "ess_bulk", "ess_tail", "r_hat", "geweke_z", "lag"]


@dataclass(frozen=True, repr=False, eq=False)
class Convergence(Result):
    """What `convergence` found.

    Attributes
    ----------
    verdict
        ``"fail"`` on evidence that the chains did not converge, ``"inconclusive"`` where the run
        cannot show that they did, and otherwise ``"pass"``.
    reason
        The grounds for the verdict, in words.
    table
        For each scalar: ``mean``, ``sd``, ``mcse_mean``, ``ess_bulk``, ``ess_tail``, ``r_hat``,
        ``geweke_z`` (of the chain where it is largest in size) and ``lag`` (the first whose
        autocorrelation is under 0.05).
    acceptance_rate
        None if the sampler did not record it.
    burn_in
        The draws to discard from each chain's start for Geweke's test to pass. None if half the
        run is not enough, or if no chain can be tested.
    """

    verdict: Verdict
    reason: str
    table: pd.DataFrame
    acceptance_rate: float | None
    burn_in: int | None

    def headline(self) -> str:
        rate = self.acceptance_rate
        acceptance = "" if rate is None else f" Acceptance rate: {100 * rate:.3g}%."
        return f"Convergence: {self.verdict}. {self.reason}{acceptance}"

    def details(self) -> pd.DataFrame:
        return self.table.round({"ess_bulk": 0, "ess_tail": 0, "r_hat": 3, "geweke_z": 2})


def convergence(
    idata: Any, var_names: Names = None, *, model: Any = None, min_ess: float = 400
) -> Convergence:
    """Judge whether a run converged.

    The limits on R-hat and on Geweke's z grow with the number of quantities and chains, so that
    a large model is not failed by chance.

    Parameters
    ----------
    idata
        Any ArviZ result.
    var_names
        The variables to judge; all by default.
    model
        The PyMC model, which distinguishes a constant Deterministic from a stuck variable.
    min_ess
        The bulk and tail effective sample size that every quantity needs.
    """
    dataset = draws.get_posterior(idata, var_names)
    scalars = draws.split_quantities(dataset)
    chains = dataset.sizes["chain"]
    z = np.array([[compute_geweke_z(chain)[0] for chain in scalar.values] for scalar in scalars])
    table = pd.DataFrame(
        map(_compute_statistics, scalars, z, strict=True),
        [scalar.label for scalar in scalars],
        COLUMNS,
        dtype=float,
    )
    stuck, fixed, ambiguous = classify_constants(idata, dataset, scalars, model)
    moving = ~(stuck | fixed | ambiguous)
    ess, r_hat = np.minimum(table["ess_bulk"], table["ess_tail"]), table["r_hat"].max()
    mixing = MixingSummary(
        table.index[moving],
        ess[moving].to_numpy(),
        table["r_hat"][moving].to_numpy(),
        chains,
        min_ess,
    )
    high_rhat, slow = np.zeros((2, len(table)), bool)
    high_rhat[moving], slow[moving] = mixing.high_rhat, mixing.low_ess
    drifting = (np.abs(z) > compute_geweke_limit(z)).any(axis=1)
    burn_in = _estimate_burn_in(
        [s for s, drifts in zip(scalars, drifting, strict=True) if drifts], z
    )
    advice = draws.get_mixing_advice(idata)

    def format_finding(where: Any, text: str) -> list[str]:
        return [text.format(format_labels(table.index[where]))] if where.any() else []

    faults = [
        *format_finding(
            np.array([not s.finite for s in scalars]), "There are NaN or infinite draws of {}."
        ),
        *format_finding(stuck, "A chain is stuck: it never moved in {}."),
        *format_finding(
            high_rhat,
            f"The chains, or their halves, disagree on {{}} (R-hat up to {r_hat:#.4g}).",
        ),
        *format_finding(
            drifting,
            "Geweke's test finds a drift in {}: "
            + (f"discard the first {burn_in:,} draws." if burn_in else "tune and run for longer."),
        ),
    ]
    warnings = [
        *format_finding(
            ambiguous,
            "Every draw of {} is the same. If that is by construction and not a stuck sampler, "
            "pass model= or leave it out of var_names.",
        ),
        *format_finding(
            slow,
            f"Too few effective draws of {{}}: {mixing.min_ess:,.0f}, "
            f"where {min_ess:,.0f} are needed. {advice}",
        ),
        *get_sampler_warnings(idata),
    ]
    findings = faults + warnings or [
        f"R-hat is at most {r_hat:.3f} and every quantity has at least "
        f"{ess.min():,.0f} effective draws."
    ]
    findings += format_finding(fixed, "Left out as constant: {}.")
    if chains == 1:
        findings.append("A single chain cannot reveal a mode that it never found.")
    if (undefined := get_statistic(idata, "nan_density")) is not None and (
        count := undefined.sum()
    ):
        findings.append(f"The density was NaN at {count:,.0f} candidates, which were rejected.")
    verdict: Verdict = "fail" if faults else "inconclusive" if warnings else "pass"
    return Convergence(
        verdict, " ".join(findings), table, draws.compute_acceptance_rate(idata), burn_in
    )


def compute_geweke_limit(z: np.ndarray, level: float = FALSE_ALARM_RATE) -> float:
    """Return the size that none of these scores should exceed, by Bonferroni's bound."""
    return -special.ndtri(level / 2 / max(1, np.isfinite(z).sum()))


def _compute_statistics(scalar: Quantity, z: np.ndarray) -> list[float]:
    values = scalar.values
    if not scalar.finite:
        return [np.nan] * len(COLUMNS)
    if scalar.constant or values.shape[1] < 4:
        return [values.mean(), values.std(), *[np.nan] * (len(COLUMNS) - 2)]
    sd = values.std(ddof=1)
    covariances = compute_autocovariance(values / sd)
    lags = np.flatnonzero(covariances < NEGLIGIBLE_AUTOCORRELATION * covariances[0])
    return [
        values.mean(),
        sd,
        sd / np.sqrt(compute_mean_ess(values)),
        *np.ravel(compute_ess_and_rhat(values[..., None])),
        z[np.nan_to_num(np.abs(z), nan=-1).argmax()],
        lags[0] if len(lags) else np.nan,
    ]


def _estimate_burn_in(drifting: list[Quantity], z: np.ndarray) -> int | None:
    if not drifting:
        return 0 if np.isfinite(z).any() else None
    length = drifting[0].values.shape[1]
    for start in length * np.arange(1, 11) // 20:
        rest = np.array(
            [compute_geweke_z(c[start:])[0] for scalar in drifting for c in scalar.values]
        )
        # A stricter level than the verdict's, so that little of the transient is left.
        if np.isfinite(rest).any() and np.nanmax(np.abs(rest)) < compute_geweke_limit(rest, 0.05):
            return int(start)
    return None
