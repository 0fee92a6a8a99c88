"""The compiled state of a chain, and the evaluation of its candidate."""

from typing import NamedTuple

import numpy as np

from custom_steps.internals import Matrix, Vector, jit_internal, unpack_record
from custom_steps.runtime.acceptance import STEP_STATS_WIDTH, UNDEFINED
from custom_steps.target.density import Density, evaluate_log_densities

UNEVALUATED = np.inf
"""Marks a density that is yet to be computed. No valid one has this value."""


class State(NamedTuple):
    """A chain's position and log density, as compiled code sees them."""

    position: Vector
    candidate: Matrix
    """The latest candidate, as a batch of one, so that an exception can be traced to it."""
    log_density: Vector
    """At the position, then at the candidate."""
    step_stats: Vector
    """The step's decisions so far."""
    kinetic_energy: Vector
    """That of the step's last HMC trajectory, then its mean, which a step without one reports."""

    @classmethod
    def from_position(cls, position: np.ndarray, log_density: float) -> State:
        """Create the state of a chain at a copy of `position`."""
        copied = np.array(position, float)
        return cls(
            copied,
            copied[None].copy(),
            np.array([log_density, np.nan]),
            np.zeros(STEP_STATS_WIDTH),
            np.full(2, np.nan),
        )


@jit_internal(borrows=True, forceinline=True)
def check_log_density(log_density: float, step_stats: Vector) -> float:
    """Return `log_density`, with NaN counted in `step_stats` and replaced by -inf."""
    if log_density == np.inf:
        raise ValueError("The model's log density is +inf, so it has no posterior")
    if log_density != log_density:
        step_stats[UNDEFINED] += 1
        return -np.inf
    return log_density


@jit_internal(borrows=True, forceinline=True)
def evaluate_candidate(density: Density, state: State, precomputed: float) -> float:
    """Return the log density at the candidate, or `precomputed`, and store it in `state`."""
    state.log_density[1] = precomputed
    if precomputed == UNEVALUATED:
        evaluate_log_densities(density, state.candidate, state.log_density[1:])
    return check_log_density(state.log_density[1], state.step_stats)


@jit_internal(borrows=True)
def commit_candidate(handle: int) -> float:
    """Move a `State` to its candidate."""
    state = unpack_record(State, handle)
    for column in range(len(state.position)):
        state.position[column] = state.candidate[0, column]
    state.log_density[0] = state.log_density[1]
    return 0.0
