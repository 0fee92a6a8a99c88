"""Where the draws lie, alone or against the exact distribution."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from arviz_stats.base import array_stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from validation.diagnostics import draws
from validation.diagnostics.draws import Names, Quantity
from validation.diagnostics.exact import pair_with_exact
from validation.plots.panels import (
    MAX_PANELS,
    create_grid,
    draw_panels,
    select_quantities,
    shorten_label,
)


def density(idata: Any, var_names: Names = None) -> Figure:
    """Draw each quantity's density, with all chains pooled."""
    return draw_panels(select_quantities(idata, var_names), draw_density)


def against_exact(idata: Any, exact: Mapping[str, Any]) -> Figure:
    """Draw histograms under the exact densities, over the whole range and zoomed in.

    `exact` is as in `validation.compare_to_exact`.
    """
    pairs = list(pair_with_exact(draws.get_posterior(idata), exact).items())[: MAX_PANELS // 2]
    figure, axes = create_grid(2 * len(pairs), columns=2)
    for (scalar, distribution), whole, zoomed in zip(pairs, axes[::2], axes[1::2], strict=True):
        values = scalar.values[np.isfinite(scalar.values)]
        low, high = distribution.ppf([0.001, 0.999])
        ends = [end for end in distribution.support() if np.isfinite(end)]
        reach = np.concatenate([values, ends, [low, high]])
        for ax, limits, view in [
            (whole, (reach.min(), reach.max()), "whole range"),
            (zoomed, _get_central_range(distribution.ppf), "zoomed"),
        ]:
            _draw_overlay(ax, values, distribution, *limits)
            ax.set_title(f"{shorten_label(scalar.label)}, {view}", parse_math=False)
        whole.set_ylabel("Probability" if hasattr(distribution, "pmf") else "Density")
    axes[0].legend(frameon=False, fontsize="small")
    return figure


def draw_density(ax: Axes, scalar: Quantity, prior: np.ndarray | None = None) -> None:
    """Draw one panel of `density`, with the density of the draws of its `prior` dashed."""
    is_discrete = scalar.is_integer and np.ptp(scalar.values) <= 60
    ax.locator_params(axis="x", integer=bool(is_discrete))
    low, high = _get_central_range(lambda shares: np.quantile(scalar.values, shares))
    if is_discrete:
        points, counts = np.unique(scalar.values, return_counts=True)
        ax.bar(points, counts / counts.sum(), color="C0")
        if prior is not None:
            points = np.arange(points[0] - 1, points[-1] + 2)
            ax.plot(points, [np.mean(prior == point) for point in points], "o", color="C1")
    else:
        if (curve := _estimate_density(scalar.values.ravel(), low, high)) is None:
            # Smoothing would hide that the chains hardly moved.
            ax.hist(scalar.values.ravel(), bins=30, density=True, color="C0")
        else:
            ax.plot(*curve, color="C0")
        if prior is not None:
            _draw_prior(ax, prior, low, high)
    ax.set(ylim=(0, None), yticks=[])
    ax.spines["left"].set_visible(False)


def _draw_prior(ax: Axes, prior: np.ndarray, low: float, high: float) -> None:
    """Draw the prior near a posterior that spans `low` to `high`, which it must not squeeze."""
    width, top = high - low, ax.get_ylim()[1]
    prior_low, prior_high = _get_central_range(lambda shares: np.quantile(prior, shares))
    if (curve := _estimate_density(prior, prior_low, prior_high)) is None:
        return
    # A wide prior is cut off. One in conflict with the posterior is shown where it lies.
    is_disjoint = prior_high < low or prior_low > high
    reach = np.inf if is_disjoint else width / 2
    grid = np.linspace(max(prior_low, low - reach), min(prior_high, high + reach), 200)
    heights = np.interp(grid, *curve)
    ax.plot(grid, heights, "--", color="C1", zorder=3, clip_on=heights.max() > top)
    ax.set_ylim(0, max(top, min(1.05 * heights.max(), 3 * top)))


def _estimate_density(
    values: np.ndarray, low: float, high: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return ArviZ's kernel density between `low` and `high`, or None for few distinct values."""
    inside = values[(values >= low) & (values <= high)]
    if len(np.unique(inside[:: 1 + len(inside) // 1000])) < 30:
        return None
    # ArviZ's choice of bandwidth is not invariant to extreme scales.
    grid, heights, _ = array_stats.kde((inside - low) / (high - low))
    return low + grid * (high - low), heights * len(inside) / len(values) / (high - low)


def _get_central_range(quantile: Any) -> tuple[float, float]:
    """Return the range of nearly all the mass, cutting tails that would hide the rest."""
    lowest, low, high, highest = quantile([0.0002, 0.05, 0.95, 0.9998])
    margin = 1.5 * (high - low) or np.inf
    return max(lowest, low - margin), min(highest, high + margin)


def _draw_overlay(ax: Axes, values: np.ndarray, distribution: Any, low: float, high: float) -> None:
    if hasattr(distribution, "pmf"):
        width = np.ceil((high - low + 1) / 60)
        edges = np.arange(low - 0.5, high + width, width)
        heights = np.diff(distribution.cdf(edges)) / width
        ax.plot(edges[:-1] + width / 2, heights, "k.", label="exact")
    else:
        edges = np.linspace(low, high, 61)
        # Quantiles put points on a peak, however narrow it is beside the range.
        peak = distribution.ppf(np.linspace(0.001, 0.999, 61))
        points = np.union1d(np.linspace(low, high, 401)[1:-1], peak[(peak > low) & (peak < high)])
        ax.plot(points, distribution.pdf(points), "k", linewidth=1.2, label="exact")
    heights = np.histogram(values, edges)[0] / np.diff(edges) / max(1, values.size)
    ax.stairs(heights, edges, fill=True, alpha=0.6, label="sampled")
    if not hasattr(distribution, "pmf"):
        # A density may be infinite at a bound.
        typical = max(heights.max(), *distribution.pdf(distribution.ppf([0.25, 0.5, 0.75])))
        ax.set_ylim(0, min(ax.get_ylim()[1], 3 * typical))
