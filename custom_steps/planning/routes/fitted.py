"""Adaptive independence Metropolis-Hastings, mixed with a tuned random walk."""

from custom_steps.adaptation.mixture_weights import MixtureWeightAdaptation
from custom_steps.kernels.compose import Choice
from custom_steps.kernels.fitted import FittedIndependence, TunedWalk
from custom_steps.kernels.kernel import Kernel
from custom_steps.planning.rule import (
    Criterion,
    PlanningOptions,
    Request,
    RouteRejectedError,
    Rule,
    Update,
)
from custom_steps.spaces.space import Space
from custom_steps.spaces.unconstrained import Unconstrained

INITIAL_WEIGHTS = (0.9, 0.1)
MIN_EFFICIENCY = 0.18  # An acceptance rate of 0.3. Below it, HMC is faster and sticks less.


def create_fitted_kernel(space: Space) -> Kernel:
    """Return the kernel for continuous coordinates that needs neither structure nor a gradient."""
    kernel = Choice([FittedIndependence(space), TunedWalk(space)], INITIAL_WEIGHTS)
    kernel.adaptation = MixtureWeightAdaptation(kernel.adaptation, space)
    return kernel


def list_trial_criteria(space: Space, options: PlanningOptions) -> list[Criterion]:
    """Return the criteria of a fitted proposal, in the dimensions where HMC may be faster."""
    has_trial = options.min_hmc_size <= space.size <= options.max_fitted_size
    return [Criterion(space.block.columns, MIN_EFFICIENCY)] if has_trial else []


def plan_fitted(request: Request) -> Update:
    """Apply to any continuous variables, and leave large blocks with a gradient to HMC."""
    space, options = Unconstrained(request.continuous_block), request.options
    is_large = space.size > options.max_fitted_size and not request.is_required
    if is_large and not space.explain_missing_gradient():
        raise RouteRejectedError(
            f"{space.size} coordinates exceed {options.max_fitted_size}, and there is a gradient"
        )
    criteria = list_trial_criteria(space, options)
    reason = f"{space.size} continuous coordinates"
    return Update([create_fitted_kernel(space)], request.continuous, reason, criteria)


RULE = Rule("fitted", ("continuous",), plan_fitted)
