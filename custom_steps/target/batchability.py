"""Static analysis of which expressions can be evaluated with a leading batch axis."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, ancestors
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.random.type import AbstractRandomGeneratorType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.typed_list import TypedListType

from custom_steps.target.graphs import Graph


class Batchability:
    """Properties of each variable of the graph from `inputs`, which vary by row, to `outputs`.

    Attributes
    ----------
    random
        The variables that depend on a random generator.
    ragged
        The variables whose shape may depend on the values of `inputs`, such as ``x[x > 0]``.
    unvectorisable
        The variables that depend on a ragged variable or on a lazy conditional. Vectorising
        them would apply one row's shape to all rows, or evaluate the branch that is not taken.
    """

    def __init__(self, inputs: Sequence[Graph], outputs: Sequence[Graph]) -> None:
        leaves = graph_inputs(outputs, inputs)
        self.random = {x for x in leaves if isinstance(x.type, AbstractRandomGeneratorType)}
        self.ragged: set[Graph] = set()
        self.unvectorisable: set[Graph] = set()
        self._varying = set(inputs)
        for node in toposort(outputs, inputs):
            self._visit(node)

    def _visit(self, node: Apply) -> None:
        for marked in (self.random, self.unvectorisable):
            if not marked.isdisjoint(node.inputs):
                marked.update(node.outputs)
        has_ragged_input = not self.ragged.isdisjoint(node.inputs)
        is_fixed_shape = isinstance(node.op, Shape | Shape_i) and not has_ragged_input
        if is_fixed_shape or self._varying.isdisjoint(node.inputs):
            return
        self._varying.update(node.outputs)
        # A list has no batched form, and hides the shapes of its elements.
        if any(isinstance(out.type, TypedListType) for out in node.outputs):
            self.ragged.update(node.outputs)
            self.unvectorisable.update(node.outputs)
        if isinstance(node.op, IfElse):
            self.unvectorisable.update(node.outputs)
        dynamic = [out for out in node.outputs if None in getattr(out.type, "shape", ())]
        if dynamic and (has_ragged_input or self._shape_depends_on_values(node)):
            self.ragged.update(dynamic)
            self.unvectorisable.update(dynamic)

    def _shape_depends_on_values(self, node: Apply) -> bool:
        """Return False only if the Op infers its output shapes without a varying input's value."""
        if isinstance(node.op, Elemwise | DimShuffle | CAReduce):
            return False
        if isinstance(node.op, IfElse) or not hasattr(node.op, "infer_shape"):
            return True
        input_shapes = [
            tuple(pt.lscalar() for _ in range(x.ndim)) if hasattr(x.type, "shape") else None
            for x in node.inputs
        ]
        try:
            shapes = node.op.infer_shape(node, input_shapes)
        except ShapeError, NotImplementedError:
            return True
        lengths = [pt.as_tensor(length) for shape in shapes for length in shape or ()]
        boundary = {*node.inputs, *node.outputs}
        input_shape_reads = {
            x
            for x in ancestors(lengths, boundary)
            if x not in boundary
            and x.owner
            and isinstance(x.owner.op, Shape | Shape_i)
            and x.owner.inputs[0] in node.inputs
        }
        return not self._varying.isdisjoint(ancestors(lengths, boundary | input_shape_reads))
