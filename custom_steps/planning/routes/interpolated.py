"""Joint updates of continuous variables and counts, through an interpolated conditional."""

import numpy as np

from custom_steps.analysis.couplings import find_colour_classes, is_dense
from custom_steps.kernels.integer_walk import IntegerWalk
from custom_steps.planning.enumeration import check_collapsible, find_enumeration, has_small_support
from custom_steps.planning.routes.fitted import create_fitted_kernel
from custom_steps.planning.rule import Request, RouteRejectedError, Rule, Update
from custom_steps.spaces.interpolated import Interpolated
from custom_steps.target.block import Block


def plan_interpolated(request: Request) -> Update:
    """Apply to conditionally independent elements that have too many values to enumerate."""
    check_collapsible(request)
    enumeration = find_enumeration(request, request.options.cheap_assignment_count)
    request.reject_unless_required(
        enumeration and 2 * enumeration.block.size > Block(request.target, request.discrete).size,
        "most discrete elements are cheap to sum out",
    )
    counts = _find_independent_counts(request)
    try:
        space = Interpolated.from_blocks(request.continuous_block, counts)
    except IndexError:  # The tables extend further than a walk ever would.
        raise RouteRejectedError(f"{counts} is used as an index") from None
    if space is None:
        raise RouteRejectedError(f"the conditional of {counts} cannot be interpolated accurately")
    # The walk reaches the values beyond the tables.
    kernels = [create_fitted_kernel(space), IntegerWalk(counts, window_count=1)]
    reason = f"{counts.size} conditionally independent elements have many values"
    return Update(kernels, [*request.continuous, *counts.variables], reason)


def _find_independent_counts(request: Request) -> Block:
    target, terms = request.target, request.structure.terms
    if target.calls_python:
        raise RouteRejectedError("the density calls Python")
    variables = [
        variable
        for variable in request.discrete
        if not is_dense(terms, variable) and not has_small_support(request, variable)
    ]
    if variables:
        columns = Block(target, variables).columns
        columns = columns[find_colour_classes(terms.get_column_dependencies(columns))[0]]
        variables = [v for v in variables if np.isin(Block(target, [v]).columns, columns).all()]
    if not variables:
        raise RouteRejectedError(
            "no variable has conditionally independent elements of many values"
        )
    return Block(target, variables)


RULE = Rule("interpolated", ("discrete", "continuous"), plan_interpolated)
