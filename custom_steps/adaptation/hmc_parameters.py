"""The parameters of the HMC kernel, and the state of their adaptation."""

from typing import NamedTuple

from custom_steps.approximations.mass_matrix import MassMatrix

STEP_SIZE_COLUMN, LENGTH_SCALE_COLUMN, LEAPFROG_COUNT_COLUMN = 1, 2, 3
"""Columns of the kernel's info."""


class HmcParameters(NamedTuple):
    """The settings of the leapfrog integration. Result files store them in this order."""

    mass_matrix: MassMatrix
    step_size: float
    step_count: int
    """The mean number of leapfrog steps or, if there is an `integration_time`, the maximum."""
    integration_time: float = 0.0
    """The mean duration of a trajectory, in the units of the mass matrix."""
    length_scale: float = 1.0
    """The factor by which trajectories are shortened because they end outside the support."""
    is_whitened: int = False
    """Whether the mass matrix is fitted to make the posterior standard normal."""
    max_retries: int = 0
    """The number of delayed-rejection stages, each of which halves the step size."""
    trajectory_count: int = 1
    """The trajectories in one step of the chain."""
    target_accept: float = 0.0
    """The acceptance rate to which the step size is adapted. 0 fixes the step size."""


class HmcAdaptationState(NamedTuple):
    """The parameters in use, and the progress of their adaptation."""

    current: HmcParameters
    calibrated: HmcParameters | None = None
    """During tuning, the latest parameters whose step size was adapted to their mass matrix."""
    draw_count: int = 0
    """The number of draws of this posterior that `current` was fitted to."""
    min_log_density: float | None = None
    """During tuning, the log density below which a chain has not reached equilibrium."""
    leapfrog_count: float = 0.0
    """The work that the adaptation has used so far."""
