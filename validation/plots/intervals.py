"""Forest plots, and a regression's predicted rates against the observed ones."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ppl_models import layout
from ppl_models.families import LOGISTIC
from validation import regression
from validation.diagnostics import draws
from validation.plots.panels import create_grid, shorten_label

# Beyond this many rows, a forest plot is drawn as a band with no names.
MAX_NAMED = 60
# Separated data give odds ratios that would squeeze all others into one point.
MAX_RATIO = 1e6


def forest(idata: Any, var_name: str) -> Figure:
    """Draw the mean and 95% interval of each element of a vector, such as groups' effects."""
    values = draws.get_posterior(idata, var_name)[var_name]
    if values.ndim != 3:
        raise ValueError(f"A forest plot takes a vector, but {var_name!r} has {values.dims[2:]}")
    table = regression.summarize_intervals(values).sort_values("mean", ascending=False)
    figure, ax = _draw_forest(table[["mean", "lower", "upper"]])
    if table["lower"].min() < 0 < table["upper"].max():
        ax.axvline(0, color="0.5", linewidth=1, zorder=0)
    ax.set_xlabel(shorten_label(var_name), parse_math=False)
    return figure


def odds_ratios(idata: Any) -> Figure:
    """Draw the median and 95% interval of ``exp(beta)`` for each coefficient but the intercept.

    In the count families these are rate ratios. The gaussian family gets ``beta`` itself.
    """
    table, ratio = regression.summarize_coefficients(idata), layout.get_family(idata).ratio
    table = table.drop("Intercept", errors="ignore") if len(table) > 1 else table
    if ratio is None:
        figure, ax = _draw_forest(table[["mean", "lower", "upper"]])
        ax.axvline(0, color="0.5", linewidth=1, zorder=0)
        ax.set_xlabel("Coefficient")
        return figure
    figure, ax = _draw_forest(table.filter(like=ratio).clip(1 / MAX_RATIO, MAX_RATIO))
    ax.axvline(1, color="0.5", linewidth=1, zorder=0)
    ax.set(xscale="log", xlabel=regression.HEADINGS[ratio].capitalize())
    ax.xaxis.set_major_locator(ticker.FixedLocator(_choose_ratio_ticks(*ax.get_xlim())))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    return figure


def _choose_ratio_ticks(low: float, high: float) -> list[float]:
    """Return round ticks for a log axis from `low` to `high`, among which is 1."""
    decades = np.log10(high / low)
    if decades <= 1:
        candidates = ticker.MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low - 1, high - 1)
        return [1 + tick for tick in candidates if low <= 1 + tick <= high]
    stride = int(np.ceil(decades / 5))
    multiples = (1, 2, 5) if decades < 2.5 else (1,)
    powers = 10.0 ** (stride * np.arange(-7, 8))
    return [m * power for power in powers for m in multiples if low <= m * power <= high]


def predicted_rates(idata: Any) -> Figure:
    """Draw observed against predicted means, for a result of `ppl_models.regression_formula`.

    Rows are binned by their prediction. A bar spans 95% of the means that the model expects to
    observe in its bin.
    """
    if not regression.is_regression(idata):
        raise ValueError(
            "The result is not that of a model from ppl_models.regression_formula or "
            "logistic_formula"
        )
    noun = "rate" if layout.get_family(idata) == LOGISTIC else "mean"
    rates = regression.compute_binned_rates(idata)
    figure, (ax,) = create_grid(1, columns=1, width=4.5, height=3.2)
    bars = rates["predicted"], rates["lower"], rates["upper"]
    ax.vlines(*bars, color="0.8", linewidth=5, label="expected, 95%")
    ax.plot(rates["predicted"], rates["observed"], "o", label="observed")
    limits = min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.plot(limits, limits, color="0.5", linewidth=1, zorder=0)
    ax.set(xlim=limits, ylim=limits, xlabel=f"Predicted {noun}", ylabel=f"Observed {noun}")
    ax.legend(frameon=False, loc="upper left")
    return figure


def _draw_forest(table: pd.DataFrame) -> tuple[Figure, Axes]:
    """Draw rows of a centre, a lower end and an upper end, the first at the top."""
    named, rows = len(table) <= MAX_NAMED, np.arange(len(table))
    figure, (ax,) = create_grid(
        1, columns=1, width=5.5, height=0.9 + 0.22 * len(table) if named else 4.5
    )
    centre, lower, upper = table.to_numpy().T
    ax.hlines(rows, lower, upper, linewidth=1.5 if named else 0.5, alpha=0.6, rasterized=not named)
    ax.plot(centre, rows, "o", color="C0", markersize=4 if named else 1, rasterized=not named)
    ax.set_ylim(len(table) - 0.4, -0.6)
    if named:
        ax.set_yticks(rows, [shorten_label(str(label)) for label in table.index], parse_math=False)
    else:
        ax.set(yticks=[], ylabel=f"All {len(table):,}, in order")
    return figure, ax
