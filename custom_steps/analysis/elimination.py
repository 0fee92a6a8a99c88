"""Planning of bucket elimination, which sums discrete elements out of the density.

Each element has a bucket: the terms that depend on it and on no element eliminated earlier (Dechter
1999, "Bucket elimination: a unifying framework for reasoning"). Elements that share a bucket have
different colours. An *assignment* gives one value to all elements of each colour, so the grid of
assignments fills every bucket's table at once. That takes K evaluations for independent elements
with K values, and K^2 for a chain or a forest.
"""

import heapq
from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from custom_steps.internals import Indices


class EliminationPlan(NamedTuple):
    """Buckets in elimination order, followed by one for all remaining terms."""

    elements: Indices
    """Each bucket's element."""
    parents: Indices
    """The bucket to which each sends its message."""
    waves: Indices
    """For each run of mutually independent buckets: its start and stop, and the stride and value
    count of its colour in the grid."""
    cells: Indices
    """Each term's bucket."""
    assignment_count: int

    def digits(self) -> np.ndarray:
        """Return the value index of each bucket's element, with one row for each assignment."""
        starts, stops, *grid = self.waves.reshape(-1, 4).T
        strides, radices = np.repeat(grid, stops - starts, axis=1)
        return np.arange(self.assignment_count)[:, None] // strides % radices


def plan_elimination(
    dependencies: sparse.csr_array, value_counts: np.ndarray, max_assignments: float
) -> EliminationPlan | None:
    """Return a plan, or None if it needs more than `max_assignments` evaluations.

    Parameters
    ----------
    dependencies
        A mask, by term and element, of the dependencies.
    value_counts
        The number of values of each element.
    """
    size, scope_sizes = len(value_counts), np.diff(dependencies.indptr)
    if value_counts.max() > max_assignments or scope_sizes.max() > np.log2(max_assignments) + 1:
        return None
    if (
        separators := _find_separators(
            build_interaction_graph(dependencies), value_counts.tolist(), max_assignments
        )
    ) is None:
        return None
    rank = {element: position for position, element in enumerate(separators)}
    parents, heights = np.full(size, size), np.zeros(size + 1, int)
    for element, neighbours in separators.items():
        parents[element] = parent = min(neighbours, key=rank.__getitem__, default=size)
        heights[parent] = max(heights[parent], heights[element] + 1)
    colours, radices = _assign_colours(separators, value_counts)
    if prod(radices) > max_assignments:
        return None

    keys = np.array([colours, parents == size, heights[:size]])
    elements = np.lexsort(keys)
    buckets = np.append(np.argsort(elements), size)
    starts = np.flatnonzero(np.diff(keys[:, elements], prepend=-1).any(axis=0))
    grid = np.array([np.cumprod([1, *radices[:-1]]), radices])[:, colours[elements[starts]]]
    waves = np.column_stack([starts, np.append(starts[1:], size), *grid])
    cells = np.full(len(scope_sizes), size)
    cells[scope_sizes > 0] = np.minimum.reduceat(
        buckets[dependencies.indices], dependencies.indptr[:-1][scope_sizes > 0]
    )
    return EliminationPlan(
        elements, buckets[parents[elements]], waves.ravel(), cells, prod(radices)
    )


def build_interaction_graph(dependencies: sparse.csr_array) -> dict[int, set[int]]:
    """Return the neighbours of each element that shares a term with other elements."""
    shared_terms = dependencies[np.flatnonzero(np.diff(dependencies.indptr) > 1)]
    rows = sparse.lil_array(shared_terms.T @ shared_terms).rows
    return {element: set(row) - {element} for element, row in enumerate(rows) if row}


def _find_separators(
    graph: dict[int, set[int]], value_counts: list[int], max_assignments: float
) -> dict[int, set[int]] | None:
    """Eliminate elements by minimum degree, and return each one's neighbours at its elimination."""
    counter, removed = count(), {}
    queue = sorted(
        (len(neighbours), next(counter), element) for element, neighbours in graph.items()
    )
    while queue:
        degree, _, element = heapq.heappop(queue)
        if element in removed or degree != len(graph[element]):
            continue
        removed[element] = neighbours = graph[element]
        if (
            value_counts[element] * prod(value_counts[neighbour] for neighbour in neighbours)
            > max_assignments
        ):
            return None
        for neighbour in neighbours:
            graph[neighbour] |= neighbours
            graph[neighbour] -= {neighbour, element}
            heapq.heappush(queue, (len(graph[neighbour]), next(counter), neighbour))
    return removed


def _assign_colours(
    separators: dict[int, set[int]], value_counts: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """Return each element's colour, and the largest value count within each colour."""
    colours, radices = np.full(len(value_counts), -1), [1]
    for element, neighbours in reversed(separators.items()):
        value_count, used_colours = (
            int(value_counts[element]),
            {colours[neighbour] for neighbour in neighbours},
        )
        if len(used_colours) == len(radices):
            radices.append(1)
        available = (colour for colour in range(len(radices)) if colour not in used_colours)
        colours[element] = colour = min(available, key=lambda c: max(1, value_count / radices[c]))
        radices[colour] = max(radices[colour], value_count)
    largest = int(np.argmax(radices))
    radices[largest] = int(value_counts[colours < 0].max(initial=radices[largest]))
    return np.where(colours < 0, largest, colours), radices
