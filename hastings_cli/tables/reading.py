"""Read the columns that formulas use, and keep the rows that are complete in all of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd

from ppl_models import Design
from ppl_models.notation import Use, merge_uses, parse

from .cells import Values, convert_column, convert_new_column
from .columns import Column
from .files import Dialect, Grid, normalize_name, open_grid
from .numbers import detect_decimal_mark, inherit_decimal_mark
from .totals import reject_totals
from .workbooks import TypedNumber

# Few enough for their cells to stay in the processor's cache.
BLOCK_ROWS = 500


@dataclass(frozen=True)
class Table:
    """The complete rows, indexed by their number in the file, and what was left out.

    `grid` and `decimal_mark` record the file's format, which a table to predict for inherits.
    """

    frame: pd.DataFrame
    rows_dropped: int
    missing: dict[str, int]
    grid: Grid
    decimal_mark: str | None


def read_table(
    path: Path, formulas: Sequence[str], dialect: Dialect, weights: str | None = None
) -> Table:
    """Read a CSV, TSV or spreadsheet file. The columns are named as the formulas spell them.

    Raises
    ------
    ValueError
        If the table is empty, lacks a column, or has a cell that cannot be read with certainty.
    """

    def get_uses(header: Sequence[str]) -> dict[str, Use]:
        found = [use for formula in formulas for use in parse(formula, header).iterate_uses()]
        return merge_uses([*found, *([(weights, Use(computed=True))] if weights else [])])

    named = {normalize_name(name): name for name in get_uses([])}
    if not named:
        raise ValueError("The formula names no column. Write it like 'y ~ x + z'.")
    grid = open_grid(path, named, dialect)
    header = [named.get(normalize_name(name), name) for name in grid.header if name]
    uses = get_uses([name for name in header if name != weights])
    first, columns = _collect_columns(path, grid, uses)
    mark, label_mark = _choose_marks(
        columns,
        uses,
        lambda subset: dialect.decimal or detect_decimal_mark(subset, grid.separator),
    )
    values = {}
    for column in columns:
        use = uses[column.name]
        column_mark = label_mark if use.only_labels else mark or "."
        values[column.name] = convert_column(column, column_mark, use)
    frame = _make_frame(values, first)
    reject_totals(frame, [first, *columns], [name for name in uses if not uses[name].only_labels])
    missing = {str(name): int(count) for name, count in frame.isna().sum().items() if count}
    complete = frame.dropna()
    if complete.empty:
        raise ValueError(f"No row is complete. Empty cells by column: {missing}.")
    complete = _cast_integer_codes(complete, uses)
    return Table(complete, len(frame) - len(complete), missing, grid, mark)


def read_new_rows(path: Path, design: Design, dialect: Dialect, fitted: Table) -> pd.DataFrame:
    """Read every row of a table to predict for, in the formats and types of the `fitted` table."""
    uses = merge_uses(design.notation.iterate_uses(outcome=False))
    grid = open_grid(path, uses, replace(dialect, sheet=None), fitted.grid)
    first, columns = _collect_columns(path, grid, uses)
    numeric = fitted.frame.select_dtypes("number")
    large = [name for name in numeric if numeric[name].abs().max() >= 100]
    mark = dialect.decimal or inherit_decimal_mark(
        [c for c in columns if c.name in numeric and not uses[c.name].is_id],
        grid.separator,
        fitted.decimal_mark,
        large,
    )
    values = {
        column.name: convert_new_column(column, mark, uses[column.name], fitted.frame[column.name])
        for column in columns
    }
    return _cast_integer_codes(_make_frame(values, first), uses)


def _choose_marks(
    columns: list[Column], uses: Mapping[str, Use], detect: Callable[[list[Column]], str | None]
) -> tuple[str | None, str | None]:
    """Return the decimal mark, and that of its categories (None to keep them as text)."""
    columns = [column for column in columns if not uses[column.name].is_id]
    try:
        mark = detect(columns)
    except ValueError:
        # Categories such as 1.100 need not parse as numbers at all.
        return detect([column for column in columns if not uses[column.name].only_labels]), None
    return mark, mark or "."


def _make_frame(values: Mapping[str, Values], first: Column) -> pd.DataFrame:
    return pd.DataFrame(values, pd.Index(first.rows, name="row"))


def _cast_integer_codes(frame: pd.DataFrame, uses: Mapping[str, Use]) -> pd.DataFrame:
    """Let integers name their categories as 2, not 2.0."""
    numeric = frame[[name for name in uses if uses[name].categorical]].select_dtypes(float)
    whole = numeric.columns[((numeric % 1 == 0) & (numeric.abs() < 2**53)).all()]
    return frame.astype(dict.fromkeys(whole, int))


def _find_column(name: str, header: list[str]) -> int:
    keys = [normalize_name(cell) for cell in header]
    found = [i for i, cell in enumerate(header) if cell == name]
    found = found or [i for i, key in enumerate(keys) if key == normalize_name(name)]
    if len(found) > 1:
        raise ValueError(f"The table has {len(found)} columns called {name!r}. Rename one.")
    if found:
        return found[0]
    near = [repr(header[keys.index(key)]) for key in get_close_matches(normalize_name(name), keys)]
    # Inside a function, as in C(a.b), a formula reads a dot as Python does.
    near = [f"`{cell}`, in backticks" for cell in header if cell.startswith(f"{name}.")] or near
    hint = f"Did you mean {' or '.join(near)}?" if near else f"The columns are {header[:40]}."
    raise ValueError(f"There is no column {name!r}. {hint}")


def _collect_columns(
    path: Path, grid: Grid, names: Mapping[str, Use]
) -> tuple[Column, list[Column]]:
    """Return the table's first column, where a row of totals has its label, and the chosen ones.

    The cells are NumPy's strings, which take a quarter of the memory of Python's.
    """
    if not grid.header:
        raise ValueError(f"The table {path} is empty.")
    first = next(i for i, name in enumerate(grid.header) if name)
    positions = [first, *(_find_column(name, grid.header) for name in names)]
    numbers: list[int] = []
    arrays: dict[int, list[np.ndarray]] = {position: [] for position in positions}
    texts: dict[int, list[str]] = {position: [] for position in positions}
    typed: dict[int, list[bool]] = {position: [] for position in positions}
    for block in batched(_iterate_checked_rows(grid, numbers), BLOCK_ROWS, strict=False):
        for position in arrays:
            cells = [row[position] for row in block]
            arrays[position].append(np.fromiter(cells, np.dtypes.StringDType(), len(cells)))
            texts[position].append("".join(cells))
            if grid.separator is None:
                typed[position] += [isinstance(cell, TypedNumber) for cell in cells]
    if not numbers:
        raise ValueError(f"The table {path} is empty: it has a header but no rows.")
    rows = np.array(numbers)
    contents = {
        position: (
            np.concatenate(arrays[position]),
            rows,
            "".join(texts[position]),
            np.array(typed[position]) if typed[position] else np.zeros(len(rows), bool),
        )
        for position in arrays
    }
    labels, *columns = (
        Column(name, *contents[position])
        for name, position in zip([grid.header[first], *names], positions, strict=True)
    )
    return labels, columns


def _iterate_checked_rows(grid: Grid, numbers: list[int]) -> Iterator[list[str]]:
    """Yield each row's cells, and add its number to ``numbers``."""
    width = len(grid.header)
    named = max(i for i, name in enumerate(grid.header, 1) if name)
    for number, cells in grid.rows:
        # With a field too few or too many, the others may stand under the wrong names.
        if len(cells) != width and (len(cells) < named or any(map(str.strip, cells[width:]))):
            raise ValueError(
                f"Row {number} has {len(cells)} fields but the header has {named}. Look for a "
                "note among the rows, or for a separator that is missing or needs quotes."
            )
        numbers.append(number)
        yield cells
