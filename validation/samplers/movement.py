"""Jump distances. An identity or reducible kernel passes any test of invariance."""

import numpy as np

from .testbed import Testbed


def compute_squared_jumps(
    testbed: Testbed, start: np.ndarray, end: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Square each coordinate's move, in posterior standard deviations and capped at one.

    A move of that many deviations changes the log density by about as much. Where the density
    is flat, the prior's `scale` serves instead.
    """
    before, squares = testbed.log_density(start), []
    for column in range(testbed.dimension):
        moved = start.copy()
        moved[:, column] = end[:, column]
        with np.errstate(all="ignore"):
            change = np.abs(testbed.log_density(moved) - before)
            distance = np.abs(end - start)[:, column] / scale[column]
        squares.append(np.fmin(np.maximum(change, distance), 1) ** 2)
    return np.column_stack(squares)


def is_confined(chain: np.ndarray) -> bool:
    """Return whether a chain of real vectors keeps to a subspace or a lattice, though it moves."""
    if not np.isfinite(chain).all():
        return False
    moves = np.diff(chain, axis=0)
    # A coordinate that seldom moves says nothing here, and shows in its jumps.
    is_active = np.count_nonzero(moves, axis=0) > 20 + 2 * chain.shape[1]
    if not is_active.any():
        return False
    moves = moves[:, is_active] / np.abs(moves[:, is_active]).max(axis=0)
    distinct_count = len(np.unique(moves.cumsum(axis=0).round(9), axis=0))
    is_rank_deficient = np.linalg.matrix_rank(moves, tol=1e-7) < is_active.sum()
    return bool(is_rank_deficient or distinct_count < moves.any(axis=1).sum() / 2)


def count_duplicates(values: np.ndarray) -> np.ndarray:
    """Count each value, the commonest first, leaving NaN aside."""
    return np.sort(np.unique(values, return_counts=True, equal_nan=False)[1])[::-1]
