"""Printing. Names from users' data stay text: no markup, no escape sequences."""

import json
import math
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

VERDICT_STYLES = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def print_text(text: object = "", style: str = "", *, stderr: bool = False) -> None:
    """Print a paragraph, leaving the terminal to wrap it."""
    Console(stderr=stderr).print(_escape_text(text, style), soft_wrap=True)


def print_table(frame: pd.DataFrame, digits: int = 4) -> None:
    """Print a frame with its index. A narrow terminal wraps it, and never cuts a number short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(_escape_text(frame.index.name or ""))
    for name in frame.columns:
        table.add_column(_escape_text(name), justify="right")
    for row in frame.itertuples():
        table.add_row(
            *(
                _escape_text(_format_cell(cell, digits), VERDICT_STYLES.get(cell, ""))
                for cell in row
            )
        )
    Console(width=10_000).print("", table, "")


def print_json(document: dict[str, Any]) -> None:
    """Print strict JSON, in which a number that is not finite is null."""
    strict = json.loads(json.dumps(document), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=2))


def _format_cell(cell: object, digits: int) -> str:
    if not isinstance(cell, float):
        return f"{cell:,}" if type(cell) is int else str(cell)
    if 10 ** (digits - 2) <= abs(cell) < 1e7:
        return f"{cell:.2f}"
    return "" if math.isnan(cell) else f"{cell:#.{digits}g}"


def _escape_text(text: object, style: str = "") -> Text:
    visible = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))
    return Text("".join(visible), style)
