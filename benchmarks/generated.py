"""How often the default sampler is right on randomly composed models.

    python -m benchmarks.generated START STOP [--data-seeds 3] [--driver step] [--output FILE]

Each model seed in range(START, STOP) gives a model, and each data seed its parameters and data.
A run that warns is "warned". Otherwise it is "silently wrong" if its draws exclude the generating
parameters, and "right" if not. Runs that are already in the output file are not repeated.
The driver "control" samples the wrong data set, and should be silently wrong.
"""

import argparse
import json
import logging
import multiprocessing
import re
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pymc as pm
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc.stats.convergence import run_convergence_checks

import custom_steps as cs
from tests.model_generator import GeneratedModel
from tests.posterior_ranks import compute_uniformity_p_value, rank_parameters

OUTCOMES = ("right", "warned", "silently wrong", "error", "timeout")
STEP_DRAW_COUNT = 5000


def run_sample(generated, seed):
    return cs.sample(model=generated.model, random_seed=seed, cores=1, quiet=True)


def run_sample_frozen(generated, seed):
    """Sample with the data as constants, which builds the graphs again for each data set."""
    model = freeze_dims_and_data(generated.model)
    return cs.sample(model=model, random_seed=seed, cores=1, quiet=True)


def run_step(generated, seed):
    """Use the step method in `pm.sample`, and raise PyMC's logged diagnostics as warnings."""
    with generated.model as model:
        options = {"chains": 4, "cores": 1, "quiet": True, "compute_convergence_checks": False}
        idata = pm.sample(
            STEP_DRAW_COUNT, step=cs.MetropolisHastings(), random_seed=seed, **options
        )
    with np.errstate(all="ignore"):  # A constant discrete element has no R-hat.
        for warning in run_convergence_checks(idata, model):
            warnings.warn(warning.message, cs.ConvergenceWarning, stacklevel=1)
    return idata


def run_control(generated, seed):
    """Sample another data set's posterior, as a sampler with a stale cache would."""
    data = generated.model["data"].get_value()
    generated.simulate_data(seed + 10**6)
    idata = run_sample(generated, seed)
    generated.model.set_data("data", data)
    return idata


DRIVERS = {
    "sample": run_sample,
    "frozen": run_sample_frozen,
    "step": run_step,
    "control": run_control,
}


def classify_run(generated, data_seed, driver="sample"):
    """Simulate and sample one data set; return its outcome, ranks and details."""
    true_values = generated.simulate_data(data_seed)
    start_time = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        idata = DRIVERS[driver](generated, data_seed)
    seconds = time.process_time() - start_time
    categories = cs.ConvergenceWarning, cs.DensityWarning
    messages = [str(item.message) for item in caught if issubclass(item.category, categories)]
    rng = np.random.default_rng([generated.seed, data_seed, 1])
    outliers, ranks = rank_parameters(generated, true_values, idata.posterior, rng)
    return {
        "outcome": "warned" if messages else "silently wrong" if outliers else "right",
        "details": outliers + messages,
        "ranks": ranks,
        "seconds": seconds,
        "draws": idata.posterior.sizes["draw"],
        "kernels": idata.sample_stats.attrs.get("kernels"),
    }


def run_worker(connection, seed, data_seeds, driver):
    """Send the model's description, then the result of each of `data_seeds`."""
    logging.getLogger("pymc").setLevel(logging.ERROR)
    generated = GeneratedModel(seed)
    connection.send(generated.description)
    for data_seed in data_seeds:
        try:
            result = classify_run(generated, data_seed, driver)
        except Exception as error:  # Any exception is an outcome to report.
            details, trace = [repr(error)], traceback.format_exc()
            result = {"outcome": "error", "details": details, "traceback": trace}
        connection.send(result)


def iter_results(seed, data_seeds, driver, timeout):
    """Yield the results of one model from a child process, since compiled code ignores signals.

    A timeout or a crash ends the child, and a new one takes the remaining `data_seeds`.
    """
    pending = list(data_seeds)
    while pending:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.Process(target=run_worker, args=(sender, seed, pending, driver))
        worker.start()
        sender.close()
        try:
            key = {"seed": seed, "driver": driver, "model": receiver.recv()}
            while pending:
                key["data_seed"] = pending.pop(0)
                if not receiver.poll(timeout):
                    yield key | {"outcome": "timeout", "details": []}
                    break
                try:
                    result = receiver.recv()
                except EOFError:
                    worker.join()
                    yield key | {"outcome": "error", "details": [f"exit code {worker.exitcode}"]}
                    break
                yield key | result
        finally:
            worker.kill()
            worker.join()


def format_result(result):
    seconds = f" in {result['seconds']:.0f} s" if "seconds" in result else ""
    details = re.sub(r"\s+", " ", "; ".join(result["details"]))[:300]
    fields = f"{result['seed']}.{result['data_seed']} {result['outcome']}{seconds}", result["model"]
    return " | ".join(filter(None, [*fields, details]))


def print_summary(results):
    counts = Counter(result["outcome"] for result in results)
    print(f"\n{len(results)} runs: " + ", ".join(f"{counts[name]} {name}" for name in OUTCOMES))
    # Warnings depend on the data and the draws alone, so selecting on them keeps ranks uniform.
    silent = [result for result in results if result["outcome"] in ("right", "silently wrong")]
    rank_rows = [result["ranks"] for result in silent if result["ranks"]]
    for name in rank_rows[0] if rank_rows else ():
        ranks = [row[name] for row in rank_rows]
        print(
            f"Ranks of the {name} in {len(ranks)} runs without a warning: deciles "
            f"{np.histogram(ranks, 10, (0, 1))[0]}, p = {compute_uniformity_p_value(ranks):.2g}"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--data-seeds", type=int, default=1, help="data sets for each model")
    parser.add_argument("--driver", choices=DRIVERS, default="sample")
    parser.add_argument("--timeout", type=float, default=300, help="wall seconds for each run")
    parser.add_argument("--output", type=Path, help="a JSON Lines file to append to and resume")
    parser.add_argument("--match", default="", help="a regex that a model's description must match")
    arguments = parser.parse_args()
    output, seeds = arguments.output, range(arguments.start, arguments.stop)
    lines = output.read_text().splitlines() if output and output.exists() else []
    results = [
        result
        for result in map(json.loads, lines)
        if result["driver"] == arguments.driver and result["seed"] in seeds
    ]
    for seed in seeds:
        if arguments.match and not re.search(arguments.match, GeneratedModel(seed).description):
            continue
        finished = {result["data_seed"] for result in results if result["seed"] == seed}
        data_seeds = sorted(set(range(arguments.data_seeds)) - finished)
        for result in iter_results(seed, data_seeds, arguments.driver, arguments.timeout):
            results.append(result)
            print(format_result(result), flush=True)
            if output:
                with output.open("a") as file:
                    print(json.dumps(result), file=file)
    print_summary(results)


if __name__ == "__main__":
    main()
