"""``hastings fit``: one regression."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ppl_models
import validation
from custom_steps.toolkit import replace_atomically
from ppl_models.families import GAUSSIAN, LOGISTIC
from ppl_models.predictions import NewRows
from validation import regression
from validation.precision import format_columns

from .destinations import Destinations
from .hypotheses import Hypotheses, get_hypothesis_fields
from .regressions import Problem, describe_data, get_data_fields
from .runs import Sampling, get_convergence_fields, get_evidence_fields, write_files
from .tables.reading import Table
from .terminal import VERDICT_STYLES, print_json, print_table, print_text


def run(
    table: Table,
    problem: Problem,
    new: NewRows | None,
    hypotheses: Hypotheses,
    sampling: Sampling,
    to: Destinations,
    effects: bool,
    json: bool,
) -> bool:
    """Fit, print and write the files. Return whether the run converged."""
    design, title = problem.design, f"{problem.design.family.title}: {problem.formula}"
    model = ppl_models.regression_design(design, problem.prior)
    hypotheses.check_syntax(model)
    idata = sampling.run(model)
    check = validation.convergence(idata, regression.get_parameters(idata), model=model)
    evidence = sampling.estimate_evidence(idata, model)
    factors = hypotheses.evaluate(idata, model, sampling)
    priors = _get_prior_tables(problem)
    auxiliary = regression.summarize_auxiliary(idata)
    notes = problem.notes + (_describe_new_groups(new) if new else [])

    if json:
        document = {
            "formula": problem.formula,
            "coefficients": regression.summarize_coefficients(idata).to_dict("index"),
            **auxiliary.to_dict("index"),
            **_get_group_fields(idata, problem, effects),
            "priors": next(iter(priors.values())).to_dict("index") if design.names else {},
            **get_data_fields(table, design),
            "convergence": get_convergence_fields(check),
            "log_evidence": get_evidence_fields(evidence),
            **({"hypotheses": get_hypothesis_fields(factors)} if factors else {}),
            "notes": notes,
        }
        print_json(document)
    else:
        print_text(title, "bold")
        print_text(describe_data(table, design))
        if design.names:
            print_table(regression.format_table(regression.summarize_coefficients(idata)))
        if len(auxiliary):
            print_table(regression.format_table(auxiliary))
        if design.groups:
            scale = design.family.scale
            print_text(f"Variation between groups, in {scale} (--effects lists each group):")
            print_table(regression.format_table(regression.summarize_groups(idata)))
        for name, summary in regression.summarize_effects(idata).items() if effects else ():
            print_table(regression.format_table(summary).rename_axis(name))
        for heading, prior in priors.items():
            print_text(f"{heading}:")
            print_table(format_columns(prior, digits=3))
        for note in notes:
            print_text(note, "yellow")
        print_text(check.headline(), VERDICT_STYLES[check.verdict])
        print_text(evidence.headline())
        for factor in factors.values():
            print_text(f"\n{factor.headline()}", "bold" if factor.reliable else "yellow")

    def write_predictions(path: Path) -> None:
        if new:
            predictions = new.predict(idata, sampling.seed).set_axis(
                np.arange(1, len(new.index) + 1)
            )
            with replace_atomically(path) as temporary:
                predictions.to_csv(
                    temporary,
                    index_label="row",
                    float_format="%.6g" if design.family == LOGISTIC else "%.12g",
                )

    write_files(
        idata,
        to,
        json,
        write_predictions,
        model=model,
        evidence=evidence,
        title=title,
        random_seed=sampling.seed,
        notes=[
            *describe_data(table, design).splitlines(),
            *notes,
            *(factor.headline() for factor in factors.values()),
        ],
        tables=priors,
    )
    return check.verdict == "pass"


def _get_prior_tables(problem: Problem) -> dict[str, pd.DataFrame]:
    prior, design = problem.prior, problem.design
    normal = pd.DataFrame({"mean": prior.mean, "sd": prior.sd}, design.names)
    tables = {"Normal priors, in the units of the coefficients": normal} if design.names else {}
    if design.groups:
        heading = "Half-normal priors on the sds between groups"
        if any(term.correlated and len(term.names) > 1 for term in design.groups):
            heading += (
                f" (predictors centred unless set), and LKJ({prior.lkj_eta:g}) on correlations"
            )
        tables[heading] = pd.DataFrame({"scale": _get_group_scales(problem)})
    if name := design.family.auxiliary:
        label = name if design.family == GAUSSIAN else f"1 / sqrt({name})"
        tables[f"Half-normal prior on {label}"] = pd.DataFrame({"scale": [prior.unit]}, [label])
    return tables


def _get_group_scales(problem: Problem) -> dict[str, float]:
    pairs = zip(problem.design.groups, problem.prior.group_factors, strict=True)
    return {name: factor[i, i] for term, factor in pairs for i, name in enumerate(term.names)}


def _get_group_fields(idata: Any, problem: Problem, effects: bool) -> dict[str, Any]:
    if not problem.design.groups:
        return {}
    tables = regression.summarize_group_parameters(idata)
    groups = {
        "levels": {term.grouping: len(term.levels) for term in problem.design.groups},
        "sd": {},
        "correlation": {},
        **{kind: table.to_dict("index") for kind, table in tables.items()},
        "priors": {"sd_scale": _get_group_scales(problem), "lkj_eta": problem.prior.lkj_eta},
    }
    if effects:
        groups["effects"] = {
            n: t.to_dict("index") for n, t in regression.summarize_effects(idata).items()
        }
    return {"groups": groups}


def _describe_new_groups(new: NewRows) -> list[str]:
    return [
        f"Predictions: {count:,} of {len(new.index):,} rows are in new groups of {name}, whose "
        "effects are drawn from the population."
        for name, count in new.count_new_group_rows().items()
        if count
    ]
