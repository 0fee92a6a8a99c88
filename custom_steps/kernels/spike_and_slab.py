"""Variable selection: inclusion indicators updated jointly with their coefficients.

A surrogate density is normal in the coefficients for every value of the indicators. For a random
block of them, a reversible chain runs on the surrogate's marginal, and the coefficients are then
redrawn. One evaluation of the true density accepts or rejects the result, by the ratio of density
to surrogate (the surrogate transition method of Liu 2001). The surrogate consists of a tuned
quadratic and of terms evaluated at tuned points, so it never depends on the block's current values.
"""

from typing import Any, NamedTuple

import numpy as np

from custom_steps.adaptation.quadratic_fit import MAX_BLOCK_SIZE, Quadratic, QuadraticFit
from custom_steps.analysis.inclusion_indicators import InclusionIndicators
from custom_steps.analysis.terms import Terms
from custom_steps.internals import Indices, Matrix, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept, accept_and_record
from custom_steps.runtime.state import UNEVALUATED
from custom_steps.spaces.space import View, Workspace
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block

_FLIPS_PER_MEMBER, _PAIR_PROBABILITY = 3, 0.3
"""The length of a block's chain, and the probability of flipping two indicators at once.

A paired flip lets one predictor replace a correlated one.
"""
_MIN_RELATIVE_PRECISION = 0.05
"""A lower bound on a coefficient's proposal precision, relative to its tuned precision."""
_MEMBERS_PER_WALK_STEP = 6
"""Random-walk steps of single elements cover tails in which the surrogate is too light."""


