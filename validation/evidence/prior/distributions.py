"""Which distributions are proved to have a density that integrates to one, given valid parameters.

The proof is an allowlist. A distribution outside it is *opaque*: its forward draws need not follow
its density, so its mass is estimated from the density alone.
"""

from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.scan.op import Scan

from custom_steps.toolkit import Graph, get_default_transform, inspection, is_user_op

from .ranges import REAL, RangeAnalysis, get_fixed_support
from .traversal import GraphFold, expand_inner_graph, get_value_inputs, iter_unvisited

IMPROPER_OPS = FlatRV, HalfFlatRV
_ELEMENTARY_MODULES = (
    "pymc.distributions.continuous",
    "pymc.distributions.discrete",
    "pymc.distributions.multivariate",
    "pytensor.tensor.random",
)
_REARRANGING = {"DimShuffle", "Join", "MakeVector", "Scan", "SpecifyShape", "Subtensor"}
_INTEGER_BIJECTIONS = {"Add", "Neg", "Sub"}
_REAL_BIJECTIONS = {*_INTEGER_BIJECTIONS, "CumOp", "Exp", "Mul", "Sigmoid", "TrueDiv"}
_BOUNDED_COUNTS = "BernoulliRV", "BetaBinomialRV", "BinomialRV", "CategoricalRV"


def is_elementary(op: Any) -> bool:
    """Return whether `op` is a library distribution, as opposed to a custom or composite one."""
    return type(op).__module__.startswith(_ELEMENTARY_MODULES)


def is_distribution(variable: Graph) -> bool:
    """Return whether `variable` is the draw of a distribution, and not its next generator."""
    return isinstance(variable.type, pt.TensorType) and inspection.is_random(variable)


def iter_components(rv: Graph, model_rvs: Container[Graph]) -> Iterator[Graph]:
    """Yield `rv` and the distributions that it is built from, other than `model_rvs`.

    These are a mixture's components, a random walk's innovations, and the draws in the inner graph
    of a CustomDist.
    """

    def get_components(distribution: Graph) -> list[Graph]:
        candidates = list(distribution.owner.inputs)
        if isinstance(distribution.owner.op, CustomSymbolicDistRV):
            candidates += _iter_inner_variables(distribution)
        return [draw for draw in candidates if is_distribution(draw) and draw not in model_rvs]

    return iter_unvisited([rv], set(), get_components)


def is_normalised(rv: Graph, model_rvs: Container[Graph], analysis: RangeAnalysis) -> bool:
    """Return whether the density of `rv` is proved to be that of its forward draws."""
    for component in iter_components(rv, model_rvs):
        op = component.owner.op
        if not _has_library_density(op):
            return False
        # A density on a manifold is normalised only under its own transform.
        shares_manifold = isinstance(rv.owner.op, MixtureRV) and inspection.has_joint_constraint(rv)
        if (
            component is not rv
            and inspection.has_joint_constraint(component)
            and not shares_manifold
        ):
            return False
        if isinstance(op, TruncatedRV) and not _is_truncation_normalised(component, analysis):
            return False
        if isinstance(op, CustomSymbolicDistRV) and not _is_bijection(component, analysis):
            return False
    return True


def _has_library_density(op: Any) -> bool:
    if isinstance(op, CustomSymbolicDistRV):
        return op.inline_logprob
    return not is_user_op(op) and not isinstance(op, (CustomDistRV, *IMPROPER_OPS))


def _is_truncation_normalised(rv: Graph, analysis: RangeAnalysis) -> bool:
    """Return whether PyMC's normalising constant is right, and positive throughout the prior."""
    base_op = rv.owner.op.base_rv_op
    if not is_elementary(base_op) or isinstance(base_op, IMPROPER_OPS):
        return False
    *base_inputs, lower_bound, upper_bound = rv.owner.inputs
    base = base_op.make_node(*base_inputs).default_output()
    lower, upper = analysis(lower_bound), analysis(upper_bound)
    is_discrete = not rv.dtype.startswith("float")
    # PyMC subtracts the CDF at lower - 1, which is wrong for a fractional bound.
    is_fractional = lower.low != lower.high or np.floor(lower.low) != lower.low
    if is_discrete and lower_bound.dtype.startswith("float") and is_fractional:
        return False
    support = get_fixed_support(base)
    if is_discrete:
        has_fixed_support = support != REAL and inspection.get_op_name(base) not in _BOUNDED_COUNTS
    else:
        has_fixed_support = getattr(get_default_transform(base), "name", "") != "interval"
    if not lower.random and not upper.random:
        return has_fixed_support or not any(analysis(x).random for x in base_inputs[2:])
    overlaps = support[0] <= upper.low and lower.high <= support[1]
    return has_fixed_support and overlaps and (is_discrete or (lower.analytic and upper.analytic))


def _iter_inner_variables(rv: Graph) -> Iterator[Graph]:
    """Yield the variables between a CustomDist's output and the draws in its inner graph."""
    return iter_unvisited(expand_inner_graph(rv.owner)[:1], set(rv.owner.inputs), _get_inner_inputs)


def _get_inner_inputs(variable: Graph) -> list[Graph]:
    if inspection.is_random(variable):
        return []
    if isinstance(inspection.get_core_op(variable), Scan):
        return [*variable.owner.inputs, *expand_inner_graph(variable.owner)]
    return list(get_value_inputs(variable))


def _is_bijection(rv: Graph, analysis: RangeAnalysis) -> bool:
    """Return whether a CustomDist maps its inner draws one to one, as its derived density needs."""
    parameters = {variable for variable in rv.owner.inputs if not is_distribution(variable)}
    is_float = rv.dtype.startswith("float")
    allowed = _REARRANGING | (_REAL_BIJECTIONS if is_float else _INTEGER_BIJECTIONS)
    violations = []

    def depends_on_draw(variable: Graph, operands: list[bool]) -> bool:
        if variable in parameters or not isinstance(variable.type, pt.TensorType):
            return False
        if is_distribution(variable):
            if variable.dtype.startswith("float") != is_float:
                violations.append(variable)
            return True
        if not any(operands):
            return False
        op_name = inspection.get_op_name(variable)
        factors = (
            [analysis(x) for x in variable.owner.inputs] if op_name in ("Mul", "TrueDiv") else []
        )
        is_singular = not all(factor.analytic or factor.nonzero for factor in factors)
        is_undefined = op_name != "Scan" and not all(
            is_draw or analysis(operand).defined
            for operand, is_draw in zip(variable.owner.inputs, operands, strict=True)
        )
        is_buffer = op_name == "IncSubtensor" and variable.owner.op.set_instead_of_inc
        if (op_name not in allowed and not is_buffer) or is_singular or is_undefined:
            violations.append(variable)
        return True

    fold = GraphFold(depends_on_draw, lambda x: [] if x in parameters else _get_inner_inputs(x))
    return fold(expand_inner_graph(rv.owner)[0]) and not violations
