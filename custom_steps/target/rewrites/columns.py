"""Splitting of a tall matrix with few columns into those columns.

A mixture has a column for each component, and an ordinal or softmax likelihood one for each
category. A loop over so few elements is not vectorised, and each reduction along them is a separate
pass. After the split, the whole likelihood of a row fuses into one vectorised loop.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from custom_steps.target.operations import Graph, get_op_properties
from custom_steps.target.rewrites.vectorising import MIN_SIMD_LENGTH, SIMD_FUNCTIONS
from custom_steps.target.traversal import Visit, memoise_walk, rebuild_graphs, visit_all

_MAX_COLUMN_COUNT = 8  # Each column is compiled separately.

type ColumnVisit = Visit[tuple[Graph, int], Graph]


def split_columns(outputs: Sequence[Graph]) -> list[Graph]:
    """Return copies of `outputs` in which operations on tall matrices act on single columns."""
    nodes, splitter = list(toposort(outputs)), _ColumnSplitter()
    expensive: set[Graph] = set()
    for node in nodes:
        if expensive.intersection(node.inputs) or _is_expensive(node):
            expensive.update(node.outputs)
    if not expensive:
        return list(outputs)

    def rewrite_node(node: Apply, copy: Apply) -> list[Graph] | None:
        if not (copy.inputs and _is_tall(copy.inputs[0])):
            return None
        if (result := splitter.rewrite_node(copy, node.inputs[0] in expensive)) is None:
            return None
        return [node.out.type.filter_variable(result.astype(node.out.dtype))]

    return rebuild_graphs(outputs, rewrite_node)


def _is_tall(graph: Graph) -> bool:
    shape: tuple = graph.type.shape if type(graph.type) is pt.TensorType else ()
    row_count, column_count = (0, 0, *shape)[-2:]
    has_many_rows = row_count is None or row_count >= MIN_SIMD_LENGTH
    return has_many_rows and 0 < (column_count or 0) <= _MAX_COLUMN_COUNT


def _is_expensive(node: Apply) -> bool:
    """Return whether `node` applies a transcendental function to a tall matrix."""
    op = getattr(node.op, "scalar_op", node.op)
    is_slow = isinstance(op, (*SIMD_FUNCTIONS, LogSumExp, Softmax, LogSoftmax))
    return is_slow and any(_is_tall(x) and x.type.shape[-1] > 1 for x in node.inputs)


def _reduces_last_axis(node: Apply) -> bool:
    """Return whether `node` combines elements along the last axis only."""
    has_axis = isinstance(node.op, CAReduce | LogSumExp | Softmax | LogSoftmax)
    return has_axis and node.op.axis in ((node.inputs[0].ndim - 1,), (-1,))


def _get_index(node: Apply) -> tuple:
    return tuple(unflatten_index_variables(node.inputs[1:], node.op.idx_list))


def _get_column_keys(matrix: Graph) -> list[tuple[Graph, int]]:
    return [(matrix, column) for column in range(matrix.type.shape[-1])]


def _build_shifted_exp_sum(columns: list[Graph]) -> tuple[Graph, Graph]:
    """Return each row's maximum, and its sum of exp(element - maximum)."""
    maximum = reduce(pt.maximum, columns)
    return maximum, pt.add(*(pt.exp(column - maximum) for column in columns))


def _selects_one_per_row(node: Apply) -> bool:
    """Return whether `node` is ``matrix[rows, columns]`` with two integer arrays of one length."""
    index = _get_index(node)
    is_pair = node.inputs[0].ndim == len(index) == 2
    return is_pair and all(
        isinstance(x, pt.TensorVariable) and x.dtype != "bool" and x.broadcastable[:1] == (False,)
        for x in index
    )


def _select_one_per_row(node: Apply, columns: list[Graph]) -> Graph:
    """Return ``matrix[rows, columns]`` as a vector, given the matrix's `columns`."""
    row_index, column_index = _get_index(node)
    row_count = node.inputs[0].type.shape[0]
    is_constant = row_count is not None and isinstance(row_index, Constant)
    if not (is_constant and np.array_equal(row_index.data.ravel(), range(row_count))):
        columns = [column[row_index.ravel()] for column in columns]
    column_index, result = column_index.ravel() % len(columns), columns[0]
    for index, column in enumerate(columns[1:], 1):
        result = pt.where(pt.eq(column_index, index), column, result)
    return result


