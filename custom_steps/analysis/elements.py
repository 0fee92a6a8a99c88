"""The units of enumeration: discrete scalars, and rows of a multinomial with a known total."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from pytensor.graph import ancestors
from scipy import sparse
from scipy.special import comb

from custom_steps.target import Target, Variable
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import Graph

_ROW_TOTALS: OwnerCache[Graph] = OwnerCache()
_MAX_VALUE_COUNT = 2**40  # Too many to enumerate, and far from overflow.


class Elements(NamedTuple):
    """Columns, grouped into the elements that take their values together."""

    columns: np.ndarray
    edges: np.ndarray
    """Element `i` is `columns[edges[i] : edges[i + 1]]`."""
    value_counts: np.ndarray
    """The number of values of each element, or zero if it is unknown or infinite."""
    bounds: np.ndarray
    """The lowest value of each scalar, and the total of each row."""

    @classmethod
    def from_columns(cls, target: Target, columns: np.ndarray) -> Elements:
        """Group `columns`, for the current data. The scalars come first, in their given order."""
        parts, is_scalar = [], np.zeros(target.size, bool)
        is_scalar[columns] = True
        for variable in target.variables:
            totals = get_row_totals(target, variable) if is_scalar[variable.columns].any() else None
            if totals is None:
                continue
            width = variable.shape[-1]
            rows = np.arange(target.size)[variable.columns].reshape(-1, width)
            is_included = is_scalar[rows].all(axis=1)
            rows, totals = rows[is_included], totals[is_included]
            is_scalar[rows] = False
            counts = np.rint(np.minimum(comb(totals + width - 1, width - 1), _MAX_VALUE_COUNT))
            parts.append((rows.ravel(), np.full(len(rows), width), counts, totals))
        scalars = columns[is_scalar[columns]]
        first = scalars, np.ones_like(scalars), target.period[scalars], target.lower[scalars]
        columns, widths, counts, bounds = map(np.concatenate, zip(first, *parts, strict=True))
        return cls(columns, np.append(0, widths.cumsum()), counts.astype(int), bounds)

    def get_membership(self) -> sparse.csc_array:
        """Return the boolean matrix that maps `columns`, in rows, to elements."""
        size = len(self.columns)
        return sparse.csc_array((np.ones(size, bool), np.arange(size), self.edges))

    def reorder(self, order: np.ndarray) -> Elements:
        """Return the elements with the indices `order`."""
        widths = np.diff(self.edges)[order]
        edges = np.append(0, widths.cumsum())
        indices = np.arange(edges[-1]) + np.repeat(self.edges[order] - edges[:-1], widths)
        return Elements(self.columns[indices], edges, self.value_counts[order], self.bounds[order])

    def get_values(self, value_indices: np.ndarray) -> np.ndarray:
        """Map `value_indices`, with a column for each element, to values of `columns`."""
        widths = np.diff(self.edges)
        values = np.repeat(self.bounds + value_indices, widths, axis=1)
        is_row = widths > 1
        for total, width in set(zip(self.bounds[is_row], widths[is_row], strict=True)):
            rows = np.flatnonzero((self.bounds == total) & (widths == width))
            compositions = _list_compositions(int(total), width)
            values[:, self.edges[rows, None] + np.arange(width)] = compositions[
                value_indices[:, rows]
            ]
        return np.ascontiguousarray(values)


def get_row_totals(target: Target, variable: Variable) -> np.ndarray | None:
    """Return the total of each row of a multinomial, or None unless the data determine it."""
    if not variable.is_multinomial:
        return None

    def build_total() -> Graph | None:
        model = target.model
        (total,) = model.replace_rvs_by_values(variable.op.dist_params(variable.rv.owner)[:1])
        return total if set(model.value_vars).isdisjoint(ancestors([total])) else None

    if (total := _ROW_TOTALS.get_or_build(target, variable, build_total)) is None:
        return None
    (totals,) = target.evaluate([total], target.origin[None])
    return np.broadcast_to(totals[0], variable.shape[:-1]).ravel()


def _list_compositions(total: int, width: int) -> np.ndarray:
    """Return every row of `width` non-negative integers that sum to `total` (stars and bars)."""
    length = total + width - 1
    bars = np.array(list(combinations(range(length), width - 1)))
    return np.diff(bars, prepend=-1, append=length)[::-1] - 1
