"""The evidence's time and error on Pima beside R and pm.sample_smc, and how its cost grows.

Run as ``python -m benchmarks.evidence [repeats]``. R needs the bridgesampling package.
"""

import io
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

import custom_steps as cs
import ppl_models
import validation
from benchmarks.tables import print_table
from tests import datasets, evidence_problems

TRUTH = -257.2326  # Pima model 1, prior sd 10
R_SCRIPT = """
library(bridgesampling)
set.seed(1)
data <- list(X = as.matrix(read.table("X")), y = scan("y", quiet = TRUE))
log_posterior <- function(beta, data) {
  eta <- data$X %*% beta
  sum(data$y * eta - log1p(exp(eta))) + sum(dnorm(beta, 0, 10, log = TRUE))
}
for (file in Sys.glob("draws*")) {
  draws <- as.matrix(read.table(file))
  upper <- setNames(rep(Inf, ncol(draws)), colnames(draws))
  seconds <- system.time(fit <- bridge_sampler(
    draws, log_posterior = log_posterior, data = data, lb = -upper, ub = upper,
    method = "warp3", silent = TRUE))[["elapsed"]]
  cat(seconds, sprintf("%.6f", fit$logml), "\\n")
}
"""


def build_pima_model() -> pm.Model:
    return ppl_models.logistic(
        *datasets.load_pima(datasets.PIMA_MODEL_1, standardise=True), prior_sd=10
    )


def time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def estimate_in_r(X: np.ndarray, y: np.ndarray, samples: list[np.ndarray]) -> np.ndarray:
    """Return the seconds and the estimate of R's Warp-III for each sample."""
    with tempfile.TemporaryDirectory() as directory:
        files = {"X": X, "y": y} | {f"draws{k}": draws for k, draws in enumerate(samples)}
        for name, values in files.items():
            np.savetxt(Path(directory, name), values)
        output = subprocess.check_output(["Rscript", "-"], input=R_SCRIPT, cwd=directory, text=True)
    return np.loadtxt(io.StringIO(output), ndmin=2)


def estimate_by_smc(model: pm.Model, seed: int) -> tuple[float, float]:
    """Return the seconds in pm.sample_smc's moves (it compiles at every call), and its estimate."""
    stages = []

    class Timed(pm.smc.IMH):
        def mutate(self) -> None:
            stages.append(time_call(super().mutate)[0])

    quiet = {"progressbar": False, "compute_convergence_checks": False}
    idata = pm.sample_smc(2000, Timed, chains=1, cores=1, model=model, random_seed=seed, **quiet)
    estimates = idata["sample_stats"]["log_marginal_likelihood"].to_numpy().ravel()
    return sum(stages), np.nansum(np.hstack(estimates).astype(float))


def compare_on_pima(repeats: int) -> pd.DataFrame:
    """Time each route to the evidence on one core, after a first call that compiles."""
    X, y = datasets.load_pima(datasets.PIMA_MODEL_1, standardise=True)
    model = build_pima_model()
    alone, with_fit, samples = [], [], []
    for seed in range(repeats + 1):
        options = {"model": model, "random_seed": seed, "cores": 1}
        fit, idata = time_call(cs.sample, 2500, progressbar=False, **options)
        seconds, result = time_call(validation.log_evidence, idata, **options)
        alone.append((seconds, result.estimate))
        with_fit.append((fit + seconds, result.estimate))
        samples.append(idata["posterior"]["beta"].to_numpy().reshape(10_000, -1))
    smc = [estimate_by_smc(model, seed) for seed in range(repeats + 1)]
    routes = {
        "`log_evidence`": alone,
        "R bridgesampling, Warp-III, same draws": estimate_in_r(X, y, samples),
        "`cs.sample` and `log_evidence`": with_fit,
        "`pm.sample_smc`, 2,000 particles": smc,
    }
    rows = []
    for name, runs in routes.items():
        seconds, estimates = np.transpose(runs[1:])
        rmse = np.sqrt(np.mean((estimates - TRUTH) ** 2))
        rows.append({"route": name, "seconds": np.median(seconds), "RMSE": rmse})
    return pd.DataFrame(rows)


def measure_scaling() -> pd.DataFrame:
    """Time and peak memory on a regression of 10 parameters and 1,000 rows."""
    problem, rng = evidence_problems.make_regression(10, rows=1000), np.random.default_rng(0)
    validation.log_evidence(problem.sample_posterior(rng), problem.model)
    rows = []
    for count in (4000, 40_000, 400_000):
        idata = problem.sample_posterior(rng, count // 4)
        seconds, _ = time_call(validation.log_evidence, idata, problem.model)
        tracemalloc.start()
        validation.log_evidence(idata, problem.model)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append((f"{count:,}", 1e6 * seconds / count, peak / 1e6, count * 1000 * 8 / 1e6))
    return pd.DataFrame(
        rows, columns=["draws", "µs a draw", "peak MB", "draws x rows would be, MB"]
    )


if __name__ == "__main__":
    print_table(compare_on_pima(int(sys.argv[1]) if sys.argv[1:] else 20))
    print_table(measure_scaling())
