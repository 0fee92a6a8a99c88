"""The plot of a Bayes factor against a prior's width."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from validation.evidence.bayes_factors import format_odds
from validation.plots.panels import create_grid, shorten_label

if TYPE_CHECKING:
    from validation.evidence.robustness import PriorRobustness


def plot_robustness(result: PriorRobustness) -> Figure:
    """Draw the Bayes factor and its 95% Monte Carlo band against the prior's width."""
    table, fitted = result.table, result.bayes_factor
    widths, log_factors = table.index.to_numpy(), table["log_bayes_factor"].to_numpy()
    margins, unreliable = 1.96 * table["mcse"].to_numpy(), ~table["reliable"].to_numpy()
    figure, (ax,) = create_grid(1, columns=1, width=6, height=4)
    ax.axhline(0, color="0.5", linewidth=1)
    bounds = log_factors - margins, log_factors + margins
    ax.fill_between(widths, *bounds, alpha=0.25, linewidth=0, label="95% Monte Carlo interval")
    ax.plot(widths, log_factors, ".-")
    label = f"fitted prior: {format_odds(fitted.estimate)}"
    ax.plot(result.fitted_width, fitted.estimate, "o", color="C1", label=label)
    if unreliable.any():
        ax.plot(widths[unreliable], log_factors[unreliable], "x", color="C3", label="unreliable")

    # The axis holds natural logs, because a Bayes factor can overflow.
    limits = np.array(ax.get_ylim()) / np.log(10)
    if np.ptp(limits) > 3:
        ticks = ticker.MaxNLocator(7, integer=True).tick_values(*limits) * np.log(10)
    else:
        locator = ticker.LogLocator(subs=(1, 3)) if np.ptp(limits) > 1 else ticker.MaxNLocator(6)
        factors = np.asarray(locator.tick_values(*10**limits))
        ticks = np.log(factors[factors > 0])
    ticks = ticks[(ticks >= ax.get_ylim()[0]) & (ticks <= ax.get_ylim()[1])]
    ax.set_yticks(ticks, [format_odds(tick) for tick in ticks])
    ax.set_xscale("log")
    is_narrow = widths[-1] / widths[0] < 1000
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    ax.set_xlabel(shorten_label(str(table.index.name)), parse_math=False)
    ax.set_ylabel("Bayes factor")
    first, second = (textwrap.shorten(name, 64) for name in fitted.names or ("", ""))
    ax.set_title(
        f"Above 1 favours {first}\nBelow 1 favours {second}", size="medium", parse_math=False
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
