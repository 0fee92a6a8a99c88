"""From a file, formulas and prior options to regressions that are ready to sample."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ppl_models
from ppl_models.families import LOGISTIC, FamilyName
from ppl_models.predictions import NewRows

from .tables.files import Dialect
from .tables.reading import Table, read_new_rows, read_table


@dataclass(frozen=True)
class Priors:
    """The prior options as typed. A mean or sd is ``NUMBER`` or ``NAME=NUMBER``."""

    scale: float
    means: list[str] | None
    sds: list[str] | None
    group_sds: list[str] | None
    lkj_eta: float


@dataclass(frozen=True)
class Problem:
    """One formula's data and prior, and remarks on what its data cannot determine."""

    formula: str
    design: ppl_models.Design
    prior: ppl_models.ScaledPrior
    notes: list[str]


def read_problems(
    file: Path,
    formulas: list[str],
    family: FamilyName,
    weights: str | None,
    priors: Priors,
    dialect: Dialect,
) -> tuple[Table, list[Problem]]:
    """Evaluate every formula on the same rows, so that each mistake shows before any sampling."""
    table = read_table(file, formulas, dialect, weights)
    designs = [
        ppl_models.design_matrix(formula, table.frame, weights=weights, family=family)
        for formula in formulas
    ]
    if not all(np.array_equal([d.y, d.trials], [designs[0].y, designs[0].trials]) for d in designs):
        raise ValueError("The formulas must have the same outcome to be compared.")
    coefficients = [design.names for design in designs]
    effects = [[name for term in design.groups for name in term.names] for design in designs]
    if priors.group_sds and not any(effects):
        raise ValueError("--prior-group-sd needs a group term, such as (1 | site).")
    means = _split_settings("--prior-mean", priors.means, coefficients)
    sds = _split_settings("--prior-sd", priors.sds, coefficients)
    group_sds = _split_settings("--prior-group-sd", priors.group_sds, effects)
    problems = []
    for design, mean, sd, group_sd in zip(designs, means, sds, group_sds, strict=True):
        prior = ppl_models.scaled_prior(
            design,
            mean,
            sd,
            prior_scale=priors.scale,
            prior_group_sd=group_sd or None,
            lkj_eta=priors.lkj_eta,
        )
        notes = ppl_models.identification_notes(design)
        problems.append(Problem(design.formula, design, prior, notes))
    return table, problems


def read_new(file: Path, design: ppl_models.Design, dialect: Dialect, fitted: Table) -> NewRows:
    """Read and encode the rows to predict for, so that a mistake shows before any sampling."""
    try:
        return NewRows.from_frame(design, read_new_rows(file, design, dialect, fitted))
    except ValueError as error:
        raise ValueError(f"In {file}, the table to predict for: {error}") from error


def get_row_fields(table: Table) -> dict[str, Any]:
    """Count the rows, for JSON."""
    return {"used": len(table.frame), "dropped": table.rows_dropped, "missing": table.missing}


def describe_rows(table: Table) -> str:
    """Count the rows, in words."""
    missing = ", ".join(f"{name} missing in {count:,}" for name, count in table.missing.items())
    return (
        f"Rows: {len(table.frame):,} used, {table.rows_dropped:,} dropped"
        f"{f' ({missing})' if missing else ''}."
    )


def get_data_fields(table: Table, design: ppl_models.Design) -> dict[str, Any]:
    """Describe the rows and the outcome, for JSON."""
    if design.family != LOGISTIC:
        outcome = {"name": design.outcome, "mean": design.y.mean(), "sd": design.y.std()}
        return {"family": design.family.name, "rows": get_row_fields(table), "outcome": outcome}
    counts = {"successes": int(design.y.sum()), "trials": int(design.trials.sum())}
    outcome = {"name": design.outcome, "counts_as_1": design.success}
    return {
        "family": LOGISTIC.name,
        "rows": get_row_fields(table),
        "outcome": outcome,
        "counts": counts,
    }


def describe_data(table: Table, design: ppl_models.Design) -> str:
    """Describe the rows, the outcome and the groups, in words."""
    successes, trials = design.y.sum(), design.trials.sum()
    if design.family != LOGISTIC:
        mean, sd = design.y.mean(), design.y.std()
        outcome = f"{design.outcome}, with mean {mean:.6g} and sd {sd:.4g} in {trials:,} cases"
    elif design.notation.second_count:
        outcome = f"{successes:,} successes in {trials:,} trials"
    else:
        where = "rows" if trials == len(design.y) else f"of {trials:,} cases"
        outcome = f"{design.outcome} = {design.success} counts as 1, in {successes:,} {where}"
    sizes = {term.grouping: len(term.levels) for term in design.groups}
    groups = ", ".join(f"{name} {size:,}" for name, size in sizes.items())
    return f"{describe_rows(table)}\nOutcome: {outcome}." + (groups and f"\nGroups: {groups}.")


def _split_settings(
    option: str, settings: list[str] | None, names: list[list[str]]
) -> list[dict[str, float]]:
    """Return, for each formula, the settings of its own names."""
    given = _parse_settings(
        option, settings, list(dict.fromkeys(name for own in names for name in own))
    )
    return [{name: given[name] for name in own if name in given} for own in names]


def _parse_settings(option: str, settings: list[str] | None, names: list[str]) -> dict[str, float]:
    numbers: dict[str, float] = {}
    # A setting for one coefficient overrides one for all, in whichever order they were typed.
    for setting in sorted(settings or [], key=lambda setting: "=" in setting):
        name, _, number = map(str.strip, setting.rpartition("="))
        if name and name not in names:
            raise ValueError(f"{option} names {name!r}, which is not among {names}.")
        try:
            numbers |= dict.fromkeys([name] if name else names, float(number))
        except ValueError:
            raise ValueError(f"{option} takes NUMBER or NAME=NUMBER, not {setting!r}.") from None
    return numbers
