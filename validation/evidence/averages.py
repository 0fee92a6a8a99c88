"""Monte Carlo averages on the log scale, with standard errors and diagnostics."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from custom_steps.toolkit import compute_mean_ess, estimate_pareto_k


@dataclass(frozen=True)
class Estimate:
    """The log of a positive quantity, its standard error, and the warnings of failed checks.

    Addition and subtraction assume independent estimates.
    """

    value: float
    error: float = 0.0
    warnings: tuple[str, ...] = ()

    def __add__(self, other: Estimate) -> Estimate:
        error = float(np.hypot(self.error, other.error))
        return Estimate(self.value + other.value, error, self.warnings + other.warnings)

    def __neg__(self) -> Estimate:
        return Estimate(-self.value, self.error, self.warnings)

    def __sub__(self, other: Estimate) -> Estimate:
        return self + -other

    def with_warnings(self, *warnings: str) -> Estimate:
        """Return a copy with `warnings` appended."""
        return Estimate(self.value, self.error, self.warnings + warnings)


def estimate_log_mean(log_terms: np.ndarray, *, chains: bool = False) -> Estimate:
    """Estimate log E[exp(term)], with a delta-method standard error.

    Parameters
    ----------
    log_terms : ndarray
        Independent terms, unless `chains` is set.
    chains : bool
        Whether the terms have shape (chains, draws) and are autocorrelated.
    """
    value = float(logsumexp(log_terms) - np.log(log_terms.size))
    if not np.isfinite(value):
        return Estimate(value, np.inf, ("an average has no finite, positive terms",))
    terms = np.exp(log_terms - value)
    effective_size = compute_mean_ess(terms) if chains else terms.size
    return Estimate(value, float(terms.std(ddof=1) / np.sqrt(effective_size)))


def check_tail(log_terms: np.ndarray, name: str, max_pareto_k: float) -> list[str]:
    """Return a warning if the Pareto k of the terms exceeds `max_pareto_k`.

    Above 1/2 their variance is infinite. `name` describes the terms in the warning.

    References
    ----------
    Vehtari, Simpson, Gelman, Yao and Gabry (2024), Pareto smoothed importance sampling.
    """
    pareto_k = estimate_pareto_k(log_terms[np.isfinite(log_terms)])
    if pareto_k <= max_pareto_k:
        return []
    return [
        f"the {name} have a heavy tail (Pareto k = {pareto_k:.2f}, above {max_pareto_k}), "
        "so their variance may be infinite"
    ]


def check_overlap(*log_terms: np.ndarray) -> list[str]:
    """Return a warning if an average linking posterior and proposal has a low Kish effective size.

    Such terms are bounded, so their tail is checked only when most are far below the bound.
    """
    for terms in log_terms:
        weights = np.exp(terms - terms.max()) if np.isfinite(terms.max()) else np.zeros(1)
        effective_size = weights.sum() ** 2 / max(np.square(weights).sum(), 1)
        if effective_size < 25:
            return [
                f"the fitted proposal hardly overlaps the posterior: {terms.size:,} terms have "
                f"an effective sample size of {effective_size:.0f}; take more draws"
            ]
        if effective_size < terms.size / 20 and (
            warnings := check_tail(terms, "averaged terms", 0.7)
        ):
            return warnings
    return []


def estimate_log_ratio_of_means(
    numerators: np.ndarray, denominators: np.ndarray, *, chains: bool = False
) -> Estimate:
    """Estimate the log ratio of two means over the same draws, with a delta-method error."""
    numerator, denominator = numerators.mean(), denominators.mean()
    if not (0 < numerator < np.inf and 0 < denominator < np.inf):
        return Estimate(0.0, np.inf, ("an average has no finite, positive terms",))
    influence = numerators / numerator - denominators / denominator
    effective_size = compute_mean_ess(influence) if chains and np.ptp(influence) else influence.size
    error = influence.std(ddof=1) / np.sqrt(effective_size)
    return Estimate(float(np.log(numerator / denominator)), float(error))
