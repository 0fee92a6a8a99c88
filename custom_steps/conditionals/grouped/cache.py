"""The per-chain cache of the group conditional: its fit and the cell sums at the position."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.covariance_transform import (
    transform_backward,
    transform_forward,
)
from custom_steps.conditionals.grouped.interpolation import InterpolationNodes, bind_fit_function
from custom_steps.conditionals.grouped.layout import SparsityPattern
from custom_steps.conditionals.grouped.whitening import sum_log_scales, unwhiten, whiten
from custom_steps.internals import Indices, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.runtime.state import State, check_log_density


class PointCache(NamedTuple):
    """The fit, its exponentiated scales and the cell sums at one point."""

    fit: Vector
    scales: Vector
    cells: Vector


class ConditionalCache(NamedTuple):
    """The cache of one chain. `current` is valid for `cached_position`."""

    state: State
    cell_sums: BoundFunction
    fit_function: BoundFunction
    pattern: SparsityPattern
    shared_columns: Indices
    transform_pairs: Indices
    lower: Vector
    period: Vector
    """The range of each shared parameter that is periodic."""
    conditioning_columns: Indices
    """All columns that are not effects."""
    cached_position: Vector
    current: PointCache
    candidate: PointCache
    whitened: Vector
    """The whitened effects z."""
    offsets: Vector
    """The effects' offsets w from their means, or a change in them."""
    shared_values: Vector


def bind_cache(
    conditional: GroupConditional, node_sets: Sequence[InterpolationNodes], state: State
) -> BoundFunction:
    """Allocate a chain's cache, bound to the function ``()`` that brings it up to date."""
    layout, target, shared = (
        conditional.layout,
        conditional.terms.target,
        conditional.shared_columns,
    )
    sizes = layout.fit_size, layout.size, layout.cell_count
    cache = ConditionalCache(
        state,
        conditional.bind_cell_sums(),
        bind_fit_function(conditional, node_sets, conditional.bind_newton()),
        layout.pattern,
        shared,
        conditional.transform_pairs,
        target.lower[shared],
        target.period[shared],
        conditional.conditioning_columns,
        cached_position=np.full(target.size, np.nan),
        current=PointCache(*map(np.empty, sizes)),
        candidate=PointCache(*map(np.empty, sizes)),
        whitened=np.zeros(layout.size),
        offsets=np.zeros(layout.size),
        shared_values=np.zeros(len(shared)),
    )
    return BoundFunction(_refresh, cache)


@jit_internal(borrows=True)
def _refresh(handle: int) -> float:
    self = unpack_record(ConditionalCache, handle)
    position, cached_position = self.state.position, self.cached_position
    has_moved, needs_fit = False, np.isnan(cached_position[0])
    for column in range(len(position)):
        has_moved |= position[column] != cached_position[column]
    if has_moved:
        for column in self.conditioning_columns:
            needs_fit |= position[column] != cached_position[column]
        if needs_fit:
            point = self.state.candidate[0]
            copy_vector(position, point)
            call_bound(self.fit_function, (point, self.current.fit, self.current.scales))
        call_bound(self.cell_sums, (position, self.current.cells))
        copy_vector(position, cached_position)
    return 0.0


@jit_internal(borrows=True)
def read_shared_parameters(handle: int, out: Vector) -> float:
    """Write the chain's transformed shared parameters to `out`; return the log Jacobian."""
    self = unpack_record(ConditionalCache, handle)
    for index in range(len(out)):
        out[index] = self.state.position[self.shared_columns[index]]
    return transform_forward(self.transform_pairs, out)


