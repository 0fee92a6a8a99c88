"""What the commands that sample share: the options of a run, and writing its files."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from math import nan
from pathlib import Path
from typing import Any

import pymc as pm
import xarray as xr

import custom_steps as cs
import validation
from validation.evidence.observations import Observations

from .destinations import Destinations
from .terminal import print_text


@dataclass(frozen=True)
class Sampling:
    """The options of a run."""

    draws: int | None
    tune: int | None
    seed: int | None
    quiet: bool = True

    @property
    def shows_progress(self) -> bool:
        return not self.quiet and sys.stdout.isatty()

    def run(self, model: pm.Model, **options: Any) -> xr.DataTree:
        """Sample. What the sampler's checks find goes into the commands' own, fuller verdict."""
        with warnings.catch_warnings(action="ignore", category=cs.ConvergenceWarning):
            return cs.sample(
                self.draws,
                tune=self.tune,
                random_seed=self.seed,
                model=model,
                quiet=not self.shows_progress,
                **options,
            )

    def estimate_evidence(self, idata: xr.DataTree, model: pm.Model) -> validation.Evidence:
        """Estimate the evidence. A run too short or stuck for one has NaN, and the reason."""
        try:
            return validation.log_evidence(
                idata,
                model=model,
                random_seed=self.seed,
                progressbar=self.shows_progress,
            )
        except ValueError as error:
            data = Observations.from_model(model)
            return validation.Evidence(nan, nan, False, str(error), "bridge", 0.0, data)


def write_files(
    idata: xr.DataTree,
    to: Destinations,
    quiet: bool,
    write_predictions: Callable[[Path], None] | None = None,
    **contents: Any,
) -> None:
    """Write the requested files of one run; `contents` are the options of its report."""
    writers: list[tuple[str, Path | None, Any]] = [
        ("Draws", to.save, lambda path: cs.save(idata, path)),
        ("Predictions", to.predictions, write_predictions),
        ("Report", to.report, lambda path: validation.report(idata, path, **contents)),
    ]
    write_outputs(writers, quiet)


def write_outputs(writers: list[tuple[str, Path | None, Any]], quiet: bool) -> None:
    """Call each (label, path, function) that has a path. A failure does not stop the others."""
    failures = []
    for label, path, write in writers:
        if path is None:
            continue
        try:
            write(path)
        except OSError as error:
            failures.append(f"{label} not written to {path}: {error.strerror or error}.")
        else:
            if not quiet:
                print_text(f"{label}: {path}")
    if failures:
        raise OSError(" ".join(failures))


def get_fields(result: object, *names: str) -> dict[str, Any]:
    """Pick a result's attributes, for JSON."""
    return {name: getattr(result, name) for name in names}


def get_convergence_fields(check: validation.Convergence) -> dict[str, Any]:
    """Describe a convergence verdict, for JSON."""
    return get_fields(check, "verdict", "reason", "acceptance_rate") | {
        "ess_bulk": check.table["ess_bulk"].min(),
        "r_hat": check.table["r_hat"].max(),
    }


def get_evidence_fields(evidence: validation.Evidence) -> dict[str, Any]:
    """Describe a log evidence, for JSON."""
    return get_fields(evidence, "estimate", "mcse", "method", "reliable", "reason")
