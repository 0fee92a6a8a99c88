"""The independence sampler (Tierney 1994), whose candidates can be evaluated in batches."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.adaptation.window import Steps
from custom_steps.internals import Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction, Routine, call_routine_into
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept_and_record, log_uniforms
from custom_steps.runtime.state import UNEVALUATED
from custom_steps.spaces.space import Space, View, Workspace

# In a row of random inputs, these follow the candidate.
_LOG_PROPOSAL, _LOG_UNIFORM, _LOG_DENSITY = range(3)


class Independence(Kernel):
    """Proposes candidates that do not depend on the chain's position.

    Its random inputs begin with the candidate. Its info is the acceptance probability and the
    candidate's log importance weight.
    """

    name = "independence"
    info_width = 2

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.random_input_width = space.size + 3

    @abstractmethod
    def draw(self, parameters: Parameters, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw candidates, shaped (count, size)."""

    @abstractmethod
    def log_density(self, parameters: Parameters, values: np.ndarray) -> np.ndarray:
        """Return the proposal's log density at each row of `values`."""

    def get_routine(self, parameters: Parameters) -> Routine:
        """Return the proposal's log density of one point, for compiled code."""
        # It is needed only after some other kernel has moved the chain, so Python is fast enough.
        return Routine.from_python(lambda x: self.log_density(parameters, x[None]))

    def draw_random_inputs(
        self, parameters: Parameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        size = self.space.size
        out[:, :size] = candidates = self.draw(parameters, rng, len(out))
        out[:, size + _LOG_PROPOSAL] = self.log_density(parameters, candidates)
        out[:, size + _LOG_UNIFORM] = log_uniforms(rng, len(out))
        out[:, size + _LOG_DENSITY] = UNEVALUATED

    def precompute(self, steps: Steps) -> None:
        if self.space.batched:
            size = self.space.size
            candidates = steps.random_inputs[steps.rows, :size]
            steps.random_inputs[steps.rows, size + _LOG_DENSITY] = self.space.log_densities(
                candidates
            )

    def log_weights(self, steps: Steps) -> np.ndarray | None:
        return steps.info[steps.rows, 1] if self.space.whole else None

    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        memory = workspace.allocate_memory(self.space.size + 1)
        view = workspace.view(self.space)
        return BoundFunction(
            _transition, _IndependenceRecord(view, self.get_routine(parameters), memory)
        )


class _IndependenceRecord(NamedTuple):
    view: View
    proposal_density: Routine
    memory: Vector
    """The last point at which the proposal's density was needed, then that density."""


@jit_internal(borrows=True)
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    view, proposal_density, memory = unpack_record(_IndependenceRecord, handle)
    current, candidate = view.current, view.candidate
    size, current_value, is_cached = len(current), call_bound(view.enter, ()), True
    for index in range(size):
        candidate[index] = random_inputs[index]
        is_cached &= memory[index] == current[index]
    candidate_value = call_bound(view.evaluate, (random_inputs[size + _LOG_DENSITY],))
    log_weight = log_accept_ratio = -np.inf
    if candidate_value > -np.inf:
        if not is_cached:
            call_routine_into(proposal_density, current, memory[size:])
            for index in range(size):
                memory[index] = current[index]
        log_weight = candidate_value - random_inputs[size + _LOG_PROPOSAL]
        log_accept_ratio = log_weight - (current_value - memory[size])
    accepted, info[0] = accept_and_record(
        view.step_stats, log_accept_ratio, random_inputs[size + _LOG_UNIFORM]
    )
    info[1] = log_weight
    if accepted:
        call_bound(view.commit, ())
        for index in range(size + 1):
            memory[index] = random_inputs[index]
    return 0.0
