"""Improper priors that the compared models share, so that their arbitrary constants cancel.

References
----------
Jeffreys (1961), Theory of probability, section 5.2.
Berger, Pericchi and Varshavsky (1998), Bayes factors and marginal distributions in invariant
situations.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from custom_steps.toolkit import Graph, OwnerCache, Target, inspection

from ..averages import Estimate
from .distributions import IMPROPER_OPS, is_normalised
from .ranges import build_range_analysis
from .traversal import build_dependency_test

_LOG_PRIORS: OwnerCache[Graph] = OwnerCache()
MAX_Z_SCORE = 4.5
_TEST_VALUES = -0.7, 0.4, 1.3


@dataclass(frozen=True)
class ImproperPrior:
    """A fingerprint of the joint improper prior of some variables.

    Attributes
    ----------
    names
        The variables' names, sorted.
    scales
        The shape and the transform of each.
    log_densities
        The unnormalised log density at fixed points of the unconstrained scale.
    """

    names: tuple[str, ...] = ()
    scales: tuple[tuple[tuple[int, ...], str], ...] = ()
    log_densities: tuple[float, ...] = ()

    @classmethod
    def from_target(
        cls, target: Target, rvs: Collection[Graph], potentials: Sequence[Graph]
    ) -> ImproperPrior:
        """Compute the fingerprint of `rvs`, with the prior `potentials` that read them alone."""
        if not rvs:
            return cls()
        model = target.model
        variables = sorted((v for v in target.variables if v.rv in rvs), key=lambda v: v.name)
        free_rvs, model_rvs = set(model.free_RVs), set(model.basic_RVs)
        reads_improper = build_dependency_test(rvs.__contains__, model_rvs)
        reads_proper = build_dependency_test(free_rvs.difference(rvs).__contains__, model_rvs)
        terms = [variable.rv for variable in variables]
        terms += [term for term in potentials if reads_improper(term) and not reads_proper(term)]
        graph = _LOG_PRIORS.get_or_build(target, tuple(terms), lambda: model.logp(terms))
        points = np.repeat(_TEST_VALUES, target.size).reshape(-1, target.size)
        return cls(
            tuple(variable.name for variable in variables),
            tuple((v.shape, getattr(v.transform, "name", "")) for v in variables),
            tuple(target.evaluate([graph], points)[0].tolist()),
        )

    def matches(self, other: ImproperPrior) -> bool:
        """Return whether `other` has the same variables and density, constant included."""
        return (self.names, self.scales) == (other.names, other.scales) and np.allclose(
            self.log_densities, other.log_densities, atol=1e-6, equal_nan=True
        )


def get_named_improper_rvs(model: pm.Model, names: str | Collection[str]) -> frozenset[Graph]:
    """Return the free variables of the `shared_improper` argument, after validating it."""
    free_rvs = {rv.name: rv for rv in model.free_RVs}
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in free_rvs]:
        raise ValueError(
            f"shared_improper names {unknown}, but the free variables are {list(free_rvs)}."
        )
    rvs, analysis = frozenset(free_rvs[name] for name in names), build_range_analysis()
    model_rvs = set(model.basic_RVs)
    reads_proper = build_dependency_test(
        set(model.free_RVs).difference(rvs).__contains__, model_rvs
    )
    for name in names:
        if is_normalised(free_rvs[name], model_rvs, analysis):
            raise ValueError(f"shared_improper names {name!r}, whose prior is proper. Remove it.")
        if any(map(reads_proper, free_rvs[name].owner.inputs)):
            raise ValueError(
                f"shared_improper names {name!r}, whose prior depends on a proper variable, so its "
                "constant does not cancel. Give it a proper prior."
            )
    return rvs


def find_flat_rvs(model: pm.Model, potentials: Sequence[Graph]) -> frozenset[Graph]:
    """Return the Flat and HalfFlat variables that none of the prior `potentials` reads."""
    potential_inputs = set(ancestors(potentials, blockers=model.basic_RVs))
    return frozenset(
        rv
        for rv in model.free_RVs
        if inspection.is_drawn_from(rv, IMPROPER_OPS) and rv not in potential_inputs
    )


def is_invariant(estimates: Sequence[Estimate]) -> bool:
    """Return whether `estimates` at different values of the improper variables agree."""
    differences = [estimate - estimates[0] for estimate in estimates[1:]]
    return all(abs(change.value) <= MAX_Z_SCORE * change.error + 1e-9 for change in differences)
