"""Detection of the variables in which a model is linear, and of their hyperparameters.

The result only selects among valid kernels. It excludes models whose modes need a global search.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from pymc import Model
from pytensor.graph import ancestors
from pytensor.graph.traversal import toposort

from custom_steps.analysis.factors import MIN_GROUP_COUNT
from custom_steps.target import Target, Variable
from custom_steps.target.caching import cache_on_owner
from custom_steps.target.graphs import Graph, find_dependents, get_scalar_op
from custom_steps.target.inspection import get_op_name, is_random, iter_components
from custom_steps.target.operations import Linearity, get_op_properties, is_linear

_INVERSE_LINKS = {"Exp", "Sigmoid", "Softplus", "Erf", "Erfc", "Softmax"}
_LOG_CONCAVE_FAMILIES = {
    *("NormalRV", "MvNormalRV", "ZeroSumNormalRV", "ICARRV", "CARRV", "FlatRV", "LogNormalRV"),
    *("RandomWalkRV", "AutoRegressiveRV", "BernoulliRV", "BinomialRV", "CategoricalRV"),
    *("MultinomialRV", "PoissonRV", "NegBinomialRV", "GammaRV", "ExponentialRV"),
}
"""Log-concave in their location, under the usual links."""
_EXTREME_COORDINATE = -20.0


class Hierarchy(NamedTuple):
    """A partition of a model's variables into latent variables and hyperparameters."""

    latent: list[Variable]
    """In order of decreasing size."""
    hyper: list[Variable]
    scaled: list[Variable]
    """The latent variables that hyperparameters multiply, or are the parameters of."""
    is_unimodal: bool
    """Whether the latent variables have one mode given the hyperparameters."""


def has_cross_product(target: Target, groups: Sequence[Sequence[Variable]]) -> bool:
    """Return whether the model has a product or ratio of functions of two different `groups`."""
    roots = _get_parameter_graphs(target.model)
    dependents = [find_dependents(roots, [x.rv for x in group]) for group in groups]
    return any(
        first in one and second in other
        for x in set().union(*dependents)
        if _is_product(x)
        for first, second in permutations(x.owner.inputs, 2)
        for one, other in permutations(dependents, 2)
    )


def _get_parameter_graphs(model: Model) -> list[Graph]:
    return [
        *model.potentials,
        *(parameter for rv in model.basic_RVs for parameter in rv.owner.inputs),
    ]


def _is_product(graph: Graph) -> bool:
    return get_op_name(graph) == "Dot" or isinstance(get_scalar_op(graph), ps.Mul | ps.TrueDiv)


