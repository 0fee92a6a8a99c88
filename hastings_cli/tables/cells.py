"""From columns of text to numbers and categories."""

import re
import warnings
from collections.abc import Callable, Iterable
from decimal import Decimal

import numpy as np
import pandas as pd

from ppl_models.group_terms import format_label
from ppl_models.notation import Use

from .columns import Column
from .dates import match_dates, parse_dates
from .files import normalize_text
from .numbers import parse_number, parse_plain_numbers

MISSING = {"", ".", "na", "n/a", "nan", "null", "<na>"}
# As spreadsheets export them, in any language: #DIV/0!, #NAME?, #¡REF!, #N/A, #NV, Err:502.
ERROR_VALUE = re.compile(r"#[¡¿]?[^\W\d][\w/. ]*[!?]|#\w/\w|#NV|#GETTING_DATA|Err:\d{3}", re.I)
YES_NO = {"yes", "no", "true", "false"}
MAX_LABELS = 50
# Numbers and text in one column are categories if there are few values, and no text is rare.
MAX_MIXED_LABELS = 12
MIN_MIXED_SHARE = 0.01
NUMBER_LIKE = re.compile(r"[-+($€£¥ ]*\d[\d., ]*[-)$€£¥% ]*")
# An integer that a float holds exactly, with the .0 that some programs append.
INTEGER = re.compile(r"(0|-?[1-9]\d{0,14})([.,]0{1,2})?")
# A float would lose leading zeros, digits beyond the 15th, or a letter E.
IDENTIFIER = re.compile(r"0\d.*|\d{16,}|\d+[eE]\d+")
# Spreadsheets round an integer of 12 or more digits to this form.
ROUNDED_IDENTIFIER = re.compile(r"\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d)")

type Values = np.ndarray | pd.Categorical


def convert_column(column: Column, mark: str | None, use: Use) -> Values:
    """Return floats, or labels as they are spelt; a missing cell becomes NaN.

    With no decimal `mark`, every cell is a label.
    """
    if mark and not use.is_id:
        column = column.localize_numbers(mark)
    as_labels = use.categorical or bool(use.texts)
    if mark and not as_labels and (plain := parse_plain_numbers(column, mark)) is not None:
        return plain
    codes, labels = _factorize(column, use.texts)
    if use.is_id:
        return _convert_ids(column, codes, labels, use)
    numbers = np.array([_parse_label(label, mark) for label in labels])
    is_number = np.isfinite(numbers)
    is_text = ~is_number & pd.notna(labels)
    if use.texts.intersection(labels[is_number]):
        return labels[codes]
    if use.only_labels and _are_identifiers(labels[is_number], numbers[is_number]):
        return _convert_ids(column, codes, labels, use)
    if not is_text.any():
        return numbers[codes]
    if use.outcome:  # The model checks the values of its outcome.
        return np.where(is_number, numbers, labels)[codes]

    counts = pd.Series(labels[codes]).value_counts()
    if is_number.any() and not use.texts.issuperset(labels[is_text]):
        _check_mixed_column(column, counts, labels, codes, is_number, use)
    elif not as_labels:
        _check_text_column(column, list(counts.index), int(np.argmax(is_text[codes])))
    return _make_categories(column.name, labels, codes, use)


def convert_new_column(column: Column, mark: str | None, use: Use, fitted: pd.Series) -> Values:
    """Convert a column of a table to predict for to the type and spellings of the `fitted` one."""
    if pd.api.types.is_numeric_dtype(fitted) and not use.is_id:
        mark = mark or "."
        column = column.localize_numbers(mark)
        if (plain := parse_plain_numbers(column, mark)) is not None:
            return plain
        codes, labels = _factorize(column, frozenset())
        numbers = np.array([_parse_label(label, mark) for label in labels])
        if (is_text := ~np.isfinite(numbers) & pd.notna(labels)).any():
            raise ValueError(
                f"{column.describe_cell(is_text[codes].argmax())} is not a number, but the column "
                "held numbers in the fitted table."
            )
        return numbers[codes]
    spellings = {format_label(value): value for value in fitted.unique()}
    codes, labels = _factorize(column, frozenset(spellings))
    _reject_rounded_ids(column, codes, labels, use)
    matches = _match_labels(column.name, list(pd.Series(labels).dropna().unique()), list(spellings))
    matched = [spellings.get(matches.get(label) or label, label) for label in labels]
    return np.array(matched, dtype=object)[codes]


