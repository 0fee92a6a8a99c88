"""The directory of the demo's figures."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from custom_steps.toolkit import replace_atomically

from ..destinations import require_writable
from ..terminal import print_text


class Gallery:
    """Saves in `output`, or else in ``hastings-demo``, or else in a temporary directory."""

    def __init__(self, output: Path | None) -> None:
        self.names: list[str] = []
        self.directory = (output or Path("hastings-demo")).absolute()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            require_writable(self.directory)
        except OSError:
            if output:
                raise
            print_text(
                f"Cannot write in {self.directory}, so the figures go to a temporary directory.\n"
            )
            self.directory = Path(tempfile.mkdtemp(prefix="hastings-demo-"))

    def add(self, name: str, *figures: Figure) -> None:
        """Save the figures side by side, as one picture."""
        height, pictures = max(figure.get_figheight() for figure in figures), []
        for figure in figures:
            plt.close(figure)
            figure.set_figheight(height)
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            pictures.append(np.asarray(canvas.buffer_rgba()))
        self.names.append(f"{name}.png")
        with replace_atomically(self.directory / self.names[-1]) as temporary:
            plt.imsave(temporary, np.hstack(pictures))