@jit_internal(borrows=True)
def propose_shared_parameters(handle: int, values: Vector) -> float:
    """Set the candidate to the position with the transformed shared parameters `values`.

    Return the log Jacobian, or -inf if `values` are out of range.
    """
    self = unpack_record(ConditionalCache, handle)
    point = self.state.candidate[0]
    copy_vector(self.state.position, point)
    copy_vector(values, self.shared_values)
    log_jacobian = transform_backward(self.transform_pairs, self.shared_values)
    for index in range(len(values)):
        point[self.shared_columns[index]] = value = self.shared_values[index]
        is_within = 0 <= value - self.lower[index] < self.period[index]
        if not abs(value) < np.inf or (self.period[index] > 0 and not is_within):
            return -np.inf
    return log_jacobian


@jit_internal(borrows=True)
def whiten_position(handle: int, start: int) -> None:
    """Update `whitened` from the position, for the effects from index `start` on."""
    self = unpack_record(ConditionalCache, handle)
    fit, scales, _ = self.current
    whiten(self.pattern, fit, scales, self.state.position, self.whitened, start)


@jit_internal(borrows=True)
def enter_whitened(handle: int) -> float:
    """Update `whitened`, and return the position's log density in whitened coordinates."""
    self = unpack_record(ConditionalCache, handle)
    whiten_position(handle, 0 * handle)
    return self.state.log_density[0] + sum_log_scales(self.current.fit, len(self.whitened))


@jit_internal(borrows=True)
def evaluate_joint_candidate(handle: int) -> float:
    """Fit at the candidate, keep z, and return the log density in whitened coordinates."""
    self = unpack_record(ConditionalCache, handle)
    fit, scales, _ = self.candidate
    call_bound(self.fit_function, (self.state.candidate[0], fit, scales))
    return evaluate_unwhitened(handle, fit, scales)


@jit_internal(borrows=True)
def evaluate_unwhitened(handle: int, fit: Vector, scales: Vector) -> float:
    """Give the candidate the effects of z under `fit`; return its log density with the Jacobian."""
    self = unpack_record(ConditionalCache, handle)
    state, offsets, is_finite = self.state, self.offsets, True
    point = state.candidate[0]
    copy_vector(self.whitened, offsets)
    unwhiten(self.pattern, fit, scales, offsets, len(offsets))
    for i in range(len(offsets)):
        point[self.pattern.columns[i]] = value = fit[i] + offsets[i]
        is_finite &= abs(value) < np.inf
    if not is_finite:
        return -np.inf
    state.log_density[1] = call_bound(self.cell_sums, (point, self.candidate.cells))
    log_density = check_log_density(state.log_density[1], state.step_stats)
    return log_density + sum_log_scales(fit, len(offsets))


@jit_internal(borrows=True)
def evaluate_whitened_step(handle: int, stop: int) -> float:
    """Build the candidate from the change of z in `offsets`, and return its log density."""
    self = unpack_record(ConditionalCache, handle)
    point = self.state.candidate[0]
    unwhiten(self.pattern, self.current.fit, self.current.scales, self.offsets, stop)
    copy_vector(self.state.position, point)
    for i in range(stop):
        point[self.pattern.columns[i]] += self.offsets[i]
    return call_bound(self.cell_sums, (point, self.candidate.cells))


@jit_internal(borrows=True)
def commit_cached_candidate(handle: int) -> None:
    """Move the chain to the candidate, and keep the candidate's cell sums."""
    self = unpack_record(ConditionalCache, handle)
    copy_vector(self.state.candidate[0], self.state.position)
    copy_vector(self.state.position, self.cached_position)
    copy_vector(self.candidate.cells, self.current.cells)
    self.state.log_density[0] = self.state.log_density[1]


@jit_internal(borrows=True)
def commit_joint_candidate(handle: int) -> None:
    """Move the chain to a candidate that has a fit of its own."""
    self = unpack_record(ConditionalCache, handle)
    commit_cached_candidate(handle)
    copy_vector(self.candidate.fit, self.current.fit)
    copy_vector(self.candidate.scales, self.current.scales)


@jit_internal(borrows=True)
def copy_vector(source: Vector, target: Vector) -> None:
    """Copy a vector. Slice assignment takes numba a second to compile."""
    for i in range(len(source)):
        target[i] = source[i]
