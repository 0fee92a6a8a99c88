"""Updates of discrete variables above the groups, jointly with the effects.

The effects keep their whitened values under the fit at the new discrete values, so the acceptance
ratio is nearly that of the marginal. Between tabulated assignments the shared parameters move too,
by the affine map between the assignments' Laplace approximations (Green 2003).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from custom_steps.adaptation.base import Parameters
from custom_steps.conditionals.grouped.binding import GroupBinding
from custom_steps.conditionals.grouped.cache import (
    ConditionalCache,
    commit_joint_candidate,
    copy_vector,
    enter_whitened,
    evaluate_joint_candidate,
    propose_shared_parameters,
    read_shared_parameters,
)
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.interpolation import InterpolationNodes, find_node_set
from custom_steps.internals import Indices, Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction, no_op
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept, accept_and_record
from custom_steps.spaces.space import Workspace
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block

_UNIFORM_FRACTION = 0.2
"""The masses are approximate, so this fraction of the jumps treats all assignments alike."""
_REDRAW_PROBABILITY, _DOF = 0.5, 5.0
"""So many jumps draw the shared parameters from a Student-t, and do not map them."""
_MAX_UNBOUNDED_STEP = 30.0
_ELEMENTS_PER_UPDATE = 4
"""An update of one element may need Newton's method, so a step updates only some."""


class DiscreteJumps(Kernel):
    """Each step is a jump between tabulated assignments, then updates of single elements."""

    name = "discrete jumps with the groups"

    def __init__(self, block: Block, conditional: GroupConditional) -> None:
        super().__init__(Unconstrained(block))
        self._conditional = conditional

    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        conditional, block = self._conditional, self.space.block
        binding = workspace.get_binding(conditional, GroupBinding)
        node_sets = [BoundFunction(no_op, nodes) for nodes in binding.parameters.node_sets]
        weights = softmax(binding.parameters.log_masses) * (1 - _UNIFORM_FRACTION)
        weights += _UNIFORM_FRACTION / len(weights)
        log_volumes = [np.linalg.slogdet(nodes.record.factor)[1] for nodes in node_sets]
        record = _JumpRecord(
            binding.cache,
            workspace.rng,
            node_sets,
            np.array([nodes.handle for nodes in node_sets]),
            weights,
            np.log(weights) - log_volumes,
            conditional.discrete_columns,
            np.isin(conditional.discrete_columns, block.columns).astype(np.int64),
            block.columns,
            block.target.lower[block.columns],
            block.target.period[block.columns],
            *np.empty((2, len(conditional.shared_columns))),
        )
        return BoundFunction(_transition, record)


class _JumpRecord(NamedTuple):
    cache: BoundFunction
    rng: np.random.Generator
    node_sets: object
    """Keeps the handles valid."""
    node_handles: Indices
    weights: Vector
    log_heights: Vector
    """For each assignment, the log of its weight over the determinant of its factor."""
    discrete_columns: Indices
    is_movable: Indices
    columns: Indices
    """The discrete columns that this kernel updates."""
    lower: Vector
    value_counts: Vector
    """Zero for an unbounded element."""
    shared_values: Vector
    whitened_values: Vector


@jit_internal()
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    self = unpack_record(_JumpRecord, handle)
    step_stats = unpack_record(ConditionalCache, self.cache).state.step_stats
    for update in range(2 + len(self.columns) // _ELEMENTS_PER_UPDATE):
        log_ratio = -enter_whitened(self.cache)
        log_ratio += _propose_element(handle) if update else _propose_assignment(handle)
        if log_ratio > -np.inf:
            log_ratio += evaluate_joint_candidate(self.cache)
        log_uniform = -self.rng.standard_exponential()
        if update == 0:
            _, info[0] = accept_and_record(step_stats, log_ratio, log_uniform)
        if accept(log_ratio, log_uniform):
            commit_joint_candidate(self.cache)
    return 0.0


@jit_internal()
def _propose_element(handle: int) -> float:
    """Change one element by a log-uniform step, and return the log Hastings ratio, 0."""
    self = unpack_record(_JumpRecord, handle)
    state, rng = unpack_record(ConditionalCache, self.cache).state, self.rng
    element = int(rng.random() * len(self.columns))
    column, count = self.columns[element], self.value_counts[element]
    step = np.floor((count if count else _MAX_UNBOUNDED_STEP) ** rng.random())
    value = state.position[column] + (step if rng.random() < 0.5 else -step)
    if count:
        value = self.lower[element] + (value - self.lower[element]) % count
    copy_vector(state.position, state.candidate[0])
    state.candidate[0, column] = value
    return 0.0


@jit_internal()
def _propose_assignment(handle: int) -> float:
    """Propose a tabulated assignment and shared parameters; return the log Hastings ratio."""
    self = unpack_record(_JumpRecord, handle)
    state, rng = unpack_record(ConditionalCache, self.cache).state, self.rng
    old_index = find_node_set(self.node_handles, self.discrete_columns, state.position)
    if old_index < 0:
        return -np.inf
    new_index, level = 0, rng.random()
    while new_index + 1 < len(self.weights) and level >= self.weights[new_index]:
        new_index, level = new_index + 1, level - self.weights[new_index]
    old = unpack_record(InterpolationNodes, self.node_handles[old_index])
    new = unpack_record(InterpolationNodes, self.node_handles[new_index])
    values, whitened, size = self.shared_values, self.whitened_values, len(self.shared_values)
    log_ratio = self.log_heights[old_index] - self.log_heights[new_index]
    log_ratio -= read_shared_parameters(self.cache, values)
    redraws = old_index == new_index or rng.random() < _REDRAW_PROBABILITY
    radius, old_norm, new_norm = np.sqrt(_DOF / rng.chisquare(_DOF)), _DOF, _DOF
    for axis in range(size):
        coordinate = 0.0
        for j in range(size):
            coordinate += old.whitening[axis, j] * (values[j] - old.centre[j])
        whitened[axis] = radius * rng.standard_normal() if redraws else coordinate
        old_norm, new_norm = old_norm + coordinate**2, new_norm + whitened[axis] ** 2
    for j in range(size):
        values[j] = new.centre[j]
        for axis in range(size):
            values[j] += new.factor[j, axis] * whitened[axis]
    log_ratio += (_DOF + size) / 2 * np.log(new_norm / old_norm)
    log_ratio += propose_shared_parameters(self.cache, values)
    for element, column in enumerate(self.discrete_columns):
        if not self.is_movable[element] and new.assignment[element] != old.assignment[element]:
            return -np.inf
        state.candidate[0, column] = new.assignment[element]
    return log_ratio
