"""Time every public function and command, cold and warm, at a usual size and at ten times that.

    uv run python -m benchmarks.everything

The functions run in one process that starts with empty caches, so "first call" is what each adds
to the compiling done by those above it. The data are Student-t predictors of mixed scales, which
no other benchmark uses.
"""

import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pandas as pd
import pymc as pm
import scipy.stats as st

import custom_steps as cs
import ppl_models
import validation
from benchmarks import command, models
from benchmarks.measuring import measure_peak_megabytes, run_python, time_call
from benchmarks.tables import print_table

QUIET = {"random_seed": 1, "progressbar": False}
USUAL = {"draws": 2500, "rows": 1000, "parameters": 6}


class Problem:
    """A logistic regression of some size, and a run on it."""

    def __init__(self, directory: str, draws: int, rows: int, parameters: int) -> None:
        rng = np.random.default_rng(5)
        scales = np.geomspace(0.01, 100, parameters)
        self.draws, self.path = draws, Path(directory)
        self.X = rng.standard_t(5, (rows, parameters)) * scales
        self.beta = rng.normal(size=parameters) / scales / np.sqrt(parameters)
        self.y = ppl_models.simulate_logistic(self.X, self.beta, 1)
        self.frame = pd.DataFrame(self.X).add_prefix("x").assign(y=self.y)
        self.formula = "y ~ " + " + ".join(self.frame.columns[:-1])
        self.model = ppl_models.logistic(self.X, self.y, prior_sd=1 / scales)

    @cached_property
    def run(self) -> Any:
        return cs.sample(self.draws, model=self.model, **QUIET)

    @cached_property
    def evidence(self) -> Any:
        return validation.log_evidence(self.run, self.model, random_seed=1)


def sample_with_step(problem: Problem) -> None:
    method = cs.MetropolisHastings(model=problem.model)
    pm.sample(problem.draws, step=method, model=problem.model, chains=4, cores=1, quiet=True)


def compute_normal_log_density(x: np.ndarray) -> float:
    return -x @ x / 2


def estimate_evidence(problem: Problem, method: str) -> None:
    validation.log_evidence(problem.run, problem.model, method, random_seed=1)


FUNCTIONS: dict[str, Callable[[Problem], Any]] = {
    "logistic": lambda p: ppl_models.logistic(p.X, p.y),
    "logistic_formula": lambda p: ppl_models.logistic_formula(p.formula, p.frame),
    "logistic_quadrature (2)": lambda p: ppl_models.logistic_quadrature(p.X[:, -2:], p.y),
    "beta_bernoulli": lambda p: ppl_models.beta_bernoulli(outcomes=p.y),
    "sample": lambda p: cs.sample(p.draws, model=p.model, **QUIET),
    "sample, log_likelihood": lambda p: cs.sample(
        p.draws // 10, model=p.model, log_likelihood=True, **QUIET
    ),
    "MetropolisHastings": sample_with_step,
    "sample_density": lambda p: cs.sample_density(
        compute_normal_log_density, 0 * p.beta, p.draws, **QUIET
    ),
    "save": lambda p: cs.save(p.run, p.path / "run.nc"),
    "load": lambda p: cs.load(p.path / "run.nc"),
    "resume": lambda p: cs.resume(p.run, p.draws, model=p.model, progressbar=False),
    "geweke": lambda p: validation.geweke(p.run),
    "convergence": lambda p: validation.convergence(p.run),
    "compare_to_exact": lambda p: validation.compare_to_exact(p.run, {"beta": st.norm(p.beta)}),
    **{
        f"log_evidence, {method}": partial(estimate_evidence, method=method)
        for method in ("bridge", "chib-jeliazkov", "truncated-harmonic", "harmonic")
    },
    "compare_evidence": lambda p: validation.compare_evidence({"a": p.evidence, "b": p.evidence}),
    "compare_samplers": lambda p: validation.compare_samplers({"a": p.run, "b": p.run}, p.model),
    "report, with all plots": lambda p: validation.report(p.run, p.path / "report.html"),
}


def time_functions() -> None:
    rows: dict[str, dict[str, Any]] = {name: {"function": name} for name in FUNCTIONS}
    with tempfile.TemporaryDirectory() as directory:
        for grown in (None, *USUAL):
            problem = Problem(
                directory, **{k: 10 * v if k == grown else v for k, v in USUAL.items()}
            )
            for name, function in FUNCTIONS.items():
                row, work = rows[name], partial(function, problem)
                if grown is None:
                    row["first call"], row["usual"] = time_call(work)[1], time_call(work)[1]
                    row["peak MB"] = measure_peak_megabytes(work)
                    continue
                if name == "sample":  # compile the new model, and make what the others read
                    _ = problem.evidence
                row[f"10 x {grown}"] = time_call(work)[1]
                if grown == "draws" and name != "MetropolisHastings":  # tracing that takes minutes
                    row["its peak MB"] = measure_peak_megabytes(work)
    print_table(pd.DataFrame(rows.values()))


def time_sampler_tests() -> None:
    model = ppl_models.beta_bernoulli(3, 10)
    quick = partial(cs.sample, draws=500, chains=1, progressbar=False)
    tests = {
        "check_sampler": (
            1000,
            partial(validation.check_sampler, lambda _: cs.MetropolisHastings()),
        ),
        "calibrate": (50, partial(validation.calibrate, quick)),
    }
    rows = []
    for name, (usual, test) in tests.items():
        sizes = {"first call": usual, "usual": usual, "10 x replicates": 10 * usual}
        seconds = {
            k: time_call(partial(test, model, replicates=n, **QUIET))[1] for k, n in sizes.items()
        }
        rows.append({"function": name, "replicates": usual, **seconds})
    print_table(pd.DataFrame(rows))


@numba.njit
def jitted_step(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return x + 0.002 * rng.standard_normal()


def time_long_runs() -> None:
    x = np.linspace(-5, 5, 100)[:, None]
    slope = ppl_models.logistic(x, ppl_models.simulate_logistic(x, [3], 1), prior_sd=5**0.5)
    paris, walk = models.paris(), cs.RandomWalk(0.15**0.5)
    runs = {
        "logistic slope, 1,000,000 draws": (slope, 10**6, {"chains": 1, "proposal": walk}),
        "Paris, 4 x 250,000, `RandomWalk`": (paris, 250_000, {"proposal": cs.RandomWalk(0.002)}),
        "the same, a jitted `Proposer`": (
            paris,
            250_000,
            {"proposal": cs.Proposer(jitted_step, symmetric=True)},
        ),
        "100,000 rows x 20, to convergence": (models.simulated(10**5, 20), None, {}),
        "1,000,000 rows x 20, to convergence": (models.simulated(10**6, 20), None, {}),
    }
    rows = []
    for name, (model, draws, options) in runs.items():
        work = partial(cs.sample, draws, model=model, **options, **QUIET)
        # The first call holds the most, as it lays out the data.
        rows.append(
            {"run": name, "peak MB": measure_peak_megabytes(work), "seconds": time_call(work)[1]}
        )
    print_table(pd.DataFrame(rows))


PARTS = {
    "functions": time_functions,
    "sampler_tests": time_sampler_tests,
    "long_runs": time_long_runs,
}
PARTS["commands"] = command.main

if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        for part in sys.argv[2:] or PARTS:
            PARTS[part]()
    else:
        with tempfile.TemporaryDirectory() as cache:
            caches = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
            print(run_python("-m", "benchmarks.everything", "--here", *sys.argv[1:], **caches))
