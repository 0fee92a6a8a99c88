"""Simulator calls for a converged posterior and its evidence, beside other samplers.

python -m benchmarks.simulators calls [--problems ...] [--samplers ...] [--seeds 1 2]
python -m benchmarks.simulators workers [--workers 16] [--threads 1] [--kill]
"""

import argparse
import os
import signal
import threading
import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

import custom_steps as cs
import validation
from benchmarks.measuring import compute_min_ess, time_call
from benchmarks.simulators_problems import PROBLEMS, Problem
from benchmarks.tables import print_table

TARGET_ESS = 1000
PEER_CALLS = 60_000
"""emcee and DEMetropolisZ make about this many calls. The kept half is scaled to the ESS."""


def run_hastings(problem: Problem, seed: int, proposal: Any, is_scalar: bool = False) -> dict:
    """Count all calls, the evidence's included. The proposal is set, as most calls are fast."""
    model = problem.build_model(is_scalar)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cs.ConvergenceWarning)
        idata = cs.sample(model=model, proposal=proposal, cores=1, quiet=True, random_seed=seed)
    evidence = validation.log_evidence(idata, model, random_seed=seed, progressbar=False)
    notes = ["fell back"] * idata.sample_stats.attrs["plan"].split()[:2].count("rejected")
    notes = notes * (proposal == cs.Surrogate())
    notes += ["warned"] * any(warning.category is cs.ConvergenceWarning for warning in caught)
    return {
        "calls": problem.call_count,
        "ESS": compute_min_ess(idata),
        "log evidence": f"{evidence.estimate:.3f} ± {evidence.mcse:.3f}",
        "notes": ", ".join(notes + ["unreliable"] * (not evidence.reliable)),
    }


def scale_to_target(problem: Problem, ess: float) -> dict:
    return {"calls": round(problem.call_count / 2 * (1 + TARGET_ESS / ess)), "ESS": ess}


def run_emcee(problem: Problem, seed: int) -> dict:
    """Use the differential-evolution move, and start at the true values."""
    import emcee

    def compute_log_density(theta: np.ndarray) -> np.ndarray:
        values = sum(d.logpdf(x) for d, x in zip(problem.distributions, theta.T, strict=True))
        for row in np.flatnonzero(np.isfinite(values)):
            values[row] += problem.compute_log_likelihood(theta[row])
        return values

    size, rng = len(problem.priors), np.random.default_rng(seed)
    walker_count = max(32, 2 * size + 2)
    draws = np.column_stack([d.rvs(walker_count, rng) for d in problem.distributions])
    truth = np.append(problem.truth, problem.noise)[:size]
    sampler = emcee.EnsembleSampler(
        walker_count, size, compute_log_density, moves=emcee.moves.DEMove(), vectorize=True
    )
    sampler.random_state = np.random.RandomState(seed).get_state()
    sampler.run_mcmc(truth + 0.01 * (draws - truth), PEER_CALLS // walker_count)
    kept = sampler.get_chain(discard=sampler.iteration // 2)
    return scale_to_target(problem, compute_min_ess(kept.swapaxes(0, 1)))


def run_nautilus(problem: Problem, seed: int) -> dict:
    """Use 500 live points and 2 networks, which need fewer calls than the defaults."""
    from nautilus import Sampler

    def transform_prior(unit: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [d.ppf(x) for d, x in zip(problem.distributions, unit.T, strict=True)]
        )

    def compute_log_likelihoods(theta: np.ndarray) -> np.ndarray:
        return np.array([problem.compute_log_likelihood(row) for row in theta])

    options = {"n_live": 500, "n_networks": 2, "vectorized": True, "seed": seed}
    sampler = Sampler(transform_prior, compute_log_likelihoods, len(problem.priors), **options)
    sampler.run(n_eff=TARGET_ESS)
    return {
        "calls": problem.call_count,
        "ESS": sampler.n_eff,
        "log evidence": f"{sampler.log_z:.3f}",
    }


def run_demetropolis(problem: Problem, seed: int) -> dict:
    """Run four chains. Each step makes two calls."""
    steps = PEER_CALLS // 8
    with problem.build_model():
        options = {"chains": 4, "cores": 1, "quiet": True, "compute_convergence_checks": False}
        idata = pm.sample(steps, tune=steps, step=pm.DEMetropolisZ(), random_seed=seed, **options)
    return scale_to_target(problem, compute_min_ess(idata))


SAMPLERS = {
    "surrogate": partial(run_hastings, proposal=cs.Surrogate()),
    "surrogate-scalar": partial(run_hastings, proposal=cs.Surrogate(), is_scalar=True),
    "no-surrogate": partial(run_hastings, proposal=cs.Auto(exclude="surrogate")),
    "emcee": run_emcee,
    "nautilus": run_nautilus,
    "DEMetropolisZ": run_demetropolis,
}


def compare_calls(problems: list[str], samplers: list[str], seeds: list[int]) -> None:
    for name in problems:
        problem, rows = PROBLEMS[name], []
        for sampler in samplers:
            for seed in seeds:
                problem.call_count, start_time = 0, time.process_time()
                row = {"problem": f"{name} ({len(problem.priors)})", "sampler": sampler}
                row |= SAMPLERS[sampler](problem, seed)
                rows.append(row | {"CPU s": time.process_time() - start_time})
        print_table(pd.DataFrame(rows))


def measure_workers(worker_count: int, thread_count: int, kill: bool, seconds: float = 0.1) -> None:
    """Time a sleeping simulator on Dask. One worker would take `seconds` for each call."""
    from distributed import Client

    fast = PROBLEMS["decays"]

    def simulate_slowly(theta: np.ndarray) -> np.ndarray:
        time.sleep(seconds)
        return fast.simulator(theta)

    slow = Problem(simulate_slowly, fast.simulator_priors, fast.truth, fast.noise)
    options = {"cores": 1, "quiet": True, "random_seed": 1}
    expected, serial_seconds = time_call(
        lambda: cs.sample(model=fast.build_model(), proposal=cs.Surrogate(), **options)
    )
    serial_seconds += seconds * expected.sample_stats.attrs["evaluations"]
    with Client(
        n_workers=worker_count, threads_per_worker=thread_count, dashboard_address=None
    ) as client:
        client.run(lambda: __import__("benchmarks.simulators_problems") and None)
        client.run(lambda: __import__("custom_steps.surrogates.tasks") and None)
        if kill:
            process_id = next(iter(client.run(os.getpid).values()))
            threading.Timer(15, os.kill, (process_id, signal.SIGKILL)).start()
        idata, parallel_seconds = time_call(
            lambda: cs.sample(model=slow.build_model(), executor=client.get_executor(), **options)
        )
        row = {
            "workers": f"{worker_count} of {thread_count} threads",
            "calls": idata.sample_stats.attrs["evaluations"],
            "seconds": parallel_seconds,
            "speed-up": serial_seconds / parallel_seconds,
            "same draws": np.array_equal(
                *(x.posterior.to_dataset().to_dataarray() for x in (idata, expected))
            ),
        }
        print_table(pd.DataFrame([row]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["calls", "workers"])
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    parser.add_argument("--kill", action="store_true", help="kill one worker during the run")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Numba will use object mode")
    if arguments.task == "calls":
        compare_calls(arguments.problems, arguments.samplers, arguments.seeds)
    else:
        measure_workers(arguments.workers, arguments.threads, arguments.kill)


if __name__ == "__main__":
    main()
