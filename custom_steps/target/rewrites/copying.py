"""A rewrite that passes copies to user-defined Ops, which may retain or overwrite their inputs.

Compiled code would otherwise pass views of a chain's buffers and of the packed data. An Op that
caches its last argument would then find every later argument equal to it.
"""

from pytensor.compile.ops import FromFunctionOp, deep_copy_op
from pytensor.graph import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.type import DenseTensorType

from custom_steps.target.rewrites.packing import FINAL_POSITION

_LIBRARY_MODULES = "pymc.", "pytensor.", "abc", "custom_steps.target."
"""Ops from PyTensor's class factories report the module "abc". `UserDensity` is a user Op."""


@graph_rewriter
def _copy_user_op_inputs(graph: FunctionGraph) -> None:
    for node in graph.toposort():
        op = getattr(node.op, "core_op", node.op)
        if isinstance(op, FromFunctionOp) or is_user_op(op):
            for index, variable in enumerate(node.inputs):
                if isinstance(variable.type, DenseTensorType):
                    graph.change_node_input(node, index, deep_copy_op(variable), reason="copying")


def is_user_op(op: object) -> bool:
    """Return whether `op` is defined outside PyMC, PyTensor and this package's rewrites."""
    return not type(op).__module__.startswith(_LIBRARY_MODULES)


COPY_REWRITE = _copy_user_op_inputs, FINAL_POSITION + 1
