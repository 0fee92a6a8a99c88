"""The integer vectors that preserve linear constraints."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from custom_steps.analysis.constraints import find_constraints
from custom_steps.analysis.dependencies import MAX_DEPENDENCIES
from custom_steps.analysis.elements import Elements
from custom_steps.target import Target, Variable

type _Vector = dict[int, int]


class Lattice(NamedTuple):
    """A basis of the integer null space of a matrix."""

    basis: sparse.csr_array
    """With a row for each vector."""
    free_columns: np.ndarray
    """The column that each vector was derived from. If every pivot was 1 or -1, as for sums, the
    values in these columns are the coordinates in the basis."""


def find_lattice(matrix: sparse.csr_array, columns: np.ndarray) -> Lattice:
    """Return the vectors on `columns` that an integer `matrix` maps to zero.

    Unimodular column operations eliminate one row at a time, as for the Hermite normal form.
    """
    vectors: dict[int, _Vector] = {column: {column: 1} for column in columns.tolist()}
    users = defaultdict(set, {column: {column} for column in vectors})
    for start, stop in zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True):
        row = dict(zip(matrix.indices[start:stop].tolist(), matrix.data[start:stop], strict=True))
        products: dict[int, int] = defaultdict(int)
        for column, coefficient in row.items():
            for key in users[column] & vectors.keys():
                products[key] += int(coefficient) * vectors[key].get(column, 0)
        products = {key: product for key, product in products.items() if product}
        while len(products) > 1:  # Euclid's algorithm
            # A total has the other sign than its parts. As the pivot, it moves with each of them.
            sign = np.sign(sum(map(np.sign, products.values())))
            pivot = min(
                products, key=lambda k: (abs(products[k]), sign * products[k], len(vectors[k]))
            )
            for key in products.keys() - {pivot}:
                quotient, products[key] = divmod(products[key], products[pivot])
                for column, value in vectors[pivot].items():
                    vectors[key][column] = vectors[key].get(column, 0) - quotient * value
                    users[column].add(key)
            products = {key: product for key, product in products.items() if product}
        for pivot in products:
            del vectors[pivot]
    basis = sparse.csr_array(
        (
            np.array([value for vector in vectors.values() for value in vector.values()], float),
            np.array([column for vector in vectors.values() for column in vector], int),
            np.cumsum([0, *map(len, vectors.values())]),
        ),
        (len(vectors), matrix.shape[1]),
    )
    basis.eliminate_zeros()
    return Lattice(basis, np.array(list(vectors), int))


def is_determined(target: Target, variable: Variable) -> bool:
    """Return whether linear equalities leave only one value for the discrete `variable`."""
    matrix = find_constraints(target, min_inequality_width=np.inf).select_equalities().matrix
    return not find_lattice(matrix, np.flatnonzero(target.discrete)).basis[:, variable.columns].nnz


def find_constrained_lattices(
    target: Target, columns: np.ndarray
) -> tuple[list[Lattice], np.ndarray]:
    """Return lattices of steps for the discrete `columns` that constraints tie together.

    All steps preserve the linear equalities. Some also preserve the slack of an inequality, so
    that ordered counts can move together. The second result is a mask of the target's columns
    that an equality ties. A multinomial row with no other constraint needs no lattice.
    """
    constraints = find_constraints(target, min_inequality_width=2)
    widths, is_equality = constraints.count_columns(columns), constraints.is_equality
    is_ordering = ~is_equality & constraints.is_linear & (widths > 1) & (widths <= MAX_DEPENDENCIES)
    constraints = constraints.select(is_ordering | (is_equality & (widths > 0)))
    is_tied = np.zeros(target.size, bool)
    if not len(constraints.bounds):
        return [], is_tied

    elements = Elements.from_columns(target, columns)
    pattern = abs(constraints.matrix[:, elements.columns]) @ elements.get_membership()
    lattices = []
    for rows, indices in _iter_components(sparse.csr_array(pattern)):
        if len(rows) == len(indices) == 1:
            continue
        members, component = elements.reorder(indices).columns, constraints.select(rows)
        equalities = component.select(component.is_equality)
        is_tied[equalities.matrix.indices] = True
        lattice = find_lattice(equalities.select_equalities().matrix, members)
        orderings = component.select(~component.is_equality).matrix
        lattices += _split_lattice(lattice, equalities.matrix)
        lattices += _find_slack_preserving_lattices(lattice, orderings)
    return [lattice for lattice in lattices if len(lattice.free_columns)], is_tied


def _split_lattice(lattice: Lattice, equalities: sparse.csr_array) -> list[Lattice]:
    """Split a large `lattice` into those that no equality links, which can be updated at once."""
    if len(lattice.free_columns) <= MAX_DEPENDENCIES:
        return [lattice]
    pattern = sparse.csr_array(abs(equalities) @ abs(lattice.basis).T)
    return [
        Lattice(lattice.basis[indices], lattice.free_columns[indices])
        for _, indices in _iter_components(pattern)
    ]


def _find_slack_preserving_lattices(lattice: Lattice, orderings: sparse.csr_array) -> list[Lattice]:
    """Return the sublattices that preserve each of `orderings`, and all of them at once."""
    products = sparse.csr_array(orderings @ lattice.basis.T)
    products.eliminate_zeros()
    matrices = [products[[row]] for row in range(products.shape[0])]
    matrices += [products] if len(matrices) > 1 else []
    sublattices = (find_lattice(matrix, np.unique(matrix.indices)) for matrix in matrices)
    return [
        Lattice(sparse.csr_array(basis @ lattice.basis), lattice.free_columns[indices])
        for basis, indices in sublattices
    ]


def _iter_components(pattern: sparse.csr_array) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the row and column indices of each connected set of nonzero entries of `pattern`."""
    row_count = pattern.shape[0]
    graph = sparse.block_array([[None, pattern], [pattern.T, None]])
    labels = connected_components(graph, directed=False)[1]
    order = np.argsort(labels, kind="stable")
    for nodes in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(nodes) > 1:
            yield nodes[nodes < row_count], nodes[nodes >= row_count] - row_count
