"""Mixtures of exchangeable components: moves between labellings, and a fit to only one."""

from custom_steps.kernels.compose import Choice
from custom_steps.kernels.gibbs import Gibbs
from custom_steps.kernels.hamiltonian import HamiltonianKernel
from custom_steps.kernels.kernel import Kernel
from custom_steps.kernels.relabelling import Relabelling, SortedSpace
from custom_steps.kernels.searched_jumps import SearchedJumps
from custom_steps.planning.enumeration import find_enumeration, get_affordable_assignment_count
from custom_steps.planning.routes.fitted import MIN_EFFICIENCY, create_fitted_kernel
from custom_steps.planning.rule import Criterion, Request, RouteRejectedError, Rule, Update
from custom_steps.search.label_detection import find_label_symmetry
from custom_steps.spaces.space import Space
from custom_steps.spaces.summed_out import SummedOut
from custom_steps.spaces.unconstrained import Unconstrained

MIN_COMPONENT_COUNT = 4  # Fewer have at most 6 labellings, all of which the search finds.
MIN_SWAP_LOG_RATIO = -10  # Below this for every swap, the prior identifies the components.
JUMP_WEIGHT = 0.2


def plan_relabelling(request: Request) -> Update:
    """Fit a proposal to the sorted components, with any labels summed out."""
    space, update = _plan_label_moves(request)
    options = request.options
    request.reject_unless_required(
        space.size > options.max_fitted_size
        and not Unconstrained(space.block).explain_missing_gradient(),
        f"{space.size} coordinates exceed {options.max_fitted_size}, and there is a gradient",
    )
    return update._replace(
        kernels=[create_fitted_kernel(space), *update.kernels],
        criteria=[Criterion(space.block.columns, MIN_EFFICIENCY)],
    )


def plan_relabelling_hmc(request: Request) -> Update:
    """Use HMC, which suits many components, and empty ones that overlap in any order."""
    sorted_space, update = _plan_label_moves(request)
    space = Unconstrained(request.continuous_block)
    kernel: Kernel = HamiltonianKernel(space)
    if space.size <= request.options.max_fitted_size:
        kernel = Choice([kernel, SearchedJumps(sorted_space)], [1 - JUMP_WEIGHT, JUMP_WEIGHT])
    return update._replace(
        kernels=[kernel, *update.kernels],
        find_obstacle=space.explain_missing_gradient,
        is_last_alternative=True,  # A later route would stay in one labelling.
    )


def _plan_label_moves(request: Request) -> tuple[Space, Update]:
    """Return the sorted space of the continuous variables, and the kernels that follow its own."""
    target, variables = request.target, request.variables
    min_count = 2 if request.is_required else MIN_COMPONENT_COUNT
    if (found := find_label_symmetry(target, variables, min_count)) is None:
        raise RouteRejectedError(f"no mixture has {min_count} or more exchangeable components")
    symmetry, is_exact, swap_log_ratio = found
    request.reject_unless_required(
        swap_log_ratio < MIN_SWAP_LOG_RATIO, "the prior identifies the components"
    )
    space: Space = Unconstrained(request.continuous_block)
    kernels: list[Kernel] = [Relabelling(target, symmetry, is_exact)]
    updated = request.continuous
    if request.discrete and (
        enumeration := find_enumeration(request, get_affordable_assignment_count(request))
    ):
        space = SummedOut(request.continuous_block, *enumeration)
        kernels.insert(0, Gibbs(*enumeration))
        updated += enumeration.block.variables
    if not set(symmetry.labels) <= set(updated):
        raise RouteRejectedError("the labels cannot be summed out")
    reason = f"{symmetry.count} components are exchangeable" + ("" if is_exact else " in the data")
    return SortedSpace(space, symmetry, is_exact), Update(kernels, updated, reason)


RULE = Rule("relabelling", ("continuous",), plan_relabelling)
HMC_RULE = Rule("relabelling-hmc", ("continuous",), plan_relabelling_hmc)
