"""A Metropolis sweep over units of integer columns, at once for units that share no term."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from custom_steps.analysis.couplings import (
    find_colour_classes,
    get_term_cells,
    get_unit_dependencies,
    is_dense,
)
from custom_steps.analysis.terms import Terms
from custom_steps.internals import Indices, Matrix, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import DECISIONS, accept_and_record
from custom_steps.runtime.state import UNEVALUATED, State, check_log_density, evaluate_candidate
from custom_steps.spaces.space import Workspace
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block
from custom_steps.target.caching import OwnerCache
from custom_steps.target.density import Density

OPTIMAL_SCALE = 2.4
"""Of a random-walk step in one dimension, in standard deviations (Gelman et al., 1996)."""
HOLD_PROBABILITY = 0.05
"""Makes the chain lazy: binary variables that flip at every step would be periodic."""
_MIN_BATCH_SIZE = 4
"""A batch takes two evaluations of the terms, each more expensive than one of the density."""

type _Batch = tuple[np.ndarray, np.ndarray | None]
_BATCHES: OwnerCache[list[_Batch]] = OwnerCache()


class IntegerSweep(Kernel):
    """Componentwise Metropolis (Metropolis et al., 1953), with the proposal of a subclass.

    A proposal for a unit is accepted or rejected on the terms that depend on that unit.

    Parameters
    ----------
    units
        The columns that each unit's proposals may change.
    proposal_counts
        The number of proposals that each unit gets in a sweep.
    """

    random_input_width = 0

    def __init__(
        self, block: Block, units: Sequence[np.ndarray] | np.ndarray, proposal_counts: np.ndarray
    ) -> None:
        super().__init__(Unconstrained(block))
        self._units, self._proposal_counts = units, proposal_counts
        self.unit_columns = np.concatenate(units)
        self.unit_edges = np.cumsum([0, *map(len, units)])

    def bind_proposal(self, parameters: np.ndarray, workspace: Workspace) -> BoundFunction:
        """Return a compiled ``(units, index, is_proposed)``.

        It applies the symmetric proposal number `index` of each of `units` that has one to
        ``state.candidate[0]``, and sets `is_proposed` to 1 or 0 for each.
        """
        raise NotImplementedError

    def draw_random_inputs(
        self, parameters: np.ndarray, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        """Draw nothing: the compiled sweep uses the workspace's generator."""

    def _find_batches(self, terms: Terms) -> list[_Batch]:
        """Return each batch's units and, if there are several, the unit index of each term."""
        block, unbatched = self.space.block, np.arange(len(self._units))
        dense = np.zeros(block.target.size, bool)
        for variable in block.variables:
            dense[variable.columns] = is_dense(terms, variable)
        local = unbatched[~np.logical_or.reduceat(dense[self.unit_columns], self.unit_edges[:-1])]
        batches: list[_Batch] = []
        if len(local):
            dependencies = get_unit_dependencies(terms, [self._units[unit] for unit in local])
            for colour in find_colour_classes(dependencies):
                if len(colour) >= _MIN_BATCH_SIZE:
                    batches.append((local[colour], get_term_cells(dependencies[:, colour])))
                    unbatched = np.setdiff1d(unbatched, local[colour])
        return batches + [(unit, None) for unit in unbatched[:, None]]

    def bind(self, parameters: np.ndarray, workspace: Workspace) -> BoundFunction:
        target = self.space.block.target
        units = list(np.arange(len(self._units))[:, None])
        term_functions: list[BoundFunction | int] = [0] * len(units)
        if len(units) >= _MIN_BATCH_SIZE:
            terms = Terms.from_target(target)
            key = self.unit_columns.tobytes(), self.unit_edges.tobytes()
            batches = _BATCHES.get_or_build(terms, key, lambda: self._find_batches(terms))
            units = [batch for batch, _ in batches]
            term_functions = [
                0 if cells is None else terms.bind_sums(cells) for _, cells in batches
            ]
        max_batch_size = max(map(len, units))
        record = _SweepRecord(
            workspace.state,
            target.density,
            workspace.rng,
            self.bind_proposal(parameters, workspace),
            term_functions,
            np.array([function.__index__() for function in term_functions], np.int64),
            np.cumsum([0, *map(len, units)]),
            np.array([self._proposal_counts[batch].max() for batch in units]),
            np.concatenate(units),
            self.unit_edges,
            self.unit_columns,
            float(self._proposal_counts.sum()),
            np.empty((2, max_batch_size + 1)),
            np.empty(max_batch_size, np.int64),
        )
        return BoundFunction(_run_sweep, record)


