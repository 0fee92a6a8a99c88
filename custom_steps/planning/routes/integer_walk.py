"""Random-walk Metropolis on integers."""

from custom_steps.kernels.integer_walk import create_integer_walks
from custom_steps.planning.rule import Request, Rule, Update


def plan_integer_walk(request: Request) -> Update:
    """Apply to any discrete variables."""
    kernels = create_integer_walks(request.target, request.discrete)
    return Update(kernels, request.discrete, "it applies to any discrete variable")


RULE = Rule("integer-walk", ("discrete",), plan_integer_walk)
