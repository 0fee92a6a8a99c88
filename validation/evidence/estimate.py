"""The log evidence of a model, from its posterior draws."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from custom_steps.toolkit import check_counts, use_batch_threads
from validation.results import Result

from .averages import Estimate
from .estimators import get_estimator
from .fitted_model import FittedModel, PotentialRoles
from .observations import Observations
from .prior.improper import ImproperPrior
from .prior.mass import evaluate_log_prior
from .progress import enable_progress

_SUCCESS_REASON = "the chains converged and the estimator's checks passed"


@dataclass(frozen=True, repr=False, eq=False)
class Evidence(Result):
    """A model's log evidence.

    Attributes
    ----------
    estimate : float
        The natural log of the evidence.
    mcse : float
        Its Monte Carlo standard error, allowing for autocorrelation and for ``log_prior_mass``.
    reliable : bool
        Whether the estimate and its error passed every check.
    reason : str
        The checks that failed, or that none did.
    method : str
    log_prior_mass : float
        The log integral of the prior as PyMC writes it, which has been divided out. Usually 0.
    observations : Observations
        A fingerprint of the observed data.
    improper_prior : ImproperPrior
        A fingerprint of the ``shared_improper`` variables, whose ``names`` it holds.
    name : str or None
    """

    estimate: float
    mcse: float
    reliable: bool
    reason: str
    method: str
    log_prior_mass: float
    observations: Observations
    improper_prior: ImproperPrior = field(default_factory=ImproperPrior)
    name: str | None = None

    def headline(self) -> str:
        label = f" of {self.name!r}:" if self.name else ""
        text = f"Log evidence{label} {format_with_error(self.estimate, self.mcse)} ({self.method})."
        if self.log_prior_mass:
            text += f" The prior had mass {np.exp(self.log_prior_mass):.4g} and was renormalised."
        if names := list(self.improper_prior.names):
            text += (
                f" It has an arbitrary constant from the improper prior of {names}: compare it "
                "only with models that share that prior."
            )
        return f"{text}\n{format_reliability(self.reliable, self.reason)}"


def log_evidence(
    idata: xr.DataTree,
    model: pm.Model | Callable[[np.ndarray], float] | None = None,
    method: str = "bridge",
    *,
    potentials: PotentialRoles = None,
    shared_improper: Collection[str] = (),
    name: str | None = None,
    search_effort: float = 1,
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
) -> Evidence:
    """Estimate a model's log evidence (marginal likelihood) from its posterior draws.

    Parameters
    ----------
    idata : xarray.DataTree
        Draws of every free variable, from any MCMC sampler.
    model : pymc.Model or callable, optional
        The model that was sampled; by default the one in context. For a result of
        ``sample_density``, its ``log_p``: the evidence is then the integral of ``exp(log_p)``.
    method : {"bridge", "chib-jeliazkov", "truncated-harmonic", "harmonic"}
        For a run with a surrogate, the default averages the run's own importance weights instead,
        which needs no new evaluations, and the result's ``method`` is ``"importance"``.
    potentials : {"prior", "likelihood"} or mapping, optional
        The role of the model's Potentials: one for all, or a mapping from their names.
        Required beside observed variables. Without any, Potentials are the likelihood.
    shared_improper : list of str
        Free variables whose improper prior every compared model shares, such as a Flat
        ``log_sigma``. The result can be compared only with one that has the same improper prior.
    name : str, optional
        The model's name in printed results.
    search_effort : float
        Multiplies the budget of the search for modes that the draws miss, from 1 to 1,000.
    random_seed : int or numpy.random.Generator, optional
    cores : int, optional
        How many cores evaluate a costly density; by default all. The result does not depend on it.
    progressbar : bool
        Whether work that takes over a second shows its progress.

    Raises
    ------
    ValueError
        If the model has no computable evidence, or the draws are too few or not the model's.
    """
    check_counts(1, cores=cores)
    estimator = get_estimator(method)
    if shared_improper and method == "harmonic":
        raise ValueError('method="harmonic" needs a proper prior, so not shared_improper.')
    with use_batch_threads(cores), enable_progress(progressbar):
        rng = np.random.default_rng(random_seed)
        fit = FittedModel(idata, model, rng, potentials, shared_improper)
        target, points = fit.target, fit.flat_points
        if method == "bridge" and search_effort == 1 and (recorded := fit.read_log_integral()):
            log_mass = fit.estimate_log_prior_mass()
            result = recorded - log_mass
            return _build_evidence(fit, result, log_mass, "importance", _SUCCESS_REASON, name)
        integral, warnings = fit.build_integral(search_effort)
        posterior, log_mass = integral.posterior, fit.estimate_log_prior_mass()

        def compute_log_likelihood() -> np.ndarray:
            log_prior = evaluate_log_prior(target, fit.prior_potentials, points) - log_mass.value
            return (target.log_density(points) - log_prior).reshape(fit.points.shape[:2])

        if fit.has_prior and posterior:
            posterior.log_likelihood = compute_log_likelihood
        result = (integral.estimate(estimator) - log_mass).with_warnings(*warnings)
    if posterior and posterior.nan_count and not log_mass.value:
        result = result.with_warnings(
            f"the log density was NaN at {posterior.nan_count:,} points, which count as zero"
        )
    success_reason = _SUCCESS_REASON
    if not posterior:
        success_reason = "every variable was summed or integrated out, so no estimator was needed"
    return _build_evidence(fit, result, log_mass, method, success_reason, name)


def _build_evidence(
    fit: FittedModel,
    result: Estimate,
    log_mass: Estimate,
    method: str,
    success_reason: str,
    name: str | None,
) -> Evidence:
    return Evidence(
        estimate=result.value,
        mcse=result.error,
        reliable=not result.warnings,
        reason="; ".join(result.warnings) or success_reason,
        method=method,
        log_prior_mass=log_mass.value,
        observations=fit.observations,
        improper_prior=fit.improper_prior,
        name=name,
    )


def format_with_error(value: float, error: float) -> str:
    """Format `value` ± `error`, rounded to two significant digits of `error`."""
    decimals = int(np.clip(1 - np.floor(np.log10(error)), 1, 6)) if 0 < error < np.inf else 4
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def format_reliability(reliable: bool, reason: str) -> str:
    """Format `reliable` and its `reason` as a sentence."""
    return f"{'Reliable' if reliable else 'UNRELIABLE'}: {reason.rstrip('.')}."
