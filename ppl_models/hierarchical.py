"""The hierarchical Beta-Binomial model of many rates, with its posterior by quadrature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy import optimize, special

from ppl_models import checks
from ppl_models.proportion import compute_log_choose
from ppl_models.quadrature import integrate

# From here on two terms of Stirling's series are exact, and differences of gammaln are not.
STIRLING_FROM = 1e4
# The posterior is nil beyond these log odds, where rates and concentrations overflow.
MAX_LOG_ODDS = 300


@dataclass(frozen=True, eq=False)
class HierarchicalQuadrature:
    """The exact answers for `hierarchical_beta_binomial`.

    Attributes
    ----------
    log_evidence
        The log probability of the counts.
    marginals
        The posteriors of ``mu`` and ``rho`` as frozen SciPy distributions, for
        ``compare_to_exact(idata, marginals)``.
    theta_mean, theta_sd
        The posterior moments of each group's rate.
    """

    log_evidence: float
    marginals: dict[str, Any]
    theta_mean: np.ndarray
    theta_sd: np.ndarray


def hierarchical_beta_binomial(
    successes: ArrayLike,
    trials: ArrayLike,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    groups: Sequence[Any] | None = None,
    collapsed: bool = False,
) -> pm.Model:
    """Build the model of groups whose rates ``theta`` come from one Beta distribution.

    That distribution has mean ``mu`` and concentration ``kappa``. The prior on the correlation
    of two outcomes in one group, ``rho = 1 / (1 + kappa)``, is uniform.

    Parameters
    ----------
    successes, trials
        One count for each group.
    alpha, beta
        The parameters of the Beta prior on ``mu``.
    groups
        The groups' names, along the dimension ``group``.
    collapsed
        Whether to integrate ``theta`` out, which leaves two parameters however many groups there
        are. `draw_rates` then gives the rates.
    """
    successes, trials = _check_groups(successes, trials, alpha, beta)
    names = pd.Index(range(len(trials)) if groups is None else groups)
    if len(names) != len(trials) or names.has_duplicates:
        raise ValueError(f"groups must hold {len(trials)} different names, one for each count")
    with pm.Model(coords={"group": names}, model=None) as model:
        mu, rho = pm.Beta("mu", alpha, beta), pm.Uniform("rho")
        kappa = pm.Deterministic("kappa", (1 - rho) / rho)
        shapes = {"alpha": mu * kappa, "beta": (1 - mu) * kappa}
        if collapsed:
            pm.BetaBinomial("y", n=trials, **shapes, observed=successes, dims="group")
        else:
            theta = pm.Beta("theta", **shapes, dims="group")
            pm.Binomial("y", n=trials, p=theta, observed=successes, dims="group")
    return model


def draw_rates(idata: Any, successes: ArrayLike, trials: ArrayLike, random_seed: Any = None) -> Any:
    """Draw ``theta`` exactly for each draw of a collapsed `hierarchical_beta_binomial`."""
    successes, trials = _check_groups(successes, trials)
    group = idata["observed_data"]["y"]["group"]
    mu, kappa = (
        idata["posterior"][name].expand_dims(group=group, axis=-1) for name in ("mu", "kappa")
    )
    shapes = (mu * kappa).values + successes, ((1 - mu) * kappa).values + trials - successes
    return mu.copy(data=np.random.default_rng(random_seed).beta(*shapes)).rename("theta")


def hierarchical_quadrature(
    successes: ArrayLike, trials: ArrayLike, alpha: float = 1.0, beta: float = 1.0
) -> HierarchicalQuadrature:
    """Integrate `hierarchical_beta_binomial` over the log odds of ``mu`` and ``rho``."""
    successes, trials = _check_groups(successes, trials, alpha, beta)
    failures = trials - successes
    constant = compute_log_choose(trials, successes).sum() - special.betaln(alpha, beta)

    def get_shapes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, correlation = points.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS).T
        kappa = np.exp(-correlation)
        return special.expit(mean) * kappa, special.expit(-mean) * kappa

    def log_joint(points: np.ndarray) -> np.ndarray:
        a, b = get_shapes(points)
        prior = special.log_expit(points) @ [alpha, 1] + special.log_expit(-points) @ [beta, 1]
        rising = (
            _sum_log_rising_factorials(a, successes)
            + _sum_log_rising_factorials(b, failures)
            - _sum_log_rising_factorials(a + b, trials)
        )
        return constant + prior + rising

    start = [np.log((successes.sum() + alpha) / (failures.sum() + beta)), -2]
    mode = optimize.minimize(lambda x: -log_joint(x[None])[0], start, method="Nelder-Mead").x
    # The two are nearly uncorrelated, so the curvature along each is enough to centre the grid.
    step = 0.01 * np.eye(2)
    curvature = (2 * log_joint(mode[None]) - log_joint(mode + step) - log_joint(mode - step)) / 1e-4
    of_mu, of_rho = (integrate(log_joint, mode, np.diag(1 / curvature), first) for first in (0, 1))

    a, b = get_shapes(of_mu.points)
    pairs, inverse = np.unique(np.c_[successes, trials], axis=0, return_inverse=True)
    moments = []
    for s, n in pairs:
        mean = (a + s) / (a + b + n)
        centre, between = of_mu.moments(mean)
        within = of_mu.mass @ (mean * (1 - mean) / (a + b + n + 1))
        moments.append((centre, np.sqrt(between**2 + within)))
    marginals = {"mu": of_mu.marginal(special.expit), "rho": of_rho.marginal(special.expit)}
    return HierarchicalQuadrature(of_mu.log_integral, marginals, *np.array(moments)[inverse].T)


def _sum_log_rising_factorials(x: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sum log Gamma(x + n) - log Gamma(x) over the counts n, for each x."""
    total, far = np.zeros_like(x), x >= STIRLING_FROM
    small, large = x[~far], x[far]
    log_gamma, log_large = special.gammaln(small), np.log(large)
    for n, times in zip(*np.unique(counts, return_counts=True), strict=True):
        total[~far] += times * (special.gammaln(small + n) - log_gamma)
        leading = n * (log_large - 1) + (large + n - 0.5) * np.log1p(n / large)
        total[far] += times * (leading + (1 / (large + n) - 1 / large) / 12)
    return total


def _check_groups(
    successes: ArrayLike, trials: ArrayLike, alpha: float = 1.0, beta: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    checks.check_beta_shapes(alpha, beta)
    successes, trials = (
        checks.check_counts("successes", successes),
        checks.check_counts("trials", trials),
    )
    if successes.ndim != 1 or successes.shape != trials.shape or not len(trials):
        raise ValueError(
            "successes and trials must each hold one count for every group, but have shapes "
            f"{successes.shape} and {trials.shape}"
        )
    checks.require(successes <= trials, successes, "successes cannot exceed trials")
    return successes, trials
