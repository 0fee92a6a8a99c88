"""Integer random walks: on single elements, and between two elements at a fixed sum."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.integer_scales import IntegerScaleAdaptation
from custom_steps.analysis.couplings import find_small_components, is_dense
from custom_steps.analysis.terms import Terms
from custom_steps.internals import Indices, Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.integer_sweep import (
    HOLD_PROBABILITY,
    OPTIMAL_SCALE,
    IntegerSweep,
    draw_step,
)
from custom_steps.kernels.kernel import Kernel
from custom_steps.spaces.space import Workspace
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block

_MIN_LOCAL_CATEGORIES, _UNIFORM_PROBABILITY = 12, 0.2
"""Categories are unordered: proposals are uniform below this count, else with this probability."""
_MIN_VARIANCE = 0.1
"""Lets an element that was constant during warmup be chosen as a transfer partner."""


class IntegerWalk(IntegerSweep):
    """Random-walk Metropolis (Metropolis et al., 1953) on each element in turn.

    Parameters
    ----------
    pools
        Sets of columns. Each element's step is subtracted from a partner in its set, which
        preserves the sum. Partners are drawn in proportion to their variance.
    window_count
        The number of adaptation windows.
    """

    name = "integer random walk"

    def __init__(
        self, block: Block, pools: Sequence[np.ndarray] | None = None, window_count: int = 3
    ) -> None:
        units = block.columns[:, None] if pools is None else pools
        super().__init__(block, units, np.array([len(unit) for unit in units]))
        self.adaptation = IntegerScaleAdaptation(self.unit_columns, window_count)
        if pools is not None:
            self.name = "sum-preserving integer walk"

    def bind_proposal(self, parameters: np.ndarray, workspace: Workspace) -> BoundFunction:
        density = self.space.block.target.density
        record = _WalkRecord(
            workspace.state.candidate[0],
            density.lower,
            density.period,
            workspace.rng,
            self.unit_edges,
            self.unit_columns,
            np.log1p(OPTIMAL_SCALE * parameters),
            np.cumsum([0, *(parameters**2 + _MIN_VARIANCE)]),
        )
        return BoundFunction(_propose_steps, record)


class _WalkRecord(NamedTuple):
    candidate: Vector
    lower: Vector
    period: Vector
    rng: np.random.Generator
    unit_edges: Indices
    columns: Indices
    log_scales: Vector
    cumulative_variances: Vector


@jit_internal()
def _propose_steps(handle: int, units: Indices, proposal_index: int, is_proposed: Indices) -> float:
    self = unpack_record(_WalkRecord, handle)
    rng, candidate = self.rng, self.candidate
    for index, unit in enumerate(units):
        start, stop = self.unit_edges[unit], self.unit_edges[unit + 1]
        member = start + proposal_index
        is_proposed[index] = member < stop and rng.random() >= HOLD_PROBABILITY
        if not is_proposed[index]:
            continue
        column = self.columns[member]
        if stop - start > 1:
            partner = _draw_partner(self, member, start, stop)
            step = draw_step(rng, min(self.log_scales[member], self.log_scales[partner]))
            candidate[column] += step
            candidate[self.columns[partner]] -= step
            continue
        lower, period = self.lower[column], self.period[column]
        if period > 0 and (period < _MIN_LOCAL_CATEGORIES or rng.random() < _UNIFORM_PROBABILITY):
            candidate[column] += 1 + np.floor(rng.random() * (period - 1))
        else:
            candidate[column] += draw_step(rng, self.log_scales[member])
        if period > 0:
            candidate[column] = lower + (candidate[column] - lower) % period
    return 0.0


@jit_internal(forceinline=True)
def _draw_partner(self: _WalkRecord, member: int, start: int, stop: int) -> int:
    """Draw an index in [`start`, `stop`) other than `member`, in proportion to its variance."""
    cumulative = self.cumulative_variances
    own_variance = cumulative[member + 1] - cumulative[member]
    other_variance = cumulative[stop] - cumulative[start] - own_variance
    threshold = cumulative[start] + self.rng.random() * other_variance
    threshold += own_variance if threshold >= cumulative[member] else 0.0
    partner = start
    while partner + 1 < stop and cumulative[partner + 1] <= threshold:
        partner += 1
    return partner


def create_integer_walks(target: Target, variables: Sequence[Variable]) -> list[Kernel]:
    """Return the walks for `variables`, with sum-preserving ones where a sum may be fixed."""
    multinomials = [variable for variable in variables if variable.is_multinomial]
    walks: list[Kernel] = []
    if others := [variable for variable in variables if not variable.is_multinomial]:
        walks.append(IntegerWalk(block := Block(target, others)))
        if pools := _find_coupled_sets(block):
            walks.append(IntegerWalk(block, pools))
    for variable in multinomials:
        block = Block(target, [variable])
        walks.append(IntegerWalk(block, list(block.columns.reshape(-1, variable.shape[-1]))))
    return walks


def _find_coupled_sets(block: Block) -> list[np.ndarray]:
    """Return the sets of columns whose sum some term may constrain."""
    if block.size == 1:
        return []
    target, terms = block.target, Terms.from_target(block.target)
    dense = [variable for variable in block.variables if is_dense(terms, variable)]
    local = [variable for variable in block.variables if variable not in dense]
    pools = find_small_components(terms, Block(target, local).columns) if local else []
    return [*pools, Block(target, dense).columns] if dense else pools
