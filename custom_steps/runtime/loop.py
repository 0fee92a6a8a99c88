"""The compiled loop, which applies a kernel and records positions and statistics.

Both drivers run it, the step method for one step and `sample` for thousands.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from custom_steps.internals import (
    Indices,
    Matrix,
    call_bound,
    jit_entry_point,
    pack_record,
    unpack_record,
)
from custom_steps.internals.routines import BoundFunction
from custom_steps.runtime.acceptance import ACCEPTED, DECISIONS, DIVERGENCES, PROBABILITY, UNDEFINED
from custom_steps.runtime.state import State

STATISTICS = ("accepted", "acceptance_rate", "lp", "nan_density", "energy", "diverging")


class Trace(NamedTuple):
    """The output buffers of a batch of steps, with one row for each step."""

    positions: Matrix
    statistics: Matrix
    info: Matrix


class _LoopRecord(NamedTuple):
    kernel: BoundFunction
    state: State
    random_inputs: Matrix
    trace: Trace
    row: Indices


class Loop:
    """One chain's compiled kernel."""

    def __init__(self, kernel: BoundFunction, state: State) -> None:
        self._record = _LoopRecord(kernel, state, np.empty((0, 0)), None, np.zeros(1, np.int64))  # type: ignore[arg-type]

    @property
    def row(self) -> int:
        """The row that was to be filled next, when the last run ended or raised."""
        return int(self._record.row[0])

    def run(self, random_inputs: np.ndarray, trace: Trace, start: int, stop: int) -> None:
        """Take the steps of the rows from `start` to `stop`."""
        if random_inputs is not self._record.random_inputs:
            self._record = self._record._replace(random_inputs=random_inputs, trace=trace)
            self._words = pack_record(0, self._record)
            self._handle = self._words.ctypes.data
        _run_steps(self._handle, start, stop)


@partial(jit_entry_point, borrows=True)
def _run_steps(handle: int, start: int, stop: int) -> None:
    kernel, state, random_inputs, trace, next_row = unpack_record(_LoopRecord, handle)
    step_stats, statistics = state.step_stats, trace.statistics
    for row in range(start, stop):
        next_row[0] = row
        for entry in range(len(step_stats)):
            step_stats[entry] = 0.0
        state.kinetic_energy[0] = state.kinetic_energy[1]
        call_bound(kernel, (random_inputs[row], trace.info[row]))
        for column in range(len(state.position)):
            trace.positions[row, column] = state.position[column]
        statistics[row, 0] = step_stats[ACCEPTED] / step_stats[DECISIONS]
        statistics[row, 1] = step_stats[PROBABILITY] / step_stats[DECISIONS]
        statistics[row, 2] = state.log_density[0]
        statistics[row, 3] = step_stats[UNDEFINED]
        statistics[row, 4] = state.kinetic_energy[0] - state.log_density[0]
        statistics[row, 5] = step_stats[DIVERGENCES]
    next_row[0] = stop
