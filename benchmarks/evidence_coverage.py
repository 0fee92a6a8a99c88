"""How often each estimator's 95% interval covers the truth, in the runs that it calls reliable.

Run as ``python -m benchmarks.evidence_coverage [words in the names of the problems to run]``.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import custom_steps as cs
import validation
from benchmarks.evidence import TRUTH, build_pima_model
from benchmarks.tables import print_table
from ppl_models import PARIS
from tests import evidence_problems as problems
from tests import latent_problems as latent
from validation.evidence.estimators import METHODS

REPEATS = 200
# Draws in each of four chains, and their autocorrelation.
CHAINS = {"exact": (1000, 0.0), "AR(0.9)": (4000, 0.9)}
PROBLEMS = {
    "Paris": partial(problems.make_proportion, **PARIS),
    "2 of 10": partial(problems.make_proportion, 2, 10),
    "normal mean, prior sd 10": partial(problems.make_normal_mean, 10),
    "normal mean, prior sd 0.1": partial(problems.make_normal_mean, 0.1),
    "Normal prior as a scale": problems.make_normal_scale,
    "limit of a uniform": problems.make_uniform_limit,
    "von Mises mean": problems.make_direction,
    "Dirichlet-multinomial (4)": problems.make_dirichlet_multinomial,
    "eight schools (10)": problems.make_hierarchical,
    "regression (10)": partial(problems.make_regression, 10),
    "regression (100)": partial(problems.make_regression, 100),
}
LATENT = {
    "latent: change point": latent.change_point,
    "latent: mixture labels": latent.labels,
    "latent: occupancy": latent.occupancy,
    "latent: selection among 15": latent.selection,
    "latent: unbounded count": latent.population,
    "latent: one factor": partial(latent.beta_rates, 20),
    "latent: nested factors": partial(latent.two_factors, "nested"),
    "latent: crossed factors": partial(latent.two_factors, "crossed"),
}


def measure_coverage(model: pm.Model, truth: float, sample: Callable, seed: int) -> dict[str, str]:
    """Summarise each estimator as 'coverage (runs called reliable)', and bridge's RMSE."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(REPEATS):
        idata = sample(rng)
        for method in METHODS:
            result = validation.log_evidence(idata, model, method, random_seed=rng)
            rows.append((method, result.estimate - truth, result.mcse, result.reliable))
    runs = pd.DataFrame(rows, columns=["method", "error", "mcse", "reliable"])
    cells = {"bridge RMSE": f"{np.sqrt((runs.error[runs.method == 'bridge'] ** 2).mean()):.2g}"}
    for method in METHODS:
        trusted = runs[(runs.method == method) & runs.reliable]
        fraction = (trusted.error.abs() <= 1.96 * trusted.mcse).mean()
        count = "" if len(trusted) == REPEATS else f" of {len(trusted)}"
        cells[method] = f"{fraction:.1%}{count}" if len(trusted) else "unreliable"
    return cells


def sample_metropolis(
    model: pm.Model, proposal: object, draws: int, rng: np.random.Generator
) -> xr.DataTree:
    quiet = {"quiet": True, "compute_convergence_checks": False}
    seed = int(rng.integers(2**32))  # a generator would be copied, and repeat its draws
    return cs.sample(draws, model=model, proposal=proposal, cores=1, random_seed=seed, **quiet)


def iterate_cases(name: str) -> Iterator[tuple[str, pm.Model, float, Callable]]:
    """Yield each kind of chain for a problem: its label, the model, the truth and the sampler."""
    if name in PROBLEMS:
        problem = PROBLEMS[name]()
        for label, (draws, rho) in CHAINS.items():
            yield (
                label,
                problem.model,
                problem.exact_log_evidence,
                partial(problem.sample_posterior, draws=draws, rho=rho),
            )
    elif name in LATENT:
        model, truth = LATENT[name]()
        yield "`cs.sample()`", model, truth, partial(sample_metropolis, model, None, 1000)
    else:
        model = build_pima_model()
        yield "`cs.sample()`", model, TRUTH, partial(sample_metropolis, model, None, 1000)
        yield "random walk", model, TRUTH, partial(sample_metropolis, model, cs.RandomWalk(), 4000)


def main() -> None:
    rows = [
        {"problem (parameters)": name, "draws": label, **measure_coverage(*case, seed)}
        for seed, name in enumerate([*PROBLEMS, "Pima (5)", *LATENT], start=1)
        if any(word in name for word in sys.argv[1:] or [""])
        for label, *case in iterate_cases(name)
    ]
    print_table(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
