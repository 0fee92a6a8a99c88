"""Annealed importance sampling (Neal 2001) between the approximation q of a mode and the target p.

The path is q^(1 - beta) p^beta. Every move is reversible with respect to q: a preconditioned
Crank-Nicolson step (Cotter et al. 2013) for continuous coordinates, and a redraw for discrete ones.
It is therefore accepted on beta times the change in log p - log q. Coordinates that share no term
are accepted separately, so that the number of temperatures grows slowly with the dimension.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from custom_steps.analysis.partition import Partition
from custom_steps.analysis.terms import Terms
from custom_steps.approximations.factor_model import FactorModel
from custom_steps.internals import (
    Indices,
    Matrix,
    Vector,
    call_bound,
    jit_entry_point,
    jit_internal,
    pack_record,
    unpack_record,
)
from custom_steps.runtime.acceptance import accept
from custom_steps.target import Target
from custom_steps.target.density import Density, evaluate_log_densities

MAX_FACTOR_COUNT = 60
_MIN_LOG_STEP = -2.5  # Step sizes are spread from exp(this) to 1, which is an independent draw.
_LOG_SQRT_TWO_PI = np.log(2 * np.pi) / 2


class AnnealingLayout:
    """A target's coordinates in the order of a `FactorModel`, and the blocks that move together."""

    def __init__(self, target: Target, partition: Partition) -> None:
        self.target, self.partition = target, partition
        columns = np.concatenate([partition.shared, *(c.columns for c in partition.classes)])
        self.continuous = columns[~target.discrete[columns]]
        self.discrete = columns[target.discrete[columns]]
        shared_count = int(np.count_nonzero(~target.discrete[partition.shared]))
        self.factor_count = min(shared_count, MAX_FACTOR_COUNT)
        joint = [
            self.continuous[: self.factor_count],
            self.continuous[self.factor_count : shared_count],
            partition.shared[target.discrete[partition.shared]],
        ]
        self.joint_blocks = [block for block in joint if len(block)]
        self.terms = Terms.from_target(target) if partition.classes else None
        """The terms to which the classes' cells refer."""

    @property
    def sweep_evaluation_count(self) -> int:
        return len(self.joint_blocks) + 2 * len(self.partition.classes)

    def fit_mode(self, draws: np.ndarray) -> FactorModel:
        """Approximate the mode that consecutive `draws` are from."""
        supports = np.array([self.target.lower, self.target.period])[:, self.discrete]
        continuous, discrete = draws[:, self.continuous], draws[:, self.discrete]
        return FactorModel.from_draws(continuous, discrete, self.factor_count, supports)


