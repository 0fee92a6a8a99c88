"""Discrete latent variables: the smallest bulk ESS of the shared parameters per CPU second.

    python -m benchmarks.discrete [SAMPLER ...] [MODEL ...]

The samplers are `ours` (cs.sample), `jags` (which needs Debian's jags), `step` (ours inside
pm.sample) and `pymc` (its default steps); `sweeps` times a step for more and more labels. All run
on one core. Tuning is counted, and compiling is not.
"""

import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy.stats import gmean

import custom_steps as cs
from benchmarks.discrete_models import PROBLEMS, Problem, mixture
from benchmarks.measuring import compute_min_ess
from benchmarks.tables import print_table

QUIET = {"cores": 1, "quiet": True}
SLOW_FOR_PYMC = ("mixture", "occupancy", "latent_counts", "capture_recapture", "hidden_markov")


def measure_cpu_time(
    work: Callable[..., Any], *arguments: Any, **options: Any
) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def get_shared_draws(problem: Problem, idata: Any) -> np.ndarray:
    arrays = [idata.posterior[name].to_numpy() for name in problem.shared]
    return np.dstack([array.reshape(*array.shape[:2], -1) for array in arrays]).astype(float)


def measure_ours(problem: Problem, name: str) -> float:
    """The whole call, as the median of three seeds. Any warning is an error."""
    cs.sample(10, tune=50, model=problem.model, compute_convergence_checks=False, **QUIET)
    rates = []
    with warnings.catch_warnings(action="error"):
        for seed in (1, 2, 3):
            idata, seconds = measure_cpu_time(
                cs.sample, model=problem.model, target_ess=2000, random_seed=seed, **QUIET
            )
            rates.append(compute_min_ess(get_shared_draws(problem, idata)) / seconds)
    return float(np.median(rates))


def measure_in_pymc(
    problem: Problem, steps: Any, chains: int, draws: int, tune: int | None
) -> float:
    options = {"step": steps, "model": problem.model, "compute_convergence_checks": False, **QUIET}
    pm.sample(2, tune=2, chains=1, **options)
    # What pm.sample compiles at every call is timed on two draws, and taken off.
    _, overhead = measure_cpu_time(pm.sample, 2, tune=0, chains=1, **options)
    idata, seconds = measure_cpu_time(
        pm.sample, draws, tune=tune, chains=chains, random_seed=1, **options
    )
    return compute_min_ess(get_shared_draws(problem, idata)) / (seconds - overhead)


def measure_step(problem: Problem, name: str) -> float:
    return measure_in_pymc(problem, cs.MetropolisHastings(model=problem.model), 4, 2000, None)


def measure_pymc(problem: Problem, name: str) -> float:
    """Twice as many draws as tuning steps, but few where a sweep is slow."""
    _, chosen = pm.sampling.mcmc.assign_step_methods(problem.model)
    steps = pm.sampling.mcmc.instantiate_steppers(problem.model, [], chosen)
    draws = 300 if name in SLOW_FOR_PYMC else 2000
    return measure_in_pymc(problem, steps, 2, draws, draws // 2)


def measure_jags(problem: Problem, name: str) -> float:
    """Four chains of 1,000 + 4,000 iterations, less a run that only compiles."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        (directory / "model").write_text(f"model {{ {problem.bugs} }}")
        (directory / "data").write_text(format_r_dump(problem.data))
        script = ['model in "model"', 'data in "data"', "compile, nchains(4)"]
        for chain in range(1, 5):
            seeded = f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {chain}\n'
            (directory / f"start{chain}").write_text(format_r_dump(problem.inits) + seeded)
            script.append(f'parameters in "start{chain}", chain({chain})')
        script.append("initialize")
        compiling = run_jags(directory, script)
        script += [
            "update 1000",
            *(f"monitor {variable}" for variable in problem.shared),
            "update 4000",
        ]
        seconds = run_jags(directory, [*script, "coda *"]) - compiling
        files = [directory / f"CODAchain{chain}.txt" for chain in range(1, 5)]
        draws = np.array([np.loadtxt(path)[:, 1].reshape(-1, 4000).T for path in files])
    print(name, "means from JAGS:", draws.mean(axis=(0, 1)).round(3), file=sys.stderr)
    return compute_min_ess(draws) / seconds


def run_jags(directory: Path, script: list[str]) -> float:
    (directory / "script").write_text("\n".join([*script, "exit\n"]))
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(["jags", "script"], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def format_r_dump(values: dict[str, Any]) -> str:
    lines = []
    for name, value in values.items():
        text = f"c({', '.join(map(str, np.ravel(value, order='F')))})"
        if np.ndim(value) > 1:
            text = f"structure({text}, .Dim = c{np.shape(value)})"
        lines.append(f'"{name}" <- {text}\n')
    return "".join(lines)


def time_sweeps() -> pd.DataFrame:
    """Time one step of the mixture, which draws every label, from two runs of different lengths."""
    rows = []
    for count in (1000, 10_000, 100_000):
        model, draws = mixture(count).model, 10**7 // count
        options = {"model": model, "chains": 1, "tune": 0, "compute_convergence_checks": False}
        seconds = [
            measure_cpu_time(cs.sample, n, **options, **QUIET)[1] for n in (1, draws, 3 * draws)
        ]
        step_seconds = (seconds[2] - seconds[1]) / (2 * draws)
        rows.append(
            {
                "Labels": count,
                "ms a step": step_seconds * 1e3,
                "ns a label": step_seconds * 1e9 / count,
            }
        )
    return pd.DataFrame(rows)


def main(arguments: list[str]) -> None:
    samplers = {
        "ours": measure_ours,
        "jags": measure_jags,
        "step": measure_step,
        "pymc": measure_pymc,
    }
    if unknown := set(arguments) - {*samplers, *PROBLEMS, "sweeps"}:
        sys.exit(f"Unknown: {', '.join(unknown)}. The models are {', '.join(PROBLEMS)}.\n{__doc__}")
    asked = [key for key in (*samplers, "sweeps") if key in arguments] or [*samplers, "sweeps"]
    if chosen := [key for key in asked if key in samplers]:
        rates = {}
        for name in [key for key in PROBLEMS if key in arguments] or PROBLEMS:
            problem = PROBLEMS[name]()
            rates[name] = {key: samplers[key](problem, name) for key in chosen}
            print(name, rates[name], file=sys.stderr, flush=True)
        frame = pd.DataFrame(rates).T
        for one, other in (("ours", "jags"), ("step", "pymc")):
            if one in frame and other in frame:
                frame[f"{one} / {other}"] = frame[one] / frame[other]
        frame.loc["geometric mean"] = gmean(frame)
        print_table(frame.reset_index(names="Model"))
    if "sweeps" in asked:
        print_table(time_sweeps())


if __name__ == "__main__":
    main(sys.argv[1:])
