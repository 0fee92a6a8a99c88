"""Rows that sum up other rows, which would be fitted as if they were data."""

import re
import warnings

import numpy as np
import pandas as pd

from .columns import Column

SUMMARY = re.compile(
    r"\W*((grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|razem|mean|average|overall)"
    r"\W*(\(.*\))?",
    re.IGNORECASE,
)
MARGINS = ("otal", "OTAL", "Sum", "All")
"""Parts of the labels that spreadsheets, R and pandas give to sums, anywhere in a table."""
# A total may be followed by a mean or two.
LAST_ROWS = 3


def reject_totals(frame: pd.DataFrame, columns: list[Column], measured: list[str]) -> None:
    """Refuse a complete row whose label or numbers show it to be a total.

    Only the `measured` columns of the frame are added up, since codes have no sum.
    """
    complete, rows = frame.notna().all(axis=1).to_numpy(), np.arange(len(frame))
    numbers = frame[measured].select_dtypes("number").fillna(0)
    numeric = set(numbers)
    numbers = numbers.loc[:, (numbers >= 0).all() & (numbers.max() > 1)]

    def find_summed_columns(chosen: np.ndarray, min_terms: int) -> list[str]:
        """List the columns where the `chosen` rows sum `min_terms` or more other rows."""
        if numbers.empty or not complete[chosen].any():
            return []
        part, rest = numbers[chosen], numbers[~chosen]
        return list(
            numbers.columns[np.isclose(part.sum(), rest.sum()) & ((rest > 0).sum() >= min_terms)]
        )

    for column in columns:
        for index in rows[-LAST_ROWS:][complete[-LAST_ROWS:]]:
            cell = column.cells[index]
            if SUMMARY.fullmatch(cell) and (column.cells == cell).sum() == 1:
                raise _make_total_error(
                    f"{column.describe_cell(index)} marks a summary of other rows"
                )
        if numbers.empty or column.name in numeric:
            continue
        marked = np.isin(rows, [row for word in MARGINS for row in column.find_text(word)])
        # In a balanced table, a category's rows add up to as much as another's, but are as many.
        if find_summed_columns(marked, 2 * int(marked.sum())):
            raise ValueError(
                f"{column.describe_cell(marked.argmax())} marks a sum of other rows. Delete it, or "
                "change its label if it is data."
            )
    for index in (0, len(frame) - 1):
        if summed := find_summed_columns(rows == index, 3):
            finding = f"Row {frame.index[index]} holds the sum of the other rows in {summed}"
            if len(summed) > 1:
                raise _make_total_error(finding)
            # In one column of a small table, that may be chance.
            warnings.warn(f"{finding}. If it is a total, delete it.", stacklevel=2)


def _make_total_error(finding: str) -> ValueError:
    return ValueError(f"{finding}. Delete it, or move it in among the others if it is data.")
