"""The triangular map between the effects' offsets w from their means, and whitened values z."""

from functools import partial

import numpy as np

from custom_steps.conditionals.grouped.layout import SparsityPattern
from custom_steps.internals import Matrix, Vector, jit_entry_point, jit_internal, unpack_record


@jit_internal(borrows=True)
def whiten(
    pattern: SparsityPattern, fit: Vector, scales: Vector, point: Vector, out: Vector, start: int
) -> None:
    """Write to `out` the whitened effects of `point`, from index `start` on."""
    columns, _, pair_columns, row_starts = pattern
    coefficients = fit[2 * len(out) :]
    for i in range(np.uint64(start), np.uint64(len(out))):
        out[i] = point[columns[i]] - fit[i]
    for i in range(np.uint64(start), np.uint64(len(out))):
        value = out[i]
        for pair in range(row_starts[i], row_starts[i + np.uint64(1)]):
            value += coefficients[pair] * out[pair_columns[pair]]
        out[i] = value / scales[i]


@jit_internal(borrows=True)
def unwhiten(
    pattern: SparsityPattern, fit: Vector, scales: Vector, values: Vector, stop: int
) -> None:
    """Convert `values` from z to w in place. Both are zero from index `stop` on."""
    _, _, pair_columns, row_starts = pattern
    coefficients = fit[2 * len(values) :]
    for i in range(stop - 1, -1, -1):
        value = scales[i] * values[i]
        for pair in range(row_starts[i], row_starts[i + 1]):
            value -= coefficients[pair] * values[pair_columns[pair]]
        values[i] = value


@jit_internal(borrows=True, fastmath={"reassoc"})
def sum_log_scales(fit: Vector, size: int) -> float:
    """Return the log Jacobian of the map from z to the effects."""
    total = 0.0
    for log_scale in fit[size : 2 * size]:
        total += log_scale
    return total


@partial(jit_entry_point, borrows=True)
def whiten_rows(handle: int, fits: Matrix, scales: Matrix, points: Matrix, out: Matrix) -> None:
    """Apply `whiten` to each row, given the handle of a `SparsityPattern`."""
    pattern = unpack_record(SparsityPattern, handle)
    for row in range(len(fits)):
        whiten(pattern, fits[row], scales[row], points[row], out[row], 0 * row)


@partial(jit_entry_point, borrows=True)
def unwhiten_rows(handle: int, fits: Matrix, scales: Matrix, values: Matrix) -> None:
    """Apply `unwhiten` to each row, given the handle of a `SparsityPattern`."""
    pattern = unpack_record(SparsityPattern, handle)
    for row in range(len(fits)):
        unwhiten(pattern, fits[row], scales[row], values[row], values.shape[1])
