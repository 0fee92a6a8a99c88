"""From figures and tables to one HTML file that needs no other."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from validation.diagnostics.draws import Quantity
from validation.plots.panels import describe_undrawable, style_axes
from validation.precision import format_columns

MAX_ROWS = 1000


def render_template(name: str, **context: Any) -> str:
    """Fill the template called `name`. All text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("validation.html", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["cells"] = _format_cells
    return environment.get_template(name).render(**context)


def encode_figure(figure: Figure, kind: str = "svg") -> str:
    """Return `figure` as a data URL of the image format `kind`, and close it."""
    buffer = io.BytesIO()
    with plt.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        # The browser draws an SVG's text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format=kind, dpi=110, metadata={"Date": None})
    plt.close(figure)
    return _make_data_url(buffer, "svg+xml" if kind == "svg" else kind)


def _encode_canvas(canvas: FigureCanvasAgg) -> str:
    """Draw `canvas` as a PNG with a palette, which is smaller and faster to compress."""
    canvas.draw()
    buffer, image = io.BytesIO(), Image.fromarray(np.asarray(canvas.buffer_rgba()))
    image.quantize(256, Image.Quantize.FASTOCTREE).save(buffer, "png", compress_level=2)
    return _make_data_url(buffer, "png")


def _make_data_url(buffer: io.BytesIO, media_subtype: str) -> str:
    return f"data:image/{media_subtype};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_cards(
    scalars: Sequence[Quantity], draw: Callable[[Axes, Quantity], None]
) -> list[tuple[str, str | None, str | None]]:
    """Return each scalar's label, and its image or else the reason that it has none.

    The page arranges these small images for any width. They share one figure with fixed margins,
    since creating and laying out axes takes several times as long as drawing on them.
    """
    figure = Figure(figsize=(4, 2.4), dpi=110)
    canvas = FigureCanvasAgg(figure)
    ax = style_axes(figure.add_axes((0.18, 0.2, 0.78, 0.72)))
    # Fixed positions save measuring every tick label again for each label and title.
    ax.xaxis.set_label_coords(0.5, -0.17)
    ax.yaxis.set_label_coords(-0.18, 0.5)
    ax.set_title("", y=1)
    cards = []
    for scalar in scalars:
        if not (reason := describe_undrawable(scalar)):
            for artist in [*ax.lines, *ax.patches, *ax.collections]:
                artist.remove()
            ax.relim()
            ax.autoscale()
            draw(ax, scalar)
        cards.append((scalar.label, None if reason else _encode_canvas(canvas), reason))
    return cards


def _format_cells(table: pd.DataFrame) -> list[tuple[str, list[str]]]:
    """Write each row's name and values, with enough digits to show their spread."""
    table = table.head(MAX_ROWS)
    text = format_columns(table, None if "sd" in table else table.get("mcse"))
    labels = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in table.index]
    return list(zip(labels, text.to_numpy().tolist(), strict=True))
