"""A table's column, as the text of its cells."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .files import normalize_text

SEARCH_ROWS = 10_000


@dataclass(frozen=True)
class Column:
    """A column's cells as text.

    Attributes
    ----------
    rows
        The number of each cell's row in the file.
    joined
        All cells concatenated, which is searched far faster than `cells`.
    is_typed
        Marks the cells that a workbook stores as numbers. Their text has a decimal point, whatever
        the table's decimal mark is.
    """

    name: str
    cells: np.ndarray
    rows: np.ndarray
    joined: str
    is_typed: np.ndarray

    def find_text(self, text: str) -> Iterator[int]:
        """Lazily yield the indices of the text cells that contain `text`."""
        for start in range(0, len(self.cells), SEARCH_ROWS) if text in self.joined else ():
            block = slice(start, start + SEARCH_ROWS)
            matches = (np.strings.find(self.cells[block], text) >= 0) & ~self.is_typed[block]
            yield from (start + np.flatnonzero(matches)).tolist()

    def describe_cell(self, index: int | np.integer) -> str:
        """Return a cell's value, row and column, for a message."""
        value = normalize_text(self.cells[index])
        return f"{value!r} in row {self.rows[index]}, column {self.name!r}"

    def localize_numbers(self, mark: str) -> Column:
        """Return the column with the decimal `mark` in its typed numbers."""
        if mark == "." or not self.is_typed.any():
            return self
        cells = np.where(self.is_typed, np.strings.replace(self.cells, ".", mark), self.cells)
        return replace(self, cells=cells, joined="".join(cells))
