"""The page of a comparison of regressions."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import xarray as xr

from custom_steps.toolkit import replace_atomically
from ppl_models.linear_predictor import get_group_effects
from validation import plots, regression
from validation.html.rendering import encode_figure, render_template


def write_comparison_report(
    path: Path,
    idatas: Mapping[str, xr.DataTree],
    *,
    verdict: str,
    sampling: Sequence[str],
    headline: str,
    warnings: Sequence[str],
    notes: Sequence[str],
    tables: Mapping[str, pd.DataFrame],
) -> None:
    """Write the comparison's `tables`, and then the estimates of each model in `idatas`.

    The page opens with the `verdict` on all runs and its sentences `sampling`, beside the
    comparison's `headline` and `warnings`. `notes` describe the data.
    """
    with replace_atomically(path) as temporary, plt.ioff():
        page = render_template(
            "comparison.html",
            title=f"Comparison of {len(idatas)} models",
            verdict=verdict,
            sampling=sampling,
            headline=headline,
            warnings=warnings,
            notes=notes,
            tables=tables,
            models=[(name, *_summarize_model(idata)) for name, idata in idatas.items()],
        )
        temporary.write_text(page, encoding="utf-8")


def _summarize_model(idata: xr.DataTree) -> tuple[list[pd.DataFrame], str | None]:
    coefficients = regression.summarize_coefficients(idata)
    tables = [coefficients, regression.summarize_auxiliary(idata)]
    if get_group_effects(idata["posterior"]):
        tables.append(regression.summarize_groups(idata))
    has_predictors = any(name != "Intercept" for name in coefficients.index)
    image = encode_figure(plots.odds_ratios(idata)) if has_predictors else None
    return [regression.format_table(table) for table in tables if len(table)], image
