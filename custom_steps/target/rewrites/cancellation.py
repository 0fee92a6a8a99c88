"""Rewrites that keep catastrophic cancellation from inflating a log density far from the data.

A global search and a heavy-tailed proposal visit points where the addends of a log density are
1e17 and their sum is 10. A difference of log gamma functions is replaced by Stirling's series,
which stays accurate there. From any other sum of large addends a bound on its rounding error is
subtracted, so that the error can only lower the density.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from math import isfinite

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.tensor.math import Sum
from pytensor.tensor.special import LogAddExp, LogSumExp

from custom_steps.target.graphs import Graph, find_dependents, get_scalar_op
from custom_steps.target.operations import (
    get_core_op,
    get_op_properties,
    get_operand_indices,
    get_operands,
    is_linear,
    strip_leading_axes,
)
from custom_steps.target.traversal import Visit, iter_reachable, memoise_walk, visit_all

_MIN_STIRLING_ARGUMENT = 1e4  # Above this, Stirling's series to 1 / (12 x) is exact to 3e-15.
_ULPS_PER_ADDEND = 4  # An upper estimate of each addend's rounding error.
# Nested sums beyond this count stay unflattened: a recursion's paths are exponentially many.
_MAX_FLATTENED_NODES = 24
_BOUNDED_GROWTH_OPS = (ps.Log, ps.Log1p, ps.Sigmoid, ps.Softplus, ps.Sin, ps.Cos, ps.Tanh)

type Addend = tuple[float, Graph]
"""A coefficient and the expression that it multiplies."""


def guard_terms(terms: Sequence[Graph], continuous_values: Sequence[Graph]) -> list[Graph]:
    """Return log density `terms` rewritten to be safe at extreme `continuous_values`."""
    guard = _CancellationGuard(find_dependents(terms, continuous_values))
    return [guard.rewrite((term, 1)) for term in terms]


def is_mixture(term: Graph) -> bool:
    """Return whether the log density `term` increases with the log of a sum of densities."""
    is_exponential = memoise_walk(_visit_exponential)

    def get_increasing_inputs(graph: Graph) -> list[Graph]:
        if _is_sum(graph):
            return [addend for sign, addend in _flatten_sum(graph) if sign > 0]
        return [graph.owner.inputs[i] for i in _get_increasing_indices(graph, is_exponential)]

    return any(
        isinstance(get_core_op(graph), LogAddExp | LogSumExp | ps.Log)
        and get_increasing_inputs(graph)
        for graph in iter_reachable([term], get_increasing_inputs)
    )


class _CancellationGuard:
    """Rewrites the sums in a log density, given the variables that are `varying` continuously."""

    def __init__(self, varying: set[Graph]) -> None:
        self._varying = varying
        self._is_exponential = memoise_walk(_visit_exponential)
        self._can_be_large = memoise_walk(self._visit_growth)
        self.rewrite = memoise_walk(self._visit)

    def _visit(self, key: tuple[Graph, int]) -> Visit[tuple[Graph, int], Graph]:
        """Guard a graph with which the density increases (sign 1) or decreases (sign -1)."""
        graph, sign = key
        if graph not in self._varying or graph.owner is None or not _is_float(graph):
            return graph
        if _is_sum(graph) and not _is_exponential_sum(graph, self._is_exponential):
            return (yield from self._visit_sum(graph, sign))
        inputs = list(graph.owner.inputs)
        for index in _get_increasing_indices(graph, self._is_exponential):
            inputs[index] = yield inputs[index], sign
        if inputs == graph.owner.inputs:
            return graph
        return graph.owner.clone_with_new_inputs(inputs, strict=False).outputs[graph.index]

    def _visit_sum(self, graph: Graph, sign: int) -> Visit[tuple[Graph, int], Graph]:
        dtype, original = graph.dtype, _flatten_sum(graph)
        addends, ratios = self._pair_log_gammas(original)
        guarded = yield from visit_all((addend, sign * int(c)) for c, addend in addends)
        pairs = list(zip(addends, guarded, strict=True))
        large = [new for (_, addend), new in pairs if self._can_be_large(addend)]
        large = large if len(large) > 1 else []
        large += [factor for _, addend in addends for factor in self._find_log_factors(addend)]
        if [(c, new) for (c, _), new in pairs] != original:
            # An unsigned or Boolean addend must be converted before it is negated.
            signed = [new.astype(dtype) if c > 0 else -new.astype(dtype) for (c, _), new in pairs]
            graph = pt.atleast_Nd(reduce(pt.add, [*signed, *ratios]), n=graph.ndim).astype(dtype)
        if not large:
            return graph
        # A negligible error is ignored, so that an ordinary density keeps every digit.
        eps = np.finfo(dtype).eps
        magnitude = reduce(pt.add, (abs(addend.astype(dtype)) for addend in large))
        error = pt.maximum(_ULPS_PER_ADDEND * eps * magnitude - np.sqrt(eps), 0)
        return graph - sign * pt.where(pt.isinf(error), 0, error).astype(dtype)

    def _pair_log_gammas(self, addends: list[Addend]) -> tuple[list[Addend], list[Graph]]:
        """Return the other addends, and each gammaln(x + d) - gammaln(x) in which only x varies."""
        remaining, ratios = list(addends), []
        unpaired: dict[object, list[tuple[Addend, dict[Graph, float]]]] = defaultdict(list)
        for sign, addend in addends:
            if addend not in self._varying or not isinstance(get_scalar_op(addend), ps.GammaLn):
                continue
            form: dict[Graph, float] = defaultdict(float)
            for coefficient, atom in _flatten_sum(addend.owner.inputs[0], with_factors=True):
                form[atom] += coefficient
            x = frozenset((atom, c) for atom, c in form.items() if c and atom in self._varying)
            if not unpaired[x, -sign]:
                unpaired[x, sign].append(((sign, addend), form))
                continue
            other, other_form = unpaired[x, -sign].pop()
            differences = {atom: form[atom] - other_form[atom] for atom in [*form, *other_form]}
            products = (np.float64(c) * atom for atom, c in differences.items() if c)
            difference = reduce(pt.add, products, pt.constant(0, dtype="float64"))
            ratios.append(sign * _build_log_gamma_ratio(other[1], addend, difference))
            remaining.remove(other)
            remaining.remove((sign, addend))
        return remaining, ratios

    def _visit_growth(self, graph: Graph) -> Visit[Graph, bool]:
        """Return whether `graph` can grow faster than the coordinates, as exp(x) or x * y can."""
        if graph not in self._varying or graph.owner is None or not _is_float(graph):
            return False
        if isinstance(get_core_op(graph), _BOUNDED_GROWTH_OPS):
            return False
        if get_op_properties(graph).is_selection or is_linear(graph, self._varying, exact=False):
            return any((yield from visit_all(get_operands(graph))))
        return True

    def _find_log_factors(self, graph: Graph) -> list[Graph]:
        """Return a in a * log(x), whose error is eps * a however close x is to one."""
        if not isinstance(get_scalar_op(graph), ps.Mul):
            return []
        factors = [factor for factor in graph.owner.inputs if factor in self._varying]
        logs = [x for x in factors if isinstance(get_scalar_op(strip_leading_axes(x)), ps.Log)]
        return [factor for factor in factors if logs and factor not in logs]


def _is_float(graph: Graph) -> bool:
    return getattr(graph.type, "dtype", "").startswith("float")


def _is_sum(graph: Graph) -> bool:
    return isinstance(get_scalar_op(graph), ps.Add | ps.Sub | ps.Neg) and _is_float(graph)


def _get_increasing_indices(graph: Graph, is_exponential: Callable[[Graph], bool]) -> Sequence[int]:
    """Return the inputs with which `graph` increases. A log counts only in a mixture."""
    op = get_core_op(graph)
    if isinstance(op, ps.Mul):  # A tempered or weighted likelihood.
        factors = map(strip_leading_axes, graph.owner.inputs)
        is_weight = [isinstance(x, Constant) and bool(np.all(x.data >= 0)) for x in factors]
        return [is_weight.index(False)] if is_weight.count(False) == 1 else []
    if isinstance(op, ps.Log):
        return [0] if _is_exponential_sum(graph.owner.inputs[0], is_exponential) else []
    return get_operand_indices(graph) if get_op_properties(graph).is_increasing else []


def _is_exponential_sum(graph: Graph, is_exponential: Callable[[Graph], bool]) -> bool:
    return isinstance(get_core_op(graph), ps.Add | Sum) and is_exponential(graph)


def _visit_exponential(graph: Graph) -> Visit[Graph, bool]:
    """Return whether `graph` is exp(x), a multiple of it, or a sum of such multiples."""
    graph = strip_leading_axes(graph)
    op = get_core_op(graph)
    if isinstance(op, ps.Mul | ps.TrueDiv):
        return any((yield from visit_all(graph.owner.inputs)))
    if isinstance(op, ps.Add | Sum):
        return all((yield from visit_all(graph.owner.inputs)))
    return isinstance(op, ps.Exp)


def _flatten_sum(graph: Graph, with_factors: bool = False) -> list[Addend]:
    """Return the addends of `graph`. With `with_factors`, constant factors become coefficients.

    Only operations in the dtype of `graph` are flattened, since others may wrap around or round.
    """
    addends, stack, flattened_count = [], [(1.0, graph)], 0
    while stack:
        coefficient, variable = stack.pop()
        variable = strip_leading_axes(variable)
        is_exact = _is_float(variable) and variable.dtype == graph.dtype
        can_flatten = is_exact and flattened_count < _MAX_FLATTENED_NODES
        if can_flatten and (operands := _split_node(variable, with_factors)):
            flattened_count += 1
            stack += [(coefficient * factor, operand) for factor, operand in reversed(operands)]
        else:
            addends.append((coefficient, variable))
    return addends


def _split_node(graph: Graph, with_factors: bool) -> list[Addend]:
    """Return `graph` as a linear combination of its inputs, or an empty list if it is not one."""
    op = get_scalar_op(graph)
    if _is_sum(graph):
        inputs = graph.owner.inputs
        signs = {ps.Sub: [1.0, -1.0], ps.Neg: [-1.0]}.get(type(op), [1.0] * len(inputs))
        return list(zip(signs, inputs, strict=True))
    if with_factors and isinstance(op, ps.Mul | ps.TrueDiv) and len(graph.owner.inputs) == 2:
        left, right = map(strip_leading_axes, graph.owner.inputs)
        for operand, constant in [(left, right), (right, left)][: 1 + isinstance(op, ps.Mul)]:
            is_scalar = isinstance(constant, Constant) and constant.ndim == 0
            if is_scalar and (factor := float(constant.data)) and isfinite(factor):
                return [(factor if isinstance(op, ps.Mul) else 1 / factor, operand)]
    return []


def _build_log_gamma_ratio(lower: Graph, upper: Graph, difference: Graph) -> Graph:
    """Return `upper` - `lower`, which are gammaln(x + `difference`) and gammaln(x)."""
    x, end = lower.owner.inputs[0].astype("float64"), upper.owner.inputs[0]
    use_series = pt.minimum(x, end) > _MIN_STIRLING_ARGUMENT
    # The branch that is not selected must stay finite, or the gradient would be NaN.
    x = pt.maximum(x, _MIN_STIRLING_ARGUMENT)
    d = pt.maximum(difference, _MIN_STIRLING_ARGUMENT - x)
    series = (x - 0.5) * pt.log1p(d / x) + d * (pt.log(x + d) - 1 - 1 / x / (x + d) / 12)
    return pt.where(use_series, series, upper - lower)
