"""What the figures share: choosing quantities, laying out panels and writing names as text."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from validation.diagnostics import draws
from validation.diagnostics.draws import Names, Quantity

MAX_PANELS = 12


def select_quantities(idata: Any, var_names: Names) -> list[Quantity]:
    """Return the scalars of the named variables and elements, or all."""
    scalars = draws.split_quantities(draws.get_posterior(idata))
    names = [var_names] if isinstance(var_names, str) else var_names
    return (
        [scalar for name in names for scalar in draws.select_quantities(scalars, name)]
        if names
        else scalars
    )


def draw_panels(scalars: Sequence[Quantity], draw: Callable[[Axes, Quantity], None]) -> Figure:
    """Draw a titled panel for each of the first quantities, constants last."""
    drawable = sorted(scalars, key=lambda scalar: scalar.constant)[:MAX_PANELS]
    figure, axes = create_grid(len(drawable), columns=min(3, len(drawable)))
    for ax, scalar in zip(axes, drawable, strict=False):
        if reason := describe_undrawable(scalar):
            ax.text(0.5, 0.5, reason, ha="center", transform=ax.transAxes)
            ax.set(xticks=[], yticks=[])
        else:
            draw(ax, scalar)
        ax.set_title(shorten_label(scalar.label), parse_math=False)
    if len(drawable) < len(scalars):
        figure.suptitle(f"{len(drawable)} of {len(scalars):,} quantities")
    return figure


def create_grid(
    count: int, columns: int, width: float = 4, height: float = 2.6
) -> tuple[Figure, list[Axes]]:
    """Make a figure with that many panels, each of that size in inches."""
    rows = -(-count // columns)
    figure = plt.figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, [style_axes(figure.add_subplot(rows, columns, i + 1)) for i in range(count)]


def style_axes(ax: Axes) -> Axes:
    """Apply the style of all figures to `ax`, and return it."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.locator_params(nbins=5)
    return ax


def cycle_colors() -> Iterable[str]:
    """Return each chain's colour, the same in every figure."""
    return itertools.cycle(f"C{index}" for index in range(10))


def shorten_label(label: str) -> str:
    """Fit a name from users' data on one short line."""
    text = "".join(letter if letter.isprintable() else " " for letter in label)
    return text if len(text) <= 36 else f"{text[:20]}…{text[-15:]}"


def describe_undrawable(scalar: Quantity) -> str | None:
    """Return why `scalar` cannot be drawn, or None if it can."""
    if not scalar.finite:
        return "NaN or infinite draws"
    if scalar.values.shape[1] < 4:
        return "too few draws"
    return f"always {scalar.values[0, 0]:g}" if scalar.constant else None