class _SweepRecord(NamedTuple):
    state: State
    density: Density
    rng: np.random.Generator
    propose: BoundFunction
    term_functions: object
    term_addresses: Indices
    """Address of each batch's term function, or zero for a batch of one unit."""
    batch_edges: Indices
    batch_proposal_counts: Indices
    units: Indices
    unit_edges: Indices
    columns: Indices
    proposal_count: float
    unit_terms: Matrix
    """The sum of each unit's terms at the position, and at the candidate."""
    is_proposed: Indices


@jit_internal()
def _run_sweep(handle: int, random_inputs: Vector, info: Vector) -> float:
    self = unpack_record(_SweepRecord, handle)
    state, is_proposed = self.state, self.is_proposed
    position, candidate = state.position, state.candidate[0]
    for column in range(len(position)):
        candidate[column] = position[column]
    info[0] = 0.0
    for batch, term_address in enumerate(self.term_addresses):
        units = self.units[self.batch_edges[batch] : self.batch_edges[batch + 1]]
        old_terms = self.unit_terms[0, : len(units) + 1]
        new_terms = self.unit_terms[1, : len(units) + 1]
        old_terms[0] = state.log_density[0]
        if term_address:
            state.log_density[0] = call_bound(term_address, (position, old_terms))
        for proposal_index in range(self.batch_proposal_counts[batch]):
            call_bound(self.propose, (units, proposal_index, is_proposed))
            if not _discard_out_of_range(self, units):
                continue
            if term_address:
                call_bound(term_address, (candidate, new_terms))
            else:
                new_terms[0] = evaluate_candidate(self.density, state, UNEVALUATED)
            for index, unit in enumerate(units):
                if not is_proposed[index]:
                    continue
                log_ratio = check_log_density(new_terms[index], state.step_stats) - old_terms[index]
                accepted, probability = accept_and_record(
                    state.step_stats, log_ratio, -self.rng.standard_exponential()
                )
                info[0] += probability / self.proposal_count
                for entry in range(self.unit_edges[unit], self.unit_edges[unit + 1]):
                    column = self.columns[entry]
                    value = candidate[column] if accepted else position[column]
                    position[column] = candidate[column] = value
                if accepted:
                    old_terms[index] = new_terms[index]
                    total = state.log_density[0] + log_ratio
                    state.log_density[0] = total if term_address else new_terms[0]
    if not state.step_stats[DECISIONS]:  # No unit had a proposal.
        accept_and_record(state.step_stats, 0.0, -np.inf)
    return 0.0


@jit_internal(forceinline=True)
def _discard_out_of_range(self: _SweepRecord, units: Indices) -> bool:
    """Undo the proposals that leave a known range; return whether any others remain."""
    candidate, lower, period = self.state.candidate[0], self.density.lower, self.density.period
    has_proposal = False
    for index, unit in enumerate(units):
        entries = range(self.unit_edges[unit], self.unit_edges[unit + 1])
        for entry in entries:
            column = self.columns[entry]
            if period[column] > 0 and not 0 <= candidate[column] - lower[column] < period[column]:
                self.is_proposed[index] = 0
        if self.is_proposed[index]:
            has_proposal = True
        else:
            for entry in entries:
                candidate[self.columns[entry]] = self.state.position[self.columns[entry]]
    return has_proposal


@jit_internal(forceinline=True)
def draw_step(rng: np.random.Generator, log_scale: float) -> float:
    """Draw a nonzero integer from a symmetric distribution of scale up to exp(`log_scale`)."""
    # A conditional may be much narrower than the marginal from which `log_scale` is estimated,
    # so a third of the steps have a scale that is log-uniform down to one.
    step = np.exp(log_scale * min(1.0, 3 * rng.random())) * rng.standard_normal()
    return np.copysign(max(1.0, np.rint(abs(step))), step)
