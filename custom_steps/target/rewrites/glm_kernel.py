"""The log likelihood of regressions with a logit or log link, in a form that LLVM vectorises."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from custom_steps.internals import Indices, Vector, jit_internal, unpack_record
from custom_steps.target.rewrites.simd import aligned_empty, simd_exp, small_log1p

BERNOULLI, BINOMIAL, POISSON = 0, 1, 2
# The rows of a tile of data: counts, trials, the offset, then the design's columns.
COUNTS, TRIALS, OFFSET, DESIGN = 0, 1, 2, 3
UNROLL_FACTOR = 4
"""The design's columns are padded to a multiple of this."""
MAX_TILE_ROWS = 512
"""A tile has at most this many rows, so that a product of terms up to 2 cannot overflow."""
MAX_PREDICTOR = 1e200
"""Replaces an infinite predictor, since a count of zero times infinity would be NaN."""

_FASTMATH_FLAGS = {"contract", "reassoc", "nsz"}


@register_jitable(fastmath=_FASTMATH_FLAGS, error_model="numpy", forceinline=True, _nrt=False)
def _fill_predictor(
    predictor: np.ndarray,
    outputs: np.ndarray,
    first_index: int,
    output_count: int,
    floats: np.ndarray,
    base: np.uint64,
    column_count: int,
    tile: int,
) -> None:
    """Fill `predictor` for the tile at `base`, from the outputs that start at `first_index`."""
    row_count = np.uint64(len(predictor))
    if column_count == 0:
        first_row = tile * len(predictor)
        start, remaining_count = (
            np.uint64(first_index + first_row),
            np.uint64(output_count - first_row),
        )
        for row in range(row_count):
            predictor[row] = outputs[start + row] if row < remaining_count else 0.0
    else:
        for row in range(row_count):
            predictor[row] = floats[base + np.uint64(OFFSET) * row_count + row]
    for column in range(0, column_count, UNROLL_FACTOR):
        a = outputs[first_index + column]
        b = outputs[first_index + column + 1] if column + 1 < output_count else 0.0
        c = outputs[first_index + column + 2] if column + 2 < output_count else 0.0
        d = outputs[first_index + column + 3] if column + 3 < output_count else 0.0
        start = base + np.uint64(DESIGN + column) * row_count
        for row in range(row_count):
            predictor[row] += (
                a * floats[start + row]
                + b * floats[start + row_count + row]
                + c * floats[start + row_count + row_count + row]
                + d * floats[start + row_count + row_count + row_count + row]
            )