class _ColumnSplitter:
    def __init__(self) -> None:
        self._get_column = memoise_walk(self._visit)

    def _get_columns(self, matrix: Graph, dtype: str) -> list[Graph]:
        return [self._get_column(key).astype(dtype) for key in _get_column_keys(matrix)]

    def rewrite_node(self, node: Apply, is_expensive: bool) -> Graph | None:
        """Return the output of `node` in terms of columns, if it removes the last axis."""
        op, matrix = node.op, node.inputs[0]
        if isinstance(op, LogSumExp) and _reduces_last_axis(node):
            maximum, total = _build_shifted_exp_sum(self._get_columns(matrix, node.out.dtype))
            return pt.where(pt.isinf(maximum), maximum, maximum + pt.log(total))
        reduces_all = is_expensive and isinstance(op, CAReduce) and op.axis is None
        if reduces_all or (isinstance(op, CAReduce) and _reduces_last_axis(node)):
            combined = reduce(Elemwise(op.scalar_op), self._get_columns(matrix, node.out.dtype))
            return op(combined) if reduces_all else combined
        if isinstance(op, DimShuffle) and op.new_order == tuple(range(matrix.ndim - 1)):
            return self._get_column((matrix, 0))
        if isinstance(op, AdvancedSubtensor) and node.out.ndim == 1 and _selects_one_per_row(node):
            return _select_one_per_row(node, self._get_columns(matrix, matrix.dtype))
        return None

    def _visit(self, key: tuple[Graph, int]) -> ColumnVisit:
        """Return ``matrix[..., j]``, with the dtype and broadcastable axes of the matrix."""
        matrix, j = key
        j = 0 if matrix.broadcastable[-1] else j
        column = None
        if matrix.owner and matrix.ndim > 1:
            column = yield from self._visit_inputs(matrix, j)
        if column is None:
            return matrix[..., j]
        axes = [axis for axis in range(column.ndim) if matrix.broadcastable[axis]]
        if not all(column.broadcastable[axis] for axis in axes):
            column = pt.specify_broadcastable(column, *axes)
        return column.astype(matrix.dtype)

    def _visit_inputs(self, matrix: Graph, j: int) -> ColumnVisit:
        """Return ``matrix[..., j]`` from the columns of its inputs, or None if there is no rule."""
        node, op, inputs = matrix.owner, matrix.owner.op, matrix.owner.inputs
        if isinstance(op, Elemwise) and len(node.outputs) == 1:
            return op(*(yield from visit_all((operand, j) for operand in inputs)))
        if isinstance(op, CheckAndRaise):
            return op((yield inputs[0], j), *inputs[1:])
        if get_op_properties(matrix).is_identity:
            return (yield inputs[0], j)
        if isinstance(op, DimShuffle) and op.new_order[-1] == "x":
            return inputs[0].dimshuffle(op.new_order[:-1])
        if isinstance(op, DimShuffle) and op.new_order[-1] == inputs[0].ndim - 1:
            return (yield inputs[0], j).dimshuffle(op.new_order[:-1])
        if isinstance(op, Alloc):
            return pt.alloc((yield inputs[0], j) if inputs[0].ndim else inputs[0], *inputs[1:-1])
        if isinstance(op, Join) and op.axis in (matrix.ndim - 1, -1):
            if not all(operand.type.shape[-1] for operand in inputs):
                return None
            return (yield [key for operand in inputs for key in _get_column_keys(operand)][j])
        is_softmax = isinstance(op, Softmax | LogSoftmax)
        if is_softmax and _reduces_last_axis(node) and _is_tall(inputs[0]):
            columns = yield from visit_all(_get_column_keys(inputs[0]))
            columns = [column.astype(matrix.dtype) for column in columns]
            maximum, total = _build_shifted_exp_sum(columns)
            shifted = columns[j] - maximum
            return pt.exp(shifted) / total if isinstance(op, Softmax) else shifted - pt.log(total)
        if isinstance(op, Subtensor | AdvancedSubtensor):
            return (yield from self._visit_indexed(node, j))
        if isinstance(op, Dot) and not matrix.broadcastable[-1]:
            return (inputs[1].T @ inputs[0].T)[j]  # Transposed, so that the column is contiguous.
        return None

    def _visit_indexed(self, node: Apply, j: int) -> ColumnVisit:
        source, index = node.inputs[0], _get_index(node)
        if len(index) < source.ndim:
            has_mask = any(getattr(entry, "dtype", None) == "bool" for entry in index)
            return None if has_mask else (yield source, j)[index]
        if not _is_tall(source):
            return None
        if isinstance(node.op, AdvancedSubtensor):
            if node.out.broadcastable[1:] != (True,) or not _selects_one_per_row(node):
                return None
            return _select_one_per_row(node, (yield from visit_all(_get_column_keys(source))))
        *leading, last = index
        if not isinstance(last, slice):
            return None
        bounds = last.start, last.stop, last.step
        if not all(bound is None or isinstance(bound, Constant) for bound in bounds):
            return None
        constant_slice = slice(*(None if bound is None else int(bound.data) for bound in bounds))
        return (yield source, range(source.type.shape[-1])[constant_slice][j])[tuple(leading)]
