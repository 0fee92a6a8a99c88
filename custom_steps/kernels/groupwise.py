"""Metropolis-within-Gibbs for all groups of a factor, with one evaluation of the density."""

from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.group_tails import GroupProposalAdaptation
from custom_steps.conditionals.grouped.binding import GroupBinding
from custom_steps.conditionals.grouped.cache import (
    ConditionalCache,
    evaluate_whitened_step,
    whiten_position,
)
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.layout import FactorLevel
from custom_steps.internals import UnsignedIndices, Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept_and_record, log_uniforms
from custom_steps.runtime.state import check_log_density
from custom_steps.spaces.space import Space, Workspace
from custom_steps.target.rewrites.simd import log

_LOG_WALK_SCALE_RANGE = np.log(0.1), np.log(10)
"""The random walk serves groups whose fit is poor, so its scale is log-uniform over this range."""


class Groupwise(Kernel):
    """Proposes each group's z from a Student-t at its mean given the crossed factors.

    Each group is accepted or rejected separately. The random inputs are the random-walk scale (zero
    for an independence proposal), the t draws, and a log uniform for each group. The info is the
    mean acceptance probability, then the lowest running mean of any group.
    """

    name = "group by group"
    info_width = 2
    handles_funnels = True

    def __init__(self, space: Space, conditional: GroupConditional, level: FactorLevel) -> None:
        super().__init__(space)
        self._conditional, self._level = conditional, level
        self.adaptation = GroupProposalAdaptation(conditional, level)
        self.random_input_width = 1 + level.group_count * (level.width + 1)

    def draw_random_inputs(
        self, parameters: np.ndarray, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        dof, walk_probability = parameters
        _, group_count, width, *_ = self._level
        step_count = len(out)
        out[:, 0] = np.exp(rng.uniform(*_LOG_WALK_SCALE_RANGE, step_count)) * (
            rng.random(step_count) < walk_probability
        )
        draws = rng.standard_normal((step_count, group_count, width))
        draws *= np.sqrt(dof / 2 / rng.standard_gamma(dof / 2, (step_count, group_count, 1)))
        out[:, 1:-group_count] = draws.reshape(step_count, -1)
        out[:, -group_count:] = log_uniforms(rng, (step_count, group_count))

    def bind(self, parameters: np.ndarray, workspace: Workspace) -> BoundFunction:
        binding = workspace.get_binding(self._conditional, GroupBinding)
        crossed = binding.parameters.crossed
        record = _GroupwiseRecord(
            binding.cache,
            self._level,
            parameters[0],
            crossed.values,
            crossed.columns.astype(np.uint32),
            crossed.row_starts.astype(np.uint32),
            *np.zeros((2, self._level.group_count + 1)),
        )
        return BoundFunction(_transition, record)


class _GroupwiseRecord(NamedTuple):
    cache: BoundFunction
    level: FactorLevel
    dof: float
    coupling_values: Vector
    coupling_columns: UnsignedIndices
    coupling_starts: UnsignedIndices
    log_ratios: Vector
    acceptance_sums: Vector
    """Each group's sum of acceptance probabilities, then the step count."""


@jit_internal(borrows=True)
def _propose(handle: int, random_inputs: Vector) -> None:
    """Write the step in z to the cache's `offsets`, and the Hastings terms to `log_ratios`."""
    cache_handle, level, dof, coupling_values, coupling_columns, coupling_starts, log_ratios, _ = (
        unpack_record(_GroupwiseRecord, handle)
    )
    cache, (start, group_count, width, _, _) = unpack_record(ConditionalCache, cache_handle), level
    whiten_position(cache_handle, 0 if len(coupling_starts) else start)
    whitened, step = cache.whitened, cache.offsets
    for i in range(len(step)):
        step[i] = 0.0
    for group in range(group_count):
        current_norm = candidate_norm = dof
        for i in range(start + group * width, start + (group + 1) * width):
            offset, draw = whitened[i], random_inputs[1 + i - start]
            if len(coupling_starts):
                for entry in range(coupling_starts[i], coupling_starts[i + 1]):
                    offset += coupling_values[entry] * whitened[coupling_columns[entry]]
            step[i] = random_inputs[0] * draw if random_inputs[0] else draw - offset
            current_norm, candidate_norm = current_norm + offset**2, candidate_norm + draw**2
        log_ratios[group] = 1.0 if random_inputs[0] else candidate_norm / current_norm
    for group in range(np.uint64(group_count)):
        log_ratios[group] = (dof + width) / 2 * log(log_ratios[group])


@jit_internal(borrows=True)
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    self = unpack_record(_GroupwiseRecord, handle)
    start, group_count, width, _, _ = self.level
    _propose(handle, random_inputs)
    evaluate_whitened_step(self.cache, start + group_count * width)
    accept_groups(
        self.cache,
        self.level,
        self.log_ratios,
        random_inputs[1 + group_count * width :],
        self.acceptance_sums,
        info,
    )
    return 0.0


@jit_internal(borrows=True)
def accept_groups(
    cache_handle: int,
    level: FactorLevel,
    log_ratios: Vector,
    log_uniform_draws: Vector,
    acceptance_sums: Vector,
    info: Vector,
) -> None:
    """Accept or reject each group of the evaluated candidate, given its Hastings term."""
    cache = unpack_record(ConditionalCache, cache_handle)
    start, group_count, width, cell_groups, effect_groups = level
    state, current_cells, candidate_cells = cache.state, cache.current.cells, cache.candidate.cells
    for cell in range(len(current_cells)):
        log_ratios[cell_groups[cell]] += candidate_cells[cell] - current_cells[cell]

    info[0], info[1] = 0.0, np.inf
    acceptance_sums[group_count] += 1
    for group in range(group_count):
        log_ratio = check_log_density(log_ratios[group], state.step_stats)
        log_ratios[group], probability = accept_and_record(
            state.step_stats, log_ratio, log_uniform_draws[group]
        )
        acceptance_sums[group] += probability
        info[0] += probability / group_count
        info[1] = min(info[1], acceptance_sums[group] / acceptance_sums[group_count])
    log_ratios[group_count] = 0.0  # the entries now mark the accepted groups

    for i in range(start + group_count * width):
        column = cache.pattern.columns[i]
        value = (
            state.candidate[0, column] if log_ratios[effect_groups[i]] else state.position[column]
        )
        state.position[column] = cache.cached_position[column] = value
    log_density = 0.0
    for cell in range(len(current_cells)):
        current_cells[cell] = (
            candidate_cells[cell] if log_ratios[cell_groups[cell]] else current_cells[cell]
        )
        log_density += current_cells[cell]
    state.log_density[0] = log_density
