"""Writing a table's numbers, with one precision for each column."""

import numpy as np
import pandas as pd

FORMATS = {"ess": ",.0f", "r_hat": ".3f", "z": ".2f", "lag": ",.0f"}
# A number that would need more characters than this gets a precision of its own.
MAX_WIDTH = 14


def format_columns(
    table: pd.DataFrame, spread: pd.Series | None = None, digits: int = 2
) -> pd.DataFrame:
    """Write each column to the decimals that show `digits` digits of the smallest `spread`.

    By default a row's spread is its ``sd``. A table without one, and a column of errors, show one
    digit more of their smallest number. A missing number is an empty string.
    """
    spread = table.get("sd") if spread is None else spread
    if not (isinstance(spread, pd.Series) and spread.dtype.kind == "f"):
        spread = None
    columns = [_format_column(str(name), values, spread, digits) for name, values in table.items()]
    return pd.DataFrame(dict(enumerate(columns)), table.index).set_axis(table.columns, axis=1)


def _format_column(
    name: str, values: pd.Series, spread: pd.Series | None, digits: int
) -> list[str]:
    if values.dtype.kind != "f":
        return ["" if pd.isna(v) else f"{v:,}" if type(v) is int else str(v) for v in values]
    words = {name, *name.split("_")}
    style = next((style for word, style in FORMATS.items() if word in words), None)
    if style is None:
        sizes = np.abs(np.asarray(values if spread is None or "mcse" in words else spread))
        digits += spread is None and "mcse" not in words
        # A spread that small is the rounding error of a constant.
        sizes = sizes[np.isfinite(sizes) & (sizes > 1e-13 * np.abs(values.to_numpy()))]
        decimals = digits - 1 - int(np.floor(np.log10(sizes.min()))) if len(sizes) else digits
        style = f"z.{max(0, decimals)}f"
    spreads = np.full(len(values), np.nan) if spread is None else spread
    return [
        _format_number(value, style, row_spread)
        for value, row_spread in zip(values, spreads, strict=True)
    ]


def _format_number(value: float, style: str, spread: float) -> str:
    if np.isnan(value):
        return ""
    text = format(value, style)
    # A number that its own spread distinguishes from 0 is never written as 0.
    vanishes = value and not text.strip("0.") and not spread > abs(value)
    if len(text) <= MAX_WIDTH and not (vanishes and style.startswith("z")):
        return text
    digits = np.log10(abs(value) / spread) + 3 if 0 < spread < abs(value) else 3
    return f"{value:.{int(min(digits, 15))}g}"
