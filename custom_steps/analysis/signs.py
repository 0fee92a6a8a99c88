"""Proofs that an expression of the flat vector is positive, or lies in the unit interval.

They hold in exact arithmetic: exp(x) counts as positive although it can underflow to zero.
"""

from collections.abc import Callable
from enum import Flag, auto
from functools import reduce
from operator import and_, or_

import numpy as np
import pytensor.scalar as ps
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.special import Softmax

from custom_steps.target.operations import (
    Graph,
    get_core_op,
    get_op_properties,
    get_operands,
    is_constant,
    is_float64,
    strip_leading_axes,
)
from custom_steps.target.traversal import Visit, memoise_walk, visit_all


class Bounds(Flag):
    """The inequalities that hold for every element of an expression."""

    NONNEGATIVE = auto()
    POSITIVE = auto()
    AT_MOST_ONE = auto()
    BELOW_ONE = auto()


_UNKNOWN, _OPEN_UNIT_INTERVAL = Bounds(0), ~Bounds(0)
_POSITIVE = Bounds.NONNEGATIVE | Bounds.POSITIVE
_COMPLEMENTS = (Bounds.NONNEGATIVE, Bounds.AT_MOST_ONE), (Bounds.POSITIVE, Bounds.BELOW_ONE)


class SignAnalysis:
    """Abstract interpretation of a graph over `Bounds`.

    `get_value` returns the value of an expression of data alone, and None for any other.
    """

    def __init__(self, get_value: Callable[[Graph], np.ndarray | None]) -> None:
        self._get_value = get_value
        self.get_bounds = memoise_walk(self._visit)

    def is_always_true(self, condition: Graph) -> bool:
        """Return whether `condition` is a comparison with 0 or 1 that provably holds."""
        op = get_core_op(condition)
        if not isinstance(op, ps.GT | ps.GE | ps.LT | ps.LE):
            return False
        high, low = condition.owner.inputs[:: 1 if isinstance(op, ps.GT | ps.GE) else -1]
        lower_bound, upper_bound = _COMPLEMENTS[isinstance(op, ps.GT | ps.LT)]
        if is_constant(low, 0):
            return lower_bound in self.get_bounds(high)
        return is_constant(high, 1) and upper_bound in self.get_bounds(low)

    def _visit(self, graph: Graph) -> Visit[Graph, Bounds]:
        if (value := self._get_value(graph)) is not None:
            tests = zip(Bounds, (value >= 0, value > 0, value <= 1, value < 1), strict=True)
            return reduce(or_, (bound for bound, holds in tests if np.all(holds)), _UNKNOWN)
        if graph.owner is None or not is_float64(graph):
            return _UNKNOWN
        op, inputs = get_core_op(graph), graph.owner.inputs
        if isinstance(op, ps.Exp | ps.Softplus):
            return _POSITIVE
        if isinstance(op, ps.Sigmoid | Softmax):
            return _OPEN_UNIT_INTERVAL
        if get_op_properties(graph).is_selection:
            operand_bounds = yield from visit_all(get_operands(graph))
            return reduce(and_, operand_bounds, _OPEN_UNIT_INTERVAL)
        if isinstance(op, ps.Sub) and is_constant(inputs[0], 1):
            subtrahend = yield inputs[1]
            pairs = (pair[::step] for pair in _COMPLEMENTS for step in (1, -1))
            return reduce(or_, (new for old, new in pairs if old in subtrahend), _UNKNOWN)
        if isinstance(op, ps.Pow | ps.Sqrt | ps.Sqr | ps.Reciprocal | Sum):
            return (yield inputs[0]) & _POSITIVE
        if not isinstance(op, ps.Add | ps.Mul | ps.TrueDiv | Dot):
            return _UNKNOWN
        bounds = yield from visit_all(inputs)
        common = reduce(and_, bounds)
        if Bounds.NONNEGATIVE not in common:
            return _UNKNOWN
        if isinstance(op, ps.Add):
            return reduce(or_, bounds) & _POSITIVE
        if isinstance(op, ps.TrueDiv) and (others := _find_other_addends(*inputs)):
            # a / (a + b) is a proportion, as the negative binomial's p is.
            other_bounds = reduce(and_, (yield from visit_all(others)))
            upper_bounds = (high for low, high in _COMPLEMENTS if low in other_bounds)
            return reduce(or_, upper_bounds, common & _POSITIVE)
        return common if isinstance(op, ps.Mul) else common & _POSITIVE


def _find_other_addends(addend: Graph, total: Graph) -> list[Graph]:
    """Return the other addends of `total`, if it is a sum that includes `addend`."""
    if not isinstance(get_core_op(total), ps.Add):
        return []
    others = [
        x for x in total.owner.inputs if strip_leading_axes(x) is not strip_leading_axes(addend)
    ]
    return others if len(others) < len(total.owner.inputs) else []
