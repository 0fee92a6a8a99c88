"""Candidate symmetries of a posterior: sign flips, and permutations of component labels.

Each is a linear map of the unconstrained coordinates that preserves volume. A candidate only
suggests where other modes may be, so nothing relies on its being an exact symmetry.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from pymc.logprob.transforms import SimplexTransform

from custom_steps.approximations.laplace import LogDensity
from custom_steps.internals import Indices, Vector
from custom_steps.target import Variable
from custom_steps.target.block import Block

type PointMap = LogDensity
"""Maps rows of coordinates to rows of coordinates."""


def list_sign_flips(owners: Sequence[object], include_coordinates: bool = True) -> np.ndarray:
    """Return rows of signs that negate each variable, given the variable of each coordinate.

    With `include_coordinates`, further rows negate each coordinate separately.
    """
    masks = np.array([[owner == flipped for owner in owners] for flipped in dict.fromkeys(owners)])
    if include_coordinates:
        masks = np.unique(np.vstack([np.eye(len(owners), dtype=bool), masks]), axis=0)
    return 1.0 - 2 * masks


class PermutationTable(NamedTuple):
    """A `LabelSymmetry` in the coordinates of one block, for NumPy and for compiled code.

    Its elements are those of the permuted variables, including the last of each simplex, whose
    unconstrained value is minus the sum of the others. In a `permutation`, entry i is the index of
    the component that becomes component i.
    """

    columns: Indices
    """Each element's column, or, for the last of a simplex, minus the number of the others."""
    indices: Indices
    strides: Indices
    """Each element's index and stride on a first permuted axis, then on a second (or zeros)."""
    label_columns: Indices
    first_labels: Vector
    """The columns whose values are labels, and their values for component 0."""
    key_columns: Indices
    key_weights: Vector
    """A component's sort key is the dot product of its `key_columns` with this unit vector."""

    def permute(self, points: np.ndarray, permutations: np.ndarray) -> np.ndarray:
        """Apply one permutation to all rows of `points`, or one row of `permutations` to each."""
        permutations = np.broadcast_to(permutations, (len(points), permutations.shape[-1]))
        is_stored, indices = self.columns >= 0, self.indices.reshape(2, -1)
        elements = points[:, np.maximum(self.columns, 0)]
        for last in np.flatnonzero(~is_stored):
            elements[:, last] = -elements[:, last + self.columns[last] : last].sum(axis=1)
        shifts = ((permutations[:, indices] - indices) * self.strides.reshape(2, -1)).sum(axis=1)
        sources = (np.arange(len(self.columns)) + shifts)[:, is_stored]
        permuted = points.copy()
        permuted[:, self.columns[is_stored]] = np.take_along_axis(elements, sources, axis=1)
        labels = (permuted[:, self.label_columns] - self.first_labels).astype(int)
        new_labels = np.take_along_axis(permutations.argsort(axis=1), labels, axis=1)
        permuted[:, self.label_columns] = new_labels + self.first_labels
        return permuted

    def get_sort_orders(self, points: np.ndarray) -> np.ndarray:
        """Return the permutation that sorts each row's components by their keys."""
        keys = points[:, self.key_columns.reshape(-1, len(self.key_weights))] @ self.key_weights
        return keys.argsort(axis=1, kind="stable")

    def sort(self, points: np.ndarray) -> np.ndarray:
        """Return the representative of each row's orbit: its components in the order of keys."""
        return self.permute(points, self.get_sort_orders(points))


