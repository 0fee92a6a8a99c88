"""Propagation of dependency patterns through a graph.

Each kind of Op has a rule. An Op without a rule depends on all of its inputs, so a dependency can
be overstated but never missed. Only expressions of data alone are evaluated.
"""

from collections.abc import Sequence
from functools import partial, singledispatchmethod
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Constant, ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import (
    Alloc,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    TensorFromScalar,
)
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    BaseSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from custom_steps.analysis.dependencies import (
    MAX_DEPENDENCIES,
    NO_COLUMN,
    Dependencies,
    concatenate_dependencies,
    gather_dependencies,
    make_dense,
    map_dependencies,
    merge_axes,
    unite_dependencies,
)
from custom_steps.target.coordinates import Variable
from custom_steps.target.graphs import Graph, NumpyFunction, get_data
from custom_steps.target.traversal import inline_inner_graph, iter_pending_nodes

Node = Any


class Traced(NamedTuple):
    """An array that depends on free variables. A length is None unless it is proved to be fixed."""

    shape: tuple[Any, ...]
    dependencies: Dependencies


class Tracer:
    """The dependency patterns of graphs of the flat `vector`, for the current data."""

    def __init__(self, vector: Graph, variables: Sequence[Variable]) -> None:
        columns = np.arange(vector.type.shape[0], dtype=np.int32)[:, None]
        masks = {v: (v.columns.start <= columns) & (columns < v.columns.stop) for v in variables}
        dependencies: Dependencies = {
            v: np.where(mask, columns, NO_COLUMN) for v, mask in masks.items()
        }
        self._traced = {vector: Traced(vector.type.shape, dependencies)}
        self._values: dict[Graph, Any] = {}
        self._visited: set[Graph] = set()
        self._structural: list[Graph] = []

    def trace(self, graph: Graph) -> Traced:
        """Return the shape and dependency pattern of `graph`."""
        self._trace_nodes(graph)
        return self._get_traced(graph)

    def get_fixed_value(self, graph: Graph) -> np.ndarray | None:
        """Return the value of `graph` if it depends only on data, and otherwise None."""
        self._trace_nodes(graph)
        return None if graph in self._traced else np.asarray(self._record_value(graph))

    def _trace_nodes(self, graph: Graph) -> None:
        for node in iter_pending_nodes(graph, self._visited):
            if any(variable in self._traced for variable in node.inputs):
                traced_outputs = self._apply_rule(node.op, node) or [
                    self._trace_unknown(node, variable) for variable in node.outputs
                ]
                self._traced |= {
                    output: traced
                    for output, traced in zip(node.outputs, traced_outputs, strict=True)
                    if output not in self._values
                }
            self._visited.update(node.outputs)

    def get_structural_data(self) -> list[Graph]:
        """Return the shared variables whose values, not only shapes, determine any pattern."""
        shapes = [variable for variable in self._visited if isinstance(variable.owner.op, Shape)]
        return [
            leaf for leaf in ancestors(self._structural, shapes) if isinstance(leaf, SharedVariable)
        ]

    def _get_traced(self, graph: Graph) -> Traced:
        return self._traced.get(graph) or Traced(np.shape(self._evaluate(graph)), {})

    def _record_value(self, graph: Graph) -> Any:
        self._structural.append(graph)
        return self._evaluate(graph)

    def _evaluate(self, graph: Graph) -> Any:
        """Evaluate a graph of the data and of fixed shapes."""
        for node in iter_pending_nodes(graph, self._values):
            op = node.op
            storage: list[list[Any]] = [[None] for _ in node.outputs]
            if not isinstance(op, Elemwise | DimShuffle | CAReduce | Shape | Blockwise):
                # The output's shape may depend on these values.
                self._structural += node.inputs[isinstance(op, BaseSubtensor | Alloc | Reshape) :]
            values = [self._values[x] if x.owner else get_data(x) for x in node.inputs]
            if isinstance(op, CheckAndRaise):
                storage = [values[:1]]
            elif hasattr(op, "fgraph"):  # `perform` would compile the inner graph.
                inputs = [Constant(x.type, v) for x, v in zip(node.inputs, values, strict=True)]
                storage = [[v] for v in NumpyFunction([], op.make_node(*inputs).outputs)()]
            else:
                with np.errstate(all="ignore"):
                    op.perform(node, values, storage)
            self._values |= {out: v for out, (v,) in zip(node.outputs, storage, strict=True)}
        return self._values[graph] if graph.owner else get_data(graph)

    def _trace_unknown(self, node: Node, output: Graph) -> Traced:
        dependencies = make_dense(
            self._traced[x].dependencies for x in node.inputs if x in self._traced
        )
        return Traced(getattr(output.type, "shape", ()), dependencies)

    def _are_fixed(self, graphs: Sequence[Graph]) -> bool:
        return not any(graph in self._traced for graph in graphs)

    def _enumerate_elements(self, graph: Graph) -> np.ndarray | None:
        """Return the flat index of each element of `graph`, or None if its shape can vary."""
        shape = self._get_traced(graph).shape
        return None if None in shape else np.arange(prod(shape)).reshape(shape)

    def _gather_elements(self, graph: Graph, sources: np.ndarray) -> Traced:
        shape, dependencies = self._get_traced(graph)
        return Traced(np.shape(sources), gather_dependencies(dependencies, shape, sources))

    @singledispatchmethod
    def _apply_rule(self, op: object, node: Node) -> list[Traced] | None:
        """Trace the outputs of `node`, or return None if no rule applies."""
        return None

    @_apply_rule.register
    def _trace_elementwise(self, op: Elemwise, node: Node) -> list[Traced] | None:
        shapes, patterns = zip(*map(self._get_traced, node.inputs), strict=True)
        return [Traced(_broadcast_shapes(shapes), unite_dependencies(patterns))] * len(node.outputs)

    @_apply_rule.register
    def _trace_identity(
        self, op: TypeCastingOp | SpecifyShape | ScalarFromTensor | TensorFromScalar, node: Node
    ) -> list[Traced] | None:
        return [self._get_traced(node.inputs[0])] if self._are_fixed(node.inputs[1:]) else None

    @_apply_rule.register
    def _trace_check(self, op: CheckAndRaise, node: Node) -> list[Traced] | None:
        (shape, dependencies), *conditions = map(self._get_traced, node.inputs)
        return [
            Traced(
                shape, dependencies | make_dense(condition.dependencies for condition in conditions)
            )
        ]

    @_apply_rule.register
    def _trace_shape(self, op: Shape, node: Node) -> list[Traced] | None:
        if None in (shape := self._get_traced(node.inputs[0]).shape):
            return None
        self._values[node.outputs[0]] = np.array(shape, np.int64)
        return [Traced((len(shape),), {})]

    @_apply_rule.register
    def _trace_dimshuffle(self, op: DimShuffle, node: Node) -> list[Traced] | None:
        shape, dependencies = self._get_traced(node.inputs[0])

        def shuffle_axes(columns: np.ndarray) -> np.ndarray:
            lengths = [1 if axis == "x" else columns.shape[axis] for axis in op.new_order]
            return columns.transpose(*op.shuffle, *op.drop, -1).reshape(*lengths, columns.shape[-1])

        lengths = tuple(1 if axis == "x" else shape[axis] for axis in op.new_order)
        return [Traced(lengths, map_dependencies(dependencies, shuffle_axes))]

    @_apply_rule.register
    def _trace_reduction(self, op: CAReduce | CumOp, node: Node) -> list[Traced] | None:
        shape, dependencies = self._get_traced(node.inputs[0])
        axes = np.arange(len(shape)) if op.axis is None else np.atleast_1d(op.axis)
        axes = tuple(int(axis) % len(shape) for axis in axes if shape)  # A scalar has none.
        if isinstance(op, CumOp):
            return None if op.axis is None else [Traced(shape, merge_axes(dependencies, axes))]
        kept = tuple(length for axis, length in enumerate(shape) if axis not in axes)
        return [
            Traced(
                kept,
                map_dependencies(
                    merge_axes(dependencies, axes), lambda columns: columns.squeeze(axes)
                ),
            )
        ]

    @_apply_rule.register
    def _trace_alloc(self, op: Alloc, node: Node) -> list[Traced] | None:
        if not self._are_fixed(node.inputs[1:]):
            return None
        shape = tuple(int(self._record_value(length)) for length in node.inputs[1:])
        padding = (None,) * (len(shape) - node.inputs[0].ndim)
        return [
            Traced(
                shape,
                map_dependencies(
                    self._get_traced(node.inputs[0]).dependencies, lambda r: r[padding]
                ),
            )
        ]

    @_apply_rule.register
    def _trace_rearrangement(
        self, op: Reshape | ExtractDiag | Subtensor, node: Node
    ) -> list[Traced] | None:
        array, *parameters = node.inputs
        if isinstance(op, Subtensor) and not self._are_fixed(parameters):
            return self._trace_indexing(op, node)
        if not self._are_fixed(parameters) or (indices := self._enumerate_elements(array)) is None:
            return None
        storage: list[list[Any]] = [[None]]
        op.perform(node, [indices, *map(self._record_value, parameters)], storage)
        return [self._gather_elements(array, storage[0][0])]

    @_apply_rule.register
    def _trace_join(self, op: Join | MakeVector, node: Node) -> list[Traced] | None:
        indices = [
            index for index in map(self._enumerate_elements, node.inputs) if index is not None
        ]
        if len(indices) < len(node.inputs):
            return None
        axis = getattr(op, "axis", 0)
        shapes = [np.atleast_1d(index).shape for index in indices]
        parts = [self._get_traced(operand).dependencies for operand in node.inputs]
        shape = list(shapes[0])
        shape[axis] = sum(part_shape[axis] for part_shape in shapes)
        return [Traced(tuple(shape), concatenate_dependencies(parts, shapes, axis % len(shape)))]

    @_apply_rule.register
    def _trace_indexing(self, op: AdvancedSubtensor, node: Node) -> list[Traced] | None:
        """A varying index can select any element along its axis, and is itself a dependency."""
        array, *index_inputs = node.inputs
        entries = unflatten_index_variables(index_inputs, op.idx_list)
        varying = {
            axis: entry
            for axis, entry in enumerate(entries)
            if entry is not None and not isinstance(entry, slice) and entry in self._traced
        }
        varying_count = len({x for x in index_inputs if x in self._traced})
        if (indices := self._enumerate_elements(array)) is None or len(
            set(varying.values())
        ) < varying_count:
            return None  # A slice's bound varies.
        if varying and any(operand.dtype == "bool" for operand in index_inputs):
            return None
        bounds = [
            bound
            for entry in entries
            if isinstance(entry, slice)
            for bound in (entry.start, entry.stop, entry.step)
        ]
        placeholders = {operand: self._enumerate_elements(operand) for operand in varying.values()}
        if not self._are_fixed(bounds) or any(operand is None for operand in placeholders.values()):
            return None
        values = [
            0 * placeholders[entry] if entry in placeholders else self._record_value(entry)  # type: ignore[operator]
            for entry in index_inputs
        ]
        index = unflatten_index_variables(values, op.idx_list)
        sources = indices[tuple(index)]
        patterns = [
            gather_dependencies(
                merge_axes(self._get_traced(array).dependencies, list(varying)),
                indices.shape,
                sources,
            )
        ]
        for axis, operand in varying.items():
            # Find which element of this index selects each element of the output.
            element_indices: Any = placeholders[operand]
            positions = np.arange(element_indices.size).reshape(
                -1, *[1] * (indices.ndim - axis - 1)
            )
            shape = (*indices.shape[:axis], element_indices.size, *indices.shape[axis + 1 :])
            sources_of_index = np.broadcast_to(positions, shape)[
                (*index[:axis], element_indices, *index[axis + 1 :])
            ]
            patterns.append(self._gather_elements(operand, sources_of_index).dependencies)
        return [Traced(np.shape(sources), unite_dependencies(patterns))]

    @_apply_rule.register
    def _trace_update(
        self, op: IncSubtensor | AdvancedIncSubtensor, node: Node
    ) -> list[Traced] | None:
        array, update, *index_inputs = node.inputs
        (shape, dependencies), element_indices = (
            self._get_traced(array),
            self._enumerate_elements(update),
        )
        if not self._are_fixed(index_inputs) or None in shape or element_indices is None:
            return None
        index = tuple(
            unflatten_index_variables(list(map(self._record_value, index_inputs)), op.idx_list)
        )
        sources, write_counts = np.full(shape, NO_COLUMN), np.zeros(shape, int)
        sources[index] = element_indices
        np.add.at(write_counts, index, 1)
        if write_counts.max(initial=0) > 1:
            return [
                Traced(shape, dependencies | make_dense([self._get_traced(update).dependencies]))
            ]
        return [
            Traced(
                shape,
                unite_dependencies(
                    [dependencies, self._gather_elements(update, sources).dependencies]
                ),
            )
        ]

    @_apply_rule.register
    def _trace_dot(self, op: Dot, node: Node) -> list[Traced] | None:
        left, right = map(self._get_traced, node.inputs)
        if min(len(left.shape), len(right.shape)) < 2:
            return None
        batch = _broadcast_shapes([left.shape[:-2], right.shape[:-2]])
        first, second = node.inputs
        sides = (
            self._trace_dot_operand(first, second, -1),
            self._trace_dot_operand(second, first, -2),
        )
        return [Traced((*batch, left.shape[-2], right.shape[-1]), unite_dependencies(sides))]

    def _trace_dot_operand(
        self, operand: Graph, other: Graph, contracted_axis: int
    ) -> Dependencies:
        """Return a product's dependencies through `operand`, which are few if `other` is sparse."""
        shape, dependencies = self._get_traced(operand)
        if dependencies and self._are_fixed([other]) and len(shape) == 2 and None not in shape:
            is_nonzero = (
                self._evaluate(other).T if contracted_axis == -1 else self._evaluate(other)
            ) != 0
            count = int(is_nonzero.sum(axis=1).max(initial=0))
            if count <= MAX_DEPENDENCIES and 2 * count <= is_nonzero.shape[1]:
                self._record_value(other)
                nonzero_columns = np.argsort(~is_nonzero, axis=1, kind="stable")[:, :count]
                element_indices = np.arange(prod(shape)).reshape(shape)
                sources = (element_indices.T if contracted_axis == -1 else element_indices)[
                    nonzero_columns
                ]
                sources[~np.take_along_axis(is_nonzero, nonzero_columns, axis=1)] = NO_COLUMN
                rows = map_dependencies(
                    merge_axes(gather_dependencies(dependencies, shape, sources), [1]),
                    lambda r: r[:, 0],
                )
                return (
                    map_dependencies(rows, lambda r: r.swapaxes(0, 1))
                    if contracted_axis == -1
                    else rows
                )
        return merge_axes(dependencies, [len(shape) + contracted_axis])

    @_apply_rule.register
    def _trace_blockwise(self, op: Blockwise, node: Node) -> list[Traced] | None:
        """Each block of the output depends on the whole corresponding block of each input."""
        if isinstance(op.core_op, Dot):
            return self._trace_dot(op.core_op, node)
        lengths: dict[str, int | None] = {}
        batch, patterns, shapes = op.batch_ndim(node), [], []
        for operand, axes in zip(node.inputs, op.inputs_sig, strict=True):
            shape, dependencies = self._get_traced(operand)
            lengths |= dict(zip(axes, shape[batch:], strict=True))
            blocks = merge_axes(dependencies, range(batch, len(shape)))
            patterns.append(
                map_dependencies(blocks, lambda r: r.reshape(*r.shape[:batch], r.shape[-1]))
            )
            shapes.append(shape[:batch])
        shape, dependencies, results = _broadcast_shapes(shapes), unite_dependencies(patterns), []
        for axes in op.outputs_sig:
            add_axes = partial(np.expand_dims, axis=tuple(range(batch, batch + len(axes))))
            results.append(
                Traced((*shape, *map(lengths.get, axes)), map_dependencies(dependencies, add_axes))
            )
        return results

    @_apply_rule.register
    def _trace_scan(self, op: Scan, node: Node) -> list[Traced] | None:
        """Without a recurrence, a step depends on its row of each sequence and on all else."""
        step_inputs = node.inputs[0], *op.outer_nitsot(node.inputs)
        if (
            op.info.n_nit_sot < len(node.outputs)
            or op.info.as_while
            or not self._are_fixed(step_inputs)
        ):
            return None
        steps, *lengths = (int(self._record_value(operand)) for operand in step_inputs)
        patterns = [
            make_dense(
                self._get_traced(operand).dependencies for operand in op.outer_non_seqs(node.inputs)
            )
        ]
        for operand in op.outer_seqs(node.inputs):
            indices = self._enumerate_elements(operand)
            if indices is None or not 0 < steps <= len(indices) or set(lengths) != {steps}:
                return None
            rows = self._gather_elements(operand, indices[:steps].reshape(steps, -1)).dependencies
            patterns.append(map_dependencies(merge_axes(rows, [1]), lambda columns: columns[:, 0]))
        results = []
        for output in node.outputs:
            add_axes = partial(np.expand_dims, axis=tuple(range(1, output.ndim)))
            shape = steps, *output.type.shape[1:]
            results.append(Traced(shape, map_dependencies(unite_dependencies(patterns), add_axes)))
        return results

    @_apply_rule.register
    def _trace_inner_graph(self, op: OpFromGraph, node: Node) -> list[Traced] | None:
        if len(op.fgraph.inputs) != len(node.inputs):
            return None
        return list(map(self.trace, inline_inner_graph(op, node.inputs)))


def _broadcast_shapes(shapes: Sequence[Sequence[int | None]]) -> tuple[int | None, ...]:
    """Return the broadcast shape. PyTensor broadcasts only axes of static length one."""
    axes = [set(lengths) - {1} for lengths in zip(*shapes, strict=True)]
    return tuple(next(iter(lengths - {None}), None) if lengths else 1 for lengths in axes)
