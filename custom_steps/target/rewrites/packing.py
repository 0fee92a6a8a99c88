"""Packing of a graph's data into two flat arrays, so that the data are not compiled in.

Every graph then has the same signature, and models that differ only in their data or in their
priors' constants share their machine code, in memory and on disk.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.basic import ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.variable import TensorConstant

from custom_steps.internals import make_array_reader, register_implementation
from custom_steps.target.rewrites.simd import aligned_empty
from custom_steps.target.rewrites.singular import BEFORE_FUSION

FINAL_POSITION = 1000
"""A position after all of PyTensor's rewrites, which fold constants and depend on their values."""
_MAX_INLINE_INTEGERS = 4  # An integer array this short is more often a shape than data.
_INLINE_CONSTANTS = 0, 0.5, 1, 2, np.inf  # These are usually part of a formula.
_CACHE_LINE_FLOATS = 8  # Each array starts on a cache line.


class Packing:
    """Allocates offsets in the two arrays, for data and for a graph's constants."""

    def __init__(self) -> None:
        self.inputs = pt.dvector("floats"), pt.lvector("ints")
        for array in self.inputs:
            array.tag.packed = True
        self._constants: list[np.ndarray] = []
        self._descriptor_length = 0
        self._fortran_offsets: set[int] = set()

    def add_array(self, template: Variable, inputs: Sequence[Variable] = ()) -> Variable:
        """Allocate the next array, and return a placeholder with the type of `template`."""
        start, self._descriptor_length = (
            self._descriptor_length,
            self._descriptor_length + 1 + template.type.ndim,
        )
        return _ReadPacked(template.type.dtype, template.type.shape)(
            *(inputs or self.inputs), np.int64(start)
        )

    def get_rewrites(self) -> list[tuple[Any, float]]:
        """Return the rewrites that pack constants, each with its position among PyTensor's."""
        return [
            (_restrict_to_outer_graph(self._pack_scalars), BEFORE_FUSION + 0.1),
            (_restrict_to_outer_graph(self._pack_constant_arrays), FINAL_POSITION),
        ]

    def _pack_scalars(self, graph: FunctionGraph) -> None:
        """Pack scalar constants before fusion inlines them into the loops that read them."""
        placeholders: dict[Variable, Variable] = {}
        for node in graph.toposort():
            for index, operand in enumerate(node.inputs if isinstance(node.op, Elemwise) else ()):
                if _is_packable_scalar(operand):
                    placeholders[operand] = (
                        placeholders[operand]
                        if operand in placeholders
                        else self._pack_constant(operand, graph)
                    )
                    graph.change_node_input(node, index, placeholders[operand], reason="packing")

    def _pack_constant_arrays(self, graph: FunctionGraph) -> None:
        for node in graph.toposort():
            for constant in filter(_is_packable_array, dict.fromkeys(node.inputs)):
                graph.replace(constant, self._pack_constant(constant, graph), reason="packing")
        for node in graph.toposort():
            if (specialised := self._specialise_read(graph, node)) is not None:
                graph.replace(node.out, specialised, reason="packing")

    def _pack_constant(self, constant: TensorConstant, graph: FunctionGraph) -> Variable:
        self._constants.append(constant.data)
        return self.add_array(constant, graph.inputs[1:])

    def _specialise_read(self, graph: FunctionGraph, node: Apply) -> Variable | None:
        if isinstance(node.op, ScalarFromTensor):
            source = node.inputs[0].owner
            while source and isinstance(source.op, DimShuffle):
                source = source.inputs[0].owner
            if source and isinstance(source.op, _ReadPacked):
                return _ReadPacked(source.op.dtype, None)(*source.inputs)
        # BLAS multiplies by a tall matrix several times faster if its columns are contiguous.
        is_tall = isinstance(node.op, _ReadPacked) and _is_tall(node.op.shape or ())
        if is_tall and all(isinstance(client.op, Dot) for client, _ in graph.clients[node.out]):
            self._fortran_offsets.add(int(node.inputs[2].data))
            return _ReadPacked(node.op.dtype, node.op.shape, "F")(*node.inputs)
        return None

    def pack_arrays(self, data: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes of `data` and of the constants, and each array's start and shape."""
        arrays = [*data, *self._constants]
        starts = _CACHE_LINE_FLOATS * np.cumsum(
            [0, *(-(-array.nbytes // (8 * _CACHE_LINE_FLOATS)) for array in arrays)]
        )
        floats = aligned_empty(int(starts[-1]))
        ints: list[int] = []
        for start, array in zip(starts, arrays, strict=False):
            stored = array.T if len(ints) in self._fortran_offsets else array
            floats[start:].view(array.dtype)[: array.size].reshape(stored.shape)[...] = stored
            ints += start, *array.shape
        return floats, np.array(ints, np.int64)


def is_outer_graph(graph: FunctionGraph) -> bool:
    """Return whether `graph` takes the flat vector and the packed arrays, unlike an inner graph."""
    return [hasattr(variable.tag, "packed") for variable in graph.inputs] == [False, True, True]


def _restrict_to_outer_graph(rewrite: Callable[[FunctionGraph], None]) -> Any:
    """Skip inner graphs, which PyTensor also rewrites but which cannot read the two arrays."""

    def apply_rewrite(graph: FunctionGraph) -> None:
        if is_outer_graph(graph):
            rewrite(graph)

    return graph_rewriter(apply_rewrite)


def _is_dense_constant(graph: Variable) -> bool:
    return isinstance(graph, TensorConstant) and isinstance(graph.data, np.ndarray)


def _is_packable_scalar(graph: Variable) -> bool:
    is_scalar = _is_dense_constant(graph) and graph.dtype == "float64" and graph.data.size == 1
    return is_scalar and abs(graph.data.item()) not in _INLINE_CONSTANTS


def _is_packable_array(graph: Variable) -> bool:
    if not _is_dense_constant(graph):
        return False
    return bool(graph.data.size > (1 if graph.dtype == "float64" else _MAX_INLINE_INTEGERS))


def _is_tall(shape: tuple[int | None, ...]) -> bool:
    """Return whether there are more rows than columns, or the row count is unknown."""
    return len(shape) == 2 and (shape[0] is None or shape[0] > (shape[1] or np.inf))


class _ReadPacked(Op):
    """The array whose start in `floats` and whose shape are stored at an offset in `ints`.

    If `shape` is None, the output is the first element, as a scalar.
    """

    __props__ = ("dtype", "shape", "order")

    def __init__(self, dtype: str, shape: tuple[int | None, ...] | None, order: str = "C") -> None:
        self.dtype, self.shape, self.order = dtype, shape, order
        self.view_map = {} if shape is None else {0: [0]}

    def make_node(self, floats: Variable, ints: Variable, offset: Any) -> Apply:
        is_scalar = self.shape is None
        output_type = (
            ps.get_scalar_type(self.dtype) if is_scalar else pt.TensorType(self.dtype, self.shape)
        )
        return Apply(self, [floats, ints, pt.as_tensor(offset)], [output_type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        raise NotImplementedError("Only compiled code reads packed data")


@register_implementation(_ReadPacked)
def _get_reader(op: _ReadPacked) -> tuple[Callable[..., Any], object]:
    signature = op.dtype, None if op.shape is None else len(op.shape), op.order
    return make_array_reader(*signature), signature
