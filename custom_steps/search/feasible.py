"""Search for a point of positive density, from a point of zero density."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from custom_steps.analysis.constraints import clip_to_range, find_constraints
from custom_steps.analysis.couplings import is_dense
from custom_steps.analysis.elements import Elements
from custom_steps.analysis.summation import Summation
from custom_steps.analysis.terms import Terms
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block

_CANDIDATE_COUNT = 1000
"""Number of random candidates. A density that calls Python may be slow, so it gets a tenth."""
_OFFSET_SCALE_RANGE = (1.0, 30.0)
"""Range of the candidates' offsets; at larger offsets, transforms round onto their bounds."""
_DISCRETE_SHIFTS, _CONTINUOUS_SHIFTS = 2.0 ** np.arange(31), 2.0 ** np.arange(-1, 21)
_MAX_SINGLE_ELEMENTS = 300
"""Shifting elements one at a time costs an evaluation of every term for each shift of each."""
_MAX_ASSIGNMENT_COUNT = 2**12
_MILP_OPTIONS = {"mip_rel_gap": 0.5, "node_limit": 1000}  # Any nearby solution will do.


@np.errstate(all="ignore")
def find_feasible_point(
    target: Target, point: np.ndarray, free: Sequence[Variable], rng: np.random.Generator
) -> np.ndarray:
    """Change the `free` variables until the density is positive; on failure, return `point`.

    The repairs that change least come first, so that independent draws stay dispersed.
    """
    if not free or _is_feasible(target, point):
        return point
    block, repaired = Block(target, free), point.copy()
    repaired[block.columns] = np.nan_to_num(
        clip_to_range(target, point)[block.columns], posinf=0, neginf=0
    )
    repairs = (
        *(_solve_constraints, _redraw_conflicts),
        *(_shift_variables, _redraw_conflicts),
        *(_try_random_points, _shift_elements, _redraw_conflicts),
    )
    for repair in repairs:
        repaired = repair(block, repaired, rng)
        if _is_feasible(target, repaired):
            return repaired
    return point


def count_invalid_terms(target: Target, points: np.ndarray) -> np.ndarray:
    """Count, for each row and each variable or Potential, the elements of zero or NaN density."""
    terms = target.evaluate(target.terms, points)
    return np.column_stack([(~np.isfinite(t)).reshape(len(points), -1).sum(axis=1) for t in terms])


def _is_feasible(target: Target, point: np.ndarray) -> bool:
    return bool(target.evaluate_or_neg_inf(point[None])[0] > -np.inf)


