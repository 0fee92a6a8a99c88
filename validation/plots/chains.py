"""How the chains moved: traces, ranks, autocorrelation, acceptance and Geweke's scores."""

from typing import Any

import numpy as np
from arviz_stats.base import array_stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from custom_steps.toolkit import compute_mean_ess
from validation.diagnostics import draws
from validation.diagnostics.draws import Names, Quantity
from validation.diagnostics.stationarity import compute_geweke_z
from validation.diagnostics.verdict import NEGLIGIBLE_AUTOCORRELATION, compute_geweke_limit
from validation.plots.panels import (
    create_grid,
    cycle_colors,
    draw_panels,
    select_quantities,
    shorten_label,
)

MAX_POINTS = 1600
MAX_NAMES = 25


def trace(idata: Any, var_names: Names = None) -> Figure:
    """Draw each chain against its iterations, a long one at evenly spaced draws."""
    return draw_panels(select_quantities(idata, var_names), draw_trace)


def rank(idata: Any, var_names: Names = None) -> Figure:
    """Draw how far each chain's ranks are from uniform; a single chain is split in halves."""
    return draw_panels(select_quantities(idata, var_names), draw_ranks)


def autocorrelation(idata: Any, var_names: Names = None) -> Figure:
    """Draw each chain's autocorrelation, with the level of 0.05 that counts as negligible."""
    return draw_panels(select_quantities(idata, var_names), draw_autocorrelation)


def acceptance(idata: Any) -> Figure:
    """Draw the acceptance probability by iteration, with each chain's local mean."""
    rates = draws.get_acceptance_probabilities(idata)
    if rates is None:
        raise ValueError("The result's sample_stats hold no acceptance probabilities")
    figure, (ax,) = create_grid(1, columns=1, width=5.5, height=3)
    steps = _get_thinned_indices(rates)
    starts = np.arange(0, rates.shape[1], max(1, rates.shape[1] // 50))
    lengths = np.diff(starts, append=rates.shape[1])
    for chain, color in zip(rates, cycle_colors(), strict=False):
        ax.plot(steps, chain[steps], ".", color=color, markersize=2, alpha=0.25)
        local = np.add.reduceat(chain, starts) / lengths
        ax.plot(starts + lengths / 2, local, color=color, zorder=3)
    ax.set(xlabel="Draw", ylabel="Acceptance probability", ylim=(-0.03, 1.03))
    ax.set_title(f"Mean {rates.mean():.3g}")
    return figure


def geweke(idata: Any, var_names: Names = None) -> Figure:
    """Draw Geweke's z for every quantity and chain, with the limit that the verdict uses."""
    scalars = select_quantities(idata, var_names)
    z = np.array([[compute_geweke_z(chain)[0] for chain in scalar.values] for scalar in scalars])
    figure, (ax,) = create_grid(1, columns=1, width=5.5, height=1.6 + 0.2 * min(len(z), MAX_NAMES))
    rows = np.arange(1, len(z) + 1)
    ax.axvspan(-1.96, 1.96, color="0.92")
    for side in (-1, 1):
        ax.axvline(side * compute_geweke_limit(z), color="0.3", linestyle="--", linewidth=1)
    for chain, color in zip(z.T, cycle_colors(), strict=False):
        ax.plot(chain, rows, "o", color=color, markersize=4, rasterized=len(z) > MAX_NAMES)
    ax.set(xlabel="Geweke's z", ylim=(len(z) + 0.7, 0.3))
    if len(z) <= MAX_NAMES:
        ax.set_yticks(rows, [shorten_label(scalar.label) for scalar in scalars], parse_math=False)
    else:
        ax.set_ylabel("Quantity, in order")
    if untested := np.isnan(z).sum():
        ax.set_title(f"{untested:,} of {z.size:,} too short or constant", fontsize="medium")
    return figure


def draw_trace(ax: Axes, scalar: Quantity) -> None:
    """Draw one panel of `trace`."""
    # ArviZ's trace and rank plots would warn of the ESS of the few draws that are shown.
    steps = _get_thinned_indices(scalar.values)
    for chain, color in zip(scalar.values, cycle_colors(), strict=False):
        ax.plot(steps, chain[steps], color=color, linewidth=0.6, alpha=0.8)
    ax.set_xlabel("Draw")


def draw_ranks(ax: Axes, scalar: Quantity) -> None:
    """Draw one panel of `rank`."""
    values = scalar.values
    if len(values) == 1:
        values = values[0, values.size % 2 :].reshape(2, -1)
    # Kolmogorov's band holds for independent draws without ties; a fixed shuffle breaks the ties.
    length = values.shape[1]
    kept = int(np.clip(length / _estimate_autocorrelation_time(scalar), min(20, length), 200))
    values = values[:, np.linspace(0, length - 1, kept, dtype=int)]
    order = np.lexsort([np.random.default_rng(0).random(values.size), values.ravel()])
    ranks = np.sort(np.argsort(order).reshape(values.shape) + 1) / values.size
    for chain, color in zip(ranks, cycle_colors(), strict=False):
        ax.plot(chain, np.arange(1, kept + 1) / kept - chain, color=color)
    ax.set(xlabel="Fractional rank", ylabel="ECDF minus uniform")
    limit = special.kolmogi(0.01 / len(ranks)) * np.sqrt((1 - 1 / len(ranks)) / kept)
    ax.axhspan(-limit, limit, color="0.92", zorder=0)


def draw_autocorrelation(ax: Axes, scalar: Quantity) -> None:
    """Draw one panel of `autocorrelation`."""
    correlation_time = _estimate_autocorrelation_time(scalar)
    values = scalar.values[:, -int(20_000 + 500 * correlation_time) :]
    lags = min(int(np.clip(4 * correlation_time, 20, 2000)), values.shape[1])
    scaled = (values - values.mean()) / np.ptp(scalar.values)
    # A chain that never moved has no autocorrelation, and gets no line.
    with np.errstate(divide="ignore", invalid="ignore"):
        correlations = array_stats.autocorr(scaled)[:, :lags]
    for chain, color in zip(correlations, cycle_colors(), strict=False):
        ax.plot(chain, color=color)
    ax.set_xlabel("Lag")
    ax.axhspan(-NEGLIGIBLE_AUTOCORRELATION, NEGLIGIBLE_AUTOCORRELATION, color="0.9")


def _estimate_autocorrelation_time(scalar: Quantity) -> float:
    """Return the rough number of draws that are worth one independent draw within a chain.

    A gap between chains must not count, or it would widen the band that is to show it.
    """
    values = scalar.values[:, -50_000:]
    return np.fmax(1, values.size / compute_mean_ess(values - values.mean(axis=1, keepdims=True)))


def _get_thinned_indices(values: np.ndarray) -> np.ndarray:
    return np.arange(0, values.shape[1], -(-values.size // MAX_POINTS))
