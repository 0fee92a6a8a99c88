"""Bayes factors and posterior model probabilities."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from validation.results import Result

from .averages import Estimate
from .estimate import Evidence, format_reliability, format_with_error
from .model_averaging import average_estimates, compute_inclusion


@dataclass(frozen=True, repr=False, eq=False)
class BayesFactor(Result):
    """The Bayes factor of a first model or hypothesis over a second.

    Attributes
    ----------
    estimate : float
        The natural log of the Bayes factor; positive favours the first.
    mcse : float
        Its Monte Carlo standard error.
    reliable : bool
        Whether every estimate in it passed its checks.
    reason : str
    names : tuple of str, or None
        The names of the first and the second.
    """

    estimate: float
    mcse: float
    reliable: bool
    reason: str
    names: tuple[str, str] | None = None

    @classmethod
    def from_estimate(cls, estimate: Estimate, names: tuple[str, str]) -> BayesFactor:
        reason = "; ".join(dict.fromkeys(estimate.warnings)) or "every estimate passed its checks"
        return cls(estimate.value, estimate.error, not estimate.warnings, reason, names)

    @property
    def factor(self) -> float:
        """The Bayes factor itself; inf when it overflows."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.estimate))

    def headline(self) -> str:
        magnitude = abs(self.estimate)
        favoured = 0 if self.estimate > 0 else 1
        label, subject = ("the first", "the second")[favoured], ""
        if self.names:
            label, subject = repr(self.names[favoured]), " of {!r} over {!r}:".format(*self.names)
        finding = f"The data favour {label} by {format_odds(magnitude)} to 1"
        if magnitude <= 2 * self.mcse:
            finding = "Within its error, the data favour neither"
        return (
            f"Log Bayes factor{subject} {format_with_error(self.estimate, self.mcse)}. {finding}.\n"
            f"{format_reliability(self.reliable, self.reason)}"
        )


@dataclass(frozen=True, repr=False, eq=False)
class EvidenceComparison(Result):
    """Models ranked by posterior probability.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each model, the most probable first: ``log_evidence`` and its ``mcse``,
        ``log_bayes_factor`` over the first row, ``prior`` probability, posterior ``probability``
        and its ``probability_mcse``, and ``reliable``.
    reliable : bool
        Whether every evidence is: each probability depends on them all.
    reason : str
    inclusion : pandas.DataFrame or None
        With ``terms``, a row for each term that some but not all models have: its ``prior`` and
        posterior ``probability`` of inclusion, ``log_bayes_factor``, its ``mcse``,
        ``bayes_factor`` and ``reliable``.
    averaged : pandas.DataFrame or None
        With ``idatas``, a row for each element of ``var_names``: its model-averaged ``mean``,
        ``sd``, the ``lower`` and ``upper`` ends of its central 95% interval, the mean's ``mcse``,
        the ``probability`` of the models that have it, and ``reliable``.
    """

    table: pd.DataFrame
    reliable: bool
    reason: str
    inclusion: pd.DataFrame | None = None
    averaged: pd.DataFrame | None = None

    def headline(self) -> str:
        probabilities = self.table["probability"]
        return (
            f"{probabilities.index[0]!r} is the most probable of {len(probabilities)} models, "
            f"with probability {probabilities.iloc[0]:.3f}.\n"
            f"{format_reliability(self.reliable, self.reason)}"
        )

    def details(self) -> pd.DataFrame:
        return self.table

    def get_sections(self) -> dict[str, pd.DataFrame]:
        sections = {"Inclusion of terms": self.inclusion, "Model-averaged estimates": self.averaged}
        return {
            title: table for title, table in sections.items() if table is not None and len(table)
        }


def format_odds(log_odds: float) -> str:
    """Format exp(`log_odds`) to four digits, or as a power of ten where it would overflow."""
    return (
        f"{np.exp(log_odds):.4g}" if not abs(log_odds) >= 700 else f"10^{log_odds / np.log(10):.0f}"
    )


def bayes_factor(evidence: Evidence, other: Evidence) -> BayesFactor:
    """Compare two results of ``log_evidence``; a positive log Bayes factor favours the first.

    Raises
    ------
    ValueError
        If the two models' observed data or improper priors differ.
    """
    reliable, reason = _check_comparable({"the first model": evidence, "the second model": other})
    mcse = float(np.hypot(evidence.mcse, other.mcse))
    names = evidence.name or "the first model", other.name or "the second model"
    is_named = evidence.name or other.name
    estimate = evidence.estimate - other.estimate
    return BayesFactor(estimate, mcse, reliable, reason, names if is_named else None)


