"""The integral of the prior as PyMC defines it, by the first of four methods that applies.

1. Interval arithmetic proves that it is one.
2. Ordering K exchangeable components keeps 1 / K! of it.
3. Importance sampling: the mean over forward draws of the constraints' indicators, weighted by the
   prior's Potentials.
4. Bridge sampling from MCMC draws of the prior.
"""

from collections.abc import Collection, Sequence

import numpy as np

from custom_steps.toolkit import Graph, OwnerCache, Target

from ..averages import Estimate
from ..refit import sample_and_integrate
from .factors import PriorFactors, find_prior_factors
from .forward_sampling import ForwardPrior
from .improper import is_invariant
from .prior_model import get_prior_model
from .ranges import build_range_analysis
from .traversal import build_dependency_test

_LOG_PRIORS: OwnerCache[Graph] = OwnerCache()
_POTENTIAL_VALUES: OwnerCache[list[Graph]] = OwnerCache()
MCMC_DRAW_COUNT = 25_000
MAX_FORWARD_ERROR = 0.005
MAX_UNSAMPLED_FRACTION = 0.1
"""Forward sampling is rejected if an unsampled region may hold a larger fraction of the mass."""


def evaluate_log_prior(
    target: Target, potentials: Sequence[Graph], points: np.ndarray
) -> np.ndarray:
    """Evaluate the unnormalised log prior on the unconstrained scale."""
    terms = [*target.model.free_RVs, *potentials]
    graph = _LOG_PRIORS.get_or_build(target, tuple(potentials), lambda: target.model.logp(terms))
    return target.evaluate([graph], points)[0]


def estimate_log_prior_mass(
    target: Target,
    potentials: Sequence[Graph],
    points: np.ndarray,
    rng: np.random.Generator,
    improper_rvs: Collection[Graph] = (),
) -> Estimate:
    """Estimate the log integral of the prior, given its `potentials` and posterior `points`.

    The integral is conditional on `improper_rvs`, and must not depend on their values.
    """
    factors = find_prior_factors(target, potentials, improper_rvs)
    exact_part = factors.get_log_order_probability(inside=False)
    if not factors.variables:  # Any Potentials are constant.
        if not factors.potentials:
            return exact_part
        values = _evaluate_potentials(factors, points[0])
        return exact_part + Estimate(float(sum(value.sum() for value in values)))
    forward = ForwardPrior.from_factors(factors)
    posterior_log_weights = forward.evaluate_log_weights(points)
    if np.isneginf(posterior_log_weights).any():
        raise ValueError(
            f"No evidence can be computed: some draws of {factors.format_names()} give a "
            "distribution an invalid parameter, and PyMC keeps them, as it does for one component "
            "of a mixture. Give them priors whose support is valid."
        )

    def estimate_by_forward_draws(point: np.ndarray) -> Estimate:
        if factors.is_opaque:
            return Estimate(0.0, np.inf, ("it has no forward draws",))
        estimate, log_weights = forward.estimate_log_mean_weight(len(points), rng, point)
        if factors.potentials and np.isfinite(estimate.error):
            _require_unpenalised_draws(
                factors, np.append(log_weights, posterior_log_weights), point
            )
            estimate = _inflate_error(estimate, log_weights, posterior_log_weights.max())
        return estimate + factors.get_log_order_probability(inside=True)

    estimates = [estimate_by_forward_draws(point) for point in factors.get_test_points(points[0])]
    if factors.improper:
        if any(estimate.warnings for estimate in estimates) or not is_invariant(estimates):
            raise ValueError(
                f"No evidence can be computed: the prior of {factors.format_names()} is not known "
                f"to have the same mass for all values of {factors.improper[0].name!r}, which is "
                "improper. Define them in units of it, with the scaling in a pm.Deterministic."
            )
    elif estimates[0].warnings or estimates[0].error >= MAX_FORWARD_ERROR:
        estimates.append(_estimate_by_bridge(factors, points, rng))
    best = min(estimates, key=lambda estimate: (bool(estimate.warnings), estimate.error))
    if best.warnings:
        raise ValueError(
            f"No evidence can be computed: the prior of {factors.format_names()} is not known to "
            "integrate to one, and sampling it did not converge, so it may be improper. Write it "
            "with PyMC's own distributions (pm.Truncated for a limit, pm.CustomDist with dist= for "
            "a new one)."
        )
    return exact_part + best


def _estimate_by_bridge(
    factors: PriorFactors, points: np.ndarray, rng: np.random.Generator
) -> Estimate:
    model, starts = get_prior_model(factors), factors.select_columns(points)
    options = {"draws": MCMC_DRAW_COUNT, "compute_convergence_checks": False}
    try:
        return sample_and_integrate(model, starts, rng, **options)[1]
    except ValueError as error:  # An improper prior makes the chains overflow.
        return Estimate(0.0, np.inf, (str(error),))


def _evaluate_potentials(factors: PriorFactors, point: np.ndarray) -> list[np.ndarray]:
    target, potentials = factors.target, factors.potentials
    graphs = _POTENTIAL_VALUES.get_or_build(
        target, tuple(potentials), lambda: target.model.replace_rvs_by_values(potentials)
    )
    return target.evaluate(graphs, point[None])


def _inflate_error(mean: Estimate, log_weights: np.ndarray, max_log_weight: float) -> Estimate:
    """Increase the error of `mean` if the posterior's `max_log_weight` exceeds all `log_weights`.

    A region that none of n forward draws hit may still hold about 1 / n of the prior.
    """
    if max_log_weight <= log_weights.max():
        return mean
    bias_bound = np.logaddexp(0, max_log_weight - mean.value - np.log(len(log_weights)))
    warnings = (
        ["the forward draws miss the region of high prior mass"]
        if bias_bound > MAX_UNSAMPLED_FRACTION
        else []
    )
    return mean + Estimate(0.0, float(bias_bound), tuple(warnings))


def _require_unpenalised_draws(
    factors: PriorFactors, log_weights: np.ndarray, point: np.ndarray
) -> None:
    """Raise if all draws have the same large penalty, which an unsampled region may not have."""
    finite_log_weights = log_weights[np.isfinite(log_weights)]
    if np.ptp(finite_log_weights) > 0:
        return
    model, upper_bound, analysis = factors.target.model, 0.0, build_range_analysis()
    reads_free_rv = build_dependency_test(set(model.free_RVs).__contains__, set(model.basic_RVs))
    values = _evaluate_potentials(factors, point)
    for potential, value in zip(factors.potentials, values, strict=True):
        # Interval arithmetic is too loose for positive Potentials, so the bound is capped at 0.
        maximum = min(analysis(potential).high, 0)
        is_constant = not reads_free_rv(potential)
        upper_bound += value.sum() if is_constant else np.maximum(value, maximum).sum()
    if upper_bound - finite_log_weights[0] > np.log(
        MAX_UNSAMPLED_FRACTION * len(finite_log_weights)
    ):
        raise ValueError(
            f"No evidence can be computed: the prior's Potentials are "
            f"{finite_log_weights[0]:.4g} at every draw of the prior and of the posterior, so the "
            "region that they favour was never sampled. Write the constraint with a transform "
            "(such as ordered) or with pm.Truncated."
        )
