"""Evaluating a formula's terms on a table, as a matrix of numbers."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning
from formulaic.materializers import NAAction, PandasMaterializer
from formulaic.parser.types import Factor

from ppl_models.expressions import FUNCTIONS, Expression

MAX_COLUMNS = 500
MAX_CELLS = 100_000_000


@dataclass(frozen=True, eq=False)
class Matrix:
    """A formula's terms, evaluated on a table.

    Attributes
    ----------
    X, names
        The values, rows by columns, and each column's name.
    terms
        For each term, lower orders first: the table's columns that it uses, and its columns of `X`.
    spec
        Formulaic's record of the categories, centres and knots, to treat new rows alike.
    """

    X: np.ndarray
    names: list[str]
    terms: list[tuple[frozenset[str], list[int]]]
    spec: Any


def encode(terms: SimpleFormula, frame: pd.DataFrame, repeats: np.ndarray) -> Matrix:
    """Evaluate the terms as on the table with each row written out `repeats` times."""
    if not terms:
        return Matrix(np.empty((len(frame), 0)), [], [], None)
    factors = [factor for term in terms for factor in term.factors]
    if repeats.max() == 1 or all(Expression(factor).row_wise for factor in factors):
        X, spec = _materialize(_make_spec(terms), frame)
    else:
        if repeats.sum() * len(factors) > MAX_CELLS:
            raise ValueError(
                f"The terms {terms} may depend on the whole table, as a mean does, and "
                f"{repeats.sum():,} trials are too many to write out. Compute them as columns."
            )
        X, spec = _materialize(
            _make_spec(terms), frame.iloc[np.repeat(np.arange(len(frame)), repeats)]
        )
        X = X[np.cumsum(repeats) - 1]
    uses = {factor: Expression(factor).columns for factor in factors}
    blocks = [
        (frozenset().union(*(uses[factor] for factor in term.factors)), spec.term_indices[term])
        # Among terms of one degree, x comes before I(x**2), however the formula orders them.
        for term in sorted(spec.terms, key=lambda term: (term.degree, len(str(term)), str(term)))
    ]
    return Matrix(X, list(spec.column_names), blocks, spec)


def encode_new(matrix: Matrix, fitted: pd.DataFrame, new: pd.DataFrame) -> np.ndarray:
    """Evaluate the terms on new rows, given the rows that `matrix` was made from."""
    if not matrix.names:
        return np.empty((len(new), 0))
    if all(Expression(factor).row_wise for factor in matrix.spec.factors):
        return _materialize(matrix.spec, new)[0]
    X = _materialize(matrix.spec, pd.concat([fitted[new.columns], new]))[0]
    if (moved := ~np.isclose(X[: len(fitted)], matrix.X, 1e-9, 1e-12).all(axis=0)).any():
        raise ValueError(
            f"Cannot predict with {matrix.names[moved.argmax()]}: its value in one row depends on "
            "the other rows. Use center(x) or scale(x), which remember the fitted table."
        )
    return X[len(fitted) :]


def evaluate(factor: Factor, frame: pd.DataFrame) -> Any:
    """Return one factor's values as they are, not encoded."""
    return _evaluate_factor_values(
        PandasMaterializer(frame, FUNCTIONS), factor, _make_spec(SimpleFormula([]))
    )


def _make_spec(terms: SimpleFormula) -> ModelSpec:
    return ModelSpec(terms, output="numpy", na_action=NAAction.IGNORE)


def _evaluate_factor_values(
    materializer: PandasMaterializer, factor: Factor, spec: ModelSpec
) -> Any:
    # A transform that leaves its domain is reported later, with its row.
    with np.errstate(all="ignore"):
        return materializer._evaluate_factor(factor, spec, set()).values.__wrapped__


def _materialize(spec: Any, frame: pd.DataFrame) -> tuple[np.ndarray, Any]:
    # Evaluating the factors apart from encoding them tells the matrix's size in advance.
    materializer = PandasMaterializer(frame, FUNCTIONS)
    for factor in (factor for term in spec.formula for factor in term.factors):
        values = _evaluate_factor_values(materializer, factor, spec)
        if materializer.factor_cache[factor.expr].metadata.kind is Factor.Kind.CATEGORICAL:
            known = spec.encoder_state.get(factor.expr, (None, {}))[1].get("categories")
            _check_categories(factor.expr, pd.Series(values), known, frame.index)
    if not spec.structure:
        _check_size(materializer._get_scoped_terms(spec.formula), len(frame))
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            matrix = materializer.get_model_matrix(spec)
        except DataMismatchWarning as warning:
            omitted = str(warning).partition(": ")[2].partition(". They")[0]
            raise ValueError(f"The levels given to C() leave out {omitted}.") from None
    X, names = np.ascontiguousarray(matrix, dtype=float), matrix.model_spec.column_names
    if not np.isfinite(X).all():
        row, column = np.argwhere(~np.isfinite(X))[0]
        raise ValueError(
            f"{names[column]} must be finite, but is {X[row, column]} in row {frame.index[row]}"
        )
    return X, matrix.model_spec


def _check_categories(name: str, values: pd.Series, known: list | None, rows: pd.Index) -> None:
    """Refuse what formulaic would silently count as the reference level."""
    if values.isna().any():
        raise ValueError(
            f"{name} gives no category in row {rows[values.isna().argmax()]}. Assign every value "
            "a category, or leave such rows out of the table."
        )
    if known is not None and (new := ~values.isin(known)).any():
        raise ValueError(
            f"{name} has the new category {str(values.iloc[new.argmax()])!r} in row "
            f"{rows[new.argmax()]}. The model was fitted to {list(map(str, known[:20]))}."
        )


def _check_size(scoped_terms: Any, rows: int) -> None:
    widths = {
        str(term): sum(math.prod(map(_count_columns, part.factors)) for part in parts)
        for term, parts in scoped_terms
    }
    columns = sum(widths.values())
    if columns > MAX_COLUMNS or columns * rows > MAX_CELLS:
        widest = max(widths, key=widths.__getitem__)
        raise ValueError(
            f"The design matrix would have {rows:,} rows and {columns:,} columns, "
            f"{widths[widest]:,} of them for {widest}. The limit is {MAX_COLUMNS} columns "
            f"and {MAX_CELLS:,} cells. Many categories fit better as groups: (1 | column)."
        )
    if constant := [term for term, width in widths.items() if not width]:
        raise ValueError(f"{constant[0]} has only one category in the rows used: leave it out")


def _count_columns(scoped: Any) -> int:
    values = scoped.factor.values.__wrapped__
    if scoped.factor.metadata.kind.value == "categorical":
        return pd.Series(values).nunique() - scoped.reduced
    return len(values) if isinstance(values, dict) else math.prod(np.shape(values)[1:])
