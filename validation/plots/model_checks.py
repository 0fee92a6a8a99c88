"""Posterior predictive checks, and the joint posterior of pairs of parameters."""

import textwrap
from collections.abc import Sequence
from typing import Any

import arviz_base
import arviz_plots
import numpy as np
from arviz_stats.base import array_stats
from matplotlib.figure import Figure

from validation.diagnostics.draws import Names, Quantity
from validation.plots.panels import create_grid, select_quantities, shorten_label

MAX_PAIRED = 4
MAX_POINTS = 1000
MAX_CURVES = 30
# Integer data with a wider range are drawn as cumulative distributions.
MAX_BARS = 30


def pairs(idata: Any, var_names: Names = None) -> Figure:
    """Draw a scatter plot for each pair of the first four quantities that vary."""
    scalars = [s for s in select_quantities(idata, var_names) if s.finite and not s.constant]
    if len(scalars) < 2:
        raise ValueError("A pairs plot needs two finite quantities that vary")
    return draw_pairs(scalars[:MAX_PAIRED])


def draw_pairs(scalars: Sequence[Quantity]) -> Figure:
    """Draw ArviZ's pairs plot of `scalars`, at evenly spaced draws."""
    step = -(-scalars[0].values.size // MAX_POINTS)
    posterior = {f"x{index}": s.values[:, ::step].reshape(1, -1) for index, s in enumerate(scalars)}
    size = 0.9 + 1.4 * len(scalars)
    matrix = arviz_plots.plot_pair(
        arviz_base.from_dict({"posterior": posterior}),
        marginal=False,
        backend="matplotlib",
        visuals={"scatter": {"size": 6, "alpha": 0.4, "width": 0, "rasterized": True}},
        figure_kwargs={"figsize": (size, size), "layout": "none"},
    )
    figure = matrix.get_viz("figure")
    figure.subplots_adjust(0.8 / size, 0.4 / size, 1 - 0.1 / size, 1 - 0.1 / size, 0.15, 0.15)
    labels = dict(zip(posterior, (shorten_label(s.label) for s in scalars), strict=True))
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.locator_params(nbins=3)
        # ArviZ writes each variable's name in its panel on the diagonal.
        for text in ax.texts:
            label = "\n".join(textwrap.wrap(labels[text.get_text()].replace("[", " [", 1), 16))
            text.set(text=label, parse_math=False, fontsize="medium")
            ax.spines[:].set_visible(False)
    return figure


def draw_predictive_check(observed: np.ndarray, replicates: np.ndarray) -> Figure:
    """Draw the distribution of the `observed` values over that of each row of `replicates`."""
    figure, (ax,) = create_grid(1, columns=1, width=4.5, height=3.2)
    low, high = np.quantile(replicates, [0.001, 0.999], method="inverted_cdf")
    low, high = min(low, observed.min()), max(high, observed.max())
    is_integer = bool((observed % 1 == 0).all() and (replicates % 1 == 0).all())
    if len(observed) == 1:
        ax.hist(replicates.ravel(), 20, color="0.8", label="predicted")
        ax.axvline(observed[0], color="C0", label="observed")
        ax.set_yticks([])
    elif is_integer and high - low <= MAX_BARS:
        values = np.arange(low, high + 1)
        shares = [(replicates == value).mean(axis=1) for value in values]
        lower, upper = np.quantile(shares, [0.025, 0.975], axis=1)
        ax.vlines(values, lower, upper, color="0.8", linewidth=5, label="predicted, 95%")
        ax.plot(values, [(observed == value).mean() for value in values], "o", label="observed")
        ax.set(ylabel="Share of observations", xlim=(low - 0.5, high + 0.5))
        ax.locator_params(axis="x", integer=True)
    else:
        # A kernel density needs many values, and would blur counts across 0.
        is_smooth = not is_integer and len(np.unique(observed)) >= 20
        rows = replicates[:: -(-len(replicates) // MAX_CURVES)]
        curves = [_compute_curve(row, low, high, is_smooth) for row in rows]
        style = "default" if is_smooth else "steps-post"
        for index, curve in enumerate(curves):
            label = None if index else "predicted"
            ax.plot(*curve, color="0.75", linewidth=0.7, drawstyle=style, label=label)
        ax.plot(*_compute_curve(observed, low, high, is_smooth), drawstyle=style, label="observed")
        ax.set_ylabel("Density" if is_smooth else "Cumulative share")
        if is_integer and low >= 0 and high > 10 * (np.median(observed) + 1):
            ax.set_xscale("symlog", linthresh=1, linscale=0.3)
            ax.xaxis.set_major_formatter("{x:g}")
            ax.set_xlim(low - 0.1, high)
    ax.set_xlabel("Value")
    ax.legend(frameon=False, fontsize="small")
    return figure


def _compute_curve(
    values: np.ndarray, low: float, high: float, is_smooth: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel density or the cumulative distribution of `values`, between two limits."""
    inside = values[(values >= low) & (values <= high)]
    if is_smooth and len(np.unique(inside)) > 2:
        grid, density, _ = array_stats.kde(inside, grid_len=128, bw="scott")
        return grid, density * len(inside) / len(values)
    grid = np.unique(np.quantile(values, np.linspace(0, 1, 200), method="inverted_cdf"))
    grid = np.r_[low, grid.clip(low, high), high]
    return grid, np.searchsorted(np.sort(values), grid, side="right") / len(values)
