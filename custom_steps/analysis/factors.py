"""Factors: sets of groups of coordinates, such that no term depends on two groups of a set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from custom_steps.analysis.terms import Terms
from custom_steps.target import Variable

MIN_GROUP_COUNT, _MIN_SECONDARY_GROUP_COUNT = 4, 6
"""With fewer groups, treating them as shared parameters is as efficient."""
MAX_GROUP_SIZE = 6
"""A proposal for more coordinates than this is rarely accepted."""


class Factor(NamedTuple):
    """Groups that are conditionally independent given everything outside the factor."""

    variables: tuple[Variable, ...]
    columns: np.ndarray
    """The columns of the flat vector, with one row for each group."""
    term_groups: np.ndarray
    """The group on which each term depends, or the group count if there is none."""


def find_factors(terms: Terms, variables: Sequence[Variable]) -> list[Factor]:
    """Return the factors among the continuous `variables`, those with most groups first."""
    factors: list[Factor] = []
    for variable in variables:
        if variable.circular or not terms.is_local(variable):
            continue
        if (single := _build_factor(terms, (variable,))) is None:
            continue
        # Intercepts and slopes are often separate variables.
        for index, other in enumerate(factors):
            merged = len(other.columns) == len(single.columns) and _build_factor(
                terms, (*other.variables, variable)
            )
            if merged and len(merged.columns) == len(single.columns):
                factors[index] = merged
                break
        else:
            factors.append(single)
    factors = [
        factor for factor in factors if len(factor.columns) >= _MIN_SECONDARY_GROUP_COUNT
    ] or factors
    return sorted(factors, key=lambda factor: -len(factor.columns))


def _build_factor(terms: Terms, variables: tuple[Variable, ...]) -> Factor | None:
    columns = np.concatenate([np.arange(v.columns.start, v.columns.stop) for v in variables])
    if len(columns) < MIN_GROUP_COUNT:
        return None
    dependencies = terms.get_dependencies(variables)[:, columns]
    counts = np.diff(dependencies.indptr)
    first_columns = dependencies.indices[dependencies.indptr[:-1][counts > 0]]
    edges = np.repeat(first_columns, counts[counts > 0]), dependencies.indices
    adjacency = sparse.coo_array((np.ones(dependencies.nnz, bool), edges), (len(columns),) * 2)
    labels = connected_components(adjacency, directed=False)[1]
    sizes = np.bincount(labels)[labels]
    # The coordinates of groups with no data are not connected, so they can be grouped arbitrarily.
    group_size = int(sizes.max())
    order = np.lexsort((labels, -sizes))
    if (
        group_size > MAX_GROUP_SIZE
        or len(columns) % group_size
        or len(columns) < MIN_GROUP_COUNT * group_size
    ):
        return None
    group = np.empty(len(columns), int)
    group[order] = np.arange(len(columns)) // group_size
    if (group[edges[0]] != group[edges[1]]).any():
        return None
    term_groups = np.full(terms.count, len(columns) // group_size)
    term_groups[counts > 0] = group[first_columns]
    return Factor(variables, columns[order].reshape(-1, group_size), term_groups)
