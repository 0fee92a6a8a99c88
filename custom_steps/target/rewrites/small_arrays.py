"""Plain loops for products and sums of small matrices.

PyTensor's implementations serve every memory layout through BLAS or a sort of the strides. Each
takes seconds to compile, and is no faster at these sizes.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import Dot

from custom_steps.internals import jit_internal, register_implementation
from custom_steps.target.operations import is_float64
from custom_steps.target.rewrites.packing import FINAL_POSITION

MAX_OPERATION_COUNT = 4096


@jit_internal(borrows=True, fastmath={"contract", "reassoc"})
def _compute_inner_product(left: np.ndarray, row: int, right: np.ndarray, column: int) -> float:
    total = 0.0
    for index in range(left.shape[1]):
        total += left[row, index] * right[index, column]
    return total


def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    result = np.empty((left.shape[0], right.shape[1]))
    for row in range(left.shape[0]):
        for column in range(right.shape[1]):
            result[row, column] = _compute_inner_product(left, row, right, column)
    return result


def _add_scaled_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    result = np.zeros((left.shape[0], 1))
    for index in range(left.shape[1]):
        weight = right[index, 0]
        for row in range(left.shape[0]):
            result[row, 0] += left[row, index] * weight
    return result


def _sum_each_row(matrix: np.ndarray) -> np.ndarray:
    result = np.empty(matrix.shape[0])
    for row in range(matrix.shape[0]):
        total = 0.0
        for column in range(matrix.shape[1]):
            total += matrix[row, column]
        result[row] = total
    return result


def _sum_each_column(matrix: np.ndarray) -> np.ndarray:
    result = np.zeros(matrix.shape[1])
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            result[column] += matrix[row, column]
    return result


class _Loop(Op):
    """Applies `function`, whose result has the type `output_type`."""

    __props__ = ("function", "output_type")

    def __init__(self, function: Callable[..., np.ndarray], output_type: pt.TensorType) -> None:
        self.function, self.output_type = function, output_type

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [self.output_type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        raise NotImplementedError("Only compiled code runs these loops")


register_implementation(_Loop)(lambda op: (op.function, None))


def _select_function(node: Apply) -> Callable[..., np.ndarray] | None:
    shapes: list[tuple] = [getattr(operand.type, "shape", ()) for operand in node.inputs]
    if not all(len(shape) == 2 and None not in shape for shape in shapes):
        return None
    if not all(map(is_float64, [*node.inputs, *node.outputs])):
        return None
    if type(node.op) is Dot and prod(shapes[0]) * shapes[1][1] <= MAX_OPERATION_COUNT:
        is_tall_by_vector = shapes[1][1] == 1 and shapes[0][0] > shapes[0][1]
        return _add_scaled_columns if is_tall_by_vector else _multiply_matrices
    is_sum = isinstance(node.op, CAReduce) and isinstance(node.op.scalar_op, ps.Add)
    if is_sum and prod(shapes[0]) <= MAX_OPERATION_COUNT:
        return {(0,): _sum_each_column, (1,): _sum_each_row}.get(node.op.axis)
    return None


@graph_rewriter
def _substitute_loops(graph: FunctionGraph) -> None:
    for node in graph.toposort():
        if function := _select_function(node):
            graph.replace(node.out, _Loop(function, node.out.type)(*node.inputs), reason="loops")


SMALL_ARRAY_REWRITE = _substitute_loops, FINAL_POSITION + 2
