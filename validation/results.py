"""How every result prints, in a terminal and in a notebook."""

from html import escape
from typing import Literal

import pandas as pd

Verdict = Literal["pass", "fail", "inconclusive"]


class Result:
    """Base of the results: a headline in words, then an optional table.

    Subclasses are declared ``@dataclass(frozen=True, repr=False, eq=False)``.
    """

    def headline(self) -> str:
        """Return the finding, in plain text."""
        raise NotImplementedError

    def details(self) -> pd.DataFrame | None:
        """Return the table that backs the headline, if there is one."""
        return None

    def get_sections(self) -> dict[str, pd.DataFrame]:
        """Return any further tables to print, by title."""
        return {}

    def __repr__(self) -> str:
        parts = [self.headline()]
        if (table := self.details()) is not None:
            parts.append(table.to_string(float_format=_format_number, max_rows=60))
        for title, section in self.get_sections().items():
            parts += [f"\n{title}", section.to_string(float_format=_format_number, max_rows=60)]
        return "\n".join(parts)

    def _repr_html_(self) -> str:
        return "".join(
            f'<p style="white-space: pre-wrap">{escape(title)}</p>'
            + ("" if table is None else table.to_html(float_format=_format_number, max_rows=60))
            for title, table in [(self.headline(), self.details()), *self.get_sections().items()]
        )


def _format_number(value: float) -> str:
    return f"{value:.6g}" if abs(value) < 1000 else f"{value:.3f}".rstrip("0").rstrip(".")
