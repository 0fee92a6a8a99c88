"""``hastings compare``: several regressions on the same rows."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats.utils import ELPDDataLOO

import custom_steps as cs
import ppl_models
import validation
from validation import cross_validation, regression
from validation.precision import format_columns

from .destinations import Destinations
from .regressions import Problem, describe_data, get_data_fields
from .runs import Sampling, get_convergence_fields, get_evidence_fields, write_outputs
from .tables.reading import Table
from .terminal import print_json, print_table, print_text

PRIOR_WIDTHS = {"halved": 0.5, "given": 1.0, "doubled": 2.0}


@dataclass(frozen=True)
class Scores:
    """What is kept of one model under one width of its priors."""

    convergence: validation.Convergence
    evidence: validation.Evidence
    loo: ELPDDataLOO | None
    idata: xr.DataTree | None


def run(
    table: Table, problems: list[Problem], sampling: Sampling, to: Destinations, json: bool
) -> bool:
    """Fit each model at each prior width, print and write files. Return whether all converged."""
    fits = {problem.formula: _fit_widths(problem, sampling) for problem in problems}
    idatas = {name: idata for name in fits if (idata := fits[name]["given"].idata) is not None}
    terms = {problem.formula: problem.design.term_names for problem in problems}
    coefficients = _collect_coefficients(idatas)
    comparisons = {
        width: validation.compare_evidence(
            {name: fits[name][width].evidence for name in fits},
            terms=terms,
            idatas=coefficients if width == "given" else None,
            var_names="beta" if width == "given" and coefficients else None,
        )
        for width in PRIOR_WIDTHS
    }
    inclusion, averaged = _tabulate_inclusion(comparisons), comparisons["given"].averaged
    averaged = pd.DataFrame() if averaged is None else averaged.rename(index=_strip_variable_name)
    tables = {width: result.table.loc[list(fits)] for width, result in comparisons.items()}
    scores = {name: fit["given"].loo for name, fit in fits.items() if fit["given"].loo is not None}
    loo = cross_validation.compare_loo(scores).loc[list(fits)] if scores else None
    failures = [
        f"{name}, priors {width}. {fit.convergence.headline()}"
        for name in fits
        for width, fit in fits[name].items()
        if fit.convergence.verdict != "pass"
    ]
    notes = [f"{problem.formula}. {note}" for problem in problems for note in problem.notes]
    notes += [
        f"Priors {width}: {result.reason}."
        for width, result in comparisons.items()
        if not result.reliable
    ]
    if len({result.table.index[0] for result in comparisons.values()}) > 1:
        notes.append("Which model is the most probable depends on the width of the priors.")
    if loo is None:
        notes.append(f"LOO is left out: {cross_validation.LIMIT_REASON}.")
    elif loo["doubtful_rows"].any():
        notes.append("LOO is not to be trusted for a model with doubtful_rows (a high Pareto k).")
    data = describe_data(table, max((p.design for p in problems), key=lambda d: len(d.groups)))
    sections = _format_tables(tables, inclusion, averaged, loo)
    passed = f"Convergence: pass, in all {len(fits) * len(PRIOR_WIDTHS)} runs."

    if json:
        models = {
            name: _get_model_fields(fit["given"], tables["given"].loc[name])
            | {
                f"priors_{w}": _get_model_fields(fit[w], tables[w].loc[name])
                for w in ("halved", "doubled")
            }
            | {"loo": None if loo is None else loo.to_dict("index")[name]}
            for name, fit in fits.items()
        }
        print_json(
            {
                "models": models,
                "inclusion": inclusion.to_dict("index"),
                "averaged": averaged.to_dict("index"),
                **get_data_fields(table, problems[0].design),
                "notes": notes,
            }
        )
    else:
        print_text(data)
        for heading, section in sections.items():
            print_text(f"{heading}:")
            print_table(section)
        print_text(comparisons["given"].headline(), "bold")
        for note in notes + failures:
            print_text(note, "yellow")
        if not failures:
            print_text(passed, "green")

    def write_report(path: Path) -> None:
        from validation.html.comparison import write_comparison_report  # Imports matplotlib.

        verdicts = {fit.convergence.verdict for widths in fits.values() for fit in widths.values()}
        write_comparison_report(
            path,
            idatas,
            verdict=next(word for word in ("fail", "inconclusive", "pass") if word in verdicts),
            sampling=failures or [passed],
            headline=comparisons["given"].headline(),
            warnings=notes,
            notes=data.splitlines(),
            tables=sections,
        )

    def save_draws(path: Path) -> None:
        cs.save(_combine_results(idatas, comparisons["given"].table), path)

    write_outputs([("Draws", to.save, save_draws), ("Report", to.report, write_report)], json)
    return not failures


def _collect_coefficients(idatas: dict[str, xr.DataTree]) -> dict[str, xr.Dataset] | None:
    """Return each model's draws, with one label for ``a:b`` and ``b:a``; None if none has any."""
    posteriors = {name: idata["posterior"].to_dataset() for name, idata in idatas.items()}
    spellings: dict[frozenset[str], str] = {}
    for name, posterior in posteriors.items():
        if "beta" in posterior:
            labels = map(str, posterior["coefficient"].to_numpy())
            unified = [spellings.setdefault(frozenset(x.split(":")), x) for x in labels]
            posteriors[name] = posterior.assign_coords(coefficient=unified)
    return posteriors if spellings else None


