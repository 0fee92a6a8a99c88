"""The structure of a model, as the planner and the search read it."""

from collections.abc import Sequence
from functools import cached_property

from custom_steps.analysis.cost import CostModel
from custom_steps.analysis.linearity import Hierarchy, find_hierarchy
from custom_steps.analysis.log_concavity import is_log_concave
from custom_steps.analysis.multimodality import (
    has_curve,
    has_mixture,
    has_non_injective_function,
    has_periodic_function,
)
from custom_steps.analysis.terms import Terms
from custom_steps.target import Target, Variable
from custom_steps.target.caching import OwnerCache

_STRUCTURES: OwnerCache[ModelStructure] = OwnerCache()


class ModelStructure:
    """Properties of a target's graph, each analysed on first use and then cached."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @classmethod
    def from_target(cls, target: Target) -> ModelStructure:
        """Return the one structure of `target`."""
        return _STRUCTURES.get_or_build(target, None, lambda: cls(target))

    @property
    def terms(self) -> Terms:
        """The terms of the log density and their dependencies, for the current data."""
        return Terms.from_target(self.target)

    @property
    def hierarchy(self) -> Hierarchy | None:
        """The division into latent variables and hyperparameters, if there is one."""
        return find_hierarchy(self.target)

    @cached_property
    def cost(self) -> CostModel:
        """An estimate of the time of one evaluation, which never depends on a clock."""
        return CostModel(self.target)

    @cached_property
    def is_log_concave(self) -> bool:
        """Whether the graph proves the unconstrained posterior log-concave, and so unimodal."""
        return is_log_concave(self.target, self.target.variables)

    @cached_property
    def may_be_multimodal(self) -> bool:
        """Whether a continuous variable enters a mixture or a periodic function."""
        continuous = [variable for variable in self.target.variables if not variable.discrete]
        return has_periodic_function(self.target, continuous) or has_mixture(
            self.target, continuous
        )

    @cached_property
    def is_generalised_linear(self) -> bool:
        """Whether the posterior is log-concave given some scale parameters, as a GLMM's is."""
        hierarchy = self.hierarchy
        return bool(
            hierarchy and hierarchy.is_unimodal and not has_curve(self.target, hierarchy.hyper)
        )

    def is_non_injective(self, variables: Sequence[Variable]) -> bool:
        """Return whether distant values of `variables` may fit alike, given all the others."""
        return has_non_injective_function(self.target, variables) or has_mixture(
            self.target, variables
        )
