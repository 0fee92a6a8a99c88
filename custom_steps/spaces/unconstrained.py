"""A block's columns of the flat vector, with the other variables fixed."""

from typing import NamedTuple

import numpy as np

from custom_steps.internals import Indices, Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction, Routine, call_routine_into
from custom_steps.runtime.state import State, commit_candidate, evaluate_candidate
from custom_steps.spaces.space import Space, View, Workspace
from custom_steps.target.block import Block
from custom_steps.target.density import Density


class Unconstrained(Space):
    """The scale on which PyMC samples."""

    def __init__(self, block: Block) -> None:
        super().__init__(block, block.size)
        self.whole = block.covers_target
        self.batched = block.covers_target and not block.target.calls_python

    def log_densities(self, values: np.ndarray) -> np.ndarray:
        return self.block.target.log_density(values.take(np.argsort(self.block.columns), axis=1))

    def view(self, workspace: Workspace) -> View:
        state, (current, candidate) = workspace.state, np.empty((2, self.size))
        record = _BlockRecord(
            state, self.block.target.density, self.block.columns, current, candidate
        )
        functions = (
            BoundFunction(_enter, record),
            BoundFunction(_evaluate, record),
            BoundFunction(commit_candidate, state),
        )
        return View(*functions, current, candidate, state.step_stats)

    def explain_missing_gradient(self) -> str | None:
        return self.block.target.get_gradient(self.block.variables).unavailable_reason

    def gradients(self, positions: np.ndarray) -> np.ndarray:
        return self._gradient().map(positions, self.size)

    def bind_gradient(self, workspace: Workspace) -> BoundFunction:
        block = workspace.view(self).evaluate.record
        return BoundFunction(_compute_gradient, _GradientRecord(block, self._gradient()))

    def _gradient(self) -> Routine:
        target = self.block.target
        return target.get_gradient(self.block.variables).routine(target.density)


class _BlockRecord(NamedTuple):
    state: State
    density: Density
    columns: Indices
    current: Vector
    candidate: Vector


@jit_internal(borrows=True)
def _enter(handle: int) -> float:
    self = unpack_record(_BlockRecord, handle)
    for index in range(len(self.columns)):
        self.current[index] = self.state.position[self.columns[index]]
    return self.state.log_density[0]


@jit_internal(borrows=True, forceinline=True)
def _embed_candidate(block: _BlockRecord) -> None:
    """Write the state's candidate: the position, with the block's candidate in its columns."""
    state, _, columns, _, candidate = block
    if len(columns) < len(state.position):
        for column in range(len(state.position)):
            state.candidate[0, column] = state.position[column]
    for index in range(len(columns)):
        state.candidate[0, np.uint64(columns[index])] = candidate[index]


@jit_internal(borrows=True)
def _evaluate(handle: int, known_log_density: float) -> float:
    block = unpack_record(_BlockRecord, handle)
    _embed_candidate(block)
    return evaluate_candidate(block.density, block.state, known_log_density)


class _GradientRecord(NamedTuple):
    block: _BlockRecord
    gradient: Routine


@jit_internal(borrows=True)
def _compute_gradient(handle: int, out: Vector) -> float:
    block, gradient = unpack_record(_GradientRecord, handle)
    _embed_candidate(block)
    return call_routine_into(gradient, block.state.candidate[0], out)
