"""Sums of squared residuals from sufficient statistics, at a cost independent of the row count.

If the residuals are D t, for a design D that depends only on data and a short vector t, their
squares have the same sum as those of R t, where D = Q R is the QR factorisation. Unlike the normal
equations, this loses no precision to a large offset.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from math import prod
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.exceptions import NotConstantValueError
from pymc.pytensorf import constant_fold
from pytensor.compile import SharedVariable
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, Op, ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from scipy import linalg

from custom_steps.internals import register_implementation
from custom_steps.target.graphs import Graph, find_dependents, get_scalar_op
from custom_steps.target.operations import get_core_op, get_op_properties, is_constant, is_float64
from custom_steps.target.rewrites.affine import (
    Design,
    find_affine_inputs,
    get_leaf_data,
    is_design_compact,
)
from custom_steps.target.rewrites.options import ALL_REWRITES, RewriteOptions
from custom_steps.target.traversal import Visit, memoise_walk, visit_all

_MIN_ROW_COUNT, _MIN_ROWS_PER_COLUMN = 100, 3  # With fewer rows, the plain sum is as fast.
# A node with this input is evaluated with the data, and is not constant-folded into the code.
_DATA_MARKER = pytensor.shared(np.array(True))

type Shapes = Mapping[Graph, tuple[int, ...]]


def sum_terms(
    terms: Sequence[Graph],
    inputs: Shapes,
    vector: Graph = None,
    options: RewriteOptions = ALL_REWRITES,
) -> Graph:
    """Return the sum of all elements of `terms`, which are functions of `inputs`."""
    return pt.add(0.0, *sum_each_term(terms, inputs, vector, options))


def sum_each_term(
    terms: Sequence[Graph], inputs: Shapes, vector: Graph, options: RewriteOptions
) -> list[Graph]:
    """Return the sum of each of `terms`, from sufficient statistics where `options` allow."""
    varying = find_dependents(terms, inputs) if options.fast_paths else set()
    sums = map(_SumReducer(varying, inputs, vector).reduce_sum, terms)
    return [term.sum() if total is None else total for term, total in zip(terms, sums, strict=True)]


class _SumReducer:
    def __init__(self, varying: set[Graph], shapes: Shapes, vector: Graph) -> None:
        self._varying, self._shapes, self._vector = varying, shapes, vector
        self.reduce_sum = memoise_walk(self._visit)

    def _visit(self, graph: Graph) -> Visit[Graph, Graph | None]:
        """Return the sum of `graph` from sufficient statistics, or None if it has none."""
        if graph not in self._varying or graph.owner is None or not is_float64(graph):
            return None
        op, inputs = get_core_op(graph), graph.owner.inputs
        if isinstance(op, ps.Sqr) or (isinstance(op, ps.Pow) and is_constant(inputs[1], 2)):
            return self._reduce_squares(inputs[0])
        indices = _get_summable_indices(graph)
        sums = yield from visit_all(inputs[index] for index in indices)
        reduced = {i: total for i, total in zip(indices, sums, strict=True) if total is not None}
        if not reduced:
            return None
        if isinstance(op, CheckAndRaise):
            return op(reduced[0], *inputs[1:])
        if isinstance(op, ps.Switch):
            return pt.where(inputs[0].all(), reduced[1], -np.inf)
        if not isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Mul | ps.TrueDiv):
            return reduced[0]
        is_additive = isinstance(op, ps.Add | ps.Sub)
        totals = [_sum_broadcast(x, graph) if is_additive else _sum_as_float(x) for x in inputs]
        return graph.owner.op(*(reduced.get(index, total) for index, total in enumerate(totals)))

    def _reduce_squares(self, residuals: Graph) -> Graph | None:
        divisors = []
        while isinstance(get_scalar_op(residuals), ps.TrueDiv) and is_float64(residuals):
            numerator, denominator = residuals.owner.inputs
            if not all(denominator.broadcastable):
                break
            residuals = numerator
            divisors.append(_sum_as_float(denominator))
        total = self._build_squared_norm(residuals)
        return total / pt.mul(*divisors, 1) ** 2 if divisors and total is not None else total

    def _build_squared_norm(self, residuals: Graph) -> Graph | None:
        row_count = _estimate_size(residuals)
        if row_count < _MIN_ROW_COUNT or not is_float64(residuals):
            return None
        inputs = find_affine_inputs(residuals, self._varying, self._vector)
        try:
            shapes = list(map(self._get_shape, inputs))
        except NotConstantValueError:
            return None
        column_count = sum(map(prod, shapes))
        if row_count < _MIN_ROWS_PER_COLUMN * column_count:
            return None
        if not is_design_compact(residuals, row_count, column_count):
            return None
        shared = [leaf for leaf in ancestors([residuals]) if isinstance(leaf, SharedVariable)]
        factor = _TriangularFactor(Design(residuals, inputs), shapes)(_DATA_MARKER, *shared)
        return _SquaredNorm()(factor, pt.concatenate([variable.ravel() for variable in inputs]))

    def _get_shape(self, graph: Graph) -> tuple[int, ...]:
        shape = self._shapes.get(graph, graph.type.shape)
        return tuple(map(int, constant_fold(tuple(graph.shape)))) if None in shape else shape


def _get_summable_indices(graph: Graph) -> Sequence[int]:
    """Return the inputs whose elements affect the sum of `graph` only through their own sum."""
    op, inputs = get_core_op(graph), graph.owner.inputs
    if isinstance(op, CheckAndRaise) or get_op_properties(graph).preserves_sum:
        return [0]
    unbroadcast = [
        index
        for index, variable in enumerate(inputs)
        if getattr(variable.type, "broadcastable", None) == graph.broadcastable
    ]
    if isinstance(op, ps.Add | ps.Sub | ps.Neg):
        return unbroadcast
    if isinstance(graph.owner.op, Alloc):
        return [0] if 0 in unbroadcast else []
    if isinstance(op, ps.Switch):
        return [1] if 1 in unbroadcast and is_constant(inputs[2], -np.inf) else []
    if isinstance(op, ps.Mul | ps.TrueDiv):
        arrays = [index for index, factor in enumerate(inputs) if not all(factor.broadcastable)]
        if not arrays:
            return range(len(inputs))
        return arrays if arrays == [0] or (len(arrays) == 1 and isinstance(op, ps.Mul)) else []
    return []


def _sum_as_float(graph: Graph) -> Graph:
    """Return the sum of `graph` as a float64, since later integer arithmetic could overflow."""
    return graph.astype("float64").sum()


def _sum_broadcast(operand: Graph, result: Graph) -> Graph:
    """Return the sum of `operand` after it is broadcast to the shape of `result`."""
    axes = [axis for axis, broadcasts in enumerate(operand.broadcastable) if broadcasts]
    return pt.mul(_sum_as_float(operand), *(result.shape[axis] for axis in axes), 1)


def _estimate_size(graph: Graph) -> int:
    """Return the element count, with the longest data axis for each unknown length."""
    shape = graph.type.shape
    data = get_leaf_data(graph) if None in shape else []
    longest = max((max(np.shape(array), default=1) for array in data), default=1)
    return prod(longest if length is None else length for length in shape)


class _TriangularFactor(Op):
    """R for a design whose last column is its offset. The inputs only declare its dependencies."""

    def __init__(self, design: Design, shapes: list[tuple[int, ...]]) -> None:
        self._design, self._shapes = design, shapes

    def make_node(self, *data: Graph) -> Apply:
        return Apply(self, list(data), [pt.dmatrix()])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] for _ in node.inputs]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        columns = self._design.iter_columns(self._shapes)
        offset, column_count = next(columns), 1 + sum(map(prod, self._shapes))
        # Rows of zeros keep R square if later data have fewer rows than columns.
        matrix = np.zeros((max(offset.size, column_count), column_count), order="F")
        for index, column in enumerate(chain(columns, [offset])):
            matrix[: offset.size, index] = column.ravel()
        _, outputs[0][0] = linalg.qr(matrix, overwrite_a=True, mode="raw", check_finite=False)


class _SquaredNorm(Op):
    """The squared norm of R t, where t is the second input with a one appended."""

    __props__ = ()
    itypes, otypes = [pt.dmatrix, pt.dvector], [pt.dscalar]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = _compute_squared_norm(*inputs)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Graph]:
        factor, vector = inputs
        design = factor[:, :-1]
        vector_gradient = 2 * cotangents[0] * ((design @ vector + factor[:, -1]) @ design)
        return [grad_not_implemented(self, 0, factor), vector_gradient]


def _compute_squared_norm(factor: np.ndarray, vector: np.ndarray) -> np.ndarray:
    total = np.empty(())
    total[()] = 0.0
    for row in range(len(factor)):
        entry = factor[row, len(vector)]
        for column in range(np.uint64(row), np.uint64(len(vector))):
            entry += factor[row, column] * vector[column]
        total[()] += entry * entry
    return total


register_implementation(_SquaredNorm)(lambda _: (_compute_squared_norm, None))
