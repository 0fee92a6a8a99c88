"""HMC on latent variables whitened by their conditional Laplace approximation."""

from custom_steps.analysis.factors import find_factors
from custom_steps.analysis.linearity import Hierarchy
from custom_steps.conditionals.grouped.conditional import find_group_conditional
from custom_steps.kernels.conditional import CoupledEffectsCycle
from custom_steps.kernels.preconditioned_hmc import PreconditionedHmc
from custom_steps.planning.routes.fitted import create_fitted_kernel
from custom_steps.planning.routes.group_effects import require_movement
from custom_steps.planning.rule import Request, RouteRejectedError, Rule, Update
from custom_steps.spaces.whitened import HyperparameterSpace, WhitenedSpace
from custom_steps.target.block import Block


def plan_coupled_effects(request: Request) -> Update:
    """Apply to a continuous model whose effects are nearly normal given a few hyperparameters."""
    target, options = request.target, request.options
    hierarchy = _find_hierarchy(request)
    latent, hyperparameters = Block(target, hierarchy.latent), Block(target, hierarchy.hyper)
    longest = hierarchy.latent[0]
    factors = find_factors(request.structure.terms, [longest])
    diagonal_size = longest.size if any(f.columns.shape[1] == 1 for f in factors) else 0
    request.reject_unless_required(
        latent.size * (latent.size - diagonal_size) ** 2 > options.max_cholesky_size**3,
        f"the precision matrix of {latent.size} latent coordinates is too costly to factorise",
    )
    request.reject_unless_required(
        hyperparameters.size >= options.min_hmc_size,
        f"{hyperparameters.size} hyperparameters are too many for a fitted proposal",
    )
    if reason := target.get_gradient(target.variables).unavailable_reason:
        raise RouteRejectedError(reason)
    space = WhitenedSpace(latent, hyperparameters, diagonal_size)
    kernels = [PreconditionedHmc(space), create_fitted_kernel(HyperparameterSpace(space))]
    kernel = CoupledEffectsCycle(kernels, space)
    reason = f"{latent.size} latent coordinates, given {hyperparameters.size} hyperparameters"
    criteria = [require_movement(request.continuous_block)]
    return Update([kernel], request.continuous, reason, criteria)


def _find_hierarchy(request: Request) -> Hierarchy:
    target, structure = request.target, request.structure
    if not request.continuous_block.covers_target:
        raise RouteRejectedError("other kernels update some of the model's variables")
    if target.calls_python:
        raise RouteRejectedError("the density calls Python")
    request.reject_unless_required(
        target.size < request.options.min_hmc_size, f"{target.size} coordinates need no gradient"
    )
    request.reject_unless_required(
        structure.may_be_multimodal, "the density has a mixture or a periodic function"
    )
    if (hierarchy := structure.hierarchy) is None:
        raise RouteRejectedError("no scaled effects enter only through links of affine functions")
    conditional = find_group_conditional(target, request.continuous)
    request.reject_unless_required(
        conditional
        and not (conditional.layout.crossed or set(hierarchy.scaled) & set(conditional.variables)),
        "the effects are independent or nested groups",
    )
    request.reject_unless_required(
        not hierarchy.is_unimodal
        and (conditional or target.size <= request.options.max_fitted_size),
        "the effects' conditional may have several modes, which later routes search for",
    )
    return hierarchy


RULE = Rule("coupled-effects", ("continuous",), plan_coupled_effects)
