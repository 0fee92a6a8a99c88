"""Hamiltonian Monte Carlo, with independence proposals between the modes that a search finds."""

from dataclasses import replace
from itertools import accumulate

from custom_steps.kernels.compose import Choice
from custom_steps.kernels.hamiltonian import HamiltonianKernel
from custom_steps.kernels.kernel import Kernel
from custom_steps.kernels.searched_jumps import SearchedJumps
from custom_steps.planning.enumeration import find_enumeration
from custom_steps.planning.routes import gibbs
from custom_steps.planning.rule import Request, Rule, Update
from custom_steps.spaces.space import Space
from custom_steps.spaces.summed_out import SummedOut
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block


def plan_hmc(request: Request) -> Update:
    """Apply to any continuous variables that have a gradient, on their marginal if it is cheap."""
    space = _find_marginal_space(request) or Unconstrained(request.continuous_block)
    reason = f"{space.size} continuous coordinates"
    if isinstance(space, SummedOut):
        reason += f", with {space.summed} summed out"
    kernel = create_hmc_kernel(request, space)
    return Update([kernel], request.continuous, reason, (), space.explain_missing_gradient)


def create_hmc_kernel(request: Request, space: Space) -> Kernel:
    """Return HMC in `space`, mixed with jumps that are active if a search finds several modes."""
    kernel = HamiltonianKernel(space)
    if space.size <= request.options.max_fitted_size:
        return Choice([kernel, SearchedJumps(space)], [0.5, 0.5])
    if searched := _select_searched_block(request):
        return Choice([kernel, SearchedJumps(Unconstrained(searched))], [0.5, 0.5])
    return kernel


def _find_marginal_space(request: Request) -> Space | None:
    """Sum out the variables of a Gibbs update, since alternating with it can mix slowly."""
    if gibbs.RULE.name not in request.accepted_routes:
        return None
    whole_request = replace(request, variables=request.block_variables)
    enumeration = find_enumeration(whole_request, request.options.max_gradient_assignment_count)
    return enumeration and SummedOut(request.continuous_block, *enumeration, redraws=True)


def _select_searched_block(request: Request) -> Block | None:
    """Return the shortest variables, to be searched given the rest."""
    ordered = sorted(request.continuous, key=lambda variable: variable.size)
    totals = accumulate(variable.size for variable in ordered)
    shortest = [
        variable
        for variable, total in zip(ordered, totals, strict=True)
        if total < request.options.min_hmc_size
    ]
    return Block(request.target, shortest) if shortest else None


RULE = Rule("hmc", ("continuous",), plan_hmc)
