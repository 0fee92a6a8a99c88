"""The Bayes factor of a hypothesis, by the encompassing prior approach."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from custom_steps.toolkit import Graph, OwnerCache, Target, use_batch_threads

from ..averages import Estimate
from ..bayes_factors import BayesFactor
from ..fitted_model import FittedModel, PotentialRoles
from ..prior.factors import PriorFactors, find_prior_factors
from ..prior.forward_sampling import ForwardPrior
from ..prior.improper import is_invariant
from ..prior.prior_model import get_prior_model
from ..prior.ranges import build_range_analysis
from ..progress import enable_progress
from .integrator import RegionIntegrator
from .parser import Comparison, parse_hypothesis
from .penalty import Penalty, build_penalised_model
from .prior_odds import estimate_forward_log_odds
from .regions import DENSITY, Region

_MARGIN_GRAPHS: OwnerCache[_MarginGraphs] = OwnerCache()
_PENALISED_MODELS: OwnerCache[pm.Model] = OwnerCache()
UNRESTRICTED = "the unrestricted model"


def evaluate_hypothesis(
    idata: xr.DataTree,
    hypothesis: str,
    model: pm.Model | None = None,
    against: str | None = None,
    random_seed: Any = None,
    *,
    potentials: PotentialRoles = None,
    shared_improper: Collection[str] = (),
    progressbar: bool = True,
) -> BayesFactor:
    """Estimate the Bayes factor in favour of a hypothesis about a model's parameters.

    Each hypothesis is the model with its prior restricted to a region, or conditioned on an
    equality. The Bayes factor is their posterior odds over their prior odds. A region that holds
    few draws is sampled and integrated by bridge sampling.

    Parameters
    ----------
    idata : xarray.DataTree
        Draws of every free variable of the unrestricted model, from any MCMC sampler.
    hypothesis : str
        Comparisons of free variables and Deterministics, joined by ``&``: ``"delta > 0"``,
        ``"abs(delta) < 0.1"``, ``"rate[0] < rate[1] < rate[2]"``, ``"beta[age] == 0"``.
    model : pymc.Model, optional
        The model that was sampled; by default the one in context.
    against : str, optional
        The alternative. By default the complement, or the unrestricted model if `hypothesis` has an
        equality.
    random_seed : int or numpy.random.Generator, optional
    potentials, shared_improper, progressbar
        As in `log_evidence`. Flat and HalfFlat variables need to be in `shared_improper` only if a
        prior Potential reads them.

    Raises
    ------
    ValueError
        If the text is invalid, a hypothesis has no prior probability, or the draws are too few or
        not the model's.

    References
    ----------
    Klugkist, Kato and Hoijtink (2005), Bayesian model selection using encompassing priors.
    Dickey (1971), The weighted likelihood ratio, linear hypotheses on normal location parameters.
    """
    rng = np.random.default_rng(random_seed)
    with use_batch_threads(None), enable_progress(progressbar):
        fit = FittedModel(idata, model, rng, potentials, shared_improper, allow_flat=True)
        test = HypothesisTest(fit, hypothesis, against)
        return BayesFactor.from_estimate(test.estimate_log_bayes_factor(), test.names)


@dataclass(frozen=True, eq=False)
class _MarginGraphs:
    """A vector of margins in terms of the random and of the value variables, and its penalty."""

    of_rvs: Graph
    of_values: Graph
    penalty: Penalty

    @classmethod
    def from_comparisons(cls, comparisons: list[Comparison], target: Target) -> _MarginGraphs:
        margins = pt.stack([comparison.margin for comparison in comparisons])
        (of_values,) = target.model.replace_rvs_by_values([margins])
        return cls(margins, of_values, Penalty(margins, len(comparisons)))


class HypothesisTest:
    """Two hypotheses about a fitted model, which can be compared again after `pm.set_data`."""

    def __init__(self, fit: FittedModel, hypothesis: str, against: str | None) -> None:
        if not fit.has_prior:
            raise ValueError("A hypothesis needs a prior, and a plain log density has none.")
        self._fit, target = fit, fit.target
        first, references = parse_hypothesis(hypothesis, target)
        second, other_references = (
            ([], ()) if against is None else parse_hypothesis(against, target)
        )
        self._graphs = _MARGIN_GRAPHS.get_or_build(
            target,
            (hypothesis, against, references, other_references),
            lambda: _MarginGraphs.from_comparisons(first + second, target),
        )
        self._comparisons = first + second
        self._regions = self._build_regions(hypothesis, first, against, second)
        self.names = self._regions[0].name, self._regions[1].name
        self._find_factors()
        penalty = self._graphs.penalty

        def get_penalised_model() -> pm.Model:
            return _PENALISED_MODELS.get_or_build(
                target, penalty, lambda: build_penalised_model(fit.model, penalty)
            )

        self._posterior = RegionIntegrator(
            fit.model,
            fit.flat_points,
            fit.rng,
            self._evaluate_margins,
            penalty,
            get_penalised_model,
        )
        self._posterior.add_draws(fit.points, fit.estimate_log_integral())
        self._priors: dict[pm.Model, RegionIntegrator] = {}

    @property
    def fit_count(self) -> int:
        """The number of times that the posterior or a restriction of it has been sampled."""
        return self._posterior.fit_count

    def estimate_log_bayes_factor(self) -> Estimate:
        """Return the log posterior odds minus the log prior odds, under the current data."""
        regions = self._get_feasible_regions()
        return self._posterior.estimate_log_ratio(regions) - self._estimate_log_prior_odds(regions)

    def _evaluate_margins(self, points: np.ndarray) -> np.ndarray:
        return self._fit.target.evaluate([self._graphs.of_values], points)[0]

    def _build_regions(
        self,
        hypothesis: str,
        first: list[Comparison],
        against: str | None,
        second: list[Comparison],
    ) -> list[Region]:
        comparisons, analysis = self._comparisons, build_range_analysis()
        properties = [analysis(comparison.margin) for comparison in comparisons]
        has_ties = (self._evaluate_margins(self._fit.flat_points) == 0).any(axis=0)
        relations = [
            DENSITY
            if comparison.relation == "=="
            and not comparison.is_integer
            and (margin.analytic or not tied)
            else comparison.relation
            for comparison, margin, tied in zip(comparisons, properties, has_ties, strict=True)
        ]
        free_first, free_second = [""] * len(first), [""] * len(second)
        regions = [Region.from_relations(hypothesis, relations[: len(first)] + free_second)]
        if against is not None:
            regions.append(Region.from_relations(against, free_first + relations[len(first) :]))
        elif any(comparison.relation == "==" for comparison in first):
            regions.append(Region.from_relations(UNRESTRICTED, free_first))
        else:
            regions.append(Region.from_complement(f"not ({hypothesis})", relations))
        return regions

    def _get_feasible_regions(self) -> list[Region]:
        """Return the regions without the conjunctions that the prior's current support excludes."""
        analysis, regions = build_range_analysis(), []
        properties = [analysis(comparison.margin) for comparison in self._comparisons]
        for region in self._regions:
            parts = [part for part in region.conjunctions if not part.is_proved_empty(properties)]
            if not parts:
                raise ValueError(
                    f"No Bayes factor can be computed: the prior rules out {region.name!r}."
                )
            regions.append(replace(region, conjunctions=tuple(parts)))
        return regions

    def _find_factors(self) -> PriorFactors:
        fit = self._fit
        factors = find_prior_factors(
            fit.target, fit.prior_potentials, fit.improper_rvs, self._graphs.of_rvs
        )
        if not factors.variables:
            raise ValueError(_describe_improper_dependence(factors))
        return factors

    def _estimate_log_prior_odds(self, regions: list[Region]) -> Estimate:
        fit, factors = self._fit, self._find_factors()
        if not factors.is_opaque:
            forward = ForwardPrior.from_factors(factors, self._graphs.of_rvs)
            results = [
                estimate_forward_log_odds(forward, regions, point, fit.rng)
                for point in factors.get_test_points(fit.flat_points[0])
            ]
            estimates = [estimate for estimate in results if estimate is not None]
            if len(estimates) == len(results) and is_invariant(estimates):
                return estimates[0]
        if factors.improper:
            raise ValueError(_describe_improper_dependence(factors))
        estimate = self._get_prior_integrator(factors).estimate_log_ratio(
            regions, self._posterior.bandwidths
        )
        warnings = (f"for the prior, {warning}" for warning in estimate.warnings)
        return Estimate(estimate.value, estimate.error, tuple(warnings))

    def _get_prior_integrator(self, factors: PriorFactors) -> RegionIntegrator:
        fit, penalty = self._fit, self._graphs.penalty
        columns = factors.select_columns(np.arange(fit.points.shape[-1])[None])[0]

        def evaluate_margins(rows: np.ndarray) -> np.ndarray:
            points = np.tile(fit.flat_points[0], (len(rows), 1))
            points[:, columns] = rows
            return self._evaluate_margins(points)

        if (model := get_prior_model(factors, penalty.graph)) not in self._priors:
            starts = fit.flat_points[:, columns]
            self._priors[model] = RegionIntegrator(
                model, starts, fit.rng, evaluate_margins, penalty
            )
        return self._priors[model]


def _describe_improper_dependence(factors: PriorFactors) -> str:
    return (
        "No Bayes factor can be computed: the prior odds of the hypotheses are not known to be "
        f"independent of {factors.improper[0].name!r}, whose prior is improper. Give it a proper "
        "prior, or test a standardised quantity that is a free variable of the model."
    )
