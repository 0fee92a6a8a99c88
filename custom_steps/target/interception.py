"""Routing the calls of the user's Python Ops through a handler, which may cache or count them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Apply, FunctionGraph, Op
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.graph.traversal import toposort
from pytensor.tensor.type import DenseTensorType

from custom_steps.internals.object_mode import uses_object_mode
from custom_steps.target.operations import Graph
from custom_steps.target.rewrites.copying import COPY_REWRITE, is_user_op
from custom_steps.target.traversal import rebuild_graphs

type CallHandler = Callable[[Apply, Sequence[Any]], Sequence[Any]]
"""Maps a node and the values of its inputs to the values of its outputs."""

CALL_HANDLER: ContextVar[CallHandler | None] = ContextVar("call_handler", default=None)


def is_python_call(node: Apply) -> bool:
    """Return whether `node` applies the user's own `perform` method to dense arrays."""
    op = node.op
    return (
        (isinstance(op, FromFunctionOp) or is_user_op(op))
        and not (op.destroy_map or op.view_map or hasattr(op, "fgraph"))
        and all(isinstance(x.type, DenseTensorType) for x in (*node.inputs, *node.outputs))
        and type(op).make_thunk is Op.make_thunk
        and uses_object_mode([node])
    )


def perform_node(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of the Op of `node` at `inputs`."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, inputs, storage)
    return [value for (value,) in storage]


def detach_node(node: Apply) -> Apply:
    """Return a node with the same Op and types, which is not part of any graph."""
    return Apply(node.op, [x.type() for x in node.inputs], [x.type() for x in node.outputs])


class InterceptedCall(Op):
    """Applies the Op of `node`, through `CALL_HANDLER` if that is set."""

    __props__ = ("op", "output_types")

    def __init__(self, node: Apply) -> None:
        self.op, self.output_types = node.op, tuple(output.type for output in node.outputs)
        self._node = detach_node(node)

    def __str__(self) -> str:
        return str(self.op)

    def make_node(self, *inputs: Graph) -> Apply:
        return Apply(self, inputs, [output_type() for output_type in self.output_types])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        if (handler := CALL_HANDLER.get()) is None:
            self.op.perform(self._node, inputs, outputs)
            return
        for storage, value in zip(outputs, handler(self._node, inputs), strict=True):
            storage[0] = value


def _intercept_node(node: Apply) -> list[Graph] | None:
    return InterceptedCall(node).make_node(*node.inputs).outputs if is_python_call(node) else None


def intercept_calls(graphs: Sequence[Graph]) -> list[Graph]:
    """Return `graphs` with an `InterceptedCall` in place of each Python call."""
    if not any(map(is_python_call, toposort(graphs))):
        return list(graphs)
    return rebuild_graphs(graphs, lambda _, node: _intercept_node(node))


@graph_rewriter
def _intercept_compiled_calls(graph: FunctionGraph) -> None:
    for node in graph.toposort():
        if outputs := _intercept_node(node):
            graph.replace_all(list(zip(node.outputs, outputs, strict=True)), reason="interception")


INTERCEPTION_REWRITE = _intercept_compiled_calls, COPY_REWRITE[1] + 1
