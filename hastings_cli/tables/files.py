"""From a CSV, TSV or spreadsheet file to a header and rows of text."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import chardet
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from .workbooks import Sheet

SPREADSHEETS = {".xlsx", ".xlsm", ".xls", ".ods"}
# What spreadsheets save. A table has too few words to tell rarer encodings from these.
UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp932", "gb18030", "cp949"]
SEPARATORS = ",;\t|"
HEADER_WITHIN = 100

Row = tuple[int, list[str]]
"""A row's number, as an editor or a spreadsheet shows it, and its cells."""


@dataclass(frozen=True)
class Dialect:
    """What the user says about a file. Whatever is None is found from the file."""

    decimal: str | None = None
    sheet: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Grid:
    """A table's column names and its rows that are not empty; for text, how it was parsed."""

    header: list[str]
    rows: Iterator[Row]
    separator: str | None = None
    encoding: str | None = None


def open_grid(
    path: Path, names: Collection[str], dialect: Dialect, fitted: Grid | None = None
) -> Grid:
    """Open the table. Its header is the row that holds most of the column `names`.

    The separator and code page of the `fitted` table apply where this one does not determine them.
    """
    if path.suffix.lower() in SPREADSHEETS:
        try:
            return _open_spreadsheet(path, names, dialect.sheet)
        except CalamineError as error:
            raise ValueError(f"Cannot read {path} as a spreadsheet: {error}") from error
    text, encoding = _decode_file(path, dialect.encoding, fitted.encoding if fitted else None)
    separators = ((fitted and fitted.separator) or "") + SEPARATORS
    return Grid(*_open_text(text, names, separators), encoding)


def normalize_text(text: str) -> str:
    """Drop stray spaces, and write each accented letter in one way."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", "").split()))


def normalize_name(name: str) -> str:
    """Return what two spellings of one column name have in common."""
    return unicodedata.normalize("NFKC", normalize_text(name)).casefold()


def _decode_file(path: Path, given: str | None, fitted: str | None) -> tuple[str, str]:
    data = path.read_bytes()
    encoding = (
        given
        or chardet.detect(
            data,
            max_bytes=len(data) + 1,
            include_encodings=UNICODE + CODE_PAGES,
            compat_names=False,
        )["encoding"]
    )
    if encoding is None:
        raise ValueError(f"{path} is not text. Save it as CSV or xlsx, or set its --encoding.")
    if not given and encoding not in UNICODE:
        encoding = fitted if fitted in CODE_PAGES else encoding
        warnings.warn(
            f"{path} is not UTF-8, and was read as {encoding}, which is a guess. If names or "
            "labels look wrong, set --encoding.",
            stacklevel=2,
        )
    try:
        return data.decode(encoding), encoding
    except (LookupError, UnicodeError) as error:
        raise ValueError(
            f"Cannot read {path} as {encoding} ({error}). Set its --encoding, such as utf-8, "
            "cp1252 or cp1250."
        ) from error


def _open_text(
    text: str, names: Collection[str], separators: str
) -> tuple[list[str], Iterator[Row], str]:
    # Strict parsing finds a quote that is never closed, but it allows no space after a quote.
    data = re.sub(rb'" +(?=[,;\t|\r\n]|\Z)', b'"', text.encode())
    lines = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline="")
    top = list(islice(lines, HEADER_WITHIN))
    headers = {
        mark: _find_header(_split_rows(top, mark, strict=False), names) for mark in separators
    }
    separator = max(headers, key=lambda mark: _score_header(headers[mark][1], names))
    last, header = headers[separator]
    lines.seek(0)
    rows = _split_rows(islice(lines, last, None), separator, strict=True, skipped=last)
    return [normalize_text(name) for name in header], rows, separator


def _split_rows(
    lines: Iterable[str], separator: str, strict: bool, skipped: int = 0
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    number = skipped
    try:
        for cells in reader:
            number = skipped + reader.line_num
            if cells and (cells[0].strip() or any(map(str.strip, cells))):
                yield number, cells
    except csv.Error as error:
        raise ValueError(f"Row {number + 1}: a quotation mark is unmatched ({error}).") from error


def _open_spreadsheet(path: Path, names: Collection[str], sheet: str | None) -> Grid:
    with CalamineWorkbook.from_path(path) as book:
        if sheet is not None and sheet not in book.sheet_names:
            raise ValueError(f"There is no sheet {sheet!r}. The sheets are {book.sheet_names}.")
        visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        titles = (visible or book.sheet_names) if sheet is None else [sheet]
        has_others = sheet is None and len(book.sheet_names) > 1
        sheets = {title: Sheet.from_workbook(book, title) for title in titles}
    headers = {
        title: _find_header(islice(sheets[title].iterate_rows(), HEADER_WITHIN), names)
        for title in titles
    }
    chosen = max(titles, key=lambda title: _score_header(headers[title][1], names)[0])
    if has_others:
        warnings.warn(f"Read the sheet {chosen!r}; --sheet chooses another.", stacklevel=2)
    number, header = headers[chosen]
    last = sheets[chosen].find_merged_end(number)
    rows = (row for row in sheets[chosen].iterate_rows(last) if row[0] > last)
    return Grid([normalize_text(name) for name in header], rows)


def _find_header(rows: Iterable[Row], names: Collection[str]) -> Row:
    return max(rows, key=lambda row: _score_header(row[1], names), default=(0, []))


def _score_header(cells: list[str], names: Collection[str]) -> tuple[int, int]:
    """Count the `names` in a row and then, to beat a title, its different words."""
    keys = set(map(normalize_name, cells))
    return len(keys & set(map(normalize_name, names))), sum(key[:1].isalpha() for key in keys)
