"""The numbering, nesting and crossing of the effects of several grouping factors.

Effects are numbered factor by factor, the finest first. A *slot* is one coordinate of every group
of a factor, and a *cell* is the sum of the terms that read the same groups. An index equal to the
count is the sentinel for "none", and arrays have an extra last element for it.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from custom_steps.analysis.factors import Factor
from custom_steps.internals import UnsignedIndices


class SparsityPattern(NamedTuple):
    """The pairs of effects that share a cell: those in the Cholesky factor, then crossed pairs."""

    columns: UnsignedIndices
    """The index of each effect in the flat vector."""
    pair_rows: UnsignedIndices
    pair_columns: UnsignedIndices
    row_starts: UnsignedIndices
    """The first pair of each effect. Its pairs are with the rest of its group and its parents."""


class FactorLevel(NamedTuple):
    """One factor. An update of one of its groups also moves the groups nested in that one."""

    start: int
    group_count: int
    width: int
    cell_groups: UnsignedIndices
    effect_groups: UnsignedIndices


class GroupLayout:
    """The layout of `factors`, which are ordered from the finest to the coarsest."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        self.factors = factors
        self.term_cells, cell_groups_by_factor = _find_cells(factors)
        self.cell_count = cell_groups_by_factor.shape[1]
        self._offsets = np.cumsum([0, *(factor.columns.size for factor in factors)])
        self.size = size = int(self._offsets[-1])
        slots = [
            (start + j + width * np.arange(group_count + 1), groups)
            for start, (group_count, width), groups in zip(
                self._offsets, self._shapes, cell_groups_by_factor, strict=False
            )
            for j in range(width)
        ]
        self.cell_effects = np.array(
            [np.append(effects[:-1], size)[groups] for effects, groups in slots]
        )
        """For each slot, the effect that each cell reads."""
        self.slots = np.empty(size, np.uint32)
        for slot, (effects, _) in enumerate(slots):
            self.slots[effects[:-1]] = slot

        self.levels = [
            self._create_level(k, cell_groups_by_factor, nest=True) for k in range(len(factors))
        ]
        if not self._is_nesting_transitive(self._find_nested_pairs()):
            self.levels = [
                self._create_level(k, cell_groups_by_factor, nest=False)
                for k in range(len(factors))
            ]
        nested_keys = self._find_nested_pairs()
        cell_keys = np.array(
            [self._encode_pairs(*pair) for pair in combinations(self.cell_effects, 2)], np.int64
        )
        keys = np.concatenate([nested_keys, np.setdiff1d(cell_keys[cell_keys >= 0], nested_keys)])
        self.crossed = len(keys) > len(nested_keys)
        order = np.append(np.argsort(keys), len(keys))
        self.cell_pairs = order[
            np.where(cell_keys < 0, -1, np.searchsorted(keys[order[:-1]], cell_keys))
        ]
        """For each two slots, the pair that each cell reads."""
        columns = np.concatenate([factor.columns for factor in factors], axis=None)
        row_starts = np.searchsorted(nested_keys // size, np.arange(size + 1))
        arrays = columns, keys // size, keys % size, row_starts
        self.pattern = SparsityPattern(*(array.astype(np.uint32) for array in arrays))
        self.cell_effects, self.cell_pairs = (
            array.astype(np.uint32).ravel() for array in (self.cell_effects, self.cell_pairs)
        )

    @property
    def fit_size(self) -> int:
        """The length of a fit: the means, the log scales and the Cholesky factor's pairs."""
        return 2 * self.size + int(self.pattern.row_starts[-1])

    @property
    def group_offsets(self) -> np.ndarray:
        """The first group of each factor in one numbering of all groups, then their count."""
        return np.cumsum([0, *(level.group_count for level in self.levels)])

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [factor.columns.shape for factor in self.factors]

    def _encode_pairs(self, pair_rows: np.ndarray, pair_columns: np.ndarray) -> np.ndarray:
        return np.where(
            np.maximum(pair_rows, pair_columns) < self.size,
            pair_rows * self.size + pair_columns,
            -1,
        )

    def _create_level(
        self, index: int, cell_groups_by_factor: np.ndarray, nest: bool
    ) -> FactorLevel:
        (group_count, width), offsets = self._shapes[index], self._offsets
        cell_groups = cell_groups_by_factor[index].copy()
        effect_groups = np.full(self.size, group_count)
        effect_groups[offsets[index] : offsets[index + 1]] = np.arange(group_count).repeat(width)
        for finer in reversed(range(index if nest else 0)):
            finer_count, finer_width = self._shapes[finer]
            in_both = (cell_groups < group_count) & (cell_groups_by_factor[finer] < finer_count)
            parents = np.full(finer_count + 1, group_count)
            parents[cell_groups_by_factor[finer][in_both]] = cell_groups[in_both]
            if (parents[cell_groups_by_factor[finer][in_both]] == cell_groups[in_both]).all():
                cell_groups = np.minimum(cell_groups, parents[cell_groups_by_factor[finer]])
                effect_groups[offsets[finer] : offsets[finer + 1]] = parents[:-1].repeat(
                    finer_width
                )
        indices = cell_groups.astype(np.uint32), effect_groups.astype(np.uint32)
        return FactorLevel(int(offsets[index]), group_count, width, *indices)

    def _find_nested_pairs(self) -> np.ndarray:
        """Return the sorted keys of the pairs whose first effect moves with the second."""
        keys, effects = [], np.arange(self.size)
        for start, group_count, width, _, effect_groups in self.levels:
            for j in range(width):
                pair_columns = start + j + width * effect_groups.astype(int)
                keys.append(
                    self._encode_pairs(effects, pair_columns)[
                        (effect_groups < group_count) & (effects < pair_columns)
                    ]
                )
        return np.sort(np.concatenate(keys))

    def _is_nesting_transitive(self, nested_keys: np.ndarray) -> bool:
        """Return whether both effects of every nested pair are in one group of each level."""
        pair_rows, pair_columns = np.divmod(nested_keys, self.size)
        return all(
            (
                (groups[pair_columns] == group_count) | (groups[pair_columns] == groups[pair_rows])
            ).all()
            for _, group_count, _, _, groups in self.levels
        )


def _find_cells(factors: Sequence[Factor]) -> tuple[np.ndarray, np.ndarray]:
    """Return the cell of each term, and for each factor the group of each cell."""
    cells = first = np.zeros(len(factors[0].term_groups), np.int64)
    for factor in factors:
        keys = cells * (len(factor.columns) + 1) + factor.term_groups
        _, first, cells = np.unique(keys, return_index=True, return_inverse=True)
    return cells, np.array([factor.term_groups[first] for factor in factors])
