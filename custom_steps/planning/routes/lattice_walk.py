"""Joint steps of discrete elements that an exact sum or an ordering ties together."""

from collections.abc import Sequence

from custom_steps.analysis.lattice import find_constrained_lattices
from custom_steps.analysis.summation import Summation
from custom_steps.kernels.integer_walk import create_integer_walks
from custom_steps.kernels.kernel import Kernel
from custom_steps.kernels.lattice_walk import LatticeWalk
from custom_steps.planning.enumeration import get_gibbs_assignment_count, has_small_support
from custom_steps.planning.rule import Request, RouteRejectedError, Rule, Update
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block


def create_lattice_walk(
    target: Target, variables: Sequence[Variable]
) -> tuple[list[Kernel], list[Variable]]:
    """Return a walk if constraints tie `variables`, and those of them that an equality ties."""
    if not variables:
        return [], []
    lattices, is_tied = find_constrained_lattices(target, Block(target, variables).columns)
    moved = {column for lattice in lattices for column in lattice.basis.indices.tolist()}
    involved = [v for v in variables if not moved.isdisjoint(range(target.size)[v.columns])]
    if not involved:
        return [], []
    tied = [variable for variable in involved if is_tied[variable.columns].any()]
    return [LatticeWalk(Block(target, involved), lattices)], tied


def plan_lattice_walk(request: Request) -> Update:
    """Apply to constraints that one enumeration of all the discrete variables does not cover.

    Later rules add their updates, except for counts that an equality stops from moving alone.
    """
    target = request.target
    request.reject_unless_required(
        Summation.from_variables(target, request.discrete, get_gibbs_assignment_count(request)),
        "all discrete variables can be enumerated together",
    )
    kernels, tied = create_lattice_walk(target, request.discrete)
    if not kernels:
        raise RouteRejectedError("no exact sum or ordering ties discrete elements together")
    counts = [variable for variable in tied if not has_small_support(request, variable)]
    reason = f"exact sums or orderings constrain {kernels[0].space.block}"
    return Update([*kernels, *create_integer_walks(target, counts)], counts, reason)


RULE = Rule("lattice-walk", ("discrete",), plan_lattice_walk)