def _factorize(column: Column, expected: frozenset[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's code, and each code's label, which is NaN for a missing value.

    YES and Yes get one label: the `expected` spelling, or else the first.
    """
    codes, cells = pd.factorize(column.cells.astype(object))
    texts = [normalize_text(cell) for cell in cells]
    spellings: dict[str, object] = dict.fromkeys(MISSING, np.nan)
    for text in [*sorted(expected), *texts]:
        if text.lower() in YES_NO:
            spellings.setdefault(text.lower(), text)
        elif ERROR_VALUE.fullmatch(text):
            spellings[text.lower()] = np.nan
    labels = [t if t and t in expected else spellings.get(t.lower(), t) for t in texts]
    return codes, np.array(labels, dtype=object)


def _parse_label(label: object, mark: str | None) -> float:
    return parse_number(label, mark) if mark and isinstance(label, str) else np.nan


def _strip_zero_decimals(label: str) -> str:
    return match[1] if (match := INTEGER.fullmatch(label)) else label


def _are_identifiers(labels: np.ndarray, numbers: np.ndarray) -> bool:
    """Return whether parsing would change a label such as 007, or merge 1.1 with 1.10."""
    distinct = set(map(_strip_zero_decimals, labels))
    return len(set(numbers)) < len(distinct) or any(map(IDENTIFIER.fullmatch, distinct))


def _convert_ids(column: Column, codes: np.ndarray, labels: np.ndarray, use: Use) -> Values:
    """Keep ids as text, unless all are integers that print as they are spelt."""
    _reject_rounded_ids(column, codes, labels, use)
    is_present = pd.notna(labels)
    if not use.texts and all(map(INTEGER.fullmatch, labels[is_present])):
        numbers = np.full(len(labels), np.nan)
        numbers[is_present] = [float(_strip_zero_decimals(text)) for text in labels[is_present]]
        return numbers[codes]
    return _make_categories(column.name, labels, codes, use)


def _reject_rounded_ids(column: Column, codes: np.ndarray, labels: np.ndarray, use: Use) -> None:
    is_rounded = np.array([bool(ROUNDED_IDENTIFIER.fullmatch(str(label))) for label in labels])
    if use.group and is_rounded.any():
        raise ValueError(
            f"{column.describe_cell(is_rounded[codes].argmax())} is an id that was stored as a "
            "number and rounded, so different groups may share it. Export the column as text."
        )


def _make_categories(name: str, labels: np.ndarray, codes: np.ndarray, use: Use) -> Values:
    """Return each cell's label. Dates, and labels that start with numbers, are ordered by value."""
    distinct = list(pd.Series(labels).dropna().unique())
    _warn_of_similar_labels(name, distinct)
    # A formula's Python code gets plain text.
    if use.texts or use.computed:
        return labels[codes]
    if dates_by_order := parse_dates(distinct):
        spellings = match_dates(name, distinct, distinct)
        labels = np.array([spellings.get(label, label) for label in labels], dtype=object)
        dates = next(iter(dates_by_order.values()))
        return pd.Categorical(labels[codes], sorted(set(spellings.values()), key=dates.__getitem__))
    if any(np.isfinite(parse_number(label, ".")) for label in distinct):
        return pd.Categorical(labels[codes], sorted(distinct, key=_get_numeric_sort_key))
    return labels[codes]


def _get_numeric_sort_key(label: str) -> tuple[Decimal, str]:
    prefix = re.match(r"-?\d+(\.\d+)?", label)
    return Decimal(prefix[0] if prefix else "inf"), label


def _check_mixed_column(
    column: Column,
    counts: pd.Series,
    labels: np.ndarray,
    codes: np.ndarray,
    is_number: np.ndarray,
    use: Use,
) -> None:
    """Accept categories such as 0, 1, 2 and 3+, and reject a typo in a column of numbers."""
    is_text = ~is_number & pd.notna(labels)
    text_counts = counts[list(set(labels[is_text]))]
    if use.group or (use.categorical and text_counts.max() > 1):
        return
    min_count = max(2, MIN_MIXED_SHARE * counts.sum())
    has_few_values = len(counts) <= min(MAX_MIXED_LABELS, counts.sum() / 2) and not use.computed
    if has_few_values and text_counts.max() >= min_count:
        if is_number[codes].sum() >= min_count and text_counts.min() > 1:
            values = ", ".join(sorted(counts.index, key=_get_numeric_sort_key))
            warnings.warn(
                f"Column {column.name!r} mixes numbers and text, and is read as the categories "
                f"{values}. If a text stands for a missing value, empty its cells.",
                stacklevel=2,
            )
            return
        if text_counts.min() == 1:
            is_text = labels == text_counts.idxmin()
    if is_text[codes].sum() <= is_number[codes].sum():
        problem = f"{column.describe_cell(is_text[codes].argmax())} is not a number"
    else:
        problem = f"{column.describe_cell(is_number[codes].argmax())} is a number among text"
    raise ValueError(
        f"{problem}. Correct it, or empty the cell to leave the row out. "
        "Categories that mix numbers and text go inside C()."
    )


def _check_text_column(column: Column, labels: list[str], first_index: int) -> None:
    """Keep prices, percentages, dates and identifiers from silently becoming categories."""
    if len(labels) <= MAX_LABELS and parse_dates(labels):
        message = f"Column {column.name!r} holds dates, and each is read as a category."
        warnings.warn(f"{message} For a trend, use a column of numbers.", stacklevel=2)
    elif len(labels) > MAX_LABELS or all(map(NUMBER_LIKE.fullmatch, labels)):
        raise ValueError(
            f"{column.describe_cell(first_index)} is not a number, and the column has "
            f"{len(labels):,} such values. Write plain numbers, or put the column inside C() if "
            "these are categories."
        )


def _fold_case(label: str) -> str:
    return label.casefold().rstrip(".")


def _fold_number(label: str) -> object:
    return Decimal(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else label


def _warn_of_similar_labels(name: str, labels: Iterable[str]) -> None:
    seen: dict[object, str] = {}
    for label in sorted(labels):
        if (other := seen.setdefault(_fold_number(_fold_case(label)), label)) != label:
            message = f"Column {name!r} has both {other!r} and {label!r}: they are two categories."
            warnings.warn(message, stacklevel=2)
            return


def _match_labels(name: str, labels: list[str], fitted_labels: list[str]) -> dict[str, str]:
    """Map `labels` to the fitted ones that differ only in date format, letter case or a .0."""

    def match_by(get_key: Callable[[str], str]) -> dict[str, str]:
        by_key = {get_key(label): label for label in fitted_labels}
        if len(by_key) < len(fitted_labels):  # The fitted table distinguishes such spellings.
            return {}
        return {label: by_key[get_key(label)] for label in labels if get_key(label) in by_key}

    if matches := match_dates(name, labels, fitted_labels):
        return matches
    matches = match_by(_fold_case)
    if changed := [label for label, match in matches.items() if label != match]:
        message = f"Column {name!r}: {changed[0]!r} is read as the fitted {matches[changed[0]]!r}."
        warnings.warn(message, stacklevel=2)
    return match_by(_strip_zero_decimals) | matches
