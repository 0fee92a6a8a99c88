"""From a formula and a table to the data of a regression."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ppl_models.encoding import Matrix, encode, evaluate
from ppl_models.families import LOGISTIC, Family, FamilyName, get_family
from ppl_models.group_terms import GroupTerm, build_group_terms
from ppl_models.notation import Notation, Use, merge_uses, parse, translate_formula_errors
from ppl_models.outcomes import MAX_COUNT, parse_counts, parse_outcome

# Weights of a family without trials are applied by repeating rows.
MAX_REPEATED_ROWS = 5_000_000


class DataWarning(UserWarning):
    """Rows were dropped, or the data leave some coefficients to the prior."""


@dataclass(frozen=True, eq=False)
class Design:
    """The data of a regression.

    Attributes
    ----------
    X, names
        The design matrix, in the predictors' original units, and the name of each of its columns.
    y, trials
        Each row's successes and trials, times its weight. For one outcome a row, 0 or 1 and 1.
        In other families than the logistic, the outcome and 1: weights repeat the rows.
    outcome, success
        The outcome's name, and the value of it that counts as 1.
    dropped
        How many rows were left out for a missing value in a column that the formula uses.
    terms
        For each term, lower orders first: the table's columns that it uses, and its columns of `X`.
    groups
        The group terms.
    frame
        The rows and columns used. Rows without trials are not among them.
    """

    formula: str
    notation: Notation
    frame: pd.DataFrame
    predictors: Matrix
    offsets: Matrix | None
    groups: list[GroupTerm]
    y: np.ndarray
    trials: np.ndarray
    success: str
    dropped: int
    family: Family

    @property
    def X(self) -> np.ndarray:
        return self.predictors.X

    @property
    def names(self) -> list[str]:
        return self.predictors.names

    @property
    def terms(self) -> list[tuple[frozenset[str], list[int]]]:
        return self.predictors.terms

    @property
    def outcome(self) -> str:
        return self.notation.outcome

    @property
    def term_names(self) -> list[str]:
        """The terms, offsets and group effects. ``a:b`` and ``b:a`` get one name."""
        terms = [sorted(map(str, term.factors)) for term in self.notation.predictors]
        names = ["Intercept" if factors == ["1"] else ":".join(factors) for factors in terms]
        names += [f"offset{str(term).removeprefix('I')}" for term in self.notation.offsets]
        return names + [name for term in self.groups for name in term.names]

    @property
    def offset(self) -> np.ndarray:
        return self.offsets.X.sum(axis=1) if self.offsets else np.zeros(len(self.y))


def design_matrix(
    formula: str,
    frame: pd.DataFrame,
    *,
    weights: str | None = None,
    family: FamilyName = "logistic",
) -> Design:
    """Evaluate a formula, such as ``"vote ~ age + C(educ) + (1 | state)"``, on a table.

    A matrix of more than 500 columns or 100 million cells is refused before it is built. A formula
    is evaluated as Python, so never use an untrusted one.

    Parameters
    ----------
    formula
        Formulaic's notation, with lme4's group terms and ``offset(x)``.
    frame
        The table.
    weights
        The column that says how many times each row occurs, in a frequency table.
    family
        ``"logistic"``, for 0/1, yes/no, true/false, Y/N or T/F, ``cbind(successes, failures)`` or
        ``p(successes, trials)``; ``"gaussian"``, for numbers; ``"poisson"`` or
        ``"negative-binomial"``, for counts.
    """
    frame, distribution = pd.DataFrame(frame), get_family(family)
    notation = parse(formula, [c for c in frame.columns if isinstance(c, str) and c != weights])
    if not notation.predictors and not notation.groups:
        raise ValueError(
            f"The formula needs an intercept, a predictor or a group term: {formula!r}"
        )
    uses = merge_uses([*notation.iterate_uses(), *([(weights, Use())] if weights else [])])
    complete = select_complete_rows(frame, uses)
    if not len(complete):
        raise ValueError(f"The table is empty, or no row has a value in each of {sorted(uses)}")
    _check_comparisons(notation, frame)
    with translate_formula_errors(formula):
        response = evaluate(notation.response, complete)
        y, trials, success = parse_outcome(notation, distribution, response, complete.index)
        times = np.ones_like(trials)
        if weights:
            times = parse_counts(f"The weights {weights!r}", complete[weights], complete.index)
        if not 0 < (trials.astype(float) * times).sum() <= MAX_COUNT:
            raise ValueError("The table must hold at least one trial, and at most 2**53.")
        if distribution == LOGISTIC:
            indices = np.flatnonzero(trials * times)
            y, trials = y * times, trials * times
        elif weights and times.sum() > MAX_REPEATED_ROWS:
            raise ValueError(
                f"The weights {weights!r} sum to {times.sum():,}, and the {family} family's limit "
                f"is {MAX_REPEATED_ROWS:,}."
            )
        else:
            indices = np.repeat(np.arange(len(y)), times)
        is_unchanged = np.array_equal(indices, np.arange(len(y)))
        rows = complete if is_unchanged else select_complete_rows(complete.iloc[indices], uses)
        y, trials = y[indices], trials[indices]
        predictors = encode(notation.predictors, rows, trials)
        offsets = encode(notation.offsets, rows, trials) if notation.offsets else None
        groups = build_group_terms(notation.groups, rows, trials)
    if offsets and offsets.spec.factor_contrasts:
        raise ValueError("An offset must hold numbers, and not categories.")
    dropped = len(frame) - len(complete)
    return Design(
        formula,
        notation,
        rows,
        predictors,
        offsets,
        groups,
        y,
        trials,
        success,
        dropped,
        distribution,
    )


def select_complete_rows(frame: pd.DataFrame, uses: Mapping[str, Use]) -> pd.DataFrame:
    """Return the rows that have a value in each column used, in types that formulas can take."""
    columns = list(map(str, frame.columns))
    for name in uses:
        if name not in columns:
            near = difflib.get_close_matches(name, columns) or columns[:20]
            raise ValueError(f"No column is named {name!r}. Did you mean one of {near}?")
        if columns.count(name) > 1:
            raise ValueError(f"More than one column is named {name!r}")
    complete = frame[sorted(uses)].dropna().infer_objects()
    for name, use in uses.items():
        column = complete[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            complete[name] = column.cat.remove_unused_categories()
        elif pd.api.types.is_string_dtype(column):
            complete[name] = column.astype("str")
        elif column.dtype.kind in "mM" and not use.is_id:
            raise ValueError(f"Column {name!r} holds dates or times: turn it into numbers first")
        elif column.dtype.kind == "f" and use.is_id and (column.abs() >= 2**53).any():
            raise ValueError(
                f"Column {name!r} holds ids as floats, which round those beyond 2**53, so "
                "different groups may share one. Read the column as text, with dtype=str."
            )
        elif column.dtype.kind == "u" and use.only_labels:
            complete[name] = column.astype(np.uint64)
        elif column.dtype.kind in "iu":
            # Powers and products of integers would wrap around silently.
            complete[name] = column.astype(np.int64 if use.categorical else float)
    return complete


def _check_comparisons(notation: Notation, frame: pd.DataFrame) -> None:
    """Refuse a test of labels that no row can meet: a misspelling, or text against numbers."""
    for expression in notation.get_expressions():
        for name, constants in expression.iterate_comparisons():
            values = frame[name].dropna().drop_duplicates()
            with_text = any(isinstance(value, str) for value in [*constants, *values[:1]])
            if with_text and not values.isin(constants).any():
                raise ValueError(
                    f"{expression.text} looks for {' or '.join(map(repr, constants))}, which no "
                    f"row has. Column {name!r} holds {values[:20].tolist()}."
                )