def compare_evidence(
    evidences: Mapping[str, Evidence],
    prior_odds: Mapping[str, float] | None = None,
    *,
    terms: Mapping[str, Collection[str]] | None = None,
    idatas: Mapping[str, Any] | None = None,
    var_names: str | Sequence[str] | None = None,
) -> EvidenceComparison:
    """Return each model's posterior probability, assuming that one of them is true.

    Parameters
    ----------
    evidences : mapping
        Results of ``log_evidence``, by model name.
    prior_odds : mapping, optional
        A positive weight for each name, on any scale. By default all are equal.
    terms : mapping, optional
        The terms of each model, by model name, for inclusion Bayes factors.
    idatas : mapping, optional
        The draws of each model, by model name, for model-averaged estimates.
    var_names : str or list of str, optional
        The variables to average. An element that a model lacks counts as zero in it.

    Raises
    ------
    ValueError
        If the models' observed data or improper priors differ.
    """
    if not isinstance(evidences, Mapping) or len(evidences) < 2:
        raise ValueError('evidences must map at least two names to results: {"a": ..., "b": ...}.')
    reliable, reason = _check_comparable(
        {repr(name): evidence for name, evidence in evidences.items()}
    )
    if prior_odds is None:
        prior_odds = dict.fromkeys(evidences, 1.0)
    if not isinstance(prior_odds, Mapping) or set(prior_odds) != set(evidences):
        raise ValueError(f"prior_odds must map each of {list(evidences)} to a weight.")
    odds = np.array([prior_odds[name] for name in evidences], dtype=float)
    if not (np.isfinite(odds) & (odds > 0)).all():
        raise ValueError(f"prior_odds must be positive and finite, got {dict(prior_odds)}.")

    log_evidences = np.array([evidence.estimate for evidence in evidences.values()])
    mcse = np.array([evidence.mcse for evidence in evidences.values()])
    log_posterior = log_evidences + np.log(odds)
    probability = softmax(log_posterior)
    # The delta method, with d p_i / d log Z_j = p_i (1[i = j] - p_j).
    jacobian = np.diag(probability) - np.outer(probability, probability)
    table = pd.DataFrame(
        {
            "log_evidence": log_evidences,
            "mcse": mcse,
            "log_bayes_factor": log_evidences - log_evidences[log_posterior.argmax()],
            "prior": odds / odds.sum(),
            "probability": probability,
            "probability_mcse": np.linalg.norm(jacobian * mcse, axis=1),
            "reliable": [evidence.reliable for evidence in evidences.values()],
        },
        index=list(evidences),
    )
    table = table.iloc[np.argsort(-log_posterior)]
    inclusion = None if terms is None else compute_inclusion(table, terms)
    is_averaged = idatas is not None or var_names is not None
    averaged = average_estimates(table, idatas or {}, var_names) if is_averaged else None
    return EvidenceComparison(table, reliable, reason, inclusion, averaged)


def _check_comparable(evidences: Mapping[str, Evidence]) -> tuple[bool, str]:
    """Raise unless `evidences` share their data; return their joint reliability and its reason."""
    first = next(iter(evidences))
    for label, evidence in evidences.items():
        if not isinstance(evidence, Evidence):
            raise TypeError(
                f"Expected a result of log_evidence for {label}, got {type(evidence).__name__}."
            )
        require_comparable(evidences[first], evidence, f"{first} and {label}")
    warnings = [
        f"for {label}, {evidence.reason}"
        for label, evidence in evidences.items()
        if not evidence.reliable
    ]
    return not warnings, "; ".join(warnings) or "every evidence passed its checks"


def require_comparable(evidence: Any, other: Any, label: str) -> None:
    """Raise unless two models have equal ``observations`` and ``improper_prior`` fingerprints."""
    if not evidence.observations.matches(other.observations):
        raise ValueError(
            f"The observed data of {label} differ, so their evidences cannot be compared. Both "
            "must observe the same values, in the same order and units."
        )
    if not evidence.improper_prior.matches(other.improper_prior):
        raise ValueError(
            f"The improper priors of {label} differ ({list(evidence.improper_prior.names)} and "
            f"{list(other.improper_prior.names)}), so their constants do not cancel. Both need "
            "the same shared_improper variables, with the same names, shapes and densities."
        )
