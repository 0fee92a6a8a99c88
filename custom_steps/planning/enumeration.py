"""Which discrete variables can be enumerated at an affordable cost."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from custom_steps.analysis.constraints import clip_to_range
from custom_steps.analysis.dependencies import MAX_DEPENDENCIES
from custom_steps.analysis.elements import Elements
from custom_steps.analysis.summation import MAX_ASSIGNMENTS, Summation
from custom_steps.conditionals.grouped.conditional import find_group_conditional
from custom_steps.planning.rule import Request
from custom_steps.target import Variable
from custom_steps.target.block import Block

_TEST_POINT_COUNT = 64


class Enumeration(NamedTuple):
    """Discrete variables, and the variable elimination that sums them out."""

    block: Block
    summation: Summation


def find_enumeration(request: Request, max_assignment_count: int) -> Enumeration | None:
    """Enumerate as many of the discrete variables as possible, trying the largest first."""
    target, variables = request.target, request.discrete
    if summation := Summation.from_variables(target, variables, max_assignment_count):
        return Enumeration(Block(target, variables), summation)
    enumeration = None
    for variable in sorted(variables, key=lambda variable: -variable.size)[:MAX_DEPENDENCIES]:
        extended: Sequence[Variable] = [
            *(enumeration.block.variables if enumeration else ()),
            variable,
        ]
        if summation := Summation.from_variables(target, extended, max_assignment_count):
            enumeration = Enumeration(Block(target, extended), summation)
    return enumeration


def get_affordable_assignment_count(request: Request) -> int:
    """Return the number of evaluations for each step that an enumeration is worth."""
    block, options = Block(request.target, request.discrete), request.options
    if block.covers_target:  # The tables are filled only once.
        constant_count = min(MAX_ASSIGNMENTS, options.max_constant_entries // block.size)
        return max(options.max_assignment_count, constant_count)
    seconds = options.max_assignment_count * request.structure.cost.estimate_seconds()
    if seconds < options.max_step_seconds or block.size > options.cheap_assignment_count:
        return _extend_to_forbidden_states(request, options.max_assignment_count)
    return _extend_to_forbidden_states(request, options.cheap_assignment_count)


def get_gibbs_assignment_count(request: Request) -> int:
    """Return the number of evaluations that one Gibbs step is worth."""
    if request.is_required or request.target.discrete.all():
        return get_affordable_assignment_count(request)
    # Beside other kernels, the cost of this one is paid for each of their steps too.
    return _extend_to_forbidden_states(request, request.options.cheap_assignment_count)


def _extend_to_forbidden_states(request: Request, max_count: int) -> int:
    """Raise `max_count` to cover all variables of few values, if some combinations are invalid.

    Updates of single states cannot cross a forbidden transition, so the chain would be reducible.
    """
    target, terms = request.target, request.structure.terms
    limit = request.options.max_constrained_assignment_count
    has_few_values = (target.period > 0) & (target.period**2 <= limit)
    variables = [v for v in request.discrete if v.is_multinomial or has_few_values[v.columns].all()]
    summation = Summation.from_variables(target, variables, limit) if variables else None
    if summation is None or summation.plan.assignment_count <= max_count:
        return max_count
    elements = Elements.from_columns(target, summation.columns)
    shape = _TEST_POINT_COUNT, len(elements.value_counts)
    values = elements.get_values(
        np.random.default_rng(0).integers(elements.value_counts, size=shape)
    )
    points = np.tile(clip_to_range(target, target.origin), (len(values), 1))
    points[:, elements.columns] = values
    dependencies = terms.get_column_dependencies(elements.columns) @ elements.get_membership()
    is_forbidden = np.isneginf(terms.evaluate(points)[:, dependencies.sum(axis=1) > 1])
    is_constrained = is_forbidden.any()
    return summation.plan.assignment_count if is_constrained else max_count


def has_small_support(request: Request, variable: Variable) -> bool:
    """Return whether enumerating one element of `variable` is always affordable."""
    counts = request.target.period[variable.columns]
    return bool(((counts > 0) & (counts <= request.options.cheap_assignment_count)).all())


def check_collapsible(request: Request) -> None:
    """Reject a route that moves all continuous variables on their marginal, if that is slow."""
    size, options = request.continuous_block.size, request.options
    request.reject_unless_required(
        size > options.max_collapsed_size,
        f"{size} continuous coordinates exceed {options.max_collapsed_size}",
    )
    discrete_size = Block(request.target, request.discrete).size
    request.reject_unless_required(
        discrete_size <= options.discrete_dominance * size
        and find_group_conditional(request.target, request.continuous),
        "the continuous variables have groups, which mix faster by groupwise updates",
    )