class Annealer:
    """The compiled paths to some weighted modes, for one thread and the current data."""

    def __init__(
        self,
        layout: AnnealingLayout,
        modes: Sequence[FactorModel],
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        target, classes = layout.target, layout.partition.classes
        columns = np.concatenate([layout.continuous, layout.discrete])
        blocks = [*layout.joint_blocks, *(parallel.columns for parallel in classes)]
        sums = [terms.bind_sums(c.term_cells) for c in classes] if (terms := layout.terms) else []
        packed_modes = [pack_record(0, mode) for mode in modes]
        self._record = _Paths(
            (sums, modes, packed_modes),
            target.density,
            rng,
            np.array([words.ctypes.data for words in packed_modes], np.int64),
            np.log(weights),
            columns,
            np.argsort(columns)[np.concatenate(blocks)],
            np.cumsum([0, *map(len, blocks)]),
            np.array([0] * len(layout.joint_blocks) + [s.handle for s in sums], np.int64),
            np.zeros((1, target.size)),
            np.zeros((1, target.size)),
            np.zeros(target.size),
            np.zeros(target.size),
            np.zeros((2, max(map(len, blocks)) + 1)),
            np.zeros(len(modes)),
            np.zeros(2),
        )
        self._words = pack_record(0, self._record)
        self.handle: int = self._words.ctypes.data

    def __index__(self) -> int:
        return self.handle

    def get_log_weights(self, mode: int, temperature_count: int, draws: np.ndarray) -> np.ndarray:
        """Return forward log weights of a mode, and in a second row reverse ones from its `draws`.

        Their means are a lower and an upper bound on the mode's log mass (Grosse et al. 2015).
        """
        log_weights = np.empty((2, len(draws)))
        _run_paths(self.handle, mode, temperature_count, np.ascontiguousarray(draws), log_weights)
        return log_weights + self._record.log_weights[mode]


class _Paths(NamedTuple):
    references: object
    """Keeps the handles valid."""
    density: Density
    rng: np.random.Generator
    modes: Indices
    """The handle of each `FactorModel`."""
    log_weights: Vector
    columns: Indices
    """The target's column for each index: the continuous coordinates, and then the discrete."""
    members: Indices
    block_edges: Indices
    block_sums: Indices
    """For each block, the handle of its terms' sums, or zero if it is accepted as a whole."""
    point: Matrix
    candidate: Matrix
    whitened: Vector
    candidate_whitened: Vector
    cells: Matrix
    responsibilities: Vector
    log_density: Vector
    """At the point, and then at the candidate."""


@jit_entry_point
def _run_paths(handle: int, mode: int, count: int, draws: Matrix, out: Matrix) -> None:
    for row in range(len(draws)):
        out[0, row] = anneal_forward(handle, mode, count)
        load_point(handle, draws[row])
        out[1, row] = anneal_reverse(handle, mode, count)


@jit_internal()
def load_point(handle: int, point: Vector) -> None:
    """Start from `point`, with the modes' responsibilities for it."""
    self = unpack_record(_Paths, handle)
    for column in range(len(point)):
        self.point[0, column] = point[column]
    evaluate_log_densities(self.density, self.point, self.log_density)
    _update_responsibilities(handle)


@jit_internal()
def choose_mode(handle: int, is_conditional: bool) -> int:
    """Draw a mode by its responsibility for the point, or else by its weight. -1 means none."""
    self = unpack_record(_Paths, handle)
    log_weights = self.responsibilities if is_conditional else self.log_weights
    chosen, highest = -1, -np.inf
    for mode in range(len(log_weights)):
        value = log_weights[mode] - np.log(self.rng.standard_exponential())  # Gumbel-max.
        if value > highest:
            chosen, highest = mode, value
    return chosen


@jit_internal(borrows=True)
def get_point(handle: int, out: Vector) -> float:
    """Copy the point to `out`, and return its log density."""
    self = unpack_record(_Paths, handle)
    for column in range(len(out)):
        out[column] = self.point[0, column]
    return self.log_density[0]


@jit_internal()
def anneal_forward(handle: int, mode: int, temperature_count: int) -> float:
    """Draw from a mode's approximation and anneal to the target. Return the log weight."""
    self = unpack_record(_Paths, handle)
    model = unpack_record(FactorModel, self.modes[mode])
    for index in range(len(self.columns)):
        _propose(handle, self.modes[mode], index, 1.0)
    for index in range(len(model.means)):
        self.candidate[0, self.columns[index]] = _unwhiten(model, self.candidate_whitened, index)
    for column in range(len(self.columns)):
        self.point[0, column] = self.candidate[0, column]
    evaluate_log_densities(self.density, self.point, self.log_density)
    if not abs(self.log_density[0]) < np.inf:
        return -np.inf
    log_weight = _anneal(handle, self.modes[mode], temperature_count, True)
    _update_responsibilities(handle)
    return log_weight + self.responsibilities[mode] - self.log_weights[mode]


@jit_internal()
def anneal_reverse(handle: int, mode: int, temperature_count: int) -> float:
    """Anneal the loaded point to a mode's approximation. Return the forward path's log weight."""
    self = unpack_record(_Paths, handle)
    if self.responsibilities[mode] == -np.inf:
        return np.inf
    log_weight = self.responsibilities[mode] - self.log_weights[mode]
    return log_weight + _anneal(handle, self.modes[mode], temperature_count, False)


@jit_internal()
def _anneal(handle: int, model: int, temperature_count: int, is_forward: bool) -> float:
    self = unpack_record(_Paths, handle)
    block_count, log_weight = len(self.block_sums), 0.0
    for step in range(temperature_count + 1):
        log_ratio = self.log_density[0] - _whiten(handle, model, self.point[0], self.whitened)
        log_weight += log_ratio / (temperature_count + 1)
        if step < temperature_count:
            beta = (step + 1 if is_forward else temperature_count - step) / (temperature_count + 1)
            for turn in range(block_count):  # The reverse path needs the adjoint sweep.
                _update_block(handle, model, turn if is_forward else block_count - 1 - turn, beta)
    return log_weight


@jit_internal()
def _update_block(handle: int, model_handle: int, block: int, beta: float) -> None:
    self, model = unpack_record(_Paths, handle), unpack_record(FactorModel, model_handle)
    point, candidate, sums = self.point[0], self.candidate[0], self.block_sums[block]
    members = self.members[self.block_edges[block] : self.block_edges[block + 1]]
    for index in range(len(point)):
        candidate[index], self.candidate_whitened[index] = point[index], self.whitened[index]
    step_size = np.exp(_MIN_LOG_STEP * self.rng.random() ** (4 if sums else 1))
    for index in members:
        _propose(handle, model_handle, index, step_size)
        if index < len(model.means):
            candidate[self.columns[index]] = _unwhiten(model, self.candidate_whitened, index)
    if not sums:
        if members[0] < model.loadings.shape[1]:  # The factors move every other coordinate.
            for index in range(len(model.means)):
                candidate[self.columns[index]] = _unwhiten(model, self.candidate_whitened, index)
        evaluate_log_densities(self.density, self.candidate, self.log_density[1:])
        change = self.log_density[1] - self.log_density[0]
        for index in members:
            change -= _get_log_proposal_change(handle, model_handle, index)
        if change < np.inf and accept(beta * change, -self.rng.standard_exponential()):
            self.log_density[0] = self.log_density[1]
            for index in range(len(point)):
                point[index], self.whitened[index] = (
                    candidate[index],
                    self.candidate_whitened[index],
                )
        return
    lower, period = self.density.lower, self.density.period
    for index in members:  # The terms must not be evaluated outside a known range.
        column = self.columns[index]
        if period[column] > 0 and not 0 <= candidate[column] - lower[column] < period[column]:
            candidate[column], self.candidate_whitened[index] = point[column], self.whitened[index]
    before, after = self.cells[0, : len(members) + 1], self.cells[1, : len(members) + 1]
    call_bound(sums, (point, before))
    call_bound(sums, (candidate, after))
    for cell, index in enumerate(members):
        gain = after[cell] - before[cell]
        change = gain - _get_log_proposal_change(handle, model_handle, index)
        if change < np.inf and accept(beta * change, -self.rng.standard_exponential()):
            point[self.columns[index]] = candidate[self.columns[index]]
            self.whitened[index] = self.candidate_whitened[index]
            self.log_density[0] += gain


@jit_internal()
def _propose(handle: int, model_handle: int, index: int, step_size: float) -> None:
    """Set one element of the candidate: whitened if it is continuous."""
    self, model = unpack_record(_Paths, handle), unpack_record(FactorModel, model_handle)
    row = index - len(model.means)
    if row < 0:
        kept = np.sqrt(1 - step_size**2) * self.whitened[index] if step_size < 1 else 0.0
        self.candidate_whitened[index] = kept + step_size * self.rng.standard_normal()
    elif self.rng.random() < step_size**2:
        remaining, chosen = self.rng.random(), 0
        for probability in model.probabilities[row, :-1]:
            remaining -= probability
            chosen += remaining >= 0
        offset = np.floor((chosen + self.rng.random()) * model.bin_widths[row])
        self.candidate[0, self.columns[index]] = model.origins[row] + offset


@jit_internal(borrows=True)
def _get_log_proposal_change(handle: int, model_handle: int, index: int) -> float:
    self, model = unpack_record(_Paths, handle), unpack_record(FactorModel, model_handle)
    row, column = index - len(model.means), self.columns[index]
    if row < 0:
        return (self.whitened[index] ** 2 - self.candidate_whitened[index] ** 2) / 2
    if self.candidate[0, column] == self.point[0, column]:
        return 0.0
    after = _get_log_probability(model, row, self.candidate[0, column])
    return after - _get_log_probability(model, row, self.point[0, column])


@jit_internal(borrows=True)
def _get_log_probability(model: FactorModel, row: int, value: float) -> float:
    position = (value - model.origins[row]) / model.bin_widths[row]
    if not 0 <= position < model.probabilities.shape[1]:
        return -np.inf
    return np.log(model.probabilities[row, int(position)] / model.bin_widths[row])


@jit_internal(borrows=True)
def _unwhiten(model: FactorModel, whitened: Vector, index: int) -> float:
    value = model.means[index] + model.scales[index] * whitened[index]
    for factor in range(min(index, model.loadings.shape[1])):
        value += model.loadings[index, factor] * whitened[factor]
    return value


@jit_internal(borrows=True)
def _whiten(handle: int, model_handle: int, point: Vector, out: Vector) -> float:
    """Write the whitened continuous coordinates of `point` to `out`, and return log q."""
    columns, model = unpack_record(_Paths, handle).columns, unpack_record(FactorModel, model_handle)
    total = 0.0
    for index in range(len(model.means)):
        out[index] = 0.0
        out[index] = (point[columns[index]] - _unwhiten(model, out, index)) / model.scales[index]
        total -= out[index] ** 2 / 2 + np.log(model.scales[index]) + _LOG_SQRT_TWO_PI
    for row in range(len(model.origins)):
        total += _get_log_probability(model, row, point[columns[len(model.means) + row]])
    return total


@jit_internal(borrows=True)
def _update_responsibilities(handle: int) -> None:
    """Set the log probability of each mode given the point, under the mixture."""
    self = unpack_record(_Paths, handle)
    total = -np.inf
    for mode in range(len(self.modes)):
        log_proposal = _whiten(handle, self.modes[mode], self.point[0], self.candidate_whitened)
        self.responsibilities[mode] = self.log_weights[mode] + log_proposal
        total = np.logaddexp(total, self.responsibilities[mode])
    for mode in range(len(self.modes) if total > -np.inf else 0):
        self.responsibilities[mode] -= total
