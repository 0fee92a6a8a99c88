"""A compass search (Kolda, Lewis and Torczon 2003) along the first slot of every group at once.

Newton's method needs a concave log density, and one step length serves all its groups. Away from
its peak a heavy-tailed conditional is convex, so this search brings each group to a peak first.
"""

from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.grouped.layout import GroupLayout
from custom_steps.internals import (
    Matrix,
    UnsignedIndices,
    Vector,
    call_bound,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import BoundFunction

_INITIAL_STEP = 2.0
"""In the fit's scales. A group whose mean is higher than both neighbours is left as it is."""
_MAX_ITERATIONS = 40
_MAX_SECOND_DIFFERENCE = 2.0
"""A group's search ends at a peak that falls by less than this, over both neighbours."""


class _CompassSearch(NamedTuple):
    cell_sums: BoundFunction
    columns: UnsignedIndices
    cell_groups: UnsignedIndices
    width: int
    cells: Vector
    steps: Vector
    heights: Matrix
    """Each group's log density one step below its mean, at the mean, and one step above."""


def bind_compass_search(layout: GroupLayout, cell_sums: BoundFunction) -> BoundFunction:
    """Return a compiled ``(point, fit)`` that moves the means of `fit` to local maxima."""
    _, group_count, width, cell_groups, _ = layout.levels[0]
    buffers = np.empty(layout.cell_count), np.empty(group_count), np.empty((3, group_count + 1))
    record = _CompassSearch(cell_sums, layout.pattern.columns, cell_groups, width, *buffers)
    return BoundFunction(_search, record)


@jit_internal(borrows=True)
def _search(handle: int, point: Vector, fit: Vector) -> float:
    cell_sums, columns, cell_groups, width, cells, steps, heights = unpack_record(
        _CompassSearch, handle
    )
    size = len(columns)
    for i in range(size):
        point[columns[i]] = fit[i]
    for group in range(len(steps)):
        steps[group] = _INITIAL_STEP * np.exp(fit[size + group * width])
    for iteration in range(_MAX_ITERATIONS):
        for side in range(0, 3, 2 if iteration else 1):
            for group in range(len(steps)):
                point[columns[group * width]] = fit[group * width] + (side - 1) * steps[group]
                heights[side, group] = 0.0
            call_bound(cell_sums, (point, cells))
            for cell in range(len(cells)):
                heights[side, cell_groups[cell]] += cells[cell]
        is_searching = False
        for group in range(len(steps)):
            below, middle, above = heights[0, group], heights[1, group], heights[2, group]
            if steps[group] and (below > middle or above > middle):
                side = 0 if below > middle and not above > below else 2
                fit[group * width] += (side - 1) * steps[group]
                heights[1, group] = heights[side, group]
                steps[group] *= 2
            elif iteration and steps[group]:
                fit[size + group * width] = np.log(steps[group])
                is_peak = 2 * middle - below - above < _MAX_SECOND_DIFFERENCE
                steps[group] = 0.0 if is_peak else steps[group] / 4
            else:
                steps[group] = 0.0
            is_searching |= steps[group] > 0
        if not is_searching:
            break
    return 0.0