class SpikeAndSlab(Kernel):
    """Its space holds the coefficients, then the indicators."""

    name = "spike and slab"
    random_input_width = 0

    def __init__(self, switches: InclusionIndicators) -> None:
        indicators, coefficients = self._switches = switches
        block = Block(indicators.target, coefficients.variables + indicators.variables)
        super().__init__(Unconstrained(block))
        self.adaptation = self._fit = QuadraticFit(switches)

    def draw_random_inputs(
        self, parameters: Quadratic, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        """Draw nothing: the transition uses the chain's generator."""

    def restore(self, saved: Any) -> Quadratic:
        return Quadratic(*saved)

    def bind(self, parameters: Quadratic, workspace: Workspace) -> BoundFunction:
        indicators, target = self._switches.indicators, self.space.block.target
        state_count, size = parameters.means.shape
        if (target.period[indicators.columns] != state_count).any():
            raise ValueError(f"The new data change how many values {indicators} can take")
        record = _SpikeAndSlabRecord(
            workspace.view(self.space),
            workspace.rng,
            Quadratic(*map(np.ascontiguousarray, self._fit.refit_if_data_changed(parameters))),
            Terms.from_target(target).bind_sums(self._switches.get_term_cells()),
            self.space.block.columns,
            target.lower[indicators.columns],
            workspace.state.position,
            np.empty(target.size),
            np.empty((3, size + 2)),
            _PriorQuadratics(np.empty(1), *np.empty((4, state_count, size))),
            np.empty(size, np.int64),
            np.empty(size, np.int64),
            np.empty(MAX_BLOCK_SIZE),
            np.empty(MAX_BLOCK_SIZE),
            np.empty(MAX_BLOCK_SIZE, np.int64),
            np.empty((MAX_BLOCK_SIZE, MAX_BLOCK_SIZE)),
        )
        return BoundFunction(_transition, record)


class _PriorQuadratics(NamedTuple):
    """By state, the terms that read only coefficient x: constant + slope x - precision x^2 / 2."""

    scale: Vector
    """The multiplier of the shared quadratic, such as a regression's residual precision."""
    constants: Matrix
    slopes: Matrix
    precisions: Matrix
    log_integrals: Matrix


class _SpikeAndSlabRecord(NamedTuple):
    space_view: View  # numba rejects any attribute named `view`.
    rng: np.random.Generator
    shared: Quadratic
    sums: BoundFunction
    columns: Indices
    lower: Vector
    position: Vector
    point: Vector
    cells: Matrix
    prior: _PriorQuadratics
    states: Indices
    order: Indices
    gradients: Vector
    """The shared terms' gradient in the block's effects, where all of those are zero."""
    solution: Vector
    active: Indices
    factor: Matrix


@jit_internal()
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    self = unpack_record(_SpikeAndSlabRecord, handle)
    view, rng, order, states = self.space_view, self.rng, self.order, self.states
    size = len(order)
    indicator_count = len(self.lower)
    current_log_density = call_bound(view.enter, ())
    _fit_priors(handle)
    for index in range(len(view.current)):
        view.candidate[index] = view.current[index]
    for member in range(size):
        other = int(rng.random() * (member + 1))
        order[member] = order[other]
        order[other] = member
        states[member] = self.shared.settings[0]
        if member < indicator_count:
            states[member] = view.current[size + member] - self.lower[member]
    block_count, info[0] = int(np.ceil(size / self.shared.settings[2])), 0.0
    for block_index in range(block_count + 1 + size // _MEMBERS_PER_WALK_STEP):
        if block_index < block_count:
            members = order[
                block_index * size // block_count : (block_index + 1) * size // block_count
            ]
            log_accept_ratio = _propose(handle, members)
        else:
            log_accept_ratio = _propose_walk_step(handle)
        candidate_log_density = call_bound(view.evaluate, (UNEVALUATED,))
        log_accept_ratio += candidate_log_density - current_log_density
        accepted, probability = accept_and_record(
            view.step_stats, log_accept_ratio, -rng.standard_exponential()
        )
        info[0] += probability / block_count if block_index < block_count else 0.0
        if accepted:
            call_bound(view.commit, ())
            current_log_density = candidate_log_density
        for index in range(len(view.current)):
            value = view.candidate[index] if accepted else view.current[index]
            view.candidate[index] = view.current[index] = value
        for member in range(indicator_count):
            states[member] = view.current[size + member] - self.lower[member]
    return 0.0


@jit_internal(borrows=True)
def _fit_priors(handle: int) -> None:
    """Interpolate each coefficient's own terms at three points; compute the shared terms' scale."""
    self = unpack_record(_SpikeAndSlabRecord, handle)
    shared, prior, cells, size = self.shared, self.prior, self.cells, len(self.order)
    for column in range(len(self.point)):
        self.point[column] = self.position[column]
    state_count, included_state = len(shared.means), int(shared.settings[0])
    for offset_index in range(state_count):
        state = (included_state + offset_index) % state_count
        for member in range(len(self.lower)):
            self.point[self.columns[size + member]] = self.lower[member] + state
        for knot in range(3):
            for member in range(size):
                offset = (knot - 1) * shared.sds[state, member]
                self.point[self.columns[member]] = shared.means[state, member] + offset
            call_bound(self.sums, (self.point, cells[knot]))
        if state == included_state:
            scale = (2 * cells[1, size] - cells[0, size] - cells[2, size]) / shared.settings[1]
            prior.scale[0] = scale if 0 < scale < np.inf else 1.0
        for member in range(size):
            mean, sd = shared.means[state, member], shared.sds[state, member]
            low, middle, high = cells[0, member], cells[1, member], cells[2, member]
            if not abs(low + middle + high) < np.inf:
                middle = middle if abs(middle) < np.inf else 0.0
                low = high = middle - 0.5
            shared_precision = (
                prior.scale[0]
                * shared.factors[state, member] ** 2
                * shared.curvatures[member, member]
            )
            min_precision = max(_MIN_RELATIVE_PRECISION / sd**2 - shared_precision, 1e-9 / sd**2)
            precision = max((2 * middle - low - high) / sd**2, min_precision)
            central_slope = (high - low) / (2 * sd)
            prior.precisions[state, member] = precision
            prior.slopes[state, member] = central_slope + precision * mean
            prior.constants[state, member] = middle - central_slope * mean - precision * mean**2 / 2
            prior.log_integrals[state, member] = (
                middle + (central_slope**2 / precision - np.log(precision)) / 2
            )


@jit_internal()
def _propose(handle: int, members: Indices) -> float:
    """Write the candidate for the block `members`; return the log Hastings ratio."""
    self = unpack_record(_SpikeAndSlabRecord, handle)
    shared = self.shared
    prior = self.prior
    rng = self.rng
    states = self.states
    candidate = self.space_view.candidate
    size, indicator_count = len(states), len(self.lower)
    for index, member in enumerate(members):
        gradient = shared.slopes[member]
        for other in range(size):
            effect = shared.factors[states[other], other] * candidate[other]
            gradient -= shared.curvatures[member, other] * (effect - shared.centre[other])
        for other in members:
            effect = shared.factors[states[other], other] * candidate[other]
            gradient += shared.curvatures[member, other] * effect
        self.gradients[index] = prior.scale[0] * gradient
    initial_log_density = _evaluate_surrogate(handle, members)
    current_log_density = _integrate_surrogate(handle, members)
    for _ in range(_FLIPS_PER_MEMBER * len(members) if len(members) > 1 else 1):
        first = other = members[int(rng.random() * len(members))]
        if rng.random() < _PAIR_PROBABILITY:
            other = members[int(rng.random() * len(members))]
        if max(first, other) < indicator_count:
            old_states = states[first], states[other]
            for member, state in ((first, old_states[0]), (other, old_states[1])):
                states[member] = _draw_other_state(state, len(shared.means), rng.random())
            candidate_log_density = _integrate_surrogate(handle, members)
            if accept(candidate_log_density - current_log_density, -rng.standard_exponential()):
                current_log_density = candidate_log_density
            else:
                states[first], states[other] = old_states

    _integrate_surrogate(handle, members)
    active_count = 0
    for member in members:
        state = states[member]
        if member < indicator_count:
            candidate[size + member] = self.lower[member] + state
        if shared.factors[state, member]:
            active_count += 1
        else:
            precision = prior.precisions[state, member]
            noise = np.sqrt(precision) * rng.standard_normal()
            candidate[member] = (prior.slopes[state, member] + noise) / precision
    # With precision L L' and L solution = slopes, a draw x solves L' x = solution + z.
    for row in range(active_count - 1, -1, -1):
        value = self.solution[row] + rng.standard_normal()
        for later_row in range(row + 1, active_count):
            value -= self.factor[later_row, row] * candidate[self.active[later_row]]
        candidate[self.active[row]] = value * self.factor[row, row]
    return initial_log_density - _evaluate_surrogate(handle, members)


@jit_internal(borrows=True, forceinline=True)
def _draw_other_state(state: int, state_count: int, uniform: float) -> int:
    return (state + 1 + int(uniform * (state_count - 1))) % state_count


@jit_internal(borrows=True)
def _evaluate_surrogate(handle: int, members: Indices) -> float:
    """Return the surrogate's log density at the candidate, up to terms constant in the block."""
    self = unpack_record(_SpikeAndSlabRecord, handle)
    shared, prior, states, candidate = (
        self.shared,
        self.prior,
        self.states,
        self.space_view.candidate,
    )
    total = 0.0
    for index, member in enumerate(members):
        state, x, gradient = states[member], candidate[member], self.gradients[index]
        for other in members:
            effect = shared.factors[states[other], other] * candidate[other]
            gradient -= prior.scale[0] * shared.curvatures[member, other] * effect / 2
        slope = prior.slopes[state, member] + shared.factors[state, member] * gradient
        total += prior.constants[state, member] + x * (
            slope - prior.precisions[state, member] * x / 2
        )
    return total


@jit_internal(borrows=True, fastmath={"contract"})
def _integrate_surrogate(handle: int, members: Indices) -> float:
    """Integrate the surrogate over the block's coefficients.

    This leaves the Cholesky factor of the active coefficients in `factor`, with its diagonal stored
    as reciprocals.
    """
    self = unpack_record(_SpikeAndSlabRecord, handle)
    shared, prior, states, factor = self.shared, self.prior, self.states, self.factor
    total, volume, row = 0.0, 1.0, 0
    for index, member in enumerate(members):
        state = states[member]
        weight = shared.factors[state, member]
        if not weight:
            total += prior.log_integrals[state, member]
            continue
        self.active[row] = member
        slope = prior.slopes[state, member] + weight * self.gradients[index]
        weight *= prior.scale[0]
        pivot = weight * shared.factors[state, member] * shared.curvatures[member, member]
        for column in range(np.uint64(row)):
            other = np.uint64(self.active[column])
            entry = weight * shared.factors[states[other], other] * shared.curvatures[member, other]
            for inner_column in range(column):
                entry -= factor[row, inner_column] * factor[column, inner_column]
            factor[row, column] = entry = entry * factor[column, column]
            pivot -= entry * entry
            slope -= entry * self.solution[column]
        factor[row, row] = 1 / np.sqrt(max(pivot, 0.0) + prior.precisions[state, member])
        self.solution[row] = slope * factor[row, row]
        total += prior.constants[state, member] + self.solution[row] ** 2 / 2
        volume *= factor[row, row]
        if not 1e-100 < volume < 1e100:
            total, volume = total + np.log(volume), 1.0
        row += 1
    return total + np.log(volume)


@jit_internal()
def _propose_walk_step(handle: int) -> float:
    """Change one element of the candidate by a symmetric proposal."""
    self = unpack_record(_SpikeAndSlabRecord, handle)
    rng, candidate, size = self.rng, self.space_view.candidate, len(self.states)
    member = int(rng.random() * size)
    state = self.states[member]
    if member < len(self.lower) and rng.random() < _PAIR_PROBABILITY:
        new_state = _draw_other_state(state, len(self.shared.means), rng.random())
        candidate[size + member] = self.lower[member] + new_state
    else:
        candidate[member] += self.shared.sds[state, member] * rng.standard_cauchy()
    return 0.0
