"""Plots of chains on the teaching targets of `ppl_models`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import custom_steps as cs
from custom_steps.toolkit import compute_ess_and_rhat
from ppl_models import TeachingTarget

PATH_STEPS = 300


def plot_walks(
    target: TeachingTarget,
    proposals: Mapping[str, cs.Proposal],
    draws: int = 5000,
    random_seed: Any = None,
) -> Figure:
    """Run one chain per proposal from the target's start, with nothing discarded, and draw each.

    Parameters
    ----------
    target
        A target in one or two dimensions.
    proposals
        By title. Each gets a column: the chain over the exact density, then its trace. The
        acceptance rate and the smallest bulk ESS stand under the title.
    draws
        The length of each chain. In two dimensions, the first 300 steps are joined into a path.
    random_seed
    """
    figure = Figure(figsize=(2.5 + 3.5 * len(proposals), 6), layout="constrained")
    axes = figure.subplots(2, len(proposals), sharey="row", squeeze=False, height_ratios=[3, 2])
    for (title, proposal), (above, below) in zip(proposals.items(), axes.T, strict=True):
        idata = cs.sample(
            draws,
            tune=0,
            chains=1,
            model=target.model,
            proposal=proposal,
            initvals=target.start,
            random_seed=random_seed,
            quiet=True,
            compute_convergence_checks=False,
        )
        chain = idata["posterior"]["x"].to_numpy().reshape(draws, -1)
        path = np.vstack([np.ravel(target.start["x"]), chain])
        (_plot_over_curve if chain.shape[1] == 1 else _plot_over_contours)(above, target, path)
        below.plot(path, linewidth=0.5)
        below.set(xlabel="iteration", ylabel="x")
        accepted = float(idata["sample_stats"]["accepted"].mean())
        ess = np.nan_to_num(compute_ess_and_rhat(chain[None])[0]).min()
        above.set_title(f"{title}\naccepts {accepted:.1%}, ESS {ess:,.0f}", parse_math=False)
    axes[0, 0].legend(loc="upper left", frameon=False, fontsize="small")
    return figure


def plot_step_sizes(
    target: TeachingTarget, *step_sds: float, draws: int = 5000, random_seed: Any = None
) -> Figure:
    """Draw `plot_walks` for random walks with normal steps of these standard deviations."""
    walks = {f"step sd {sd:g}": cs.RandomWalk(sd) for sd in step_sds}
    return plot_walks(target, walks, draws, random_seed)


def _plot_over_curve(axes: Axes, target: TeachingTarget, path: np.ndarray) -> None:
    exact = target.exact["x"]
    grid = exact.mean() + exact.std() * np.linspace(-4, 4, 400)
    density = target.density(grid)
    grid, density = grid[density > 1e-5], density[density > 1e-5]
    axes.hist(path[1:, 0], 60, range=(grid[0], grid[-1]), density=True, alpha=0.6, label="draws")
    axes.plot(grid, density, "black", label="exact")
    axes.plot(path[0, 0], 0, "C3o", clip_on=False, label="start")
    axes.set(xlabel="x", ylabel="density", ylim=(0, 1.7 * density.max()))


def _plot_over_contours(axes: Axes, target: TeachingTarget, path: np.ndarray) -> None:
    ranges = [exact.interval(0.9995) for exact in target.exact["x"]]
    x, y = np.meshgrid(*(np.linspace(low, high, 80) for low, high in ranges))
    axes.contour(x, y, target.density(np.dstack([x, y])), colors="grey", linewidths=0.8)
    axes.plot(*path.T, "C0.", markersize=2, alpha=0.25, label="draws")
    axes.plot(*path[: PATH_STEPS + 1].T, "C1", linewidth=0.8, label=f"first {PATH_STEPS} steps")
    axes.plot(*path[0], "C3o", label="start")
    axes.set(xlabel="x[0]", ylabel="x[1]")
