"""The first call on each of many models, compilation included, against nutpie's.

    uv run python -m benchmarks.breadth runs.jsonl --batch 1      # resumable
    uv run python -m benchmarks.breadth runs.jsonl --samplers ours --seeds 5 --models garch

Each run is a forked process on one core, timed in CPU seconds. Each sampler has a PyTensor cache
of its own, which holds only the earlier models, so use a new output file to measure a model again.
nutpie runs 4 chains with its defaults, and its time after warmup is scaled to our smallest ESS.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import arviz as az
import numpy as np
import pandas as pd

from benchmarks.breadth_models import MODELS, create_model, create_precompilation_models
from benchmarks.measuring import run_python
from benchmarks.tables import print_table

MAX_RATIO = 10
type Record = dict[str, Any]


def summarize_draws(idata: Any, names: list[str]) -> Record:
    """Return the diagnostics, and each scalar's quartiles with their Monte Carlo errors."""
    arrays = [idata.posterior[name].to_numpy() for name in names]
    draws = np.concatenate([x.reshape(*x.shape[:2], -1) for x in arrays], axis=2)
    axes = {"chain_axis": 0, "draw_axis": 1}
    ess = az.ess(draws, **axes)
    # The density at a quartile is estimated from the quantiles 0.05 to either side.
    lower, quartiles, upper = (
        np.quantile(draws, np.array([0.25, 0.75]) + shift, axis=(0, 1))
        for shift in (-0.05, 0, 0.05)
    )
    quartile_ess = [az.ess(draws, method="quantile", prob=p, **axes) for p in (0.25, 0.75)]
    errors = (upper - lower) / 0.1 * np.sqrt(0.25 * 0.75 / np.array(quartile_ess))
    return {
        "ess": float(np.nanmin(ess)),
        "rhat": float(np.nanmax(az.rhat(draws, **axes))),
        "draws": draws.shape[1],
        "quartiles": quartiles.ravel().tolist(),
        "errors": errors.ravel().tolist(),
    }


def run_ours(model: Any, seed_count: int) -> tuple[Any, Record]:
    import custom_steps as cs

    results, seconds = [], []
    with warnings.catch_warnings(record=True, action="always") as caught:
        # With several seeds, the first is repeated so that each has a time without compilation.
        for seed in [1, *range(1, seed_count + 1)] if seed_count > 1 else [1]:
            start_time = time.process_time()
            results.append(cs.sample(model=model, cores=1, random_seed=seed, quiet=True))
            seconds.append(time.process_time() - start_time)
    plan = results[0].sample_stats.attrs["plan"].splitlines()
    return results[0], {
        "seconds": seconds[0],
        "seed_seconds": seconds[1:],
        "warnings": [
            str(w.message) for w in caught if w.category.__module__ == "custom_steps.errors"
        ],
        "routes": [line.split()[0] for line in plan if line.split()[1] == "chosen"],
    }


def run_nutpie(model: Any, _seed_count: int) -> tuple[Any, Record]:
    import nutpie

    start_time = time.process_time()
    compiled = nutpie.compile_pymc_model(model)
    compile_seconds = time.process_time() - start_time
    idata = nutpie.sample(compiled, chains=4, cores=1, seed=1, progress_bar=False)
    seconds = time.process_time() - start_time
    kept, warmup = (int(idata[f"{p}sample_stats"]["n_steps"].sum()) for p in ("", "warmup_"))
    return idata, {
        "seconds": seconds,
        "draw_seconds": (seconds - compile_seconds) * kept / (kept + warmup),
        "divergences": int(idata.sample_stats["diverging"].sum()),
    }


SAMPLERS = {"ours": run_ours, "nutpie": run_nutpie}


def append_record(path: Path, record: Record) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def read_records(path: Path) -> dict[tuple[str, str], Record]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {(record["model"], record["sampler"]): record for record in map(json.loads, lines)}


def measure_model(name: str, sampler: str, arguments: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    model = create_model(name)
    idata, record = SAMPLERS[sampler](model, arguments.seeds)
    record |= summarize_draws(idata, [rv.name for rv in model.free_RVs])
    append_record(arguments.output, {"model": name, "sampler": sampler} | record)


def measure_models(sampler: str, arguments: argparse.Namespace) -> None:
    """Measure each selected model that the output file lacks, in a child of this process."""
    for model in create_precompilation_models():
        SAMPLERS[sampler](model, 1)
    for name, (batch, _) in MODELS.items():
        is_selected = name in (arguments.models or MODELS) and arguments.batch in (None, batch)
        if not is_selected or (name, sampler) in read_records(arguments.output):
            continue
        process = multiprocessing.get_context("fork").Process(
            target=measure_model, args=(name, sampler, arguments)
        )
        process.start()
        process.join(arguments.timeout)
        if process.exitcode != 0:
            failure = "timeout" if process.is_alive() else "error"
            process.kill()
            process.join()
            append_record(arguments.output, {"model": name, "sampler": sampler, "failure": failure})


def compare_records(ours: Record, peer: Record) -> Record:
    """Return one row of the table."""
    row = {"model": ours["model"], "batch": MODELS[ours["model"]][0]}
    if "failure" in ours:
        return row | {"status": ours["failure"]}
    row |= {"status": "warned" if ours["warnings"] else "ok", "route": " ".join(ours["routes"])}
    row |= {"draws": ours["draws"], "ESS": ours["ess"], "seconds": ours["seconds"]}
    if seconds := ours["seed_seconds"]:
        row["slowest / fastest seed"] = max(seconds) / min(seconds)
    if "ess" in peer:
        peer_seconds = peer["seconds"] + peer["draw_seconds"] * (ours["ess"] / peer["ess"] - 1)
        differences = np.subtract(ours["quartiles"], peer["quartiles"])
        errors = np.hypot(ours["errors"], peer["errors"])
        row["nutpie seconds"], row["ratio"] = peer_seconds, peer_seconds / ours["seconds"]
        row["nutpie is clean"] = peer["rhat"] < 1.01 and not peer["divergences"]
        row["max |z|"] = np.abs(differences[errors > 0] / errors[errors > 0]).max()
    return row


def print_report(path: Path) -> None:
    records = read_records(path)
    table = pd.DataFrame(
        compare_records(record, records.get((name, "nutpie"), {}))
        for (name, sampler), record in records.items()
        if sampler == "ours"
    )
    print_table(table)
    print(f"{(table['status'] == 'ok').sum()} of {len(table)} converged with no warning")
    if "ratio" in table:
        ratios = table["ratio"].dropna().clip(upper=MAX_RATIO)
        print(f"Speed ratio: geometric mean {np.exp(np.log(ratios).mean()):.2f} of {len(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--samplers", nargs="*", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each run")
    parser.add_argument("--worker", choices=SAMPLERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        measure_models(arguments.worker, arguments)
        return
    for sampler in arguments.samplers:
        cache_directory = os.path.abspath(f"{arguments.output}.{sampler}.cache")
        command = "-m", "benchmarks.breadth", *sys.argv[1:], "--worker", sampler
        flags = f"base_compiledir={cache_directory}"
        run_python(*command, PYTENSOR_FLAGS=flags, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    print_report(arguments.output)


if __name__ == "__main__":
    main()
