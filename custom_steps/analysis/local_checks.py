"""Elementwise parameter checks, which keep each term independent of the others' parameters.

PyMC checks all of a distribution's parameters at once, so one invalid element makes every term
-inf, and every term depends on every parameter. An elementwise check gives the same total if a
single -inf makes the total -inf, or if the check can never fail. Any other check, such as one on a
mixture's component, remains global.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Apply
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.math import All

from custom_steps.analysis.signs import Bounds, SignAnalysis
from custom_steps.analysis.tracing import Tracer
from custom_steps.target.graphs import find_dependents
from custom_steps.target.operations import (
    Graph,
    get_core_op,
    get_op_properties,
    get_operands,
    is_constant,
    is_linear,
)
from custom_steps.target.traversal import iter_reachable, rebuild_graphs


def localise_checks(terms: Sequence[Graph], tracer: Tracer) -> list[Graph]:
    """Return copies of `terms` with the same total, and with elementwise checks where valid."""
    signs = SignAnalysis(tracer.get_fixed_value)
    checks = [node.out for node in toposort(terms) if isinstance(node.op, CheckParameterValue)]
    checked = find_dependents(terms, checks)
    absorbing = set(iter_reachable(terms, lambda x: _get_absorbing_inputs(x, checked, signs)))

    def localise_check(node: Apply, copy: Apply) -> list[Graph] | None:
        if not (isinstance(node.op, CheckParameterValue) and node.op.can_be_replaced_by_ninf):
            return None
        shape, masks = tracer.trace(copy.inputs[0]).shape, []
        for condition in _find_conjuncts(copy.inputs[1:]):
            axes = None
            if node.out in absorbing or signs.is_always_true(condition):
                axes = _get_reduced_axes(condition, tracer.trace(condition).shape, shape)
            masks.append(pt.all(condition, axis=axes))
        is_valid = reduce(pt.and_, masks or [True])
        return [pt.where(is_valid, copy.inputs[0], -np.inf).astype(node.out.dtype)]

    return rebuild_graphs(terms, localise_check)


def _get_absorbing_inputs(graph: Graph, checked: set[Graph], signs: SignAnalysis) -> list[Graph]:
    """Return the inputs in which a single -inf makes some element of `graph` -inf."""
    if graph not in checked:
        return []
    op, inputs = get_core_op(graph), graph.owner.inputs
    if get_op_properties(graph).is_exhaustive:
        return get_operands(graph)
    if isinstance(op, ps.Sub | ps.Cast):
        return inputs[:1]
    if isinstance(op, ps.Switch):
        return [inputs[i] for i in (1, 2) if is_constant(inputs[3 - i], -np.inf)]
    if isinstance(op, ps.Mul | ps.TrueDiv):  # A weighted or tempered likelihood.
        weights = [x for x in inputs if x not in checked]
        if is_linear(graph, checked, exact=False) and all(
            Bounds.POSITIVE in signs.get_bounds(weight) for weight in weights
        ):
            return [x for x in inputs if x in checked]
    return []


def _find_conjuncts(conditions: Sequence[Graph]) -> list[Graph]:
    def get_operand_conditions(condition: Graph) -> list[Graph]:
        op = get_core_op(condition)
        is_logical_and = isinstance(op, ps.AND) and condition.dtype == "bool"
        is_conjunction = is_logical_and or isinstance(op, All | MakeVector | ScalarFromTensor)
        return condition.owner.inputs if is_conjunction else []

    reachable = iter_reachable(conditions, get_operand_conditions)
    return [condition for condition in reachable if not get_operand_conditions(condition)]


def _get_reduced_axes(
    condition: Graph, shape: Sequence[int | None], term_shape: Sequence[int | None]
) -> list[int]:
    """Return the trailing axes of `condition` to reduce, so that it broadcasts to `term_shape`."""
    for kept in range(min(len(shape), len(term_shape)), 0, -1):
        axes = zip(shape[:kept], term_shape[-kept:], condition.broadcastable, strict=False)
        if all(is_unit or (n is not None and n == m) for n, m, is_unit in axes):
            return list(range(kept, len(shape)))
    return list(range(len(shape)))
