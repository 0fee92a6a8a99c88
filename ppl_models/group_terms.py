"""The group terms of a formula, evaluated on a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ppl_models.encoding import Matrix, encode
from ppl_models.notation import GROUP_SPELLING, GroupNotation

# The correlations grow with the square of this, and few tables can tell even these 45 apart.
MAX_CORRELATED = 10


@dataclass(frozen=True, eq=False)
class GroupTerm:
    """One term such as ``(1 + x | site)``.

    Attributes
    ----------
    columns
        The table's columns whose combinations are the groups.
    levels, index
        Each group's labels in those columns, and each row's group.
    effects
        What varies by group: a column of ones for the intercept, and the slopes' predictors.
    correlated
        False for a term written with ``||``.
    """

    columns: tuple[str, ...]
    levels: list[tuple[str, ...]]
    index: np.ndarray
    effects: Matrix
    correlated: bool

    @property
    def grouping(self) -> str:
        """The name of the grouping, such as ``site`` or ``school:class``."""
        return _escape_slashes(":".join(self.columns))

    @property
    def names(self) -> list[str]:
        """The names of the effects, such as ``1|site`` and ``x|site``."""
        short = [
            "1" if name == "Intercept" else _escape_slashes(name) for name in self.effects.names
        ]
        return [f"{name}|{self.grouping}" for name in short]

    def get_group_index(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the group of each new row, or -1 for a group that was not fitted."""
        levels, index = _factorize_groups(frame, self.columns)
        known = {level: number for number, level in enumerate(self.levels)}
        return np.array([known.get(level, -1) for level in levels])[index]

    def find_similar_level(self, frame: pd.DataFrame) -> tuple[str, str] | None:
        """Return a new group and a fitted one that differ only in leading zeros, if any do."""

        def strip_zeros(level: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(label.lstrip("0") for label in level)

        fitted = {strip_zeros(level): level for level in self.levels}
        for level in sorted(set(_factorize_groups(frame, self.columns)[0]).difference(self.levels)):
            if match := fitted.get(strip_zeros(level)):
                return ":".join(level), ":".join(match)
        return None


def build_group_terms(
    notations: list[GroupNotation], frame: pd.DataFrame, repeats: np.ndarray
) -> list[GroupTerm]:
    """Evaluate the terms, and refuse those that cannot have been meant."""
    terms: list[GroupTerm] = []
    for notation in notations:
        effects = encode(notation.effects, frame, repeats)
        groups = _factorize_groups(frame, notation.columns)
        term = GroupTerm(notation.columns, *groups, effects, notation.correlated)
        name = term.grouping
        if len(term.levels) < 2:
            raise ValueError(f"{name} has only one group in the rows used: leave its term out.")
        if term.correlated and len(term.names) > MAX_CORRELATED:
            raise ValueError(
                f"{len(term.names)} correlated effects would vary by {name}, and the limit is "
                f"{MAX_CORRELATED}. The groups go after the bar. {GROUP_SPELLING}"
            )
        measured = frame[list(term.columns)].select_dtypes(float)
        if (measured % 1 != 0).any(axis=None) and len(term.levels) > len(frame) / 2:
            raise ValueError(
                f"{name} holds measurements, not the names of groups. The groups go after the "
                f"bar. {GROUP_SPELLING}"
            )
        for other in terms:
            shared = set(other.effects.names) & set(effects.names)
            if shared and set(other.columns) == set(term.columns):
                raise ValueError(
                    f"{min(shared)} varies by {name} in two terms. Write (1 + x | {name}), or "
                    f"(1 | {name}) + (0 + x | {name}) for effects that are not correlated."
                )
        terms.append(term)
    return terms


def _factorize_groups(
    frame: pd.DataFrame, columns: tuple[str, ...]
) -> tuple[list[tuple[str, ...]], np.ndarray]:
    index = frame.groupby([frame[name] for name in columns], observed=True).ngroup().to_numpy()
    firsts = frame[list(columns)].iloc[np.unique(index, return_index=True)[1]]
    return [tuple(map(format_label, row)) for row in firsts.itertuples(index=False)], index


def format_label(value: object) -> str:
    """Name a group alike whether its column holds 3, 3.0 or "3"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _escape_slashes(name: str) -> str:
    """Avoid the slash, which neither PyMC nor netCDF allows in a variable's name."""
    return name.replace("/", "\N{DIVISION SLASH}")
