"""A block on the constrained scale, on which users define their proposals."""

from typing import Literal, NamedTuple

import numpy as np

from custom_steps.internals import Indices, Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction, Routine, call_routine_into
from custom_steps.runtime.state import State, commit_candidate, evaluate_candidate
from custom_steps.spaces.space import Space, View, Workspace
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block
from custom_steps.target.density import Density

Units = Literal["constrained", "unconstrained"]


def create_space(block: Block, units: Units = "unconstrained") -> Space:
    """Return the space in which a proposal on the scale `units` moves `block`."""
    return (
        Constrained(block) if units == "constrained" and block.transformed else Unconstrained(block)
    )


def check_units(space: str) -> None:
    """Raise ValueError unless `space` names one of the two scales."""
    if space not in ("constrained", "unconstrained"):
        raise ValueError(f'space must be "constrained" or "unconstrained", not {space!r}')


class Constrained(Space):
    """The target's density, divided by the Jacobian of the map to the constrained scale."""

    def __init__(self, block: Block) -> None:
        super().__init__(block, block.count_elements(constrained=True))
        self.whole = block.covers_target

    def get_periods(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.size), np.zeros(self.size)

    def view(self, workspace: Workspace) -> View:
        state, block, size = workspace.state, self.block, self.size
        current, candidate = np.empty(1 + size), np.empty(size + block.target.size)
        maps = block.maps[0].routine(), block.maps[1].routine()
        record = _ConstrainedRecord(
            state,
            block.target.density,
            block.columns,
            *maps,
            current,
            candidate,
            np.empty(1 + block.size),
        )
        functions = (
            BoundFunction(_enter, record),
            BoundFunction(_evaluate, record),
            BoundFunction(commit_candidate, state),
        )
        return View(*functions, current[1:], candidate[:size], state.step_stats)


class _ConstrainedRecord(NamedTuple):
    state: State
    density: Density
    columns: Indices
    constrain: Routine
    unconstrain: Routine
    current: Vector
    """The log Jacobian, then the current value."""
    candidate: Vector
    """The candidate, then the whole position."""
    unconstrained: Vector


@jit_internal(borrows=True)
def _enter(handle: int) -> float:
    self = unpack_record(_ConstrainedRecord, handle)
    return self.state.log_density[0] - call_routine_into(
        self.constrain, self.state.position, self.current
    )


@jit_internal(borrows=True)
def _evaluate(handle: int, known_log_density: float) -> float:
    state, density, columns, _, unconstrain, current, candidate, unconstrained = unpack_record(
        _ConstrainedRecord, handle
    )
    for column in range(len(state.position)):
        state.candidate[0, column] = candidate[len(current) - 1 + column] = state.position[column]
    log_jacobian = call_routine_into(unconstrain, candidate, unconstrained)
    for index in range(len(columns)):
        state.candidate[0, columns[index]] = unconstrained[1 + index]
    log_density = evaluate_candidate(density, state, known_log_density)
    return log_density - log_jacobian if log_density > -np.inf else -np.inf
