"""Continuous variables that are proposed jointly with counts or change points.

Each candidate y comes with elements z drawn from q(z | y), their interpolated conditional. The
density in this space is p(y, z) / q(z | y). Its ratio is the exact Hastings ratio of the joint
move, and it equals the marginal density wherever q is exact (the one-block update of Knorr-Held and
Rue 2002). An element beyond its table keeps its value and is left to a random walk, so nothing is
truncated.
"""

from typing import NamedTuple

import numpy as np

from custom_steps.analysis.interpolation import (
    CHUNK_LENGTH,
    Interpolant,
    fit_interpolant,
    get_table_lengths,
)
from custom_steps.analysis.sum_product import MIN_PRODUCT, copy_if_valid
from custom_steps.analysis.terms import Terms
from custom_steps.approximations.laplace import fit_laplace
from custom_steps.internals import (
    Indices,
    Matrix,
    Vector,
    call_bound,
    jit_entry_point,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import BoundFunction
from custom_steps.runtime.state import UNEVALUATED, State, commit_candidate, evaluate_candidate
from custom_steps.search.problem import SearchProblem
from custom_steps.spaces.space import Space, View, Workspace
from custom_steps.spaces.summed_out import create_collapsed_problem
from custom_steps.target.block import Block
from custom_steps.target.density import Density
from custom_steps.target.rewrites.simd import simd_exp

_REBUILD_RATIO = 3
"""The tables are rebuilt if the counts at the mode require this multiple of their length."""
_MAX_LOG_RATIO = 20.0
"""Values this far below the maximum log density are proposed only by the uniform component."""
_UNIFORM_WEIGHT = 1e-8
"""Every value in a table has positive proposal probability, so a chain can leave each one."""


class Interpolated(Space):
    """`lengths` is the number of tabulated values of each element of `latent`."""

    def __init__(self, block: Block, latent: Block, lengths: np.ndarray) -> None:
        super().__init__(block, block.size)
        columns = latent.columns
        self.latent, self._columns, self._lengths = latent, columns, lengths
        self.whole = block.size + len(columns) == block.target.size
        self._fitted = block.target.density, *fit_interpolant(block.target, columns, lengths)

    @classmethod
    def from_blocks(cls, block: Block, latent: Block) -> Interpolated | None:
        """Return the space, or None unless accurate tables cover the mode and fit in memory."""
        target, columns = block.target, latent.columns
        typical, space = target.origin[columns], None
        while (lengths := get_table_lengths(target, columns, typical)) is not None:
            if space and (lengths <= _REBUILD_RATIO * space._lengths).all():
                return space
            space = cls(block, latent, lengths)
            if not space._fitted[2]:
                break
            if (target.period[columns] > 0).all():
                return space
            log_density = space.create_search_problem(target.origin).log_density
            start = target.origin
            if log_density(start[None, block.columns])[0] == -np.inf:
                break
            rng, basis = np.random.default_rng(0), np.eye(block.size)
            with np.errstate(all="ignore"):
                laplace = fit_laplace(log_density, start[block.columns], basis, rng)
            typical = space.complete_position(laplace.centres[0], start, rng)[columns]
        return None

    def __str__(self) -> str:
        return f"{self.block}, jointly with {self.latent}"

    def _get_interpolant(self) -> Interpolant:
        target = self.block.target
        if self._fitted[0] is not target.density:
            period = target.period[self._columns].astype(int)
            lengths = np.where(period > 0, np.minimum(period, self._lengths), self._lengths)
            self._fitted = target.density, *fit_interpolant(target, self._columns, lengths)
        return self._fitted[1]

    def _create_record(self, state: State, rng: np.random.Generator) -> _InterpolatedRecord:
        target, interpolant = self.block.target, self._get_interpolant()
        size, (knots, _) = len(self._columns), interpolant.knots.shape
        first, second = [
            _ProposalTables(
                np.empty(interpolant.offsets.shape),
                np.empty(2 * size, np.int64),
                np.empty(size),
                np.full(target.size, np.nan),
            )
            for _ in range(2)
        ]
        return _InterpolatedRecord(
            state,
            target.density,
            Terms.from_target(target).bind_sums(interpolant.cells),
            BoundFunction(commit_candidate, state),
            interpolant,
            rng,
            self.block.columns,
            np.setdiff1d(np.arange(target.size), self._columns, assume_unique=True),
            np.empty((knots, size + 1)),
            first,
            second,
            np.zeros(1, np.int64),
            np.empty(self.size),
            np.empty(self.size),
        )

    def _move_to_modes(
        self, points: np.ndarray, record: BoundFunction
    ) -> tuple[np.ndarray, np.ndarray]:
        """Set the latent elements of `points` to their modes under q; also return log q."""
        points, log_proposals = np.array(points, float, order="C"), np.empty(len(points))
        _write_modes(record.handle, points, log_proposals)
        return points, log_proposals

    def _bind_detached(self, position: np.ndarray) -> BoundFunction:
        return BoundFunction(
            _enter, self._create_record(State.from_position(position, 0), np.random.default_rng(0))
        )

    def create_search_problem(self, position: np.ndarray) -> SearchProblem:
        record, target = self._bind_detached(position), self.block.target

        def log_marginal(points: np.ndarray) -> np.ndarray:
            points, log_proposals = self._move_to_modes(points, record)
            return target.log_density(points) - log_proposals

        cost = len(self._get_interpolant().knots) + 1
        is_bounded = bool((target.period[self._columns] > 0).any())
        return create_collapsed_problem(self, position, log_marginal, cost, is_bounded)

    def complete_position(
        self, values: np.ndarray, position: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        points = self.block.embed(values[None], position)
        return self._move_to_modes(points, self._bind_detached(position))[0][0]

    def view(self, workspace: Workspace) -> View:
        record = self._create_record(workspace.state, workspace.rng)
        functions = (
            BoundFunction(_enter, record),
            BoundFunction(_evaluate, record),
            BoundFunction(_commit, record),
        )
        return View(*functions, record.current, record.candidate, workspace.state.step_stats)


class _ProposalTables(NamedTuple):
    """The proposal q at one point."""

    weights: Matrix
    windows: Indices
    """For each element, the index range of the values with nonzero weight."""
    totals: Vector
    point: Vector


class _InterpolatedRecord(NamedTuple):
    state: State
    density: Density
    sums: BoundFunction
    commit: BoundFunction
    interpolant: Interpolant
    rng: np.random.Generator
    columns: Indices
    fixed_columns: Indices
    knot_sums: Matrix
    first: _ProposalTables
    second: _ProposalTables
    swapped: Indices
    """1 if `second` holds the tables at the chain's position, 0 if `first` does."""
    current: Vector
    candidate: Vector


@jit_internal(borrows=True, fastmath={"contract"})
def _compute_tables(handle: int, point: Vector, tables: _ProposalTables) -> bool:
    """Compute q at `point`. Return False if `point` is outside the support."""
    self = unpack_record(_InterpolatedRecord, handle)
    columns, _, _, lengths, open_ended, knots, offsets, functions = self.interpolant
    knot_sums, function_count = self.knot_sums, len(knots) - 1
    if not copy_if_valid(self.density, self.fixed_columns, point, tables.point):
        return False
    for knot in range(len(knots)):
        for element in range(len(columns)):
            tables.point[columns[element]] = knots[knot, element]
        call_bound(self.sums, (tables.point, knot_sums[knot]))
    for element in range(len(columns)):
        weights, max_log_weight, stop = tables.weights[element], -np.inf, 0
        for knot in range(function_count):
            if knot_sums[knot + 1, element] == -np.inf:  # only the first value is possible
                weights[0], max_log_weight, stop = 0.0, 0.0, 1
        while stop < lengths[element] and stop != 1:
            start, stop = np.uint64(stop), stop + CHUNK_LENGTH
            for value in range(start, np.uint64(stop)):
                weights[value] = offsets[element, value]
            for knot in range(function_count):
                difference = knot_sums[knot + 1, element] - knot_sums[0, element]
                for value in range(start, np.uint64(stop)):
                    weights[value] += difference * functions[element * function_count + knot, value]
            for value in range(start, np.uint64(stop)):
                max_log_weight = (
                    weights[value] if weights[value] > max_log_weight else max_log_weight
                )
            if open_ended[element] and weights[stop - 1] < min(
                weights[stop - 2], max_log_weight - _MAX_LOG_RATIO
            ):
                break
        begin, total = 0, 0.0
        stop = min(stop, lengths[element]) if abs(max_log_weight) < np.inf else 0
        while begin < stop and not weights[begin] > max_log_weight - _MAX_LOG_RATIO:
            begin += 1
        while begin < stop and not weights[stop - 1] > max_log_weight - _MAX_LOG_RATIO:
            stop -= 1
        for value in range(np.uint64(begin), np.uint64(stop)):
            weights[value] = (
                simd_exp(weights[value] - max_log_weight) if weights[value] > -np.inf else 0.0
            )
        for value in range(np.uint64(begin), np.uint64(stop)):
            total += weights[value]
        tables.windows[2 * element], tables.windows[2 * element + 1] = begin, stop
        tables.totals[element] = total
    return True


@jit_internal(borrows=True)
def _compute_log_proposal(
    interpolant: Interpolant, tables: _ProposalTables, point: Vector
) -> float:
    weights, windows, totals, _ = tables
    log_proposal, product = 0.0, 1.0
    for element, column in enumerate(interpolant.columns):
        value = int(point[column]) - interpolant.firsts[element]
        length = interpolant.lengths[element]
        if 0 <= value < length:
            probability = (_UNIFORM_WEIGHT if totals[element] else 1.0) / length
            if windows[2 * element] <= value < windows[2 * element + 1]:
                probability += (1 - _UNIFORM_WEIGHT) * weights[element, value] / totals[element]
            product *= probability
            if product < MIN_PRODUCT:
                log_proposal, product = log_proposal + np.log(product), 1.0
    return log_proposal + np.log(product)


@jit_internal(borrows=True)
def _enter(handle: int) -> float:
    self = unpack_record(_InterpolatedRecord, handle)
    position, current_tables = self.state.position, self.second if self.swapped[0] else self.first
    for index in range(len(self.columns)):
        self.current[index] = position[self.columns[index]]
    is_cached = True
    for column in self.fixed_columns:
        is_cached &= current_tables.point[column] == position[column]
    if not is_cached:
        _compute_tables(handle, position, current_tables)
    return self.state.log_density[0] - _compute_log_proposal(
        self.interpolant, current_tables, position
    )


@jit_internal()
def _evaluate(handle: int, known_log_density: float) -> float:
    self = unpack_record(_InterpolatedRecord, handle)
    state, interpolant = self.state, self.interpolant
    point, candidate_tables = state.candidate[0], self.first if self.swapped[0] else self.second
    for column in range(len(point)):
        point[column] = state.position[column]
    for index in range(len(self.columns)):
        point[self.columns[index]] = self.candidate[index]
    if not _compute_tables(handle, point, candidate_tables):
        return -np.inf
    for element, column in enumerate(interpolant.columns):
        first, length = interpolant.firsts[element], interpolant.lengths[element]
        if not 0 <= point[column] - first < length:
            continue
        if not candidate_tables.totals[element] or self.rng.random() < _UNIFORM_WEIGHT:
            value = int(self.rng.random() * length)
        else:
            value = candidate_tables.windows[2 * element]
            remainder = self.rng.random() * candidate_tables.totals[element]
            while (
                value + 1 < candidate_tables.windows[2 * element + 1]
                and remainder >= candidate_tables.weights[element, value]
            ):
                remainder -= candidate_tables.weights[element, value]
                value += 1
        point[column] = first + value
    log_density = evaluate_candidate(self.density, state, UNEVALUATED)
    return log_density - _compute_log_proposal(interpolant, candidate_tables, point)


@jit_internal(borrows=True)
def _commit(handle: int) -> float:
    self = unpack_record(_InterpolatedRecord, handle)
    self.swapped[0] ^= 1
    return call_bound(self.commit, ())


@jit_entry_point
def _write_modes(handle: int, points: Matrix, log_proposals: Vector) -> None:
    self = unpack_record(_InterpolatedRecord, handle)
    interpolant, (weights, windows, _, _) = self.interpolant, self.first
    for row in range(len(points)):
        log_proposals[row] = 0.0
        if _compute_tables(handle, points[row], self.first):
            for element, column in enumerate(interpolant.columns):
                best = windows[2 * element]
                for value in range(best, windows[2 * element + 1]):
                    best = value if weights[element, value] > weights[element, best] else best
                points[row, column] = interpolant.firsts[element] + best
            log_proposals[row] = _compute_log_proposal(interpolant, self.first, points[row])
