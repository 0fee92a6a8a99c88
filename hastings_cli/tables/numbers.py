"""Numbers written with decimal points or commas, and thousands marks."""

import re
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from .columns import Column
from .files import normalize_text

OTHER_MARK = {".": ",", ",": "."}
MARK_NAMES = {".": "point", ",": "comma"}
SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}"
# Per decimal mark. Thousands marks count only where they stand between groups of three digits.
NUMBER = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}{SPACERS}]\d{{3}})+|\d*)([{mark}]\d*)?"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in OTHER_MARK.items()
}


def detect_decimal_mark(columns: list[Column], separator: str | None) -> str | None:
    """Return the table's decimal mark, or None if no number in a text cell has a mark.

    A cell such as 12,5 determines it; 1,250 could have decimals or thousands.
    """
    proofs = _find_proofs(columns)
    # 1.250.000 has no decimals, but rules out the decimal point.
    has_comma = proofs[","] or (not proofs["."] and any(_has_thousands(c, ",") for c in columns))
    mark = "," if has_comma else "."
    ambiguous = _find_marked(columns, OTHER_MARK[mark], ambiguous=True)
    if ambiguous and any(_has_thousands(column, mark) for column in columns):
        ambiguous = None
    # Semicolons separate the fields where a point marks thousands.
    if separator == ";" and not has_comma and not proofs["."]:
        ambiguous = ambiguous or _find_marked(columns, ".", ambiguous=True)
    for column in columns:
        ambiguous = ambiguous or _find_thousands_beside_hundreds(column, mark, bool(proofs[mark]))
    if ambiguous:
        raise _make_ambiguity_error(ambiguous)
    has_marks = proofs[mark] or any(_find_marked(columns, m, ambiguous=True) for m in OTHER_MARK)
    return mark if has_marks or any(_has_thousands(column, mark) for column in columns) else None


def inherit_decimal_mark(
    columns: list[Column], separator: str | None, fitted_mark: str | None, large: Collection[str]
) -> str | None:
    """Return the decimal mark of a table to predict for.

    It is `fitted_mark`, unless the table contradicts that and has no number that reads both ways.
    With no `fitted_mark`, 1.500 is ambiguous in the `large` columns, whose fitted values reach 100.
    """
    proofs = _find_proofs(columns)
    if fitted_mark is None:
        candidates = [column for column in columns if column.name in large]
        if not any(proofs.values()) and (cell := _find_marked(candidates, ".", ambiguous=True)):
            raise _make_ambiguity_error(cell)
        return detect_decimal_mark(columns, separator)
    other = OTHER_MARK[fitted_mark]
    if not proofs[other]:
        return fitted_mark
    for mark in OTHER_MARK:
        if cell := _find_marked(columns, mark, ambiguous=True):
            raise ValueError(
                f"The number format is ambiguous: {cell} could have decimals or thousands, since "
                f"the fitted table has a decimal {MARK_NAMES[fitted_mark]}, but {proofs[other]} "
                f"has a decimal {MARK_NAMES[other]}. Write both tables in one format."
            )
    return other


def parse_number(cell: str, mark: str) -> float:
    """Return the value of a cell with the decimal `mark`, or NaN if it is not a number."""
    cell = _normalize_number(cell)
    if not NUMBER[mark].fullmatch(cell):
        return np.nan
    return float(re.sub(f"[{OTHER_MARK[mark]}{SPACERS}]", "", cell).replace(mark, "."))


def parse_plain_numbers(column: Column, mark: str) -> np.ndarray | None:
    """Convert a column of plain numbers and blanks with NumPy; return None for any other."""
    # Python would read 1_0 as 10.
    if "_" in column.joined or OTHER_MARK[mark] in column.joined:
        return None
    cells = column.cells
    with suppress(ValueError):
        plain = cells if mark == "." else np.strings.replace(cells, mark, ".")
        blank = (cells == "") | (cells == "NA")
        numbers = (np.where(blank, "nan", plain) if blank.any() else plain).astype(float)
        return None if np.isinf(numbers).any() else numbers
    return None


def _make_ambiguity_error(cell: str) -> ValueError:
    return ValueError(
        f"The number format is ambiguous: {cell} could have decimals or thousands. "
        "Set the decimal mark with --decimal . or --decimal ,"
    )


def _find_proofs(columns: list[Column]) -> dict[str, str | None]:
    """Describe, for each decimal mark, a cell that parses with that mark alone."""
    proofs = {mark: _find_marked(columns, mark, ambiguous=False) for mark in OTHER_MARK}
    if all(proofs.values()):
        raise ValueError(
            f"The number format is ambiguous: {proofs['.']} has a decimal point, but "
            f"{proofs[',']} has a decimal comma. Write them in one way."
        )
    return proofs


def _find_thousands_beside_hundreds(column: Column, mark: str, proven: bool) -> str | None:
    """Describe the 1.026 of a column such as 986 and 1.026, which may hold integers.

    Where another column has `proven` the mark, only an integer of three digits counts.
    """
    if _find_marked([column], mark, ambiguous=False):
        return None
    cell = _find_marked([column], mark, ambiguous=True)
    integer = re.compile(r"[-+]?[1-9]\d{2}" if proven else r"[-+]?[1-9]\d{0,2}")
    has_integer = cell and any(map(integer.fullmatch, map(_normalize_number, column.cells)))
    return cell if has_integer else None


def _find_marked(columns: list[Column], mark: str, ambiguous: bool) -> str | None:
    """Describe the first number with the decimal `mark` whose ambiguity equals `ambiguous`."""
    for column in columns:
        for index in column.find_text(mark):
            cell = _normalize_number(column.cells[index])
            either = bool(NUMBER[OTHER_MARK[mark]].fullmatch(cell))
            if either == ambiguous and NUMBER[mark].fullmatch(cell):
                return column.describe_cell(index)
    return None


def _has_thousands(column: Column, mark: str) -> bool:
    """Return whether a number has a thousands mark and a second mark after it."""
    pattern = re.compile(rf"\d[{OTHER_MARK[mark]}]\d{{3}}[.,]\d")
    cells = (column.cells[index] for index in column.find_text(OTHER_MARK[mark]))
    return any(pattern.search(cell) and np.isfinite(parse_number(cell, mark)) for cell in cells)


def _normalize_number(cell: str) -> str:
    return normalize_text(cell).replace("\N{MINUS SIGN}", "-")
