"""The Metropolis-Hastings acceptance rule, and the statistics of a step's decisions."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from custom_steps.internals import Vector, jit_internal

ACCEPTED, PROBABILITY, DECISIONS, UNDEFINED, DIVERGENCES = range(5)
"""The entries of `step_stats`, each a sum over one step."""
STEP_STATS_WIDTH = 5


@register_jitable(forceinline=True)
def accept(log_accept_ratio: Any, log_uniform: Any) -> Any:
    """Apply the Metropolis-Hastings rule, to numbers or to arrays. A ratio of NaN is a rejection.

    For a candidate y from x, the ratio is p(y) q(x | y) / (p(x) q(y | x)).
    """
    return log_uniform < log_accept_ratio


@jit_internal(borrows=True, forceinline=True)
def accept_and_record(
    step_stats: Vector, log_accept_ratio: float, log_uniform: float
) -> tuple[bool, float]:
    """Make one decision and add it to `step_stats`; return it and the acceptance probability."""
    probability = 1.0 if log_accept_ratio >= 0 else 0.0
    if log_accept_ratio < 0:
        probability = np.exp(log_accept_ratio)
    accepted = accept(log_accept_ratio, log_uniform)
    step_stats[ACCEPTED] += accepted
    step_stats[PROBABILITY] += probability
    step_stats[DECISIONS] += 1
    return accepted, probability


def log_uniforms(rng: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
    """Draw the logs of uniform numbers."""
    return -rng.standard_exponential(shape)
