"""Evaluation of all terms of the log density, summed into cells."""

from typing import NamedTuple

import numpy as np

from custom_steps.internals import (
    Indices,
    Matrix,
    UnsignedIndices,
    Vector,
    call_address,
    call_bound,
    jit_entry_point,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import Routine
from custom_steps.target.rewrites.glm_kernel import compute_row_likelihoods


class TermSumRecord(NamedTuple):
    """The arguments of `sum_by_cell`. For a regression, `graph` returns the linear predictor."""

    graph: Routine
    regressions: Indices
    """For each regression: its family, and the start and stop of its terms."""
    counts: Vector
    trials: Vector
    constant: float
    cells: UnsignedIndices
    values: Vector
    saturation_limits: Vector


@jit_internal(fastmath={"reassoc"})
def sum_by_cell(handle: int, point: Vector, out: Vector) -> float:
    """Sum each term into its cell of `out`, and return the total."""
    graph, regressions, counts, trials, constant, cells, values, saturation_limits = unpack_record(
        TermSumRecord, handle
    )
    outputs = call_address(graph.address, (point, graph.floats, graph.ints))
    if len(outputs) != len(values) - 1:
        raise ValueError("A term's shape differs between points")
    for term in range(len(outputs)):
        values[term] = outputs[term]
    values[-1], row = constant, 0
    for offset in range(0, len(regressions), 3):
        rows = values[regressions[offset + 1] : regressions[offset + 2]]
        compute_row_likelihoods(regressions[offset], counts[row:], trials[row:], rows)
        row += len(rows)

    for cell in range(len(out)):
        out[cell] = 0.0
    # Adjacent terms often share a cell. Interleaving avoids a serial dependency on its sum.
    quarter = np.uint64(len(values) // 4)
    for term in range(quarter):
        for lane in range(np.uint64(4)):
            out[cells[term + lane * quarter]] += values[term + lane * quarter]
    for term in range(len(values) // 4 * 4, len(values)):
        out[cells[term]] += values[term]
    total = 0.0
    for cell in range(len(out)):
        total += out[cell]
    if not total < np.inf:  # Beyond the saturation limits, this is due to rounding.
        for column in range(len(point)):
            if abs(point[column]) > saturation_limits[column]:
                for cell in range(len(out)):
                    out[cell] = out[cell] if out[cell] < np.inf else -np.inf
                return -np.inf
    return total


@jit_entry_point
def evaluate_term_sums(handle: int, points: Matrix, out: Matrix) -> None:
    """Fill a row of `out` for each row of `points`, given the `handle` from `Terms.bind_sums`."""
    for row in range(len(points)):
        call_bound(handle, (points[row], out[row]))