@dataclass(frozen=True, eq=False)
class LabelSymmetry:
    """The permutations of `count` components, which act on `axes` and on the values of `labels`."""

    count: int
    axes: tuple[tuple[Variable, int], ...]
    labels: tuple[Variable, ...] = ()

    @classmethod
    def from_count(cls, variables: Sequence[Variable], count: int) -> LabelSymmetry:
        """Return the candidate that permutes every axis of length `count` in `variables`."""
        axes = [(v, axis) for v in variables for axis, n in enumerate(v.shape) if n == count]
        return cls(count, tuple(axes))

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys([*(variable for variable, _ in self.axes), *self.labels]))

    @property
    def key_variables(self) -> list[Variable]:
        """The variables by which components are sorted: the real-valued ones, if there are any."""
        owners = [variable for variable, _ in self.axes]
        usable = [
            variable
            for variable in owners
            if owners.count(variable) == 1
            and not (variable.discrete or variable.has_dependent_elements)
        ]
        return [variable for variable in usable if not variable.transformed] or usable

    def permute_values(
        self, values: Mapping[str, np.ndarray], permutation: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Permute the `axes` of draws on the constrained scale, of shape (draws, *shape)."""
        permuted = dict(values)
        for variable, axis in self.axes:
            permuted[variable.name] = permuted[variable.name].take(permutation, axis=axis + 1)
        return permuted

    def create_table(self, block: Block) -> PermutationTable:
        """Describe the action on those of `block`'s variables that are `is_permutable`."""
        no_indices = np.empty(0, np.int64)
        columns, label_columns = [no_indices], [no_indices]
        indices, strides = [np.empty((2, 0), np.int64)], [np.empty((2, 0), np.int64)]
        key_columns, end = [np.empty((self.count, 0), np.int64)], 0
        for variable in block.variables:
            start, end = end, end + variable.columns.stop - variable.columns.start
            own_columns = np.arange(start, end).reshape(variable.value_shape)
            if variable in self.labels:
                label_columns.append(own_columns.ravel())
            axes = [axis for owner, axis in self.axes if owner is variable][-2:]
            if not (axes and is_permutable(variable)):
                continue
            if variable in self.key_variables:
                key_columns.append(np.moveaxis(own_columns, axes[0], 0).reshape(self.count, -1))
            if variable.has_dependent_elements:
                implied = np.full((*variable.shape[:-1], 1), 1 - variable.shape[-1])
                own_columns = np.concatenate([own_columns, implied], axis=-1)
            columns.append(own_columns.ravel())
            indices.append(np.zeros((2, variable.size), np.int64))
            strides.append(np.zeros((2, variable.size), np.int64))
            for row, axis in enumerate(axes):
                indices[-1][row] = np.indices(variable.shape)[axis].ravel()
                strides[-1][row] = np.prod(variable.shape[axis + 1 :])
        keys, labels = np.hstack(key_columns), np.concatenate(label_columns)
        # An arbitrary direction, since components are often tied along one coordinate.
        weights = np.random.default_rng(0).uniform(0.5, 1.5, keys.shape[1])
        return PermutationTable(
            np.concatenate(columns),
            np.hstack(indices).ravel(),
            np.hstack(strides).ravel(),
            labels,
            block.target.lower[block.columns[labels]],
            keys.ravel(),
            weights / np.linalg.norm(weights),
        )


def is_permutable(variable: Variable) -> bool:
    """Return whether `variable` is a simplex, or is transformed element by element."""
    transform = variable.transform
    return transform is None or isinstance(transform, SimplexTransform) or transform.ndim_supp == 0


def iter_adjacent_swaps(count: int) -> Iterator[np.ndarray]:
    """Yield the transpositions of neighbouring labels, which generate all permutations."""
    for label in range(count - 1):
        yield np.r_[:label, label + 1, label, label + 2 : count]


def list_label_swaps(block: Block) -> list[PointMap]:
    """Return the maps that swap two adjacent labels on the first, or the last, axis of a length."""
    shaped = [
        variable for variable in block.variables if variable.shape and is_permutable(variable)
    ]
    candidates = dict.fromkeys(
        (count, tuple((v, end % len(v.shape)) for v in shaped if v.shape[end] == count))
        for end in (0, -1)
        for count in sorted({variable.shape[end] for variable in shaped})
    )
    return [
        partial(table.permute, permutations=swap)
        for count, axes in candidates
        for table in [LabelSymmetry(count, axes).create_table(block)]
        for swap in iter_adjacent_swaps(count)
    ]