@jit_internal(fastmath=_FASTMATH_FLAGS)
def add_likelihoods(outputs: np.ndarray, floats: np.ndarray, ints: np.ndarray) -> tuple[np.ndarray]:
    """Add the regressions' log likelihoods to the rest of the log density, for a batch of points.

    Parameters
    ----------
    outputs
        For each point in turn: the rest of its log density, then each regression's coefficients
        (or its whole linear predictor, if it has no design).
    floats
        Each regression's tiles, then the likelihoods' constant. A tile stays in the cache while
        every point is evaluated on it.
    ints
        The number of outputs for each point; then for each regression its family and its numbers
        of outputs, design columns, tiles, and data rows in a tile.
    """
    stride = ints[0]
    totals = np.empty(len(outputs) // stride)
    for point in range(len(totals)):
        totals[point] = outputs[point * stride] + floats[-1]
    for index in range(len(outputs)):
        value = outputs[index]
        outputs[index] = (
            MAX_PREDICTOR
            if value > MAX_PREDICTOR
            else -MAX_PREDICTOR
            if value < -MAX_PREDICTOR
            else value
        )
    first_output, tile_start = 1, 0
    for entry in range(1, len(ints), 5):
        family, output_count, column_count = ints[entry], ints[entry + 1], ints[entry + 2]
        # Unsigned indices avoid numba's check for negative ones, which prevents vectorising.
        row_count = np.uint64(ints[entry + 4])
        predictor = aligned_empty(ints[entry + 4])
        for tile in range(ints[entry + 3]):
            base = np.uint64(tile_start)
            counts = base + np.uint64(COUNTS) * row_count
            trials = base + np.uint64(TRIALS) * row_count
            for point in range(len(totals)):
                first_index = point * stride + first_output
                _fill_predictor(
                    predictor, outputs, first_index, output_count, floats, base, column_count, tile
                )
                total, product = 0.0, 1.0
                if family == POISSON:
                    for row in range(row_count):
                        eta = predictor[row]
                        total += floats[trials + row] * simd_exp(eta) - floats[counts + row] * eta
                else:
                    for row in range(row_count):
                        eta, successes = predictor[row], floats[counts + row]
                        error_count = floats[trials + row] - successes if eta > 0 else successes
                        total += error_count * abs(eta)
                        predictor[row] = simd_exp(-abs(eta))
                        product *= 1 + floats[trials + row] * predictor[row]
                if family == BERNOULLI:  # One logarithm covers the whole tile.
                    total += np.log(product)
                elif family == BINOMIAL:
                    for row in range(row_count):
                        total += floats[trials + row] * small_log1p(predictor[row])
                totals[point] -= total
            tile_start += (DESIGN + column_count) * np.int64(row_count)
        first_output += output_count
    for point in range(len(totals)):
        if totals[point] < -MAX_PREDICTOR / 2:
            totals[point] = -np.inf
    return (totals,)


class Tiles(NamedTuple):
    """The regressions' data, as `add_likelihoods` takes them."""

    floats: Vector
    ints: Indices


@jit_internal(fastmath=_FASTMATH_FLAGS)
def add_gradients(handle: int, outputs: Vector, gradients: Vector) -> float:
    """Add to `gradients` the log likelihoods' derivatives with respect to one point's `outputs`.

    A tile is still in the CPU cache when its residuals are multiplied by its design.
    """
    floats, ints = unpack_record(Tiles, handle)
    first_index, tile_start = 1, 0
    for entry in range(1, len(ints), 5):
        family, output_count, column_count = ints[entry], ints[entry + 1], ints[entry + 2]
        row_count, residual = np.uint64(ints[entry + 4]), aligned_empty(ints[entry + 4])
        for tile in range(ints[entry + 3]):
            base = np.uint64(tile_start)
            counts, trials = (
                base + np.uint64(COUNTS) * row_count,
                base + np.uint64(TRIALS) * row_count,
            )
            _fill_predictor(
                residual, outputs, first_index, output_count, floats, base, column_count, tile
            )
            if family == POISSON:
                for row in range(row_count):
                    mean = simd_exp(residual[row])
                    residual[row] = floats[counts + row] - floats[trials + row] * mean
            else:
                for row in range(row_count):
                    mean = 1 / (1 + simd_exp(-residual[row]))
                    residual[row] = floats[counts + row] - floats[trials + row] * mean
            if column_count == 0:
                first_row = tile * len(residual)
                for row in range(min(row_count, np.uint64(output_count - first_row))):
                    gradients[np.uint64(first_index + first_row) + row] += residual[row]
            for column in range(0, column_count, UNROLL_FACTOR):
                start = base + np.uint64(DESIGN + column) * row_count
                a = b = c = d = 0.0
                for row in range(row_count):
                    a += residual[row] * floats[start + row]
                    b += residual[row] * floats[start + row_count + row]
                    c += residual[row] * floats[start + row_count + row_count + row]
                    d += residual[row] * floats[start + row_count + row_count + row_count + row]
                for lane, total in enumerate((a, b, c, d)):
                    if column + lane < output_count:
                        gradients[first_index + column + lane] += total
            tile_start += (DESIGN + column_count) * len(residual)
        first_index += output_count
    return 0.0


@jit_internal(borrows=True, fastmath={"contract"})
def compute_row_likelihoods(family: int, counts: Vector, trials: Vector, rows: Vector) -> None:
    """Replace each linear predictor in `rows` by its log likelihood, without the constant."""
    if family == POISSON:
        for row in range(np.uint64(len(rows))):
            eta = rows[row]
            value = (counts[row] * eta if counts[row] else 0.0) - trials[row] * simd_exp(eta)
            rows[row] = -np.inf if eta == np.inf else value
    else:
        for row in range(np.uint64(len(rows))):
            eta = rows[row]
            error_count = trials[row] - counts[row] if eta > 0 else counts[row]
            linear = error_count * abs(eta) if error_count else 0.0
            rows[row] = -linear - trials[row] * small_log1p(simd_exp(-abs(eta)))
