"""Random-walk Metropolis (Metropolis et al. 1953)."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.internals import Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept_and_record, log_uniforms
from custom_steps.runtime.state import UNEVALUATED
from custom_steps.spaces.space import Space, View, Workspace


class Walk(Kernel):
    """Adds an increment whose distribution is symmetric about zero."""

    name = "random walk"

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.random_input_width = space.size + 1

    @abstractmethod
    def draw(self, parameters: Parameters, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw increments, shaped (count, size)."""

    def draw_random_inputs(
        self, parameters: Parameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        size = self.space.size
        out[:, :size] = self.draw(parameters, rng, len(out))
        out[:, size] = log_uniforms(rng, len(out))

    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        view = workspace.view(self.space)
        return BoundFunction(_transition, _WalkRecord(view, *self.space.get_periods()))


class _WalkRecord(NamedTuple):
    view: View
    lower: Vector
    period: Vector


@jit_internal(borrows=True)
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    view, lower, period = unpack_record(_WalkRecord, handle)
    current, candidate = view.current, view.candidate
    size, current_value, moved = len(current), call_bound(view.enter, ()), False
    for index in range(size):
        value = current[index] + random_inputs[index]
        if period[index] > 0:
            value = lower[index] + (value - lower[index]) % period[index]
        candidate[index] = value
        moved |= value != current[index]
    candidate_value = call_bound(view.evaluate, (UNEVALUATED,)) if moved else current_value
    accepted, info[0] = accept_and_record(
        view.step_stats, candidate_value - current_value, random_inputs[size]
    )
    if accepted and moved:
        call_bound(view.commit, ())
    return 0.0
