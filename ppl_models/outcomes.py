"""From a table's outcomes, counts and weights to the numbers that a family models."""

from typing import Any

import numpy as np
import pandas as pd

from ppl_models.families import GAUSSIAN, LOGISTIC, Family
from ppl_models.notation import COUNTS_SPELLING, Notation

WORDS = {"0": 0, "0.0": 0, "no": 0, "false": 0, "1": 1, "1.0": 1, "yes": 1, "true": 1}
# A letter could stand for anything, so it counts only beside its own opposite.
LETTERS = [{"y": 1, "n": 0, "yes": 1, "no": 0}, {"t": 1, "f": 0, "true": 1, "false": 0}]
MAX_COUNT = 2**53


def parse_outcome(
    notation: Notation, family: Family, values: Any, rows: pd.Index
) -> tuple[np.ndarray, np.ndarray, str]:
    """Return each row's outcome and trials, and the value that counts as a success."""
    name, single_trials = notation.outcome, np.ones(len(rows), np.int64)
    if notation.second_count is None:
        if np.shape(values) != rows.shape:
            raise ValueError(f"The outcome {name} of the formula is not one column.")
        if family == LOGISTIC:
            y, success = _parse_binary(name, values, rows)
            return y, single_trials, success
        subject, hint = f"The outcome {name} of the {family.name} family", _suggest_family(values)
        parse = _parse_reals if family == GAUSSIAN else parse_counts
        return parse(subject, values, rows, hint), single_trials, ""
    if family != LOGISTIC:
        raise ValueError(
            f"{name} gives successes in trials, which the {family.name} family does not model. "
            f"Use {_format_option('logistic')}, or one count with + offset(log(trials))."
        )
    y, second = (
        parse_counts(f"The {name} of {notation.outcome}", np.broadcast_to(counts, rows.shape), rows)
        for name, counts in zip(["successes", notation.second_count], values, strict=True)
    )
    trials = second if notation.second_count == "trials" else y + second
    if (y > trials).any():
        row = np.argmax(y > trials)
        raise ValueError(
            f"{notation.outcome} has {y[row]:,} successes in {trials[row]:,} trials in row "
            f"{rows[row]}. {COUNTS_SPELLING}"
        )
    return y, trials, "1"


def parse_counts(subject: str, values: Any, rows: pd.Index, hint: str = "") -> np.ndarray:
    """Return whole numbers that are not negative, or name the first row that has another value."""
    values = np.asarray(values)
    numbers = pd.to_numeric(values, errors="coerce").astype(float)
    valid = (numbers >= 0) & (numbers <= MAX_COUNT) & (numbers == np.round(numbers))
    if not valid.all():
        row = valid.argmin()
        raise ValueError(
            f"{subject} must be counts (whole numbers, 0 or more), but row {rows[row]} has "
            f"{values[row]}.{hint}"
        )
    return numbers.astype(np.int64)


def _parse_reals(subject: str, values: Any, rows: pd.Index, hint: str) -> np.ndarray:
    values = np.asarray(values)
    numbers = pd.to_numeric(values, errors="coerce").astype(float)
    if not (is_finite := np.isfinite(numbers)).all():
        row = is_finite.argmin()
        raise ValueError(
            f"{subject} must be finite numbers, but row {rows[row]} has {values[row]}.{hint}"
        )
    return numbers


def _suggest_family(values: Any) -> str:
    """Return a sentence, after a space, that names the family that suits the outcome's `values`."""
    numbers = pd.to_numeric(np.asarray(values), errors="coerce").astype(float)
    if np.isnan(numbers).all() and pd.Series(np.asarray(values)).nunique() <= 2:
        return f" An outcome with two values takes {_format_option('logistic')}."
    if not np.isfinite(numbers).all():
        return ""
    if ((numbers >= 0) & (numbers % 1 == 0)).all():
        return (
            f" Counts without trials take {_format_option('poisson')} or negative-binomial, and "
            "measurements --family gaussian."
        )
    return f" Measurements take {_format_option('gaussian')}."


def _format_option(family: str) -> str:
    return f'--family {family} (in Python, family="{family}")'


def _parse_binary(name: str, values: Any, rows: pd.Index) -> tuple[np.ndarray, str]:
    codes, levels = pd.factorize(values, use_na_sentinel=False)
    words = [str(level).strip().lower() for level in levels]
    meaning = max([WORDS, *LETTERS], key=lambda known: sum(word in known for word in words))
    meanings = [meaning.get(word) for word in words]
    if None in meanings:
        invalid = meanings.index(None)
        value = str(levels[invalid])
        numeric = pd.notna(pd.to_numeric(value, errors="coerce"))
        hint = f"To choose a success, write I({name} == {value!r})."
        hint = COUNTS_SPELLING + _suggest_family(values) if numeric else hint
        raise ValueError(
            f"The outcome {name} must be 0/1, yes/no or true/false (or Y/N or T/F), but is "
            f"{value!r} in row {rows[np.argmax(codes == invalid)]}. {hint}"
        )
    success = str(levels[meanings.index(1)]).removesuffix(".0") if 1 in meanings else "1"
    return np.array(meanings)[codes], success