@cache_on_owner
def find_hierarchy(target: Target) -> Hierarchy | None:
    """Return the partition, if latent variables act only through links of affine functions."""
    model, variables = target.model, target.variables
    if any(x.discrete or x.circular for x in variables):
        return None
    roots = _get_parameter_graphs(model)
    nodes = list(toposort(roots, blockers=model.basic_RVs))
    unbounded = [
        v for v in variables if not v.transformed or get_op_name(v.rv) == "ZeroSumNormalRV"
    ]
    # A small variable that is the only input of an inverse link is a scale, such as a log sd.
    large_dependents = _find_dependents_among(
        nodes, [v for v in unbounded if v.size >= MIN_GROUP_COUNT]
    )
    link_inputs = [n.inputs[0] for n in nodes if get_op_name(n.outputs[0]) in _INVERSE_LINKS]
    scales = set(ancestors([x for x in link_inputs if x not in large_dependents], model.basic_RVs))
    latent = sorted(
        (v for v in unbounded if v.rv in large_dependents or v.rv not in scales),
        key=lambda v: -v.size,
    )
    hyper = [v for v in variables if v not in latent]

    affine, products = {v.rv for v in latent}, []
    linked_outputs: set[Graph] = set()
    for node in nodes:
        output, latent_inputs = (
            node.outputs[0],
            [e for e in node.inputs if e in affine or e in linked_outputs],
        )
        if not latent_inputs or get_op_name(output) == "Shape":
            continue
        is_affine = is_linear(output, affine, exact=False) or is_random(output)
        if isinstance(get_scalar_op(output), ps.Log) and _is_exponential(node.inputs[0], affine):
            affine.add(output)  # PyMC's negative binomial takes the log of its mean.
        elif is_affine and not linked_outputs.intersection(latent_inputs):
            affine.update(node.outputs)
            if _is_product(output):
                products.append((latent_inputs, [x for x in node.inputs if x not in latent_inputs]))
        elif len(latent_inputs) == 1 and (
            _is_elementwise_rescaling(output)
            if latent_inputs[0] in linked_outputs
            else get_op_name(output) in _INVERSE_LINKS
        ):
            linked_outputs.add(output)
        else:
            return None

    # A location and a scale that both vary are far from jointly normal.
    if any(
        len((affine | linked_outputs).intersection(rv.owner.inputs)) > 1 for rv in model.basic_RVs
    ):
        return None
    hyper_dependents = find_dependents([*roots, *model.free_RVs], [v.rv for v in hyper])
    scaling = [pair for pair in products if hyper_dependents.intersection(pair[1])]
    multiplied, multiplying = (
        set(ancestors([x for pair in scaling for x in pair[side]], model.basic_RVs))
        for side in (0, 1)
    )
    scaled = [v for v in latent if v.rv in hyper_dependents or v.rv in multiplied]
    if not scaled or linked_outputs.intersection(x for v in variables for x in v.rv.owner.inputs):
        return None
    # A loading and its factor could change sign together.
    loadings = [v.name for v in hyper if v.transformed and v.rv in multiplying]
    minima = (
        target.constrain(np.full((1, target.size), _EXTREME_COORDINATE), loadings)
        if loadings
        else {}
    )
    if any((x < 0).any() for x in minima.values()):
        return None
    return Hierarchy(
        latent, hyper, scaled, _is_conditionally_unimodal(target, affine | linked_outputs)
    )


def _is_exponential(graph: Graph, affine: set[Graph]) -> bool:
    """Return whether `graph` is exp of an `affine` graph, possibly times one factor."""
    factors = graph.owner.inputs if isinstance(get_scalar_op(graph), ps.Mul) else [graph]
    return any(
        isinstance(get_scalar_op(x), ps.Exp) and x.owner.inputs[0] in affine for x in factors
    )


def _is_elementwise_rescaling(graph: Graph) -> bool:
    """Return whether `graph` shifts, scales or divides by a link's output, element by element."""
    properties = get_op_properties(graph)
    if get_scalar_op(graph):
        return properties.linearity is not Linearity.NONLINEAR
    return properties.is_selection and properties.preserves_sum


def _find_dependents_among(nodes: Sequence[Graph], variables: Sequence[Variable]) -> set[Graph]:
    dependents = {variable.rv for variable in variables}
    for node in nodes:
        if dependents.intersection(node.inputs):
            dependents.update(node.outputs)
    return dependents


def _is_conditionally_unimodal(target: Target, latent_dependents: set[Graph]) -> bool:
    """Return whether the latent terms are log-concave. Priors of small variables are exempt."""
    model, large_rvs = target.model, {v.rv for v in target.variables if v.size >= MIN_GROUP_COUNT}
    affected_rvs = [
        rv
        for rv in model.basic_RVs
        if rv in large_rvs & latent_dependents or latent_dependents & {*rv.owner.inputs}
    ]
    components = (
        component
        for rv in affected_rvs
        for component in iter_components(rv, set(model.basic_RVs) - {rv})
    )
    return not latent_dependents.intersection(model.potentials) and all(
        get_op_name(component) in _LOG_CONCAVE_FAMILIES
        for component in components
        if is_random(component)
    )
