"""Effective samples per second beside the peers, on one core and on two.

    uv run --group peers python -m benchmarks.sampling [TABLE ...]

Each table is made in a process of its own, held to the number of cores that it names.
"""

import gc
import logging
import sys
import tempfile
import warnings
from typing import Any

import numpy as np
import pandas as pd
import psutil
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.integrate import odeint
from scipy.stats import gmean

import custom_steps as cs
from benchmarks import models, peers
from benchmarks.measuring import compute_min_ess, measure_ess_per_second, run_python, time_call
from benchmarks.tables import print_table

DRAWS = 10_000


def compare_with_nutpie(
    builders: dict[str, Any], cores: int, blackjax: bool = False
) -> pd.DataFrame:
    rows = []
    for name, build in builders.items():
        model = build()
        # The peers would take minutes on the largest table, and nutpie's default mode on some more.
        draws = 300 if "100,000" in name else DRAWS
        rate = measure_ess_per_second(peers.compile_ours(model, DRAWS, cores))
        nuts = max(
            measure_ess_per_second(mode) for mode in peers.compile_nutpie_modes(model, draws, cores)
        )
        row = {
            "model (parameters, rows)": name,
            "cs.sample": rate,
            "nutpie": nuts,
            "ratio": rate / nuts,
        }
        if blackjax:
            walk = measure_ess_per_second(peers.compile_blackjax_walk(model, min(DRAWS, 5 * draws)))
            row |= {"BlackJAX walk": walk, "ratio to it": rate / walk}
        rows.append(row)
    overall = {
        "model (parameters, rows)": "geometric mean",
        "ratio": gmean([r["ratio"] for r in rows]),
    }
    return pd.DataFrame([*rows, overall] if len(rows) > 1 else rows)


def measure_reported_rate(sample: peers.Sampler) -> float:
    """Use a result's own `sampling_time`, which leaves out compiling and building the result."""
    result = sample(1)
    return compute_min_ess(result) / result.posterior.attrs["sampling_time"]


def compare_step_methods(cores: int) -> pd.DataFrame:
    methods = {
        "Metropolis": pm.Metropolis,
        "DEMetropolisZ": pm.DEMetropolisZ,
        "our default": cs.MetropolisHastings,
        "our tuned walk": lambda: cs.MetropolisHastings(proposal=cs.RandomWalk()),
    }
    rows = []
    for build in (models.paris, models.pima_logistic, models.eight_schools):
        model, row = build(), {"model": build.__name__.replace("_", " ")}
        for name, method in methods.items():
            row[name] = measure_reported_rate(peers.compile_pymc_step(model, DRAWS, cores, method))
        row["ratio"] = row["our default"] / max(row["Metropolis"], row["DEMetropolisZ"])
        walk = peers.compile_ours(model, DRAWS, cores, proposal=cs.RandomWalk())
        rows.append(
            row
            | {
                "cs.sample, tuned walk": measure_reported_rate(walk),
                "whole call": measure_ess_per_second(walk),
            }
        )
    return pd.DataFrame(rows)


def compare_plain_functions(cores: int) -> pd.DataFrame:
    import emcee

    rows = []
    for size in (2, 5, 10):
        mixing = np.eye(size) + np.tril(np.random.default_rng(0).normal(size=(size, size)), -1) / 2

        def log_p(x: np.ndarray, mixing: np.ndarray = mixing) -> float:
            return -4.5 * np.log1p((mixing @ x) ** 2 / 8).sum()

        def ensemble(seed: int, size: int = size, log_p: Any = log_p) -> np.ndarray:
            sampler = emcee.EnsembleSampler(32, size, log_p)
            sampler.run_mcmc(np.random.default_rng(seed).normal(size=(32, size)), 5000)
            return sampler.get_chain(discard=500).transpose(1, 0, 2)

        def sample(seed: int, size: int = size, log_p: Any = log_p) -> Any:
            options = {"cores": cores, "random_seed": seed, "progressbar": False}
            return cs.sample_density(log_p, np.zeros(size), DRAWS, **options)

        sample(0)
        rate, other = measure_ess_per_second(sample), measure_ess_per_second(ensemble)
        rows.append(
            {"dimensions": size, "sample_density": rate, "emcee": other, "ratio": rate / other}
        )
    return pd.DataFrame(rows)


