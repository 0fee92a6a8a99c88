"""Dates as labels: their order of day and month, and equal dates in different spellings."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from itertools import product

UNAMBIGUOUS_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y"]
ORDERED_FORMATS = {
    "day first": ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%y"],
    "month first": ["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"],
}
TIME_FORMATS = ["", " %H:%M:%S", " %H:%M", "T%H:%M:%S"]


def parse_dates(labels: Iterable[str]) -> dict[str, dict[str, datetime]]:
    """Return each label's date, for each order of day and month in which all `labels` parse."""
    labels, dates_by_order = list(labels), {}
    for order, ordered_formats in ORDERED_FORMATS.items():
        formats = list(map("".join, product(UNAMBIGUOUS_FORMATS + ordered_formats, TIME_FORMATS)))
        dates = {}
        for label in labels:
            if (date := _parse_date(label, formats)) is None:
                break
            dates[label] = date
        else:
            dates_by_order[order] = dates
    return dates_by_order if labels else {}


def match_dates(name: str, labels: list[str], fitted_labels: list[str]) -> dict[str, str]:
    """Map `labels` to the first of `fitted_labels` with the same date, if both hold dates.

    Both are parsed in one order of day and month. `name` is the column's, for messages.
    """
    fitted = parse_dates(fitted_labels)
    new = parse_dates(label for label in labels if parse_dates([label])) if fitted else {}
    if not new:
        return {}
    matches = []
    for order in fitted.keys() & new.keys():
        spellings = {date: label for label, date in reversed(fitted[order].items())}
        matches.append({label: spellings.get(date, label) for label, date in new[order].items()})
    if not matches:
        raise ValueError(
            f"Column {name!r} has dates with the {next(iter(new))}, but the fitted table has the "
            f"{next(iter(fitted))}. Write both as YYYY-MM-DD."
        )
    for label, match in matches[0].items():
        if match != matches[-1][label]:
            raise ValueError(
                f"The date format of column {name!r} is ambiguous: which date {label!r} equals "
                "depends on whether the day or the month is first. Write dates as YYYY-MM-DD."
            )
    return matches[0]


def _parse_date(label: str, formats: list[str]) -> datetime | None:
    """Parse `label`, and move the matching format to the front of `formats` for the next call."""
    for index, date_format in enumerate(formats):
        with suppress(ValueError):
            date = datetime.strptime(label, date_format)
            formats.insert(0, formats.pop(index))
            return date
    return None
