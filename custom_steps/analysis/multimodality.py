"""Forms of a graph that tend to make several modes. They set the effort, and never a result."""

from collections.abc import Sequence

import pytensor.scalar as ps
from pymc import Model

from custom_steps.target import Target, Variable
from custom_steps.target.graphs import Graph, find_dependents, get_scalar_op
from custom_steps.target.inspection import get_op_name, iter_components
from custom_steps.target.rewrites.cancellation import is_mixture

_PERIODIC_OPS = (ps.Sin, ps.Cos, ps.Tan, ps.Mod)
_NON_INJECTIVE_OPS = (*_PERIODIC_OPS, ps.Sqr, ps.Pow, ps.Abs)


def has_periodic_function(target: Target, variables: Sequence[Variable]) -> bool:
    """Return whether the log density has a periodic function of `variables`."""
    varying = find_dependents(target.terms, [variable.value for variable in variables])
    return any(isinstance(get_scalar_op(graph), _PERIODIC_OPS) for graph in varying)


def has_non_injective_function(target: Target, variables: Sequence[Variable]) -> bool:
    """Return whether a power, absolute value or periodic function of them sets a parameter."""
    model = target.model
    parameters = [*model.potentials, *(p for rv in model.basic_RVs for p in rv.owner.inputs)]
    varying = find_dependents(parameters, [variable.rv for variable in variables])
    return any(
        isinstance(get_scalar_op(graph), _NON_INJECTIVE_OPS) or _is_square(graph)
        for graph in varying
    )


def has_mixture(target: Target, variables: Sequence[Variable]) -> bool:
    """Return whether `variables` enter a mixture, other than a zero-inflated likelihood."""
    model = target.model
    varying = find_dependents(target.terms, [variable.value for variable in variables])
    inflated = {rv for rv in model.observed_RVs if _is_zero_inflated(rv, model)}
    sources = (*model.basic_RVs, *model.potentials)
    return any(
        source not in inflated and term in varying and is_mixture(term)
        for source, term in zip(sources, target.terms, strict=True)
    )


def has_curve(target: Target, hyperparameters: Sequence[Variable]) -> bool:
    """Return whether `hyperparameters` meet an array of data directly, as a decay rate does.

    A scale does not: it multiplies other variables, or is a distribution's parameter.
    """
    model = target.model
    parameters = [*model.potentials, *(p for rv in model.basic_RVs for p in rv.owner.inputs)]
    others = [variable.rv for variable in target.variables if variable not in hyperparameters]
    varying = find_dependents(parameters, [variable.rv for variable in hyperparameters])
    return any(
        graph not in varying and not all(graph.type.broadcastable)
        for output in varying - find_dependents(parameters, others)
        if get_scalar_op(output)
        for graph in output.owner.inputs
    )


def _is_square(graph: Graph) -> bool:
    is_product = isinstance(get_scalar_op(graph), ps.Mul)
    return is_product and len(set(graph.owner.inputs)) < len(graph.owner.inputs)


def _is_zero_inflated(rv: Graph, model: Model) -> bool:
    components = iter_components(rv, set(model.basic_RVs) - {rv})
    return any(get_op_name(component) == "DiracDeltaRV" for component in components)
