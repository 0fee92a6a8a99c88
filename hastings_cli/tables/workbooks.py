"""The cells of a workbook's sheets as text, and their merged ranges."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

from python_calamine import CalamineWorkbook

ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

type CellRange = tuple[tuple[int, int], tuple[int, int]]
"""The first and last cell of a merged range, as zero-based (row, column) pairs."""


class TypedNumber(str):
    """The text of a cell that is stored as a number, and so has no thousands mark."""


@dataclass(frozen=True)
class Sheet:
    """A sheet's values, from its cell A1 on."""

    values: list[list]
    merged_ranges: list[CellRange]

    @classmethod
    def from_workbook(cls, book: CalamineWorkbook, name: str) -> Sheet:
        """Load the sheet called `name`."""
        path = Path(book.path or "")
        is_ods = path.suffix.lower() == ".ods"
        sheet = book.get_sheet_by_name(name, load_merged_cells=not is_ods)
        ranges = _read_ods_ranges(path, name) if is_ods else sheet.merged_cell_ranges
        return cls(sheet.to_python(skip_empty_area=False), ranges)

    def iterate_rows(self, header_end: int | None = None) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and cells of each row that is not empty.

        A merged value fills the rows of its range. After row `header_end` it fills the columns
        too, unless it is alone in its row, as a subheading is.
        """
        ranges_by_row = defaultdict(list)
        for (top, left), (bottom, right) in self.merged_ranges:
            for index in range(top, min(bottom + 1, len(self.values))):
                ranges_by_row[index].append((top, left, right))
        for index, values in enumerate(self.values):
            cells = list(map(_format_cell, values))
            if not any(map(str.strip, cells)):
                continue
            ranges = [span for span in ranges_by_row.get(index, ()) if span[1] < len(cells)]
            for top, left, _ in ranges:
                cells[left] = _format_cell(self.values[top][left])
            if ranges and header_end and index >= header_end and sum(map(bool, cells)) > 1:
                for _, left, right in ranges:
                    cells[left : right + 1] = [cells[left]] * len(cells[left : right + 1])
            yield index + 1, cells

    def find_merged_end(self, row_number: int) -> int:
        """Return the number of the last row that is merged with row `row_number`."""
        ends = [end[0] + 1 for start, end in self.merged_ranges if start[0] < row_number]
        return max([row_number, *ends])


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    # From 2**53 on a float does not hold every integer, which the exponent shows.
    return TypedNumber(f"{value:.16e}" if abs(value) >= 2**53 else str(value).removesuffix(".0"))


def _read_ods_ranges(path: Path, name: str) -> list[CellRange]:
    """Read an OpenDocument sheet's merged ranges, which calamine does not report."""

    def get_count(element: ElementTree.Element, attribute: str) -> int:
        return int(element.get(f"{ODS_TABLE}number-{attribute}", 1))

    with ZipFile(path) as archive:
        content = archive.read("content.xml")
    if b"-spanned" not in content:
        return []
    tables = ElementTree.fromstring(content).iter(f"{ODS_TABLE}table")
    table = next(table for table in tables if table.get(f"{ODS_TABLE}name") == name)
    ranges, top = [], 0
    for row in table.iter(f"{ODS_TABLE}table-row"):
        left = 0
        for cell in row:
            height, width = get_count(cell, "rows-spanned"), get_count(cell, "columns-spanned")
            if height * width > 1:
                ranges.append(((top, left), (top + height - 1, left + width - 1)))
            left += get_count(cell, "columns-repeated")
        top += get_count(row, "rows-repeated")
    return ranges
