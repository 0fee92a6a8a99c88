"""Hamiltonian Monte Carlo, with the coordinates that have a plateau on a compressed scale."""

import numpy as np

from custom_steps.kernels.hamiltonian import HamiltonianKernel
from custom_steps.planning.rule import Request, RouteRejectedError, Rule, Update
from custom_steps.search.plateaus import find_plateau_edges
from custom_steps.spaces.warped import Warped


def plan_warped_hmc(request: Request) -> Update:
    """Apply where a vague prior meets one-sided data, which no normal approximation fits."""
    block = request.continuous_block
    edges = find_plateau_edges(block)
    if not (count := np.isfinite(edges).sum()):
        raise RouteRejectedError("no coordinate has a long plateau beside a steep edge")
    space = Warped(block, edges)
    if reason := space.explain_missing_gradient():
        raise RouteRejectedError(reason)
    reason = f"{count} of {block.size} continuous coordinates have a long plateau"
    return Update([HamiltonianKernel(space)], request.continuous, reason, is_last_alternative=True)


RULE = Rule("warped-hmc", ("continuous",), plan_warped_hmc)
