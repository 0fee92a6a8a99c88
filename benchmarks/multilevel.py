"""Multilevel models beside nutpie, and how the time grows with the groups.

    uv run --group peers python -m benchmarks.multilevel real|large|growth|script [CORES]

A rate is the smallest bulk ESS of the free variables per second of the whole call.
"""

import logging
import resource
import sys
import tempfile
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy.stats import gmean

import custom_steps as cs
from benchmarks import multilevel_models, peers
from benchmarks.measuring import run_python, time_call
from benchmarks.tables import print_table
from custom_steps.diagnostics import compute_ess_and_rhat


def compute_min_ess(model: pm.Model, idata: Any) -> float:
    arrays = [
        idata.posterior[rv.name].values for rv in model.free_RVs if rv.name in idata.posterior
    ]
    return min(np.nanmin(compute_ess_and_rhat(a.reshape(*a.shape[:2], -1))[0]) for a in arrays)


def measure_ours(model: pm.Model, cores: int, seeds: int, **options: Any) -> dict[str, float]:
    options |= {"model": model, "cores": cores, "quiet": True}
    cs.sample(3000, chains=1, compute_convergence_checks=False, max_seconds=1, **options)
    rates, seconds = [], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cs.ConvergenceWarning)
        for seed in range(1, seeds + 1):
            idata, taken = time_call(
                lambda s=seed: cs.sample(target_ess=2000, random_seed=s, **options)
            )
            rates.append(compute_min_ess(model, idata) / taken)
            seconds.append(taken)
    warned = sum(warning.category is cs.ConvergenceWarning for warning in caught)
    return {"cs.sample": np.median(rates), "seconds": np.median(seconds), "warnings": warned}


def measure_nuts(model: pm.Model, cores: int, draws: int = 2000) -> float:
    modes = peers.compile_nutpie_modes(model, draws, cores)[: 1 + peers.is_low_rank_suitable(model)]
    runs = (time_call(lambda mode=mode: mode(1)) for mode in modes)
    return max(compute_min_ess(model, idata) / taken for idata, taken in runs)


def measure_real(cores: int) -> pd.DataFrame:
    rows = []
    for name, build in multilevel_models.REAL.items():
        model = build()
        row = {
            "model (groups; rows)": name,
            **measure_ours(model, cores, 3),
            "nutpie": measure_nuts(model, cores),
        }
        rows.append(row | {"ratio": row["cs.sample"] / row["nutpie"]})
        print(rows[-1], file=sys.stderr, flush=True)
    mean = {"model (groups; rows)": "geometric mean", "ratio": gmean([r["ratio"] for r in rows])}
    return pd.DataFrame([*rows, mean])


def measure_large(cores: int) -> pd.DataFrame:
    """InstEval. nutpie makes a quarter of its usual draws."""
    model = multilevel_models.lecture_ratings()
    row = measure_ours(model, cores, 1) | {
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    }
    print(row, file=sys.stderr, flush=True)
    return pd.DataFrame([row | {"nutpie": measure_nuts(model, cores, 500)}])


def measure_scaling(cores: int) -> pd.DataFrame:
    rows = []
    for groups in (1000, 10_000, 100_000):
        row = measure_ours(
            multilevel_models.simulated(groups),
            cores,
            1,
            var_names=["intercept", "beta", "group_sd"],
        )
        rows.append(
            {
                "groups": groups,
                **row,
                "µs a group and effective draw": 1e6 / row["cs.sample"] / groups,
            }
        )
        print(rows[-1], file=sys.stderr, flush=True)
    return pd.DataFrame(rows)


def time_script(cores: int) -> pd.DataFrame:
    """Seconds from starting Python to a result on radon, with empty caches and with full ones."""
    rows = []
    for name, call in {
        "cs.sample": "import custom_steps as cs; cs.sample(model=model, quiet=True)",
        "nutpie": "pm.sample(model=model, chains=4, nuts_sampler='nutpie', quiet=True)",
    }.items():
        code = f"from benchmarks.multilevel_models import pm, radon; model = radon(); {call}"
        with tempfile.TemporaryDirectory() as directory:
            caches = {
                "NUMBA_CACHE_DIR": directory,
                "PYTENSOR_FLAGS": f"base_compiledir={directory}",
            }
            times = [
                time_call(lambda c=code, k=caches: run_python("-c", c, cores=cores, **k))[1]
                for _ in range(2)
            ]
        rows.append({"script": name, "cold": times[0], "warm": times[1]})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    table = {
        "real": measure_real,
        "large": measure_large,
        "growth": measure_scaling,
        "script": time_script,
    }[sys.argv[1]]
    print_table(table(int(sys.argv[2]) if sys.argv[2:] else 1))
