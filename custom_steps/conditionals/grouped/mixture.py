"""The conditional of groups that have several modes: a mixture with a component for each mode.

A *component* is a whole fit, with nodes of its own, that follows one further mode of each of some
groups as the other variables change. Component 0 covers every group. A group's weights are the
Laplace approximations of its modes' masses, so they too are deterministic functions.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.grouped.cache import copy_vector
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.interpolation import InterpolationNodes, bind_fit_function
from custom_steps.conditionals.grouped.layout import SparsityPattern
from custom_steps.conditionals.grouped.whitening import sum_log_scales, whiten
from custom_steps.internals import (
    Indices,
    Matrix,
    UnsignedIndices,
    Vector,
    call_bound,
    jit_entry_point,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import BoundFunction, no_op

DOF = 4.0
"""The components are Student-t."""
MIN_SQUARED_SEPARATION = 6.0
"""Two fits that are closer, in the smaller of their variances, are of the same mode."""


class ModeComponent(NamedTuple):
    """A further mode of each of some groups."""

    nodes: InterpolationNodes
    is_active: Vector
    """1 for each group that has this mode, in the numbering of `GroupLayout.group_offsets`."""


class MixtureFit(NamedTuple):
    """The mixture at one value of the other variables. Each array has a row for each component."""

    fits: Matrix
    scales: Matrix
    weights: Matrix
    """A column for each group, and one for the sentinel."""


class GroupMixture(NamedTuple):
    """The functions and buffers with which one thread computes a `MixtureFit`."""

    fit_functions: object
    """Keeps the handles valid."""
    fit_handles: Indices
    cell_sums: BoundFunction
    pattern: SparsityPattern
    effect_starts: Indices
    """The first effect of each group, then the number of effects."""
    cell_groups: UnsignedIndices
    effect_groups: UnsignedIndices
    """For one level after another, the group that each cell or effect moves with."""
    uniform_weights: Matrix
    """Equal weights for the components that are active in a group."""
    cells: Vector
    whitened: Vector


def bind_mixture(
    conditional: GroupConditional,
    node_sets: Sequence[InterpolationNodes],
    components: Sequence[ModeComponent],
) -> BoundFunction:
    """Bind a `GroupMixture`, whose component 0 has `node_sets`."""
    layout, solver = conditional.layout, conditional.bind_newton()
    functions = [
        bind_fit_function(conditional, nodes, solver)
        for nodes in (node_sets, *([component.nodes] for component in components))
    ]
    group_count = layout.group_offsets[-1]
    is_active = np.array([np.ones(group_count), *(c.is_active for c in components)])
    cell_groups, effect_groups, effect_starts = [], [], []
    for offset, level in zip(layout.group_offsets, layout.levels, strict=False):
        groups = np.append(offset + np.arange(level.group_count), group_count).astype(np.uint32)
        cell_groups.append(groups[level.cell_groups])
        effect_groups.append(groups[level.effect_groups])
        effect_starts.append(level.start + level.width * np.arange(level.group_count))
    record = GroupMixture(
        functions,
        np.array([function.handle for function in functions]),
        conditional.bind_cell_sums(),
        layout.pattern,
        np.concatenate([*effect_starts, [layout.size]]),
        np.concatenate(cell_groups),
        np.concatenate(effect_groups),
        is_active / is_active.sum(axis=0),
        np.empty(layout.cell_count),
        np.empty(layout.size),
    )
    return BoundFunction(no_op, record)


def allocate_mixture_fit(mixture: BoundFunction) -> MixtureFit:
    """Allocate an uninitialised fit of `mixture`."""
    record: GroupMixture = mixture.record
    (count, group_count), size = record.uniform_weights.shape, len(record.whitened)
    widths = 2 * size + int(record.pattern.row_starts[-1]), size, group_count + 1
    return MixtureFit(*(np.zeros((count, width)) for width in widths))


def fit_mixture(mixture: BoundFunction, point: np.ndarray) -> tuple[MixtureFit, float]:
    """Return the mixture at `point`, and the log integral over the effects."""
    result = allocate_mixture_fit(mixture)
    log_marginal = _fit_from_python(mixture.handle, point.copy(), *result)
    return result, log_marginal if log_marginal < np.inf else -np.inf


@partial(jit_entry_point, borrows=True)
def _fit_from_python(
    handle: int, point: Vector, fits: Matrix, scales: Matrix, weights: Matrix
) -> float:
    return compute_mixture_fit(handle, point, MixtureFit(fits, scales, weights))


@jit_internal(borrows=True)
def compute_mixture_fit(handle: int, point: Vector, out: MixtureFit) -> float:
    """Write the mixture at `point`, overwriting its effects; return the log integral over them."""
    self = unpack_record(GroupMixture, handle)
    size, cell_count, log_marginal = len(self.whitened), len(self.cells), 0.0
    for component in range(len(out.fits)):
        fit, log_masses = out.fits[component], out.weights[component]
        call_bound(self.fit_handles[component], (point, fit, out.scales[component]))
        for i in range(size):
            point[self.pattern.columns[i]] = fit[i]
        log_density = call_bound(self.cell_sums, (point, self.cells))
        if component == 0:
            log_marginal = log_density + sum_log_scales(fit, size) + size * np.log(2 * np.pi) / 2
        for group in range(len(log_masses)):
            log_masses[group] = 0.0
        for level in range(len(self.effect_groups) // size):
            for cell in range(cell_count):
                log_masses[self.cell_groups[level * cell_count + cell]] += self.cells[cell]
            for i in range(size):
                log_masses[self.effect_groups[level * size + i]] += fit[size + i]
    for group in range(len(self.effect_starts) - 1):
        log_marginal += _normalise_weights(handle, out, group)
    return log_marginal


@jit_internal(borrows=True)
def _normalise_weights(handle: int, out: MixtureFit, group: int) -> float:
    """Turn a group's log masses into weights; return its log mass relative to component 0's."""
    self, (fits, scales, weights) = unpack_record(GroupMixture, handle), out
    first_log_mass, max_log_mass, total = weights[0, group], -np.inf, 0.0
    for component in range(len(fits)):
        is_distinct = self.uniform_weights[component, group] > 0
        for other in range(component if is_distinct else 0):
            squared_distance = 0.0
            for i in range(self.effect_starts[group], self.effect_starts[group + 1]):
                variance = min(scales[component, i], scales[other, i]) ** 2
                squared_distance += (fits[component, i] - fits[other, i]) ** 2 / variance
            if squared_distance < MIN_SQUARED_SEPARATION and weights[other, group] > -np.inf:
                is_distinct = False
        if not (is_distinct and weights[component, group] < np.inf):
            weights[component, group] = -np.inf
        max_log_mass = max(max_log_mass, weights[component, group])
    for component in range(len(fits)):
        weights[component, group] = np.exp(weights[component, group] - max_log_mass)
        total += weights[component, group]
    for component in range(len(fits)):
        weight = weights[component, group] / total
        weights[component, group] = weight if total > 0 else self.uniform_weights[component, group]
    return max_log_mass + np.log(total) - first_log_mass


@jit_internal(borrows=True)
def smooth_weights(handle: int, fit: MixtureFit, uniform_fraction: float, out: Matrix) -> None:
    """Write the weights, mixed with equal ones so that each active component can be proposed."""
    uniform_weights = unpack_record(GroupMixture, handle).uniform_weights
    for component in range(len(out)):
        for group in range(out.shape[1]):
            weight = (1 - uniform_fraction) * fit.weights[component, group]
            out[component, group] = weight + uniform_fraction * uniform_weights[component, group]


@jit_internal(borrows=True)
def evaluate_components(
    handle: int, fit: MixtureFit, weights: Matrix, point: Vector, out: Matrix
) -> None:
    """Write the weighted density of each component at each group of `point`, up to a constant."""
    self = unpack_record(GroupMixture, handle)
    for component in range(len(out)):
        scales = fit.scales[component]
        whiten(self.pattern, fit.fits[component], scales, point, self.whitened, 0 * component)
        for group in range(out.shape[1]):
            start, stop = self.effect_starts[group], self.effect_starts[group + 1]
            density, squared_norm = weights[component, group], DOF
            if density > 0:
                for i in range(start, stop):
                    density, squared_norm = (
                        density / scales[i],
                        squared_norm + self.whitened[i] ** 2,
                    )
                density *= squared_norm ** (-(DOF + stop - start) / 2)
            out[component, group] = density if density > 0 else 0.0


@jit_internal(borrows=True)
def sum_column(matrix: Matrix, column: int, stop: int) -> float:
    """Return the sum of the first `stop` entries of a column."""
    total = 0.0
    for row in range(stop):
        total += matrix[row, column]
    return total


@jit_internal(borrows=True)
def invert_cdf(weights: Matrix, group: int, level: float) -> int:
    """Return the component at which the cumulative `weights` of `group` first exceed `level`."""
    selected = 0
    for component in range(len(weights)):
        if weights[component, group] > 0 and level >= 0:
            selected, level = component, level - weights[component, group]
    return selected


@jit_internal(borrows=True)
def copy_mixture_fit(source: MixtureFit, target: MixtureFit) -> None:
    """Copy `source` to `target`."""
    for component in range(len(source.fits)):
        copy_vector(source.fits[component], target.fits[component])
        copy_vector(source.scales[component], target.scales[component])
        copy_vector(source.weights[component], target.weights[component])


class MixtureCache(NamedTuple):
    """One chain's mixture. `current` is valid for the other variables of `cached_position`."""

    mixture: BoundFunction
    position: Vector
    conditioning_columns: Indices
    cached_position: Vector
    current: MixtureFit
    candidate: MixtureFit
    weights: Matrix
    densities: Matrix
    """Buffers with a row for each component and a column for each group."""


def bind_mixture_cache(
    mixture: BoundFunction, conditioning_columns: np.ndarray, position: np.ndarray
) -> BoundFunction:
    """Allocate a chain's cache, bound to the function ``()`` that brings it up to date."""
    fits = allocate_mixture_fit(mixture), allocate_mixture_fit(mixture)
    weights, densities = np.zeros((2, *mixture.record.uniform_weights.shape))
    cached_position = np.full(len(position), np.nan)
    return BoundFunction(
        _refresh,
        MixtureCache(
            mixture, position, conditioning_columns, cached_position, *fits, weights, densities
        ),
    )


@jit_internal(borrows=True)
def _refresh(handle: int) -> float:
    self = unpack_record(MixtureCache, handle)
    needs_fit = np.isnan(self.cached_position[0])
    for column in self.conditioning_columns:
        needs_fit |= self.position[column] != self.cached_position[column]
    if needs_fit:
        copy_vector(self.position, self.cached_position)
        compute_mixture_fit(self.mixture, self.cached_position, self.current)
        copy_vector(self.position, self.cached_position)
    return 0.0
