"""Substitution of the functions in `simd` into a graph, so that LLVM can vectorise its loops."""

import pytensor.scalar as ps
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.elemwise import Elemwise

from custom_steps.internals import register_implementation
from custom_steps.target.operations import get_core_op, is_float64
from custom_steps.target.rewrites import simd
from custom_steps.target.rewrites.packing import is_outer_graph
from custom_steps.target.rewrites.singular import BEFORE_FUSION
from custom_steps.target.traversal import iter_reachable

MIN_SIMD_LENGTH = 24  # For shorter loops, the scalar library functions are faster.
SIMD_FUNCTIONS = {
    ps.Exp: simd.exp,
    ps.Expm1: simd.expm1,
    ps.GammaLn: simd.gammaln,
    ps.Log: simd.log,
    ps.Log1mexp: simd.log1mexp,
    ps.Log1p: simd.log1p,
    ps.Pow: simd.power,
    ps.Sigmoid: simd.sigmoid,
    ps.Softplus: simd.softplus,
}
_ROUNDING_OPS = (
    *(ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero),
    *(ps.IntDiv, ps.Mod, ps.Sign),
)
# Each subclass inherits what PyTensor needs to fuse it with adjacent Ops.
_SIMD_OPS = {base: type(f"Simd{base.__name__}", (base,), {}) for base in SIMD_FUNCTIONS}
for _op_class in _SIMD_OPS.values():
    register_implementation(_op_class)(lambda op: (SIMD_FUNCTIONS[type(op).__base__], None))


@graph_rewriter
def _substitute_simd_ops(graph: FunctionGraph) -> None:
    nodes = graph.toposort()
    exact = _find_exact_variables(nodes, graph.inputs[:1] if is_outer_graph(graph) else [])
    for node in nodes:
        simd_op = isinstance(node.op, Elemwise) and _SIMD_OPS.get(type(node.op.scalar_op))
        if not simd_op or node.out in exact or not all(map(is_float64, node.inputs)):
            continue
        # Only the loop over the last axis is vectorised.
        length = node.out.type.shape[-1] if node.out.type.ndim else 1
        if not length or length >= MIN_SIMD_LENGTH:
            graph.replace(node.out, Elemwise(simd_op())(*node.inputs), reason="simd")


def _find_exact_variables(nodes: list[Apply], continuous_inputs: list[Variable]) -> set[Variable]:
    """Return the variables in which an error in the last bit can change the result discretely.

    In floor(2.0 ** k) or gammaln(k) == 0, a discrete k puts a value exactly on a discontinuity.
    A function of a continuous coordinate is there with probability zero.
    """
    continuous, thresholded, powers = set(continuous_inputs), [], []
    for node in nodes:
        op = get_core_op(node.outputs[0])
        smooth = [] if isinstance(op, _ROUNDING_OPS) else list(filter(_is_float, node.outputs))
        if not continuous.isdisjoint(node.inputs):
            continuous.update(smooth)
        elif isinstance(op, ps.Pow):  # 2.0 ** k - 8 must be zero, whatever reads it.
            powers += node.outputs
        elif not smooth and isinstance(op, ps.ScalarOp):
            thresholded += node.inputs

    def get_float_inputs(variable: Variable) -> list[Variable]:
        return variable.owner.inputs if variable.owner and _is_float(variable) else []

    return {*powers, *iter_reachable(thresholded, get_float_inputs)}


def _is_float(variable: Variable) -> bool:
    return getattr(variable.type, "dtype", "").startswith("float")


SIMD_REWRITE = _substitute_simd_ops, BEFORE_FUSION
