"""Metropolis-Hastings (Hastings 1970) for any proposal that is a function of the position."""

from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.internals import Vector, call_address, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction, Routine, call_routine_into
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept_and_record, log_uniforms
from custom_steps.runtime.state import UNEVALUATED
from custom_steps.spaces.space import View, Workspace

SYMMETRIC = Routine(0)
"""The density routine of a symmetric proposal, which is never called."""


class General(Kernel):
    """Draws each candidate as it runs, from the chain's own generator.

    Its routines read one vector: the candidate y, the current value x, then the whole position.
    The last element is 1 if y was drawn from x, and 0 for the reverse move.
    """

    random_input_width = 1
    compiled_draw = 0
    """The address of a compiled `draw(x, rng)`, which replaces the first routine."""

    def get_routines(self, rng: np.random.Generator) -> tuple[Routine, Routine]:
        """Return the routine that draws y, and the one that returns log q(y | x)."""
        raise NotImplementedError

    def draw_random_inputs(
        self, parameters: Parameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        out[:, 0] = log_uniforms(rng, len(out))

    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        return self.bind_routines(self.get_routines(workspace.rng), workspace)

    def bind_routines(
        self, routines: tuple[Routine, Routine], workspace: Workspace
    ) -> BoundFunction:
        """Return the transition for `routines`, which a subclass may build from its parameters."""
        view, position, rng = workspace.view(self.space), workspace.state.position, workspace.rng
        vector = np.empty(2 * self.space.size + len(position) + 1)
        record = _GeneralRecord(view, position, *routines, self.compiled_draw, rng, vector)
        return BoundFunction(_transition, record)


class _GeneralRecord(NamedTuple):
    view: View
    position: Vector
    draw: Routine
    density: Routine
    compiled_draw: int
    rng: np.random.Generator
    vector: Vector


@jit_internal()
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    view, position, draw, density, compiled_draw, rng, vector = unpack_record(
        _GeneralRecord, handle
    )
    current, candidate = view.current, view.candidate
    size, current_value = len(current), call_bound(view.enter, ())
    for index in range(len(position)):
        vector[2 * size + index] = position[index]
    if compiled_draw:
        drawn = call_address(compiled_draw, (current, rng))
        for index in range(size):
            candidate[index] = drawn[index]
    else:
        _fill_arguments(vector, current, current, 1.0)
        call_routine_into(draw, vector, candidate)
    log_accept_ratio = call_bound(view.evaluate, (UNEVALUATED,)) - current_value
    if density.address and log_accept_ratio > -np.inf:
        _fill_arguments(vector, candidate, current, 1.0)
        log_accept_ratio -= call_routine_into(density, vector, info)
        _fill_arguments(vector, current, candidate, 0.0)
        log_accept_ratio += call_routine_into(density, vector, info)
    accepted, info[0] = accept_and_record(view.step_stats, log_accept_ratio, random_inputs[0])
    if accepted:
        call_bound(view.commit, ())
    return 0.0


@jit_internal(borrows=True)
def _fill_arguments(vector: Vector, destination: Vector, origin: Vector, is_forward: float) -> None:
    for index in range(len(destination)):
        vector[index], vector[len(destination) + index] = destination[index], origin[index]
    vector[-1] = is_forward
