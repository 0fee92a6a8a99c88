"""A partition of the coordinates into shared ones, and classes that can be updated in parallel."""

from typing import NamedTuple

import numpy as np

from custom_steps.analysis.couplings import find_colour_classes, get_term_cells
from custom_steps.analysis.terms import Terms
from custom_steps.target import Target

MIN_CLASS_SIZE = 4  # A parallel update takes two evaluations of the terms.


class ParallelClass(NamedTuple):
    """Columns of which no term reads two, so that each can be accepted on its own terms."""

    columns: np.ndarray
    term_cells: np.ndarray
    """For each term, the index of the column that it reads, or the number of columns."""


class Partition(NamedTuple):
    """Every column of a target, once."""

    shared: np.ndarray
    """The columns that are in no class, those of the shortest variables first."""
    classes: list[ParallelClass]


def partition_columns(target: Target, uses_terms: bool = True) -> Partition:
    """Colour the elements of each variable. Without `uses_terms`, all columns are shared."""
    shared, classes = [np.empty(0, int)], []
    for variable in sorted(target.variables, key=lambda variable: variable.size):
        columns = np.arange(variable.columns.start, variable.columns.stop)
        is_large = uses_terms and len(columns) >= MIN_CLASS_SIZE and not target.calls_python
        if not (is_large and (terms := Terms.from_target(target)).is_local(variable)):
            shared.append(columns)
            continue
        dependencies = terms.get_column_dependencies(columns)
        for members in find_colour_classes(dependencies):
            if len(members) < MIN_CLASS_SIZE:
                shared.append(columns[members])
            else:
                cells = get_term_cells(dependencies[:, members])
                classes.append(ParallelClass(columns[members], cells))
    return Partition(np.concatenate(shared), classes)
