"""The demo's studies. Each prints one table, with a column for each run."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import custom_steps as cs
import ppl_models
import validation
from validation import plots
from validation.evidence.estimators import METHODS
from validation.teaching import plot_step_sizes

from ..rates import describe
from ..runs import Sampling
from ..terminal import VERDICT_STYLES, print_table, print_text
from .gallery import Gallery

# By title: the data and prior, the steps discarded, and each run's proposal and draws per chain.
BETA_STUDIES: dict[str, tuple[dict[str, Any], int, dict[str, tuple[cs.Proposal, int]]]] = {
    "Paris births, proposing from the prior": (
        {**ppl_models.PARIS, "alpha": 1, "beta": 1},
        500,
        {
            "paris-prior-short": (cs.FromPrior(), 1500),
            "paris-prior-long": (cs.FromPrior(), 150_000),
        },
    ),
    "A small sample, proposing from the prior": (
        {"successes": 49, "trials": 100, "alpha": 3, "beta": 3},
        500,
        {"small-sample": (cs.FromPrior(), 9500)},
    ),
    "Paris births by random walks: normal steps of sd 0.02, uniform within 0.01, and tuned": (
        {**ppl_models.PARIS, "alpha": 3, "beta": 3},
        1000,
        {
            "paris-normal": (cs.RandomWalk(0.02), 19_000),
            "paris-uniform": (cs.RandomWalk(0.01, step="uniform"), 19_000),
            "paris-tuned": (cs.RandomWalk(), 19_000),
        },
    ),
}


def run_beta_studies(gallery: Gallery, seed: int) -> Iterator[str]:
    """Run the Beta-Bernoulli studies, and yield each run's verdict."""
    for title, (study, discarded, runs) in BETA_STUDIES.items():
        print_text(title, "bold")
        print_text(describe(study))
        model = ppl_models.beta_bernoulli(**study)
        exact, table = {"theta": ppl_models.beta_posterior(**study)}, StudyTable()
        for name, (proposal, draws) in runs.items():
            idata = Sampling(draws, discarded, seed).run(model, proposal=proposal)
            yield table.add(name, idata, exact)
            shown = plots.against_exact(idata, exact), plots.acceptance(idata), plots.trace(idata)
            gallery.add(name, *shown)
        table.show()


def run_logistic_study(gallery: Gallery, seed: int) -> Iterator[str]:
    """Run the logistic slope study, whole and thinned, and yield each verdict."""
    print_text("A logistic slope, by a random walk with steps of variance 0.15", "bold")
    print_text(
        "100 outcomes simulated at slope 3, prior Normal(0, variance 5), exact by quadrature"
    )
    x = np.linspace(-5, 5, 100)
    study = (x, ppl_models.simulate_logistic(x, 3.0, random_seed=seed), 0.0, np.sqrt(5))
    model, truth = ppl_models.logistic(*study), ppl_models.logistic_quadrature(*study)
    exact, table = {"beta": truth.marginals}, StudyTable()
    walk = cs.RandomWalk(cov=0.15)
    idata = Sampling(250_000, 100, seed).run(model, proposal=walk, initvals={"beta": np.zeros(1)})
    yield table.add("all draws", idata, exact)
    lag = int(table.columns["all draws"]["first lag under 0.05"])
    yield table.add(f"thinned by {lag}", idata.isel(draw=slice(None, None, lag)), exact)
    table.show()
    shown = plots.against_exact(idata, exact), plots.autocorrelation(idata), plots.trace(idata)
    gallery.add("logistic", *shown)

    print_text("Its log evidence, by every estimator", "bold")
    results = [
        validation.log_evidence(
            idata, model, name, random_seed=seed, progressbar=sys.stdout.isatty()
        )
        for name in METHODS
    ]
    rows = {
        result.method: {
            "estimate": result.estimate,
            "exact": truth.log_evidence,
            "mcse": f"{result.mcse:.2g}",
            "reliable": "yes" if result.reliable else "no",
        }
        for result in results
    }
    print_table(pd.DataFrame(rows).T, digits=6)
    for result in results:
        if not result.reliable:
            print_text(f"{result.method} is unreliable: {result.reason}.\n", "yellow")


def draw_teaching_figures(gallery: Gallery, seed: int) -> None:
    """Draw chains on the teaching targets, under good and bad step sizes."""
    correlated = ppl_models.correlated_normal()
    for name, (target, step_sds) in {
        "normal": (ppl_models.standard_normal(), [0.5]),
        "correlated": (correlated, [0.5]),
        "step-sizes": (correlated, [0.001, 0.1, 10]),
        "two-modes": (ppl_models.two_modes(), [0.3, 2, 8]),
    }.items():
        gallery.add(f"teaching-{name}", plot_step_sizes(target, *step_sds, random_seed=seed))


class StudyTable:
    """Runs on one scalar, beside its exact answer."""

    def __init__(self) -> None:
        self.columns: dict[str, dict[str, Any]] = {}
        self.warnings: list[str] = []

    def add(self, name: str, idata: xr.DataTree, exact: dict[str, Any]) -> str:
        """Add a run's column, and return its verdict."""
        check, agreement = validation.convergence(idata), validation.compare_to_exact(idata, exact)
        figures, moments = check.table.iloc[0], agreement.table.droplevel("quantity")
        self.columns.setdefault("exact", _get_moments(moments["exact"]))
        self.columns[name] = _get_moments(moments["sampled"]) | {
            "draws": "{chain} x {draw:,}".format_map(idata["posterior"].sizes),
            "acceptance": f"{check.acceptance_rate:.2%}",
            "ESS": f"{figures['ess_bulk']:,.0f}",
            "R-hat": f"{figures['r_hat']:.3f}",
            "Geweke z": f"{figures['geweke_z']:.2f}".replace("nan", "too short"),
            "first lag under 0.05": f"{figures['lag']:.0f}",
            "verdict": agreement.verdict,
        }
        if agreement.verdict != "pass":
            self.warnings.append(f"{name}: {agreement.verdict}. {agreement.reason}\n")
        return agreement.verdict

    def show(self) -> None:
        """Print the table, and the reason for each verdict that is not a pass."""
        print_table(pd.DataFrame(self.columns), digits=6)
        for warning in self.warnings:
            print_text(warning, VERDICT_STYLES["inconclusive"])


def _get_moments(statistics: pd.Series) -> dict[str, Any]:
    return {"mean": statistics["mean"], "sd": statistics["sd"], "variance": statistics["sd"] ** 2}
