"""``hastings demo``: the classic studies against their exact answers, with figures."""

from pathlib import Path

from ..terminal import print_text
from .gallery import Gallery
from .studies import draw_teaching_figures, run_beta_studies, run_logistic_study


def run(output: Path | None, seed: int) -> bool:
    """Print each study and save its figures. Return whether no run failed its exact answer."""
    gallery = Gallery(output)
    verdicts = [*run_beta_studies(gallery, seed), *run_logistic_study(gallery, seed)]
    draw_teaching_figures(gallery, seed)
    print_text(f"Saved {len(gallery.names)} figures in {gallery.directory}", "bold")
    print_text(", ".join(gallery.names))
    return "fail" not in verdicts
