"""Continuous variables on their marginal, with discrete ones summed out and then redrawn."""

from custom_steps.kernels.gibbs import Gibbs
from custom_steps.planning.enumeration import (
    Enumeration,
    check_collapsible,
    find_enumeration,
    get_affordable_assignment_count,
)
from custom_steps.planning.routes.fitted import create_fitted_kernel, list_trial_criteria
from custom_steps.planning.routes.hmc import create_hmc_kernel
from custom_steps.planning.rule import Request, RouteRejectedError, Rule, Update
from custom_steps.spaces.summed_out import SummedOut


def plan_summed_out(request: Request) -> Update:
    """Apply to the discrete variables that variable elimination sums out in a few evaluations."""
    check_collapsible(request)
    enumeration = _find_enumeration(request)
    space = SummedOut(request.continuous_block, *enumeration)
    return Update(
        [create_fitted_kernel(space), Gibbs(*enumeration)],
        [*request.continuous, *enumeration.block.variables],
        f"{enumeration.summation.plan.assignment_count} evaluations sum out {enumeration.block}",
        list_trial_criteria(space, request.options),
    )


def plan_summed_out_hmc(request: Request) -> Update:
    """Use HMC on the same marginal, for shapes that no fitted proposal matches."""
    request.reject_unless_required(
        RULE.name not in request.accepted_routes, f"it is the fallback of {RULE.name}"
    )
    enumeration = _find_enumeration(request)
    space = SummedOut(request.continuous_block, *enumeration, redraws=True)

    def find_obstacle() -> str | None:
        count = enumeration.summation.plan.assignment_count
        if count > request.options.max_gradient_assignment_count and not request.is_required:
            return f"the marginal's gradient takes {count} evaluations"
        return space.explain_missing_gradient()

    return Update(
        [create_hmc_kernel(request, space), Gibbs(*enumeration)],
        [*request.continuous, *enumeration.block.variables],
        f"{space.size} continuous coordinates, with {enumeration.block} summed out",
        find_obstacle=find_obstacle,
        is_last_alternative=True,
    )


def _find_enumeration(request: Request) -> Enumeration:
    max_count = get_affordable_assignment_count(request)
    if (enumeration := find_enumeration(request, max_count)) is None:
        raise RouteRejectedError(f"no variable can be summed out in {max_count} evaluations")
    return enumeration


RULE = Rule("summed-out", ("discrete", "continuous"), plan_summed_out, is_alternative=True)
HMC_RULE = RULE._replace(name="summed-out-hmc", apply=plan_summed_out_hmc)
