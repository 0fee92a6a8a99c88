"""The plots of the sampler tests."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from validation.diagnostics.draws import Quantity
from validation.plots.panels import MAX_PANELS, create_grid, shorten_label

from .statistics import GRID


def plot_ecdf_differences(curves: Mapping[str, np.ndarray], level: float, verdict: str) -> Figure:
    """Draw ECDFs minus the uniform one, each in a band that it leaves with chance `level`."""
    figure, panels = _create_panels(list(curves))
    tail = level / (2 * len(GRID))
    for axes, values in zip(panels, curves.values(), strict=True):
        count = len(values)
        edges = stats.binom.ppf(tail, count, GRID) - 0.5, stats.binom.isf(tail, count, GRID) + 0.5
        axes.fill_between(GRID, *(edge / count - GRID for edge in edges), color="0.87", lw=0)
        axes.axhline(0, color="0.5", lw=0.6)
        axes.plot(GRID, (values[:, None] < GRID).mean(axis=0) - GRID)
        axes.set(xlim=(0, 1), xlabel="percentile")
    figure.supylabel("ECDF minus uniform", fontsize="medium")
    figure.suptitle(f"{verdict} (grey: simultaneous band at level {level:.1g})", fontsize="medium")
    return figure


def plot_histograms(
    scalars: Mapping[str, Mapping[str, Quantity]], exact: Mapping[str, Any]
) -> Figure:
    """Draw each sampler's histogram of each quantity, over its exact density if known."""
    figure, panels = _create_panels(list(scalars)[:MAX_PANELS])
    legend = {}
    for axes, (label, by_run) in zip(panels, scalars.items(), strict=False):
        ranges = [np.quantile(scalar.values, [0.002, 0.998]) for scalar in by_run.values()]
        low, high = np.min(ranges), np.max(ranges)
        if all(scalar.is_integer for scalar in by_run.values()):
            width = np.ceil((high - low + 1) / 40)
            edges = np.arange(np.floor(low), high + width + 1, width) - 0.5
        else:
            edges = np.histogram_bin_edges([low, high], 40)
        if label in exact:
            heights = np.diff(exact[label].cdf(edges)) / np.diff(edges)
            legend["exact"] = axes.stairs(heights, edges, fill=True, color="0.85")
        for name, scalar in by_run.items():
            fractions = np.histogram(scalar.values, edges)[0] / scalar.values.size
            legend[name] = axes.stairs(fractions / np.diff(edges), edges, lw=1.4)
    figure.supylabel("density", fontsize="medium")
    key = figure.legend(
        legend.values(),
        map(shorten_label, map(str, legend)),
        loc="outside right upper",
        frameon=False,
    )
    if len(panels) < len(scalars):
        figure.suptitle(f"{len(panels)} of {len(scalars):,} quantities")
    for text in key.get_texts():
        text.set_parse_math(False)
    return figure


def _create_panels(titles: list[str]) -> tuple[Figure, list[Axes]]:
    figure, panels = create_grid(len(titles), min(len(titles), 3), width=4.4, height=3)
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(shorten_label(title), parse_math=False)
    return figure, panels