def _solve_constraints(block: Block, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Satisfy the linear constraints by an integer program, near `point` in a weighted L1 norm."""
    target = block.target
    columns = block.columns[target.discrete[block.columns]]
    if not len(columns):
        return point
    constraints = find_constraints(target)
    constraints = constraints.select(
        constraints.is_linear & (constraints.count_columns(columns) > 0)
    )
    if not constraints.find_violations(point).any():
        return point
    # The unknowns are the increase of each column, and then its decrease.
    matrix, values = constraints.matrix[:, columns], point[columns]
    deficits = constraints.bounds - constraints.matrix @ point
    rows = LinearConstraint(
        sparse.hstack([matrix, -matrix]),
        deficits,
        np.where(constraints.is_equality, deficits, np.inf),
    )
    lower, period = target.lower[columns], target.period[columns]
    max_increases = np.where(period > 0, lower + period - 1 - values, np.inf)
    costs = np.tile(rng.uniform(1, 2, len(columns)), 2)
    # Most unbounded variables are counts, but their graphs do not all show a lower bound.
    for default_lower in (np.minimum(values, 0), -np.inf):
        max_decreases = values - np.where(period > 0, lower, default_lower)
        bounds = Bounds(0, np.append(max_increases, max_decreases))
        solution = milp(
            costs, integrality=1, bounds=bounds, constraints=rows, options=dict(_MILP_OPTIONS)
        )
        if solution.x is not None:
            increases, decreases = np.rint(solution.x).reshape(2, -1)
            point = point.copy()
            point[columns] += increases - decreases
            break
    return point


def _redraw_conflicts(block: Block, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the elements that invalid terms depend on from their exact conditional.

    If none of their assignments is valid, their neighbours join them, at doubling distances.
    """
    target = block.target
    if not (discrete := [variable for variable in block.variables if variable.discrete]):
        return point
    elements = Elements.from_columns(target, Block(target, discrete).columns)
    is_enumerable = (elements.value_counts > 0) & (elements.value_counts <= _MAX_ASSIGNMENT_COUNT)
    if not is_enumerable.any() or target.calls_python:
        return point
    terms, is_local = Terms.from_target(target), np.zeros(target.size, bool)
    for variable in discrete:
        is_local[variable.columns] = variable.is_multinomial or not is_dense(terms, variable)
    is_enumerable &= is_local[elements.columns[elements.edges[:-1]]]
    if not is_enumerable.any():
        return point
    elements = elements.reorder(np.flatnonzero(is_enumerable))
    dependencies = terms.get_column_dependencies(elements.columns) @ elements.get_membership()
    selected = ~np.isfinite(terms.evaluate(point[None])[0]) @ dependencies
    previous_count, distance = 0, 1
    while selected.sum() > previous_count:
        columns = elements.reorder(np.flatnonzero(selected)).columns
        if (summation := Summation.from_columns(target, columns, _MAX_ASSIGNMENT_COUNT)) is None:
            break
        (redrawn,) = summation.bind().redraw_points(point[None], rng)
        if _is_feasible(target, redrawn):
            return redrawn
        previous_count = selected.sum()
        for _ in range(distance):
            selected = (dependencies @ selected) @ dependencies
        distance *= 2
    return point


def _try_random_points(block: Block, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the best of some prior draws and random offsets of `point`, if any is feasible."""
    target, count = block.target, _CANDIDATE_COUNT // (10 if block.target.calls_python else 1)
    scales = np.geomspace(*_OFFSET_SCALE_RANGE, count)[:, None]
    offsets = scales * rng.standard_normal((count, block.size))
    offsets = np.where(target.discrete[block.columns], np.rint(offsets), offsets)
    draws = target.draw_prior(rng, count, block.variables, point)
    values = np.vstack([point[block.columns] + offsets, draws])
    candidates = clip_to_range(target, block.embed(values, point))
    log_densities = target.evaluate_or_neg_inf(candidates)
    return candidates[log_densities.argmax()] if log_densities.max() > -np.inf else point


def _list_shiftable(block: Block) -> list[np.ndarray]:
    """Return the columns of each variable that is cheap to shift, the discrete ones first."""
    return [
        np.arange(variable.columns.start, variable.columns.stop)
        for variable in sorted(block.variables, key=lambda variable: not variable.discrete)
        if variable.size and (variable.discrete or not block.target.calls_python)
    ]


def _shift_variables(block: Block, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _apply_shifts(block.target, point, _list_shiftable(block))


def _shift_elements(block: Block, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    groups = _list_shiftable(block)
    elements = [column for columns in groups for column in columns[:, None]]
    return _apply_shifts(block.target, point, [*groups, *elements[:_MAX_SINGLE_ELEMENTS]])


def _apply_shifts(target: Target, point: np.ndarray, groups: Sequence[np.ndarray]) -> np.ndarray:
    """Greedily shift each of `groups` by the least that minimises the number of invalid terms.

    Random candidates fail where many elements are constrained, such as 100 latent counts.
    """
    invalid_count, previous_count = count_invalid_terms(target, point[None]).sum(), np.inf
    while 0 < invalid_count < previous_count:
        previous_count = invalid_count
        for columns in groups:
            shifts = _DISCRETE_SHIFTS if target.discrete[columns[0]] else _CONTINUOUS_SHIFTS
            if target.discrete[columns[0]] and target.period[columns].all():
                shifts = shifts[shifts < 2 * target.period[columns].max()]
            candidates = np.tile(point, (2 * len(shifts), 1))
            candidates[:, columns] += np.outer(shifts, [1, -1]).reshape(-1, 1)
            candidates = clip_to_range(target, candidates)
            counts = count_invalid_terms(target, candidates).sum(axis=1)
            if counts.min() < invalid_count:
                point, invalid_count = candidates[counts.argmin()], counts.min()
            if not invalid_count:
                break
    return point
