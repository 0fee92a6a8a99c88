"""Incomplete Cholesky factorisation and conjugate gradients for the effects' precision Q.

The factor (I + B)' D (I + B) keeps the pairs within a group and between nested groups. It is exact
unless factors are crossed; then it preconditions conjugate gradients (Meijerink and van der Vorst
1977).
"""

from custom_steps.conditionals.grouped.layout import SparsityPattern
from custom_steps.internals import Matrix, Vector, jit_internal

_MIN_PIVOT, _MIN_CURVATURE = 1e-8, 0.1
"""Relative to the diagonal, and to the curvature that the preconditioner predicts."""
_SHRINKAGE, _MAX_SHRINKAGE_STEPS = 0.7, 30
_MAX_ITERATIONS, _TOLERANCE = 60, 1e-5


@jit_internal(borrows=True)
def factorise_precision(
    pattern: SparsityPattern, diagonal: Vector, off_diagonal: Vector, pivots: Vector, ratios: Vector
) -> None:
    """Write D to `pivots` and B to `ratios`.

    Finite differences need not be positive definite, so `off_diagonal` is shrunk until they are.
    """
    for attempt in range(_MAX_SHRINKAGE_STEPS + 1):
        if _eliminate(pattern, diagonal, off_diagonal, pivots, ratios):
            return
        for pair in range(len(off_diagonal)):
            off_diagonal[pair] *= _SHRINKAGE if attempt + 1 < _MAX_SHRINKAGE_STEPS else 0.0


@jit_internal(borrows=True)
def _eliminate(
    pattern: SparsityPattern, diagonal: Vector, off_diagonal: Vector, pivots: Vector, ratios: Vector
) -> bool:
    _, _, pair_columns, row_starts = pattern
    for i in range(len(pivots)):
        pivots[i] = diagonal[i]
    for pair in range(len(ratios)):
        ratios[pair] = off_diagonal[pair]
    for i in range(len(pivots)):
        if not pivots[i] > _MIN_PIVOT * diagonal[i]:
            return False
        for pair in range(row_starts[i], row_starts[i + 1]):
            j, ratio = pair_columns[pair], ratios[pair] / pivots[i]
            pivots[j] -= ratio * ratios[pair]
            for other_pair in range(row_starts[i], row_starts[i + 1]):
                for updated_pair in range(row_starts[j], row_starts[j + 1]):
                    if pair_columns[updated_pair] == pair_columns[other_pair]:
                        ratios[updated_pair] -= ratio * ratios[other_pair]
            ratios[pair] = ratio
    return True


@jit_internal(borrows=True)
def solve_precision(
    pattern: SparsityPattern,
    diagonal: Vector,
    off_diagonal: Vector,
    pivots: Vector,
    ratios: Vector,
    right_hand_side: Vector,
    out: Vector,
    work: Matrix,
) -> float:
    """Solve Q out = right_hand_side and return their dot product. Stop at negative curvature."""
    _, pair_rows, pair_columns, row_starts = pattern
    size, decrement, last_product = len(pivots), 0.0, 1.0
    residual, preconditioned, direction, image = work[0], work[1], work[2], work[3]
    for i in range(size):
        out[i], residual[i], direction[i] = 0.0, right_hand_side[i], 0.0
    for iteration in range(_MAX_ITERATIONS):
        for i in range(size):
            preconditioned[i] = residual[i]
        for i in range(size):
            for pair in range(row_starts[i], row_starts[i + 1]):
                preconditioned[pair_columns[pair]] -= ratios[pair] * preconditioned[i]
        product = 0.0
        for i in range(size - 1, -1, -1):
            preconditioned[i] /= pivots[i]
            for pair in range(row_starts[i], row_starts[i + 1]):
                preconditioned[i] -= ratios[pair] * preconditioned[pair_columns[pair]]
            product += preconditioned[i] * residual[i]
        if not product > _TOLERANCE * min(decrement, 1.0):
            break
        curvature = 0.0
        for i in range(size):
            direction[i] = preconditioned[i] + product / last_product * direction[i]
            image[i] = diagonal[i] * direction[i]
        for pair in range(len(pair_columns)):
            image[pair_rows[pair]] += off_diagonal[pair] * direction[pair_columns[pair]]
            image[pair_columns[pair]] += off_diagonal[pair] * direction[pair_rows[pair]]
        for i in range(size):
            curvature += direction[i] * image[i]
        if iteration and not curvature > _MIN_PIVOT * product:
            break
        step_length = (
            product / curvature if curvature > _MIN_CURVATURE * product or iteration else 1.0
        )
        for i in range(size):
            out[i] += step_length * direction[i]
            residual[i] -= step_length * image[i]
        decrement, last_product = decrement + step_length * product, product
    return decrement
