"""Inclusion indicators that are updated jointly with their coefficients."""

from custom_steps.analysis.inclusion_indicators import find_inclusion_indicators
from custom_steps.kernels.kernel import Kernel
from custom_steps.kernels.spike_and_slab import SpikeAndSlab
from custom_steps.planning.rule import Request, RouteRejectedError, Rule, Update
from custom_steps.target import Variable


def plan_spike_and_slab(request: Request) -> Update:
    """Apply to each array of indicators that switches an array of coefficients."""
    kernels: list[Kernel] = []
    updated: list[Variable] = []
    while indicators := find_inclusion_indicators(
        request.target,
        [variable for variable in request.discrete if variable not in updated],
        [variable for variable in request.continuous if variable not in updated],
    ):
        kernels.append(SpikeAndSlab(indicators))
        updated += kernels[-1].space.block.variables
    if not kernels:
        raise RouteRejectedError("no array of indicators switches an array of coefficients")
    return Update(kernels, updated, "each indicator switches one coefficient")


RULE = Rule("spike-and-slab", ("discrete", "continuous"), plan_spike_and_slab)
