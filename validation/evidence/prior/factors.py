"""The factors of a prior that are not proved to integrate to one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import lgamma, prod

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered

from custom_steps.toolkit import Graph, OwnerCache, Target, Variable

from ..averages import Estimate
from .conditions import Condition, find_parameter_conditions
from .distributions import is_normalised
from .ranges import build_range_analysis
from .transforms import find_exchangeable_order, find_transform_conditions, is_transform_truncating
from .traversal import build_dependency_test, iter_unvisited

_CONDITIONS: OwnerCache[tuple[list[Condition], dict[Variable, Ordered]]] = OwnerCache()
_LOG_WEIGHTS: OwnerCache[Graph] = OwnerCache()


@dataclass(frozen=True, eq=False)
class PriorFactors:
    """A closed part of the prior: some variables, their parents, and the weights on them.

    Attributes
    ----------
    variables
        The proper variables, in the order of `target`.
    improper
        The improper variables that they depend on, which are held fixed.
    log_weight
        The sum of `potentials`, or -inf where a condition that was not proved fails.
    is_opaque
        Whether forward draws need not follow the density of `variables`.
    orders
        The transform of every exchangeable ordered variable in the model.
    """

    target: Target
    variables: tuple[Variable, ...]
    improper: tuple[Variable, ...]
    potentials: tuple[Graph, ...]
    log_weight: Graph
    is_opaque: bool
    orders: dict[Variable, Ordered]

    @property
    def cache_key(self) -> tuple[object, ...]:
        return self.log_weight, self.variables, self.improper

    def format_names(self) -> str:
        """Return the quoted names of `variables`, for a message."""
        return ", ".join(repr(variable.name) for variable in self.variables)

    def get_log_order_probability(self, *, inside: bool) -> Estimate:
        """Sum log(1 / K!) over the exchangeable orders `inside` or outside these factors."""
        included = set(self.variables)
        shapes = [variable.shape for variable in self.orders if (variable in included) == inside]
        return Estimate(-sum((prod(shape[:-1]) * lgamma(shape[-1] + 1) for shape in shapes), 0.0))

    def select_columns(self, points: np.ndarray) -> np.ndarray:
        """Return the coordinates of `variables` in rows of `points`."""
        return np.hstack([points[:, variable.columns] for variable in self.variables])

    def get_test_points(self, point: np.ndarray) -> list[np.ndarray]:
        """Return `point` and, if any variable is `improper`, a copy far away in its columns."""
        shifted = point.copy()
        for variable in self.improper:
            shifted[variable.columns] += 1 + np.abs(point[variable.columns])
        return [point, shifted] if self.improper else [point]


def find_prior_factors(
    target: Target,
    potentials: Sequence[Graph],
    improper_rvs: Collection[Graph] = (),
    query: Graph | None = None,
) -> PriorFactors:
    """Return the factors that are not proved to integrate to one under the current data.

    Factors that read `improper_rvs` alone are excluded. With a `query`, return instead the factors
    that determine the prior distribution of that expression.
    """
    model, analysis = target.model, build_range_analysis()
    conditions, orders = _CONDITIONS.get_or_build(
        target, tuple(potentials), lambda: _find_conditions(target, potentials)
    )
    model_rvs, free_rvs = set(model.basic_RVs), set(model.free_RVs)
    unproved = [condition for condition in conditions if not condition.is_proved(analysis)]
    opaque = {condition.loop_rv for condition in unproved if condition.loop_rv is not None}
    opaque.update(
        variable.rv
        for variable in target.variables
        if not is_transform_truncating(variable)
        or not is_normalised(variable.rv, model_rvs, analysis)
    )
    constraints = [condition.holds for condition in unproved if condition.loop_rv is None]
    reads_free = build_dependency_test(free_rvs.__contains__, model_rvs)
    reads_proper = build_dependency_test(free_rvs.difference(improper_rvs).__contains__, model_rvs)
    roots = [
        root
        for root in (*constraints, *potentials, *opaque)
        if reads_proper(root) or not reads_free(root)
    ]

    observed_rvs = set(model.observed_RVs)
    dependencies = set(observed_rvs)

    def include(graphs: Sequence[Graph]) -> None:
        # A forward draw needs the parents that only set its shape too.
        list(iter_unvisited(graphs, dependencies, lambda x: x.owner.inputs if x.owner else ()))

    include(roots if query is None else [query])
    while query is not None:  # Add the factors that share a proper variable with those included.
        shared = (dependencies & free_rvs).difference(improper_rvs)
        is_linked = build_dependency_test(shared.__contains__, observed_rvs)
        linked = list(filter(is_linked, roots))
        if dependencies.issuperset(linked):
            roots = linked
            break
        include(linked)

    selected = set(roots)
    constraints = [constraint for constraint in constraints if constraint in selected]
    potentials = [potential for potential in potentials if potential in selected]
    involved = [variable for variable in target.variables if variable.rv in dependencies]
    return PriorFactors(
        target,
        variables=tuple(variable for variable in involved if variable.rv not in improper_rvs),
        improper=tuple(variable for variable in involved if variable.rv in improper_rvs),
        potentials=tuple(potentials),
        log_weight=_LOG_WEIGHTS.get_or_build(
            target, (*constraints, *potentials), lambda: _build_log_weight(constraints, potentials)
        ),
        is_opaque=not selected.isdisjoint(opaque),
        orders=orders,
    )


def _find_conditions(
    target: Target, potentials: Sequence[Graph]
) -> tuple[list[Condition], dict[Variable, Ordered]]:
    """Return the prior's conditions, and the transform of each exchangeable ordered variable."""
    analysis, orders = build_range_analysis(), {}
    conditions = find_parameter_conditions(target.model, potentials)
    for variable in filter(is_transform_truncating, target.variables):
        if order := find_exchangeable_order(variable, analysis):
            orders[variable] = order
        conditions += find_transform_conditions(variable, order)
    return conditions, orders


def _build_log_weight(constraints: Sequence[Graph], potentials: Sequence[Graph]) -> Graph:
    log_weight = sum(
        (potential.sum() for potential in potentials), pt.constant(0.0, dtype="float64")
    )
    return pt.where(pt.stack(constraints).all(), log_weight, -np.inf) if constraints else log_weight
