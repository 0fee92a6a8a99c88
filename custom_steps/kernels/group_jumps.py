"""Jumps of each group between the modes of its conditional (Tjelmeland and Hegstad 2001)."""

from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.conditionals.grouped.binding import GroupBinding
from custom_steps.conditionals.grouped.cache import ConditionalCache, copy_vector
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.layout import FactorLevel
from custom_steps.conditionals.grouped.mixture import (
    DOF,
    MixtureCache,
    evaluate_components,
    invert_cdf,
    smooth_weights,
    sum_column,
)
from custom_steps.conditionals.grouped.whitening import unwhiten, whiten
from custom_steps.internals import Indices, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction, no_op
from custom_steps.kernels.groupwise import accept_groups
from custom_steps.kernels.kernel import Kernel
from custom_steps.spaces.space import Space, Workspace

_UNIFORM_FRACTION = 0.1
"""The masses are approximate, so this fraction of the proposals treats all modes alike."""


class GroupJumps(Kernel):
    """An independence proposal for each group of a factor, from the mixture at its modes.

    It does nothing unless some group has several.
    """

    name = "mode jumps within groups"
    info_width = 2

    def __init__(self, space: Space, conditional: GroupConditional, level_index: int) -> None:
        super().__init__(space)
        self._conditional, self._level_index = conditional, level_index

    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        binding = workspace.get_binding(self._conditional, GroupBinding)
        if binding.mixture_cache is None:
            return BoundFunction(no_op, workspace.state)
        layout = self._conditional.layout
        level = layout.levels[self._level_index]
        record = _JumpRecord(
            binding.cache,
            binding.mixture_cache,
            level,
            int(layout.group_offsets[self._level_index]),
            workspace.rng,
            np.zeros(level.group_count, np.int64),
            *np.zeros((3, level.group_count + 1)),
        )
        return BoundFunction(_transition, record)


class _JumpRecord(NamedTuple):
    cache: BoundFunction
    mixture_cache: BoundFunction
    level: FactorLevel
    group_offset: int
    rng: np.random.Generator
    components: Indices
    log_ratios: Vector
    log_uniform_draws: Vector
    acceptance_sums: Vector


@jit_internal()
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    self = unpack_record(_JumpRecord, handle)
    cache = unpack_record(ConditionalCache, self.cache)
    call_bound(self.mixture_cache, ())
    mixture, position, _, _, fit, _, weights, densities = unpack_record(
        MixtureCache, self.mixture_cache
    )
    candidate, groups = cache.state.candidate[0], range(self.level.group_count)
    smooth_weights(mixture, fit, _UNIFORM_FRACTION, weights)
    _propose(handle)
    evaluate_components(mixture, fit, weights, position, densities)
    for group in groups:
        density = sum_column(densities, self.group_offset + group, len(densities))
        self.log_ratios[group] = np.log(density)
    evaluate_components(mixture, fit, weights, candidate, densities)
    for group in groups:
        density = sum_column(densities, self.group_offset + group, len(densities))
        self.log_ratios[group] -= np.log(density) if density > 0 else np.inf
        self.log_uniform_draws[group] = -self.rng.standard_exponential()
    call_bound(cache.cell_sums, (candidate, cache.candidate.cells))
    accept_groups(
        self.cache, self.level, self.log_ratios, self.log_uniform_draws, self.acceptance_sums, info
    )
    return 0.0


@jit_internal()
def _propose(handle: int) -> None:
    """Draw each group of the candidate from a component, given the coarser factors' effects."""
    self = unpack_record(_JumpRecord, handle)
    cache = unpack_record(ConditionalCache, self.cache)
    _, position, _, _, (fits, scales, _), _, weights, _ = unpack_record(
        MixtureCache, self.mixture_cache
    )
    start, group_count, width, _, _ = self.level
    candidate, values, rng = cache.state.candidate[0], cache.offsets, self.rng
    copy_vector(position, candidate)
    for group in range(group_count):
        self.components[group] = invert_cdf(weights, self.group_offset + group, rng.random())
    for component in range(len(fits)):
        whiten(cache.pattern, fits[component], scales[component], position, values, 0 * start)
        for group in range(group_count):
            if self.components[group] == component:
                radius = np.sqrt(DOF / rng.chisquare(DOF))
                for i in range(start + group * width, start + (group + 1) * width):
                    values[i] = radius * rng.standard_normal()
        unwhiten(cache.pattern, fits[component], scales[component], values, len(values))
        for i in range(start, start + group_count * width):
            if self.components[(i - start) // width] == component:
                candidate[cache.pattern.columns[i]] = fits[component, i] + values[i]
