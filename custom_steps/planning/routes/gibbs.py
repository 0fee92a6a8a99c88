"""Gibbs sampling of discrete variables: in one block, or one colour class at a time."""

from custom_steps.analysis.couplings import find_colour_classes, is_dense
from custom_steps.analysis.dependencies import MAX_DEPENDENCIES
from custom_steps.analysis.summation import Summation
from custom_steps.kernels.gibbs import Gibbs
from custom_steps.planning.enumeration import (
    find_enumeration,
    get_gibbs_assignment_count,
    has_small_support,
)
from custom_steps.planning.rule import Request, RouteRejectedError, Rule, Update
from custom_steps.target.block import Block


def plan_gibbs(request: Request) -> Update:
    """Apply to the discrete variables whose joint conditional takes a few evaluations."""
    max_count = get_gibbs_assignment_count(request)
    if (enumeration := find_enumeration(request, max_count)) is None:
        raise RouteRejectedError(f"no joint conditional can be computed in {max_count} evaluations")
    count = enumeration.summation.plan.assignment_count
    reason = f"{count} evaluations give the conditional of {enumeration.block}"
    return Update([Gibbs(*enumeration)], enumeration.block.variables, reason)


def plan_chromatic_gibbs(request: Request) -> Update:
    """Apply to large arrays whose elements have few values and few neighbours.

    This is the chromatic sampler of Gonzalez, Low, Gretton and Guestrin (2011).
    """
    target, terms = request.target, request.structure.terms
    lattices = [
        variable
        for variable in request.discrete
        if (variable.size > MAX_DEPENDENCIES or request.is_required)
        and not is_dense(terms, variable)
        and has_small_support(request, variable)
    ]
    if not lattices:
        raise RouteRejectedError("no large array has elements of few values and few neighbours")
    kernels = [
        Gibbs(block, Summation(target, block.columns[members]))
        for block in (Block(target, [variable]) for variable in lattices)
        for members in find_colour_classes(terms.get_column_dependencies(block.columns))
    ]
    return Update(kernels, lattices, f"{len(kernels)} colour classes share no term")


RULE = Rule("gibbs", ("discrete",), plan_gibbs)
CHROMATIC_RULE = Rule("chromatic-gibbs", ("discrete",), plan_chromatic_gibbs)
