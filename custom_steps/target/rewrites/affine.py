"""Expressions that are affine in a few quantities, and therefore have a design matrix."""

from collections.abc import Iterator, Sequence

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, ancestors

from custom_steps.target.graphs import Graph, NumpyFunction, get_data, replace_variables
from custom_steps.target.operations import is_linear
from custom_steps.target.traversal import iter_reachable

# A power of two scales exactly. A large one keeps the offset from absorbing a small column.
_COLUMN_SCALE = 2.0**400
_FREE_COLUMN_COUNT, _MAX_DESIGN_TO_DATA_RATIO = 8, 2


def find_affine_inputs(graph: Graph, varying: set[Graph], vector: Graph = None) -> list[Graph]:
    """Return the `varying` variables of which `graph` is an affine function.

    The search stops at slices of `vector`, so that it excludes the model's other variables.
    """

    def get_linear_inputs(variable: Graph) -> list[Graph]:
        if not is_linear(variable, varying) or vector in variable.owner.inputs:
            return []
        return [operand for operand in variable.owner.inputs if operand in varying]

    reachable = iter_reachable([graph], get_linear_inputs) if graph in varying else ()
    return [variable for variable in reachable if not get_linear_inputs(variable)]


class Design:
    """The design matrix of `graph`, an affine function of `inputs`, for the current data."""

    def __init__(self, graph: Graph, inputs: Sequence[Graph]) -> None:
        placeholders = {variable: variable.type() for variable in inputs}
        outputs = replace_variables([graph], placeholders)
        self._evaluate = NumpyFunction(list(placeholders.values()), outputs)

    def iter_columns(self, shapes: Sequence[tuple[int, ...]]) -> Iterator[np.ndarray]:
        """Yield the offset, then one column for each element of the inputs, which have `shapes`."""
        values = list(map(np.zeros, shapes))
        yield (offset := self._evaluate(*values)[0].copy())
        is_infinite = np.isinf(offset)  # As for zero exposure: the coefficients have no effect.
        finite_offset = np.where(is_infinite, 0, offset)
        for value in values:
            for index in range(value.size):
                value.flat[index] = _COLUMN_SCALE
                change = self._evaluate(*values)[0] - finite_offset
                yield np.where(is_infinite, 0, change) / _COLUMN_SCALE
                value.flat[index] = 0


def get_leaf_data(graph: Graph) -> list[np.ndarray]:
    """Return the values of the constants and shared variables that `graph` depends on."""
    leaves = (leaf for leaf in ancestors([graph]) if isinstance(leaf, Constant | SharedVariable))
    return list(map(get_data, leaves))


def is_design_compact(graph: Graph, row_count: int, column_count: int) -> bool:
    """Return whether a dense design is not much larger than the data, unlike one of many groups."""
    max_size = _MAX_DESIGN_TO_DATA_RATIO * sum(map(np.size, get_leaf_data(graph)))
    return column_count > 0 and row_count * (column_count - _FREE_COLUMN_COUNT) <= max_size
