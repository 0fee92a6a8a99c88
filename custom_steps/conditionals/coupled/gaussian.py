"""A conditional Laplace approximation, as a deterministic function of the hyperparameters.

Its precision is the sum of the terms' Hessians, with rows and columns scaled by interpolated
factors. Its mean is one Newton step from an interpolated mode. For a normal model both are exact.
With U'U the precision, the latent variables u are whitened as z = U (u - mean), as in the transport
map of Osmundsen, Kleppe and Liesenfeld (2021).

The first coordinates form a *diagonal block*: no two share a term, as in a large factor. U is then
zero except for its diagonal and the columns of the *dense block*. It is stored as those columns,
then the diagonal.
"""

from typing import NamedTuple

import numpy as np

from custom_steps.internals import (
    Indices,
    Matrix,
    UnsignedIndices,
    Vector,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import Routine, call_routine_into
from custom_steps.target.rewrites.simd import simd_exp

_MAX_LOG_SCALE = 100.0
_MIN_PIVOT = 1e-12
"""Relative to the diagonal. The map must be invertible, however poor the approximation."""
_FASTMATH = {"contract", "reassoc", "nsz"}


class Expansion(NamedTuple):
    """The terms' Hessians at a centre, and their changes along each hyperparameter.

    Each term has one scale factor for each latent coordinate that it reads.
    """

    mode: Vector
    entries: Vector
    """The nonzero entries of the Hessians' upper triangles."""
    row_scale_indices: UnsignedIndices
    column_scale_indices: UnsignedIndices
    """The two scale factors that multiply each entry."""
    storage_indices: UnsignedIndices
    """The flat index of each entry in U."""
    knots: Matrix
    """An increasing row for each hyperparameter, with the centre in the middle."""
    changes: Matrix
    """A row for each knot: the shift of the mode, then the log scale factors."""
    dense_size: int

    @classmethod
    def from_saved(cls, saved: list[np.ndarray]) -> Expansion:
        """Rebuild an expansion from saved arrays, which all have a float dtype."""
        mode, entries, *indices, knots, changes, dense_size = saved
        row_scale_indices, column_scale_indices, storage_indices = (
            array.astype(np.uint32) for array in indices
        )
        return cls(
            mode,
            entries,
            row_scale_indices,
            column_scale_indices,
            storage_indices,
            knots,
            changes,
            int(dense_size),
        )


class CoupledFit(NamedTuple):
    """The approximation at one value of the hyperparameters."""

    hyper: Vector
    mean: Vector
    root: Matrix
    log_volume: Vector
    """Minus the log determinant of U."""

    @classmethod
    def allocate(cls, expansion: Expansion) -> CoupledFit:
        """Allocate an uninitialised fit."""
        size, hyper = len(expansion.mode), np.full(len(expansion.knots), np.nan)
        return cls(hyper, np.empty(size), np.zeros((size, expansion.dense_size + 1)), np.empty(1))


class CoupledFitter(NamedTuple):
    """The inputs and buffers with which a `CoupledFit` is computed."""

    expansion: Expansion
    gradient: Routine
    latent: Indices
    hyper: Indices
    interpolated: Vector
    gradient_values: Vector
    work: Vector
    rows: UnsignedIndices

    @classmethod
    def create(
        cls, expansion: Expansion, gradient: Routine, latent: np.ndarray, hyper: np.ndarray
    ) -> CoupledFitter:
        """Create a fitter for one thread. `latent` and `hyper` are columns of the target."""
        size = len(latent)
        interpolated = np.empty(expansion.changes.shape[1])
        gradient_values = np.empty(1 + max(*latent, *hyper))
        work, rows = np.empty(size), np.empty(size + 3, np.uint32)
        return cls(expansion, gradient, latent, hyper, interpolated, gradient_values, work, rows)


@jit_internal(borrows=True, fastmath={"contract"})
def compute_coupled_fit(handle: int, point: Vector, fit: CoupledFit) -> None:
    """Write the fit at the hyperparameters of `point`, overwriting its latent variables."""
    expansion, gradient, latent, hyper, interpolated, gradient_values, work, rows = unpack_record(
        CoupledFitter, handle
    )
    mode, entries, row_scale_indices, column_scale_indices, storage_indices, knots, changes, _ = (
        expansion
    )
    (_, mean, root, _), size, knot_count = fit, len(mode), knots.shape[1]
    for k in range(len(interpolated)):
        interpolated[k] = 0.0
    for axis in range(len(hyper)):
        fit.hyper[axis] = value = point[hyper[axis]]
        knot = 0
        while knot < knot_count - 2 and value > knots[axis, knot + 1]:
            knot += 1
        fraction = (value - knots[axis, knot]) / (knots[axis, knot + 1] - knots[axis, knot])
        below, above = changes[axis * knot_count + knot], changes[axis * knot_count + knot + 1]
        # Log scales are extrapolated linearly. The mode may saturate, so it is held constant.
        for k in range(len(interpolated)):
            weight = fraction if k >= size else min(max(fraction, 0.0), 1.0)
            interpolated[k] += below[k] + weight * (above[k] - below[k])
    scales = interpolated[size:]
    for scale_index in range(len(scales)):
        scales[scale_index] = simd_exp(
            min(max(scales[scale_index], -_MAX_LOG_SCALE), _MAX_LOG_SCALE)
        )
    flat = root.flat
    for index in range(np.uint64(root.size)):
        flat[index] = 0.0
    for entry in range(len(entries)):
        flat[storage_indices[entry]] += (
            entries[entry] * scales[row_scale_indices[entry]] * scales[column_scale_indices[entry]]
        )
    fit.log_volume[0] = -_factorise(root, rows)

    for i in range(size):
        point[latent[i]] = mean[i] = mode[i] + interpolated[i]
    call_routine_into(gradient, point, gradient_values)
    for i in range(size):
        work[i] = gradient_values[latent[i]]
    solve_transposed(root, work)
    solve(root, work)
    for i in range(size):
        mean[i] += work[i] if abs(work[i]) < np.inf else 0.0


@jit_internal(borrows=True, fastmath=_FASTMATH)
def _factorise(matrix: Matrix, rows: UnsignedIndices) -> float:
    """Replace an upper triangle by its Cholesky factor; return the factor's log determinant.

    Unlike LAPACK's, this never fails, and it skips the zeros of grouping factors and time series.
    """
    dense_size, log_determinant = np.uint64(matrix.shape[1] - 1), 0.0
    diagonal_size = len(matrix) - matrix.shape[1] + 1
    for i in range(len(matrix)):
        row = matrix[i]
        squared_pivot = matrix[i, dense_size]
        nonzero_count = 0
        dense_column = np.uint64(max(i - diagonal_size, 0))
        for k in range(i if i >= diagonal_size else 0):
            rows[nonzero_count] = k
            nonzero_count += matrix[k, dense_column] != 0
        for offset in range(nonzero_count, nonzero_count + 3):
            rows[offset] = 0
        for offset in range(0, nonzero_count, 4):
            a, b, c, d = rows[offset], rows[offset + 1], rows[offset + 2], rows[offset + 3]
            p, q = matrix[a, dense_column], matrix[b, dense_column] * (offset + 1 < nonzero_count)
            r = matrix[c, dense_column] * (offset + 2 < nonzero_count)
            s = matrix[d, dense_column] * (offset + 3 < nonzero_count)
            squared_pivot -= p * p + q * q + r * r + s * s
            for j in range(dense_column, dense_size):
                row[j] -= p * matrix[a, j] + q * matrix[b, j] + r * matrix[c, j] + s * matrix[d, j]
        min_pivot = max(_MIN_PIVOT * abs(row[dense_size]), 1e-300)
        pivot = np.sqrt(squared_pivot if min_pivot < squared_pivot < np.inf else min_pivot)
        inverse = 1 / pivot if min_pivot < squared_pivot < np.inf else 0.0
        for j in range(_get_first_column(matrix, i), dense_size):
            row[j] = row[j] * inverse if inverse else 0.0
        row[dense_size] = pivot
        log_determinant += np.log(pivot)
    return log_determinant


@jit_internal(borrows=True, forceinline=True)
def _get_first_column(root: Matrix, i: int) -> np.uint64:
    """Return the first stored column to the right of the diagonal in row `i`."""
    return np.uint64(max(i + root.shape[1] - len(root), 0))


@jit_internal(borrows=True, fastmath=_FASTMATH, forceinline=True)
def _multiply_off_diagonal(root: Matrix, i: int, vector: Vector) -> float:
    """Return the product of `vector` and row `i` of U without its diagonal."""
    dense_part, total = vector[len(root) + 1 - root.shape[1] :], 0.0
    for j in range(_get_first_column(root, i), np.uint64(len(dense_part))):
        total += root[i, j] * dense_part[j]
    return total


@jit_internal(borrows=True, fastmath=_FASTMATH)
def solve(root: Matrix, vector: Vector) -> None:
    """Solve U x = vector in place."""
    for i in range(len(vector) - 1, -1, -1):
        vector[i] = (vector[i] - _multiply_off_diagonal(root, i, vector)) / root[i, -1]


@jit_internal(borrows=True, fastmath=_FASTMATH)
def solve_transposed(root: Matrix, vector: Vector) -> None:
    """Solve U' x = vector in place."""
    dense_part = vector[len(root) + 1 - root.shape[1] :]
    for i in range(len(vector)):
        vector[i] = value = vector[i] / root[i, -1]
        for j in range(_get_first_column(root, i), np.uint64(len(dense_part))):
            dense_part[j] -= value * root[i, j]


@jit_internal(borrows=True, fastmath=_FASTMATH)
def whiten_latent(handle: int, fit: CoupledFit, point: Vector, whitened: Vector) -> None:
    """Write the whitened latent variables of `point` to `whitened`."""
    latent, (_, mean, root, _) = unpack_record(CoupledFitter, handle).latent, fit
    for i in range(len(whitened)):
        whitened[i] = point[latent[i]] - mean[i]
    for i in range(len(whitened)):
        whitened[i] = root[i, -1] * whitened[i] + _multiply_off_diagonal(root, i, whitened)


@jit_internal(borrows=True)
def unwhiten_latent(handle: int, fit: CoupledFit, whitened: Vector, point: Vector) -> None:
    """Write to `point` the latent variables whose whitened values are `whitened`."""
    self = unpack_record(CoupledFitter, handle)
    for i in range(len(whitened)):
        self.work[i] = whitened[i]
    solve(fit.root, self.work)
    for i in range(len(whitened)):
        point[self.latent[i]] = fit.mean[i] + self.work[i]
