"""A random walk along the integer vectors that preserve the constraints between counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from custom_steps.adaptation.integer_scales import LatticeAdaptation
from custom_steps.analysis.lattice import Lattice
from custom_steps.internals import Indices, Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.integer_sweep import (
    HOLD_PROBABILITY,
    OPTIMAL_SCALE,
    IntegerSweep,
    draw_step,
)
from custom_steps.spaces.space import Workspace
from custom_steps.target.block import Block

_COMBINATION_PROBABILITY = 0.3
"""Of adding one more vector to a step. Basis vectors alone need not connect the valid states."""
_MIN_AXIS_FACTOR = 0.01
"""Half of the steps along a principal axis are shortened, log-uniformly down to this factor."""


class LatticeWalk(IntegerSweep):
    """Metropolis steps along random combinations of each of `lattices`' basis vectors.

    Combinations make the chain irreducible without a Markov basis (Hara, Aoki and Takemura 2011).
    One more step follows the lattice's principal axis, as when a total scales all of its parts.
    """

    name = "lattice walk"

    def __init__(self, block: Block, lattices: Sequence[Lattice]) -> None:
        ranks = np.array([len(lattice.free_columns) for lattice in lattices])
        units = [np.unique(lattice.basis.indices).astype(np.int64) for lattice in lattices]
        super().__init__(block, units, ranks + (ranks > 1))
        self._basis = sparse.vstack([lattice.basis for lattice in lattices], "csr")
        self._lattice_edges = np.append(0, ranks.cumsum())
        free_columns = np.concatenate([lattice.free_columns for lattice in lattices])
        self.adaptation = LatticeAdaptation(free_columns, self._lattice_edges)

    def bind_proposal(self, parameters: np.ndarray, workspace: Workspace) -> BoundFunction:
        scales, axes = OPTIMAL_SCALE * parameters
        record = _LatticeRecord(
            workspace.state.candidate[0],
            workspace.rng,
            self._lattice_edges,
            self._basis.indptr.astype(np.int64),
            self._basis.indices.astype(np.int64),
            self._basis.data,
            np.log1p(scales),
            axes,
        )
        return BoundFunction(_propose_steps, record)


class _LatticeRecord(NamedTuple):
    candidate: Vector
    rng: np.random.Generator
    lattice_edges: Indices
    vector_edges: Indices
    columns: Indices
    coefficients: Vector
    log_scales: Vector
    axes: Vector


@jit_internal()
def _propose_steps(handle: int, units: Indices, proposal_index: int, is_proposed: Indices) -> float:
    self = unpack_record(_LatticeRecord, handle)
    rng = self.rng
    for index, unit in enumerate(units):
        start, stop = self.lattice_edges[unit], self.lattice_edges[unit + 1]
        rank = stop - start
        has_proposal = proposal_index < rank + (rank > 1)
        is_proposed[index] = has_proposal and rng.random() >= HOLD_PROBABILITY
        if not is_proposed[index]:
            continue
        if proposal_index < rank:
            step = draw_step(rng, self.log_scales[start + proposal_index])
            _add_vector(self, start + proposal_index, step)
            while rank > 1 and rng.random() < _COMBINATION_PROBABILITY:
                sign = 1 if rng.random() < 0.5 else -1
                _add_vector(self, start + int(rng.random() * rank), sign * step)
        else:
            length = rng.standard_normal() * _MIN_AXIS_FACTOR ** max(0.0, 2 * rng.random() - 1)
            for vector in range(start, stop):  # Stochastic rounding keeps the step symmetric.
                _add_vector(self, vector, np.floor(length * self.axes[vector] + rng.random()))
    return 0.0


@jit_internal(forceinline=True)
def _add_vector(self: _LatticeRecord, vector: int, multiple: float) -> None:
    for entry in range(self.vector_edges[vector], self.vector_edges[vector + 1]):
        self.candidate[self.columns[entry]] += multiple * self.coefficients[entry]
