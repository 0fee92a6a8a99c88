"""A parametrisation of covariance matrices by log sds and partial correlations.

PyMC samples the entries of a Cholesky factor, with the diagonal as logs. Where a variance may be
zero, the other entries of its row shrink with it, which is a funnel. Here a row is its log sd,
stored at the diagonal, and the atanh of its canonical partial correlations (Lewandowski, Kurowicka
and Joe 2009). Each elementary transform acts on a pair of indices: an off-diagonal entry, and the
diagonal, which holds the log norm of the row's entries that have been transformed.
"""

from collections.abc import Sequence
from functools import partial
from math import isqrt, prod

import numpy as np
from pymc.distributions.transforms import CholeskyCovPacked

from custom_steps.internals import Indices, Matrix, Vector, jit_entry_point, jit_internal
from custom_steps.target import Variable


def find_transform_pairs(variables: Sequence[Variable]) -> np.ndarray:
    """Return the flattened index pairs of the elementary transforms, in forward order."""
    pairs, start = [], 0
    for variable in variables:
        if isinstance(variable.transform, CholeskyCovPacked) and len(variable.value_shape) == 1:
            for row in range(isqrt(2 * variable.size)):
                diagonal = start + row * (row + 3) // 2
                pairs += [(diagonal - offset, diagonal) for offset in range(1, row + 1)]
        start += prod(variable.value_shape)
    return np.array(pairs, np.int64).ravel()


def transform_rows(
    transform_pairs: np.ndarray, rows: np.ndarray, direction: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Transform `rows`, backward if `direction` is -1; also return the backward log Jacobians."""
    log_jacobians = np.zeros(len(rows))
    if len(transform_pairs):
        _transform_each_row(
            transform_pairs, rows := np.array(rows, float, order="C"), direction, log_jacobians
        )
    return rows, log_jacobians


@partial(jit_entry_point, borrows=True)
def _transform_each_row(
    transform_pairs: Indices, rows: Matrix, direction: int, out: Vector
) -> None:
    for row in range(len(rows)):
        out[row] = (
            transform_forward(transform_pairs, rows[row])
            if direction > 0
            else transform_backward(transform_pairs, rows[row])
        )


@jit_internal(borrows=True)
def transform_forward(transform_pairs: Indices, values: Vector) -> float:
    """Transform `values` from PyMC's coordinates in place; return the backward log Jacobian."""
    log_jacobian = 0.0
    for index in range(0, len(transform_pairs), 2):
        entry, diagonal = transform_pairs[index], transform_pairs[index + 1]
        values[entry] = np.arcsinh(values[entry] * np.exp(-values[diagonal]))
        values[diagonal] += np.log(np.cosh(values[entry]))
        log_jacobian += values[diagonal]
    return log_jacobian


@jit_internal(borrows=True)
def transform_backward(transform_pairs: Indices, values: Vector) -> float:
    """Transform `values` to PyMC's coordinates in place; return the log Jacobian."""
    log_jacobian = 0.0
    for index in range(len(transform_pairs) - 2, -1, -2):
        entry, diagonal = transform_pairs[index], transform_pairs[index + 1]
        atanh_correlation, log_norm = values[entry], values[diagonal]
        values[entry] = np.exp(log_norm) * np.tanh(atanh_correlation)
        values[diagonal] -= np.log(np.cosh(atanh_correlation))
        log_jacobian += log_norm
    return log_jacobian