def _strip_variable_name(label: str) -> str:
    return label.removeprefix("beta[").removesuffix("]")


def _tabulate_inclusion(comparisons: dict[str, validation.EvidenceComparison]) -> pd.DataFrame:
    """Return the inclusion table, with the log Bayes factors at the other prior widths."""
    tables = {width: pd.DataFrame(result.inclusion) for width, result in comparisons.items()}
    others = {
        f"log_bayes_factor_priors_{width}": table["log_bayes_factor"]
        for width, table in tables.items()
        if width != "given"
    }
    return tables["given"].assign(**others)


def _combine_results(idatas: dict[str, xr.DataTree], ranking: pd.DataFrame) -> xr.DataTree:
    """Return the most probable model's result, with every model's under ``models``."""
    results = {name: idata.copy() for name, idata in idatas.items()}
    for name, result in results.items():
        scores = ranking.loc[[name], ["log_evidence", "mcse", "probability"]].to_dict("index")
        result.attrs = {**result.attrs, "formula": name, **scores[name]}
    combined = results[ranking.index[0]].copy()
    children = {str(number): result for number, result in enumerate(results.values(), 1)}
    combined["models"] = xr.DataTree(children=children)
    return combined


def _fit_widths(problem: Problem, sampling: Sampling) -> dict[str, Scores]:
    model, fits = ppl_models.regression_design(problem.design, problem.prior), {}
    for width, factor in PRIOR_WIDTHS.items():
        pm.set_data({"prior_width": factor}, model=model)
        idata = sampling.run(model)
        scored = width == "given" and cross_validation.is_within_limits(problem.design.trials)
        fits[width] = Scores(
            validation.convergence(idata, regression.get_parameters(idata), model=model),
            sampling.estimate_evidence(idata, model),
            cross_validation.compute_loo(idata) if scored else None,
            idata if width == "given" else None,
        )
    return fits


def _get_model_fields(fit: Scores, ranking: pd.Series) -> dict[str, object]:
    return {
        **ranking[["probability", "log_bayes_factor"]],
        "log_evidence": get_evidence_fields(fit.evidence),
        "convergence": get_convergence_fields(fit.convergence),
    }


def _format_tables(
    tables: dict[str, pd.DataFrame],
    inclusion: pd.DataFrame,
    averaged: pd.DataFrame,
    loo: pd.DataFrame | None,
) -> dict[str, pd.DataFrame]:
    """Return the tables to show, as text, by heading."""
    given = tables["given"][["log_evidence", "mcse", "log_bayes_factor", "probability"]]
    format_cell = "{probability:.3f} ({log_bayes_factor:.2f})".format_map
    sections = {
        "Evidence": format_columns(given, pd.Series(0.01, given.index)),
        "Probability (log Bayes factor) with the width of the priors": pd.DataFrame(
            {width: table.apply(format_cell, axis=1) for width, table in tables.items()}
        ),
    }
    if len(inclusion):
        heading = "Inclusion of terms (the last two columns are log Bayes factors too)"
        shown = inclusion.drop(columns=["bayes_factor", "reliable"])
        shown = shown.rename(columns=lambda name: name.removeprefix("log_bayes_factor_"))
        sections[heading] = format_columns(shown, pd.Series(0.01, shown.index))
    if len(averaged):
        heading = "Model-averaged coefficients (0 in a model without them)"
        # An improbable coefficient's tiny sd must not set the precision of all.
        spread = averaged["sd"] / averaged["probability"] ** 0.5
        estimates = format_columns(averaged[["mean", "sd", "lower", "upper"]], spread)
        estimates = estimates.rename(columns=regression.HEADINGS)
        sections[heading] = estimates.assign(
            probability=averaged["probability"].map("{:.3f}".format)
        )
    if loo is not None:
        heading = "Leave-one-out prediction (ArviZ's LOO; a higher elpd is better)"
        sections[heading] = format_columns(loo, pd.Series(0.1, loo.index))
    return sections
