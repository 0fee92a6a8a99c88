"""Which coordinates share a term, and which can therefore be updated in parallel."""

from collections.abc import Sequence
from itertools import count

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from custom_steps.analysis.dependencies import MAX_DEPENDENCIES
from custom_steps.analysis.elimination import build_interaction_graph
from custom_steps.analysis.terms import Terms
from custom_steps.target import Variable


def is_dense(terms: Terms, variable: Variable) -> bool:
    """Return whether `variable` is large and some term may depend on all of it."""
    return variable.size > MAX_DEPENDENCIES and not terms.is_local(variable)


def find_colour_classes(dependencies: sparse.csr_array) -> list[np.ndarray]:
    """Partition the columns of `dependencies` so that no two in a class share a term.

    This is greedy graph colouring. The first class contains the column of highest degree, and all
    isolated columns.
    """
    graph, colours = build_interaction_graph(dependencies), np.zeros(dependencies.shape[1], int)
    root = max(graph, key=lambda column: len(graph[column]), default=None)
    # Breadth-first order gives a lattice or a tree two colours, however it is numbered.
    assigned: dict[int, int] = {}
    for start in [root, *graph] if root is not None else []:
        queue = [start]
        for column in queue:
            if column not in assigned:
                used_colours = {assigned.get(other) for other in graph[column]}
                assigned[column] = next(colour for colour in count() if colour not in used_colours)
                queue += graph[column].difference(assigned)
    colours[list(assigned)] = list(assigned.values())
    return [np.flatnonzero(colours == colour) for colour in range(colours.max() + 1)]


def get_term_cells(dependencies: sparse.csr_array) -> np.ndarray:
    """Return the column on which each term depends, or the column count if there is none."""
    cells, has_column = (
        np.full(dependencies.shape[0], dependencies.shape[1]),
        np.diff(dependencies.indptr) > 0,
    )
    cells[has_column] = dependencies.indices[dependencies.indptr[:-1][has_column]]
    return cells


def get_unit_dependencies(
    terms: Terms, units: Sequence[np.ndarray] | np.ndarray
) -> sparse.csr_array:
    """Return a mask, by term and unit, of the dependencies on any column of the unit."""
    columns, edges = np.concatenate(units), np.cumsum([0, *map(len, units)])
    membership = sparse.csc_array((np.ones(len(columns), bool), np.arange(len(columns)), edges))
    return sparse.csr_array(terms.get_column_dependencies(columns) @ membership)


def find_small_components(terms: Terms, columns: np.ndarray) -> list[np.ndarray]:
    """Return the small connected components of the interaction graph of `columns`."""
    dependencies = terms.get_column_dependencies(columns)
    labels = connected_components(dependencies.T @ dependencies, directed=False)[1]
    sizes = np.bincount(labels)[labels]
    selected = np.flatnonzero((sizes > 1) & (sizes <= MAX_DEPENDENCIES))
    selected = selected[np.argsort(labels[selected], kind="stable")]
    return (
        np.split(columns[selected], np.flatnonzero(np.diff(labels[selected])) + 1)
        if len(selected)
        else []
    )
