"""The Beta-Bernoulli model of a proportion, with its exact posterior and evidence."""

from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from scipy import special, stats

from ppl_models import checks

PARIS = MappingProxyType({"successes": 241_945, "trials": 493_472})
"""Girls among the births in Paris from 1745 to 1770, for ``beta_bernoulli(**PARIS)``."""


def beta_bernoulli(
    successes: int | None = None,
    trials: int | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    outcomes: ArrayLike | None = None,
) -> pm.Model:
    """Build the model of a proportion ``theta`` with a Beta prior.

    Parameters
    ----------
    successes, trials
        The data as counts. The likelihood is then Binomial.
    alpha, beta
        The parameters of the prior.
    outcomes
        The data as a sequence of 0 and 1, in place of the counts. The likelihood is then a
        product of Bernoulli terms: the same posterior, without the binomial coefficient.
    """
    successes, trials = _check_counts(successes, trials, alpha, beta, outcomes)
    with pm.Model(model=None) as model:
        theta = pm.Beta("theta", alpha, beta)
        if outcomes is None:
            pm.Binomial("y", n=trials, p=theta, observed=successes)
        else:
            pm.Bernoulli("y", p=theta, observed=checks.check_binary("outcomes", outcomes))
    return model


def beta_posterior(
    successes: int | None = None,
    trials: int | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    outcomes: ArrayLike | None = None,
) -> Any:
    """Return the exact posterior of `beta_bernoulli`, as a frozen SciPy Beta distribution."""
    successes, trials = _check_counts(successes, trials, alpha, beta, outcomes)
    return stats.beta(alpha + successes, beta + (trials - successes))


def beta_log_evidence(
    successes: int | None = None,
    trials: int | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    outcomes: ArrayLike | None = None,
    likelihood: Literal["binomial", "bernoulli"] | None = None,
) -> float:
    """Return the exact log evidence of `beta_bernoulli` for the same arguments.

    Parameters
    ----------
    likelihood
        ``"binomial"`` is the probability of the count, ``"bernoulli"`` that of one sequence with
        that count. By default it is the model's: Binomial for counts, Bernoulli for `outcomes`.
    """
    if likelihood not in (None, "binomial", "bernoulli"):
        raise ValueError(f"likelihood must be 'binomial' or 'bernoulli', not {likelihood!r}")
    successes, trials = _check_counts(successes, trials, alpha, beta, outcomes)
    failures = trials - successes
    log_evidence = special.betaln(alpha + successes, beta + failures) - special.betaln(alpha, beta)
    if likelihood == "binomial" or (likelihood is None and outcomes is None):
        log_evidence += compute_log_choose(trials, successes)
    return float(log_evidence)


def compute_log_choose(n: Any, s: Any) -> Any:
    """Return the log of the binomial coefficient, 1 / ((n + 1) B(s + 1, n - s + 1))."""
    return -np.log1p(n) - special.betaln(s + 1, n - s + 1)


def _check_counts(
    successes: int | None, trials: int | None, alpha: float, beta: float, outcomes: ArrayLike | None
) -> tuple[int, int]:
    checks.check_beta_shapes(alpha, beta)
    if outcomes is not None and successes is None and trials is None:
        sequence = checks.check_binary("outcomes", outcomes)
        return int(sequence.sum()), len(sequence)
    if outcomes is not None or successes is None or trials is None:
        raise ValueError("Pass either both successes and trials, or a 0/1 sequence as outcomes=")
    successes, trials = (
        checks.check_count("successes", successes),
        checks.check_count("trials", trials),
    )
    if successes > trials:
        raise ValueError(f"successes ({successes}) cannot exceed trials ({trials})")
    return successes, trials
