"""What `check_sampler` catches, its false-alarm rate, and how long it takes.

Run as ``python -m benchmarks.sampler_tests [broken] [correct] [timing] [blackjax] [emcee]``; by
default all. ``correct-quick`` is the second with ``replicates=1000``.
"""

import logging
import sys
import time
from collections import Counter
from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

from benchmarks.tables import print_table
from tests.validation.samplers import others
from tests.validation.samplers.cases import BROKEN, MODELS, PROPOSALS, make_step_factory
from validation import calibrate, check_kernel, check_sampler
from validation.samplers.problems import PROBLEMS, build_problem
from validation.samplers.quantities import Quantities
from validation.samplers.sequential import run_kernel_check
from validation.samplers.simulation import Joint
from validation.samplers.step_runner import StepRunner
from validation.samplers.trial import Settings
from validation.samplers.workers import Workers

CORRECT = {
    "`pm.NUTS`": (lambda model: pm.NUTS(), list(PROBLEMS)),
    "`pm.Slice`": (lambda model: pm.Slice(), list(PROBLEMS)),
    "`pm.Metropolis`": (lambda model: pm.Metropolis(), list(PROBLEMS)),
} | {name: (make_step_factory(proposal), models) for name, (proposal, models) in PROPOSALS.items()}


def repeat_check(make_step, model, seeds, replicates=None):
    """Check one model as the built-in set would, compiling once for all the seeds."""
    joint = Joint(model)
    population = joint.draw(np.random.default_rng(0), 12)
    workers = Workers(partial(StepRunner, make_step, model, population), None, None)
    settings = Settings(8, None, False, replicates, 1e-5 / len(PROBLEMS), 8000)
    quantities = Quantities(joint, None)
    return [
        run_kernel_check(workers, quantities, settings, np.random.default_rng(s)) for s in seeds
    ]


def measure_broken():
    for name, (kind, model_name) in BROKEN.items():
        model = MODELS[model_name]()
        checks = repeat_check(lambda model, kind=kind: kind(), model, range(20))
        with model:
            idata = pm.sample(
                2000,
                step=kind(),
                chains=4,
                cores=1,
                random_seed=0,
                progressbar=False,
                compute_convergence_checks=False,
            )
        findings = Counter(f"{c.quantity} {c.direction}" for c in checks if c.verdict == "fail")
        yield {
            "Fault": name,
            "Model": model_name,
            "Caught, of 20": findings.total(),
            "Median replicates": float(np.median([check.replicates for check in checks])),
            "Commonest finding": max(findings, key=findings.get, default=""),
            "R-hat": f"{max(float(rhat.max()) for rhat in az.rhat(idata).data_vars.values()):.3f}",
        }


def measure_correct(replicates=None):
    seeds = iter(range(10**6))
    for name, (make_step, models) in CORRECT.items():
        verdicts = Counter(
            check.verdict
            for model_name in models
            for check in repeat_check(
                make_step,
                MODELS[model_name](),
                [next(seeds) for _ in range(15 // len(models))],
                replicates,
            )
        )
        counts = {verdict: verdicts[verdict] for verdict in ("pass", "inconclusive", "fail")}
        yield {"Kernel": name, "Models": len(models), **counts}


def measure_timing():
    for name in ("`pm.NUTS`", "`pm.Slice`", "`pm.Metropolis`", "the default"):
        row = {"Kernel": name}
        for title, model in (
            ("Beta-Bernoulli", MODELS["Beta-Bernoulli"]()),
            ("Built-in set", None),
        ):
            check = partial(check_sampler, CORRECT[name][0], model, progressbar=False)
            check(replicates=100, random_seed=0)  # fills the compiler's cache
            start_time = time.perf_counter()
            check(random_seed=1).raise_if_failed()
            row[f"{title}, seconds"] = time.perf_counter() - start_time
        yield row


def check_blackjax():
    for name, step in (others.ADJUSTED | others.UNADJUSTED).items():
        start_time = time.process_time()
        check = check_kernel(step, backend="jax", random_seed=1, progressbar=False)
        yield build_outcome_row(name, check, start_time)


def calibrate_emcee():
    for name, move in others.MOVES.items():
        start_time, sample = time.process_time(), partial(others.sample_ensemble, move)
        result = calibrate(sample, build_problem("correlated"), random_seed=1, progressbar=False)
        yield build_outcome_row(name, result, start_time)


def build_outcome_row(name, result, start_time):
    return {
        "Sampler": name,
        "Verdict": result.verdict,
        "Finding": f"{result.quantity} {result.direction}" if result.quantity else "",
        "Replicates": result.replicates,
        "CPU seconds": time.process_time() - start_time,
    }


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    tables = {"broken": measure_broken, "correct": measure_correct, "timing": measure_timing}
    tables |= {"blackjax": check_blackjax, "emcee": calibrate_emcee}
    quick = {"correct-quick": partial(measure_correct, 1000)}
    for table in sys.argv[1:] or tables:
        rows = []
        for row in (tables | quick)[table]():
            rows.append(row)
            print(*row.values(), f"({time.process_time():.0f} s)", file=sys.stderr)
        print_table(pd.DataFrame(rows))