def measure_ess_per_evaluation(cores: int) -> pd.DataFrame:
    """ESS per thousand solutions of a logistic growth equation, tuning included."""
    times, calls = np.linspace(0, 10, 20), []

    @pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
    def solve(values: np.ndarray) -> np.ndarray:
        calls.append(None)
        return odeint(lambda y, t: values[0] * y * (1 - y / values[1]), values[2], times)[:, 0]

    observations = 10 / (1 + 9 * np.exp(-times)) + np.random.default_rng(0).normal(0, 0.5, 20)
    with pm.Model() as model:
        mean = solve(pm.LogNormal("values", [0, 2, 0], 0.5))
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=observations)
    row = {}
    for name, sample in {
        "DEMetropolisZ": peers.compile_pymc_step(model, 5000, 1, pm.DEMetropolisZ),
        "our step": peers.compile_pymc_step(model, 5000, 1, cs.MetropolisHastings),
        "cs.sample": peers.compile_ours(model, 5000, 1),
    }.items():
        calls.clear()
        row[name] = 1000 * compute_min_ess(sample(1)) / len(calls)
    both = peers.compile_ours(model, 5000, 2)
    row["speed-up on 2 cores"] = time_call(lambda: sample(1))[1] / time_call(lambda: both(1))[1]
    return pd.DataFrame([row])


SCRIPT = """
import numpy as np, pymc as pm
data = np.load({path!r})
with pm.Model():
    pm.Bernoulli("y", logit_p=data["X"] @ pm.Normal("beta", 0, 10, shape=8), observed=data["y"])
    {sample}
"""


def time_script(cores: int) -> pd.DataFrame:
    """Seconds from starting Python to a converged result on Pima."""
    rows = []
    for name, sample in {
        "cs.sample": "import custom_steps as cs; cs.sample(progressbar=False)",
        "nutpie": "pm.sample(chains=4, nuts_sampler='nutpie', quiet=True)",
        "import and model alone": "pass",
    }.items():
        with tempfile.TemporaryDirectory() as directory:
            np.savez(
                path := f"{directory}/pima.npz", **dict(zip("Xy", models.load_pima(), strict=True))
            )
            script = SCRIPT.format(path=path, sample=sample)
            caches = {
                "NUMBA_CACHE_DIR": directory,
                "PYTENSOR_FLAGS": f"base_compiledir={directory}",
            }
            row = {"script": name}
            for state in ("cold", "warm"):
                row[state] = time_call(lambda s=script, c=caches: run_python("-c", s, **c))[1]
            rows.append(row)
    return pd.DataFrame(rows)


def measure_retained_memory(cores: int) -> pd.DataFrame:
    """What stays in memory after 200 models, each with new data and a new prior."""
    rng = np.random.default_rng(0)

    def fit(count: int) -> int:
        for _ in range(count):
            with pm.Model():
                mean = pm.Normal("mean", 0, rng.uniform(3, 9))
                pm.Normal("y", mean, pm.HalfNormal("sd"), observed=rng.normal(size=50))
                cs.sample(cores=cores, quiet=True)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = fit(2)
    after, seconds = time_call(lambda: fit(200))
    return pd.DataFrame([{"MB kept": (after - before) / 1e6, "seconds a model": seconds / 200}])


TABLES = {
    "logistic": (lambda cores: compare_with_nutpie(models.LOGISTIC, cores, blackjax=True), (1, 2)),
    "others": (lambda cores: compare_with_nutpie(models.OTHERS, cores), (1, 2)),
    "steps": (compare_step_methods, (1,)),
    "functions": (compare_plain_functions, (1, 2)),
    "evaluations": (measure_ess_per_evaluation, (2,)),
    "memory": (measure_retained_memory, (1,)),
    "script": (time_script, (1, 2)),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        print_table(TABLES[sys.argv[2]][0](int(sys.argv[3])))
    else:
        for table in sys.argv[1:] or TABLES:
            for count in TABLES[table][1]:
                print(f"{table}, {count} core(s)\n", flush=True)
                arguments = "-m", "benchmarks.sampling", "--here", table, str(count)
                print(run_python(*arguments, cores=count), end="", flush=True)
