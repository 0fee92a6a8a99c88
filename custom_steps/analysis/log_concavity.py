"""A proof from the graph that a density is log-concave, so that it needs no search for modes."""

from collections.abc import Sequence

from pytensor.graph.traversal import toposort

from custom_steps.target import Target, Variable
from custom_steps.target.graphs import Graph
from custom_steps.target.inspection import get_op_name
from custom_steps.target.operations import is_linear

# A *link* names the function of an affine expression of the variables that a graph equals.
_AFFINE, _EXP, _SIGMOID = "affine", "Exp", "Sigmoid"
_TRANSFORM_LINKS = {"log": _EXP, "logodds": _SIGMOID}
_CONCAVE_VALUES = {
    _AFFINE: {"NormalRV", "MvNormalRV", "LaplaceRV", "LogisticRV", "FlatRV"},
    _EXP: {"LogNormalRV", "GammaRV", "ExponentialRV", "HalfNormalRV"},
    _SIGMOID: {"BetaRV"},
}
"""The distributions that are log-concave in their unconstrained value, by its link."""
_CONCAVE_PARAMETERS = {
    "NormalRV": (0, _AFFINE),
    "MvNormalRV": (0, _AFFINE),
    "LogNormalRV": (0, _AFFINE),
    "LaplaceRV": (0, _AFFINE),
    "LogisticRV": (0, _AFFINE),
    "BernoulliRV": (0, _SIGMOID),
    "BinomialRV": (1, _SIGMOID),
    "PoissonRV": (0, _EXP),
}
"""The index and link of a parameter in which, jointly with the value, one is log-concave."""
_REARRANGING = {"DimShuffle", "Subtensor", "AdvancedSubtensor", "Reshape", "ViewOp", "Identity"}


def is_log_concave(target: Target, variables: Sequence[Variable]) -> bool:
    """Return True only if the density is log-concave in `variables`, given any other values."""
    model, links = target.model, dict[Graph, str]()
    for variable in variables:
        link = (
            _AFFINE if variable.transform is None else _TRANSFORM_LINKS.get(variable.transform.name)
        )
        if link is None or get_op_name(variable.rv) not in _CONCAVE_VALUES[link]:
            return False
        links[variable.rv] = link
    inputs = [graph for rv in model.basic_RVs for graph in rv.owner.inputs]
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    for node in toposort([*model.potentials, *observations, *inputs], blockers=model.basic_RVs):
        output = node.outputs[0]
        if output in model.basic_RVs or get_op_name(output) in ("Shape", "Shape_i"):
            continue
        if any(graph in links for graph in node.inputs):
            if (link := _infer_link(output, links)) is None:
                return False
            links[output] = link
    return not any(graph in links for graph in (*model.potentials, *observations)) and all(
        _has_concave_parameters(rv, links) for rv in model.basic_RVs
    )


def _infer_link(graph: Graph, links: dict[Graph, str]) -> str | None:
    name = get_op_name(graph)
    input_links = [links[argument] for argument in graph.owner.inputs if argument in links]
    if set(input_links) == {_AFFINE}:
        if name in (_EXP, _SIGMOID):
            return name
        return _AFFINE if is_linear(graph, set(links)) else None
    # A factor of a rate, such as an exposure, is an offset on the log scale.
    is_offset = name == "Mul" and set(input_links) == {_EXP}
    return input_links[0] if is_offset or (name in _REARRANGING and len(input_links) == 1) else None


def _has_concave_parameters(rv: Graph, links: dict[Graph, str]) -> bool:
    if not any(graph in links for graph in rv.owner.inputs):
        return True
    if (expected := _CONCAVE_PARAMETERS.get(get_op_name(rv))) is None:
        return False
    parameters = enumerate(rv.owner.op.dist_params(rv.owner))
    return [(index, links[graph]) for index, graph in parameters if graph in links] == [expected]
