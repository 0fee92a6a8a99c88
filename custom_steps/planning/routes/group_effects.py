"""Groupwise updates of conditionally independent effects, and their shared parameters' marginal."""

from collections.abc import Sequence

import numpy as np
from pytensor.graph import ancestors

from custom_steps.analysis.factors import Factor
from custom_steps.analysis.linearity import has_cross_product
from custom_steps.conditionals.grouped.conditional import GroupConditional, find_group_conditional
from custom_steps.kernels.conditional import GroupEffectsCycle
from custom_steps.kernels.discrete_jumps import DiscreteJumps
from custom_steps.kernels.eigendirections import EigendirectionUpdate
from custom_steps.kernels.group_jumps import GroupJumps
from custom_steps.kernels.groupwise import Groupwise
from custom_steps.kernels.kernel import Kernel
from custom_steps.planning.routes.fitted import create_fitted_kernel
from custom_steps.planning.rule import Criterion, Request, RouteRejectedError, Rule, Update
from custom_steps.spaces.group_marginal import GroupMarginalSpace
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target import Variable
from custom_steps.target.block import Block

MIN_EFFICIENCY, TRIAL_WINDOW_COUNT = 0.0075, 3  # Below this, some coordinate is stuck.


def require_movement(block: Block) -> Criterion:
    """Return the criterion of a structured kernel: the chain moves in every coordinate."""
    return Criterion(block.columns, MIN_EFFICIENCY, TRIAL_WINDOW_COUNT)


def plan_group_effects(request: Request) -> Update:
    """Propose the shared parameters from a fit to their marginal, and jump between assignments."""
    conditional = _find_conditional(request)
    discrete = [v for v in conditional.discrete_variables if v in request.block_variables]
    counts = " and ".join(str(len(factor.columns)) for factor in conditional.layout.factors)
    reason = f"{counts} groups, given {len(conditional.shared_columns)} shared parameters"
    if discrete:
        reason += f"; they move jointly with {Block(request.target, discrete)}"
    criteria = [require_movement(request.continuous_block)]
    return Update([_create_kernel(conditional, discrete)], request.continuous, reason, criteria)


def _find_conditional(request: Request) -> GroupConditional:
    target, variables = request.target, request.continuous
    if (conditional := find_group_conditional(target, variables)) is None:
        raise RouteRejectedError("no small groups are independent given a few shared parameters")
    factors = conditional.layout.factors
    reason = None
    if conditional.layout.crossed and has_cross_product(target, [f.variables for f in factors]):
        reason = "crossed effects multiply each other, so they are far from jointly normal"
    elif conditional.layout.crossed and not (conditional.is_normal or conditional.is_log_concave):
        reason = "the crossed effects' conditional is not log-concave, so each fit of it is slow"
    elif _has_group_labels(request, factors[0]):
        reason = "each group's conditional changes with a discrete element"
    elif _has_many_loose_scales(request, conditional):
        reason = "the effects are non-centred, and too few for their many scales to be near normal"
    request.reject_unless_required(
        reason and not target.get_gradient(variables).unavailable_reason, str(reason)
    )
    effects = [variable for factor in factors for variable in factor.variables]
    request.reject_unless_required(
        request.continuous_block.size < request.options.min_hmc_size
        and request.structure.is_non_injective(effects),
        "the effects enter a mixture or a non-injective function, which the search handles",
    )
    return conditional


def _has_many_loose_scales(request: Request, conditional: GroupConditional) -> bool:
    """Return whether no proposal would fit the shared parameters, while HMC meets no funnel."""
    factors, options = conditional.layout.factors, request.options
    scale_count = sum(v.size for v in conditional.variables if v.transformed)
    group_count = max(len(factor.columns) for factor in factors)
    priors = [x for factor in factors for v in factor.variables for x in v.rv.owner.inputs]
    return (
        options.min_hmc_size <= scale_count
        and group_count < options.min_groups_per_scale * scale_count
        and set(ancestors(priors)).isdisjoint(request.target.model.free_RVs)
    )


def _has_group_labels(request: Request, factor: Factor) -> bool:
    """Return whether most groups share their terms with one or two discrete elements."""
    terms, group_count = request.structure.terms, len(factor.columns)
    local = [v for v in request.target.variables if v.discrete and terms.is_local(v)]
    shared = terms.get_dependencies(local)[np.flatnonzero(factor.term_groups < group_count)]
    return group_count / 2 < len(np.unique(shared.indices)) <= 2 * group_count


def _create_kernel(conditional: GroupConditional, discrete: Sequence[Variable]) -> Kernel:
    target, layout = conditional.terms.target, conditional.layout
    kernels: list[Kernel] = []
    for index, factor in enumerate(layout.factors):
        space = Unconstrained(Block(target, factor.variables))
        kernels.append(Groupwise(space, conditional, layout.levels[index]))
        kernels.append(GroupJumps(space, conditional, index))
    if layout.crossed:
        effects = Block(target, [v for factor in layout.factors for v in factor.variables])
        kernels.append(EigendirectionUpdate(Unconstrained(effects), conditional))
    shared_space, discrete_columns = None, np.empty(0, int)
    if conditional.variables:
        shared_space = GroupMarginalSpace(Block(target, conditional.variables), conditional)
        kernels.append(create_fitted_kernel(shared_space))
    if discrete:
        kernels.append(DiscreteJumps(Block(target, discrete), conditional))
        discrete_columns = kernels[-1].space.block.columns
    return GroupEffectsCycle(kernels, conditional, shared_space, discrete_columns)


RULE = Rule("group-effects", ("continuous",), plan_group_effects)
