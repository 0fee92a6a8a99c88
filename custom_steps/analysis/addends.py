"""Decomposition of the sums that a model has already formed, as a Potential often has."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt

from custom_steps.target.graphs import Graph, get_scalar_op
from custom_steps.target.operations import get_op_properties, is_constant, is_linear
from custom_steps.target.traversal import Visit, memoise_walk, visit_all

type Operand = tuple[Graph, list[Graph]]
"""An expression, and the scalar factors by which its sum enters another sum."""


def split_addends(graphs: Sequence[Graph]) -> list[list[Graph]]:
    """Return, for each of `graphs`, arrays whose elements have the same total as its own."""
    splitter = _SumSplitter()
    return [splitter.split_graph(graph) for graph in graphs]


class _SumSplitter:
    def __init__(self) -> None:
        self._operands: dict[Graph, list[Operand]] = {}
        self._has_array = memoise_walk(self._visit)

    def _visit(self, graph: Graph) -> Visit[Graph, bool]:
        """Return whether `graph` is an array or a sum over one, and record how it splits."""
        # Narrower types may round or overflow, and Booleans add as a logical or.
        if graph.owner is None or graph.dtype not in ("float64", "int64"):
            return bool(graph.ndim)
        inputs = graph.owner.inputs
        if get_op_properties(graph).preserves_sum and graph.ndim <= inputs[0].ndim:
            if np.can_cast(inputs[0].dtype, graph.dtype) and (yield inputs[0]):
                self._operands[graph] = [(inputs[0], [])]
        elif not graph.ndim and get_scalar_op(graph):
            has_array = yield from visit_all(inputs)
            sums = {operand for operand, flag in zip(inputs, has_array, strict=True) if flag}
            if sums and (operands := _split_scalar(graph, sums)):
                self._operands[graph] = operands
        return bool(graph.ndim) or graph in self._operands

    def split_graph(self, graph: Graph) -> list[Graph]:
        """Return the addends of `graph`, each once, with its coefficients over all paths summed."""
        if not self._has_array(graph) or graph not in self._operands:
            return [graph]
        postorder: list[Graph] = []

        def record_postorder(variable: Graph) -> Visit[Graph, None]:
            yield from visit_all(operand for operand, _ in self._operands.get(variable, ()))
            postorder.append(variable)

        memoise_walk(record_postorder)(graph)
        paths: dict[Graph, list[list[Graph]]] = {graph: [[]]}
        addends = []
        for variable in reversed(postorder):
            coefficient = _sum_products(paths[variable])
            for operand, factors in self._operands.get(variable, ()):
                paths.setdefault(operand, []).append([*coefficient, *factors])
            if variable not in self._operands:
                addends.append(reduce(pt.mul, coefficient, variable.astype("float64")))
        return addends[::-1]


def _sum_products(products: list[list[Graph]]) -> list[Graph]:
    """Return the sum of `products` as a list of one factor, or of none if it is trivially one."""
    if products == [[]]:
        return []
    return [reduce(pt.add, (reduce(pt.mul, factors or [np.float64(1)]) for factors in products))]


def _split_scalar(graph: Graph, sums: set[Graph]) -> list[Operand]:
    """Return the operands of a scalar operation that is linear in `sums`, or an empty list."""
    op, inputs, minus_one = get_scalar_op(graph), graph.owner.inputs, np.float64(-1)
    if not is_linear(graph, sums, exact=False):
        return []
    if isinstance(op, ps.Add):
        return [(operand, []) for operand in inputs]
    if isinstance(op, ps.Sub):
        return [(inputs[0], []), (inputs[1], [minus_one])]
    if isinstance(op, ps.Neg):
        return [(inputs[0], [minus_one])]
    if isinstance(op, ps.Mul):
        factors = [factor.astype("float64") for factor in inputs if factor not in sums]
        return [(operand, factors) for operand in sums]
    if isinstance(op, ps.TrueDiv):
        return [(inputs[0], [1 / inputs[1].astype("float64")])]
    # A parameter check adds either zero or -inf.
    if isinstance(op, ps.Switch) and is_constant(inputs[2], -np.inf):
        return [(inputs[1], []), (pt.where(inputs[0], 0.0, inputs[2]), [])]
    return []
