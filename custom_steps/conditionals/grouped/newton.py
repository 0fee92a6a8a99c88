"""A damped Newton method that fits a sparse normal to the conditional of the effects.

A *fit* is one vector: the means m, the log scales s, and a coefficient B for each pair in the
Cholesky factor. The effects are m + w, where w_i = exp(s_i) z_i - sum_j B_ij w_j and z is standard
normal.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.grouped.compass_search import bind_compass_search
from custom_steps.conditionals.grouped.differences import (
    Differences,
    bind_differences,
    evaluate_displaced_cells,
)
from custom_steps.conditionals.grouped.layout import GroupLayout
from custom_steps.conditionals.grouped.sparse_solve import factorise_precision, solve_precision
from custom_steps.internals import (
    Matrix,
    Vector,
    call_bound,
    jit_entry_point,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import BoundFunction

_MAX_LOG_RESCALING, _MAX_DAMPED_LOG_RESCALING = np.log(30.0), np.log(3.0)
_TRUST_SPACINGS, _TRUST_RADIUS = 3.0, 1.0
"""For a non-normal conditional, a step is at most the larger of these and twice the last step."""
_UNDAMPED_ITERATIONS = 5
"""Later changes of scale are halved, since they oscillate on an exponentially steep density."""
_MAX_DECREASE_PER_EFFECT = 0.25
"""The means are not the mode, so a step towards them may lower the log density."""


class NewtonSolver(NamedTuple):
    """The derivative function and the buffers of the solver."""

    differences: BoundFunction
    search: BoundFunction | int
    """A search that precedes the first iteration, or 0."""
    step: Vector
    solution: Vector
    pivots: Vector
    ratios: Vector
    work: Matrix


def bind_newton(
    layout: GroupLayout, cell_sums: BoundFunction, node_count: int, needs_search: bool
) -> BoundFunction:
    """Return a compiled ``(point, fit, tolerance, max_iterations)`` that refines `fit` in place.

    It stops when the squared change of the fit, in its own scales, is below `tolerance`; after the
    first iteration only if `tolerance` exceeds 1. It returns the log integral over the effects,
    which is an underestimate if the fit has not converged.
    """
    size, ratios = layout.size, np.zeros(layout.pattern.row_starts[-1])
    buffers = np.zeros(size), np.zeros(size), np.zeros(size), ratios, np.zeros((4, size))
    search = bind_compass_search(layout, cell_sums) if needs_search else 0
    return BoundFunction(
        _refine_fit, NewtonSolver(bind_differences(layout, cell_sums, node_count), search, *buffers)
    )


def create_initial_fit(
    layout: GroupLayout, position: np.ndarray, scales: np.ndarray | float = 0.2
) -> np.ndarray:
    """Return the fit of independent normals centred on the effects of `position`."""
    pattern, log_scales = layout.pattern, np.log(scales) * np.ones(layout.size)
    return np.concatenate([position[pattern.columns], log_scales, np.zeros(pattern.row_starts[-1])])


@partial(jit_entry_point, borrows=True)
def refine_fits(
    handle: int, points: Matrix, fits: Matrix, tolerance: float, max_iterations: int, out: Vector
) -> None:
    """Run the solver at `handle` on each row of `points` and `fits`."""
    for row in range(len(points)):
        out[row] = call_bound(handle, (points[row], fits[row], tolerance, max_iterations))


@jit_internal(borrows=True)
def _refine_fit(
    handle: int, point: Vector, fit: Vector, tolerance: float, max_iterations: int
) -> float:
    differences, search, step, solution, pivots, ratios, work = unpack_record(NewtonSolver, handle)
    if search:
        call_bound(search, (point, fit))
    derivatives = unpack_record(Differences, differences)
    pattern, spacing, size = derivatives.pattern, derivatives.spacing, len(step)
    last_log_density = result = -np.inf
    is_damped = len(derivatives.nodes) > 3
    max_rescaling = _MAX_DAMPED_LOG_RESCALING if is_damped else _MAX_LOG_RESCALING
    for iteration in range(max_iterations):
        log_density = evaluate_displaced_cells(
            differences,
            point,
            fit,
            0.0,
            0 * iteration,
            0.0,
            derivatives.node_cells[len(derivatives.nodes) // 2],
        )
        if not last_log_density - 1 - _MAX_DECREASE_PER_EFFECT * size < log_density < np.inf:
            if not iteration:
                break
            for i in range(size):  # backtrack
                fit[i] -= 0.75 * step[i]
                step[i] *= 0.25
            continue
        log_integral = log_density + call_bound(differences, (point, fit))
        factorise_precision(pattern, derivatives.diagonal, derivatives.off_diagonal, pivots, ratios)
        change = decrement = solve_precision(
            pattern,
            derivatives.diagonal,
            derivatives.off_diagonal,
            pivots,
            ratios,
            derivatives.gradient,
            solution,
            work,
        )
        if not decrement < np.inf:
            break
        last_log_density, clipped, log_volume = log_density, False, 0.0
        for i in range(size):
            max_step = max(
                _TRUST_SPACINGS * spacing[i], _TRUST_RADIUS, 2 * abs(step[i]) if iteration else 0.0
            )
            step[i] = solution[i] * spacing[i]
            if is_damped and abs(step[i]) > max_step:
                step[i], clipped = np.copysign(max_step, step[i]), True
            fit[i] += step[i]
            log_scale_change = np.log(spacing[i] / np.sqrt(pivots[i])) - fit[size + i]
            rescaling = min(max(log_scale_change, -_MAX_LOG_RESCALING), max_rescaling)
            log_volume += fit[size + i] + np.log(2 * np.pi) / 2
            if derivatives.slots[i]:
                log_integral += fit[size + i] + log_scale_change + np.log(2 * np.pi) / 2
            fit[size + i] += rescaling if iteration < _UNDAMPED_ITERATIONS else rescaling / 2
            change = change + 2 * log_scale_change**2
            clipped = clipped | (rescaling != log_scale_change)
            for pair in range(pattern.row_starts[i], pattern.row_starts[i + 1]):
                fit[2 * size + pair] = (
                    ratios[pair] * spacing[i] / spacing[pattern.pair_columns[pair]]
                )
        # Far from convergence the quadratic model's predicted gain is unreliable.
        converged = (change < 1 or not (is_damped or clipped)) and abs(log_integral) < np.inf
        result = log_integral + decrement / 2 if converged else log_density + log_volume - change
        if change < tolerance and (iteration or tolerance > 1) and not clipped:
            break
    return result
