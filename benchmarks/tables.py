"""Print a benchmark's results as a Markdown table, ready for the docs."""

import pandas as pd


def print_table(frame: pd.DataFrame) -> None:
    """Print the frame's columns (not its index), numbers to three significant digits."""
    rows = [list(map(str, frame.columns)), ["---"] * frame.shape[1]]
    rows += [[_format_cell(value) for value in row] for row in frame.itertuples(index=False)]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), end="\n\n", flush=True)


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if pd.isna(value):
        return ""
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"
