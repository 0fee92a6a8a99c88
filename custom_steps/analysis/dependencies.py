"""Dependency patterns: for each element of an array, the coordinates on which it depends.

A pattern maps a free variable to an integer array, or to None if every element may depend on all
of that variable. The array has the axes of the array that it describes, with length one where it
is constant, and a last axis that lists columns of the flat vector, padded with `NO_COLUMN`.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod

import numpy as np

from custom_steps.target.coordinates import Variable

Dependencies = dict[Variable, np.ndarray | None]

NO_COLUMN = -1
MAX_DEPENDENCIES = 16
"""An element that depends on more of a variable's elements is treated as depending on all."""


def make_dense(patterns: Iterable[Dependencies]) -> Dependencies:
    """Return the pattern that depends on all of each variable in any of `patterns`."""
    return {variable: None for pattern in patterns for variable in pattern}


def map_dependencies(
    dependencies: Dependencies, function: Callable[[np.ndarray], np.ndarray]
) -> Dependencies:
    """Apply `function` to each array of columns, and remove duplicates and padding."""
    result: Dependencies = {}
    for variable, columns in dependencies.items():
        if columns is not None:
            columns = _deduplicate(function(columns))
            if not columns.shape[-1]:
                continue
            # A multinomial's row is one element, and a Markov transition depends on two.
            limit = max(MAX_DEPENDENCIES, 2 * variable.shape[-1] if variable.is_multinomial else 0)
            if columns.shape[-1] > min(limit, prod(variable.value_shape) - 1):
                columns = None
        result[variable] = columns
    return result


def _deduplicate(columns: np.ndarray) -> np.ndarray:
    if columns.shape[-1] > 1:
        columns = np.sort(columns)
        columns[..., 1:][columns[..., 1:] == columns[..., :-1]] = NO_COLUMN
        columns.sort()
    unused = (columns == NO_COLUMN).all(axis=tuple(range(columns.ndim - 1)))
    return columns[..., unused.sum() :] if unused.any() else columns


def unite_dependencies(patterns: Sequence[Dependencies]) -> Dependencies:
    """Return the union of the `patterns` of arrays that broadcast together."""
    result: Dependencies = {}
    for variable in make_dense(patterns):
        candidates = list(
            {
                id(pattern[variable]): pattern[variable]
                for pattern in patterns
                if variable in pattern
            }.values()
        )
        arrays = [array for array in candidates if array is not None]
        if len(arrays) < len(candidates):
            result[variable] = None
        elif all(np.array_equal(arrays[0], array) for array in arrays[1:]):
            result[variable] = arrays[0]
        else:
            shape = np.broadcast_shapes(*(array.shape[:-1] for array in arrays))
            broadcast = [np.broadcast_to(array, (*shape, array.shape[-1])) for array in arrays]
            result |= map_dependencies({variable: np.concatenate(broadcast, axis=-1)}, np.asarray)
    return result


def merge_axes(dependencies: Dependencies, axes: Sequence[int]) -> Dependencies:
    """Return the union of the dependencies along `axes`, which keep a length of one."""

    def merge(columns: np.ndarray) -> np.ndarray:
        shape = [1 if axis in axes else length for axis, length in enumerate(columns.shape[:-1])]
        moved = np.moveaxis(columns, axes, range(-len(axes), 0))
        return moved.reshape(*shape, columns.size // max(1, prod(shape)))

    return map_dependencies(dependencies, merge)


def gather_dependencies(
    dependencies: Dependencies, shape: Sequence[int], sources: np.ndarray
) -> Dependencies:
    """Index a pattern by `sources`: flat indices into an array of `shape`, or `NO_COLUMN`."""

    def gather(columns: np.ndarray) -> np.ndarray:
        width = columns.shape[-1]
        rows = np.broadcast_to(columns, (*shape, width)).reshape(-1, width)
        return np.concatenate([rows, np.full((1, width), NO_COLUMN, rows.dtype)])[sources]

    return map_dependencies(dependencies, gather)


def concatenate_dependencies(
    parts: Sequence[Dependencies], shapes: Sequence[Sequence[int]], axis: int
) -> Dependencies:
    """Return the dependencies of the concatenation along `axis` of arrays with `shapes`."""
    ends = np.cumsum([shape[axis] for shape in shapes])
    shape = *shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :]
    segments: dict[Variable, list[tuple[slice, np.ndarray | None]]] = {}
    for part, part_shape, end in zip(parts, shapes, ends, strict=True):
        for variable, columns in part.items():
            segments.setdefault(variable, []).append((slice(end - part_shape[axis], end), columns))
    result: Dependencies = dict.fromkeys(segments)
    for variable, pairs in segments.items():
        arrays = [(span, columns) for span, columns in pairs if columns is not None]
        if len(arrays) == len(pairs):
            width = max(columns.shape[-1] for _, columns in arrays)
            result[variable] = joined = np.full((*shape, width), NO_COLUMN, np.int32)
            for span, columns in arrays:
                segment = joined[(slice(None),) * axis + (span,)]
                segment[..., width - columns.shape[-1] :] = columns
    return map_dependencies(result, np.asarray)
