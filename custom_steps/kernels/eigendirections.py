"""Joint updates of crossed factors, such as raising all of one and lowering all of another."""

from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.adaptation.group_fit import MAX_EIGENDIRECTIONS
from custom_steps.conditionals.grouped.binding import GroupBinding
from custom_steps.conditionals.grouped.cache import (
    ConditionalCache,
    commit_cached_candidate,
    evaluate_whitened_step,
    whiten_position,
)
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.internals import Matrix, Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept_and_record, log_uniforms
from custom_steps.runtime.state import check_log_density
from custom_steps.spaces.space import Space, Workspace


class EigendirectionUpdate(Kernel):
    """An independence proposal for z along the lowest eigenvectors of its precision matrix."""

    name = "eigendirections of crossed factors"
    random_input_width = MAX_EIGENDIRECTIONS + 1

    def __init__(self, space: Space, conditional: GroupConditional) -> None:
        super().__init__(space)
        self._conditional = conditional

    def draw_random_inputs(
        self, parameters: Parameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        out[:, :-1] = rng.standard_normal((len(out), MAX_EIGENDIRECTIONS))
        out[:, -1] = log_uniforms(rng, len(out))

    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        binding = workspace.get_binding(self._conditional, GroupBinding)
        crossed = binding.parameters.crossed
        record = _EigendirectionRecord(binding.cache, crossed.eigendirections, crossed.eigenvalues)
        return BoundFunction(_transition, record)


class _EigendirectionRecord(NamedTuple):
    cache: BoundFunction
    directions: Matrix
    """Orthonormal rows."""
    precisions: Vector


@jit_internal(borrows=True)
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    cache_handle, directions, precisions = unpack_record(_EigendirectionRecord, handle)
    if not len(precisions):
        return 0.0
    cache = unpack_record(ConditionalCache, cache_handle)
    state, step = cache.state, cache.offsets
    whiten_position(cache_handle, 0)
    log_accept_ratio = -state.log_density[0]
    for i in range(len(step)):
        step[i] = 0.0
    for k in range(len(precisions)):
        projection = 0.0
        for i in range(len(step)):
            projection += directions[k, i] * cache.whitened[i]
        for i in range(len(step)):
            step[i] += (random_inputs[k] / np.sqrt(precisions[k]) - projection) * directions[k, i]
        log_accept_ratio += (random_inputs[k] ** 2 - precisions[k] * projection**2) / 2
    state.log_density[1] = evaluate_whitened_step(cache_handle, len(step))
    log_accept_ratio += check_log_density(state.log_density[1], state.step_stats)
    accepted, info[0] = accept_and_record(state.step_stats, log_accept_ratio, random_inputs[-1])
    if accepted:
        commit_cached_candidate(cache_handle)
    return 0.0
