"""Gather a run's verdicts, tables and figures into one page."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

import validation
from custom_steps.toolkit import get_pymc_model, replace_atomically
from ppl_models import layout
from validation import plots, regression
from validation.diagnostics import draws
from validation.diagnostics.draws import Names, Quantity
from validation.diagnostics.exact import compare_to_exact, pair_with_exact
from validation.diagnostics.verdict import convergence
from validation.html import contents
from validation.html.model_checks import ModelChecks, check_model
from validation.html.rendering import MAX_ROWS, encode_cards, encode_figure, render_template
from validation.plots.chains import draw_autocorrelation, draw_ranks, draw_trace
from validation.plots.densities import draw_density
from validation.plots.model_checks import MAX_PAIRED, draw_pairs, draw_predictive_check
from validation.plots.panels import MAX_PANELS
from validation.precision import format_columns

# The evidence is estimated from this many draws, unless that is unreliable.
EVIDENCE_DRAWS = 2000


def report(
    idata: Any,
    path: str | os.PathLike[str],
    *,
    model: Any = None,
    exact: Mapping[str, Any] | None = None,
    evidence: Any = None,
    var_names: Names = None,
    title: str = "Sampling report",
    notes: Sequence[str] = (),
    tables: Mapping[str, pd.DataFrame] | None = None,
    random_seed: Any = None,
) -> Path:
    """Write one self-contained HTML page on a run, and return its path.

    The page leads with the parameters. Figures show at most 12 quantities and tables at most
    1,000, and the verdict covers those that are not shown too. A long Deterministic, such as one
    value for each row, is left out unless `var_names` names it. A result of
    `ppl_models.regression_formula` gets its coefficients, groups' effects and predicted means.

    Parameters
    ----------
    idata
        Any ArviZ result.
    path
        The file to write. An existing one is replaced only when the page is complete.
    model
        The PyMC or Bambi model. With it the page has the priors, their sensitivity, a posterior
        predictive check, LOO and the evidence, or says why one is left out.
    exact
        Exact distributions, as in `compare_to_exact`.
    evidence
        A result of `log_evidence`, to show in place of a new estimate.
    var_names
        The variables to report on, in order.
    title, notes, tables
        The heading, sentences to show under the verdict, and further tables by their headings.
    random_seed
        For the evidence, and the prior and predictive draws.
    """
    with replace_atomically(path) as temporary, plt.ioff():
        var_names, left_out = contents.choose_variables(idata, var_names, get_pymc_model(model))
        dataset = draws.get_posterior(idata, var_names)
        check = convergence(idata, var_names, model=get_pymc_model(model))
        comparison = compare_to_exact(idata, exact) if exact else None
        verdicts = {result.verdict for result in (check, comparison) if result}
        scalars = draws.split_quantities(dataset)
        order = contents.sort_by_priority(dataset, scalars, check.table)
        shown, listed = np.sort(order[:MAX_PANELS]), np.sort(order[:MAX_ROWS])
        summary = _build_summary(check.table.iloc[listed], [scalars[index] for index in listed])
        main, drawn = contents.choose_main_scalars(dataset, scalars), [scalars[i] for i in shown]
        checks = check_model(idata, model, drawn, main, random_seed)
        page = render_template(
            "page.html",
            title=title,
            verdict=next(word for word in ("fail", "inconclusive", "pass") if word in verdicts),
            check=check,
            comparison=comparison,
            notes=notes,
            tables=tables or {},
            sizes=dataset.sizes,
            count=len(scalars),
            left_out=left_out,
            summary=summary,
            evidence=_describe_evidence(idata, model, evidence, random_seed),
            **_build_estimates(idata, dataset),
            checks=checks,
            **_build_check_sections(checks, drawn, main),
            **_draw_chain_figures(idata, drawn),
            exact_cards=_draw_exact_cards(idata, exact),
        )
        temporary.write_text(page, encoding="utf-8")
    return Path(path)


def _build_summary(table: pd.DataFrame, scalars: list[Quantity]) -> pd.DataFrame:
    shares = {"2.5%": 0.025, "50%": 0.5, "97.5%": 0.975}
    points = [np.quantile(s.values, list(shares.values()), method="inverted_cdf") for s in scalars]
    quantiles = dict(zip(shares, np.transpose(points), strict=True))
    return table.assign(**quantiles)[["mean", "sd", *shares, *table.columns[2:]]]


def _describe_evidence(idata: Any, model: Any, evidence: Any, random_seed: Any) -> str | None:
    if evidence is None and model is not None:
        try:
            evidence = _estimate_evidence(idata, model, random_seed)
        except ValueError as error:
            return f"No evidence can be given. {error}"
    return evidence and evidence.headline()


def _estimate_evidence(idata: Any, model: Any, random_seed: Any) -> Any:
    """Estimate the evidence from evenly spaced draws, and from all if that is unreliable."""
    sizes = draws.get_posterior(idata).sizes
    step = sizes["chain"] * sizes["draw"] // EVIDENCE_DRAWS
    if step > 1 and isinstance(idata, xr.DataTree):
        # The sampler's statistics stay whole, so that no divergence is overlooked.
        thinned = idata.copy()
        for name in {"posterior", "unconstrained_posterior"}.intersection(idata.children):
            thinned[name].dataset = idata[name].to_dataset().isel(draw=slice(None, None, step))
        evidence = validation.log_evidence(thinned, model=model, random_seed=random_seed)
        if evidence.reliable:
            return evidence
    return validation.log_evidence(idata, model=model, random_seed=random_seed)


def _build_estimates(idata: Any, dataset: xr.Dataset) -> dict[str, Any]:
    """Return the forest plots and, for a regression, its tables and predicted means."""
    names = contents.choose_forests(idata, dataset)
    forests = [(name, encode_figure(plots.forest(dataset, name))) for name in names]
    if not (regression.is_regression(idata) and {"beta", layout.SD[0]}.intersection(dataset)):
        return {"forests": forests, "regression": None}
    has_coefficients, has_means = "beta" in dataset, regression.has_likelihood_variables(idata)
    sections = {
        "family": layout.get_family(idata),
        "coefficients": regression.format_table(regression.summarize_coefficients(idata)),
        "coefficient_plot": encode_figure(plots.odds_ratios(idata)) if has_coefficients else None,
        "auxiliary": regression.format_table(regression.summarize_auxiliary(idata)),
        "groups": regression.format_table(regression.summarize_groups(idata)) if names else None,
        "means": encode_figure(plots.predicted_rates(idata)) if has_means else None,
    }
    return {"forests": forests, "regression": sections}


def _build_check_sections(
    checks: ModelChecks, drawn: list[Quantity], main: list[Quantity]
) -> dict[str, Any]:
    """Return the figures and tables of the priors, the pairs and the predictive checks."""
    intervals = {
        scalar.label: [
            "{:.4g} to {:.4g}".format(*np.quantile(checks.priors[scalar.label], [0.025, 0.975])),
            "{:.4g} to {:.4g}".format(*np.quantile(scalar.values, [0.025, 0.975])),
        ]
        for scalar in drawn
        if scalar.label in checks.priors and scalar.finite
    }
    return {
        "density_cards": encode_cards(
            drawn, lambda ax, scalar: draw_density(ax, scalar, checks.priors.get(scalar.label))
        ),
        "prior_table": pd.DataFrame(intervals, ["prior, 95%", "posterior, 95%"]).T,
        "sensitivity_table": None
        if checks.sensitivity is None
        else format_columns(checks.sensitivity, pd.Series(0.01, checks.sensitivity.index)),
        "pairs": encode_figure(draw_pairs(main[:MAX_PAIRED])) if len(main) > 1 else None,
        "predictive": [
            (check, encode_figure(draw_predictive_check(check.observed, check.replicates)))
            for check in checks.predictive
        ],
    }


def _draw_chain_figures(idata: Any, drawn: list[Quantity]) -> dict[str, Any]:
    has_acceptance = draws.get_acceptance_probabilities(idata) is not None
    return {
        "trace_cards": encode_cards(drawn, draw_trace),
        "rank_cards": encode_cards(drawn, draw_ranks),
        "autocorrelation_cards": encode_cards(drawn, draw_autocorrelation),
        "acceptance": encode_figure(plots.acceptance(idata), "png") if has_acceptance else None,
        "geweke": encode_figure(plots.geweke(idata, [scalar.label for scalar in drawn])),
    }


def _draw_exact_cards(idata: Any, exact: Mapping[str, Any] | None) -> list[tuple[str, str, None]]:
    pairs = list(pair_with_exact(draws.get_posterior(idata), exact).items()) if exact else []
    cards = []
    for scalar, distribution in pairs[: MAX_PANELS // 2]:
        dataset = xr.Dataset({"x": (("chain", "draw"), scalar.values)})
        figure = plots.against_exact(dataset, {"x": distribution})
        # The page sets the name, in any script, as a caption.
        for ax in figure.axes:
            ax.set_title(ax.get_title().removeprefix("x, "))
        cards.append((scalar.label, encode_figure(figure, "png"), None))
    return cards
