"""What the speed benchmarks share: clocks, the smallest ESS, and processes of their own."""

import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import arviz as az
import numpy as np


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result and the seconds on the wall clock."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def measure_peak_megabytes(function: Callable[[], Any]) -> float:
    """Return the peak memory of `function` in MB, NumPy's and numba's arrays included."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def compute_min_ess(draws: Any) -> float:
    """Return the smallest bulk ESS in a result, or in an array of (chains, draws, parameters)."""
    if isinstance(draws, np.ndarray):
        return float(az.ess(draws, chain_axis=0, draw_axis=1).min())
    return min(float(ess.min()) for ess in az.ess(draws.posterior).data_vars.values())


def measure_ess_per_second(sample: Callable[[int], Any], seconds: float = 3) -> float:
    """Return the median minimum ESS per second over up to five seeds, within `seconds`."""
    rates, spent = [], 0.0
    while len(rates) < 5 and spent < seconds:
        result, taken = time_call(lambda: sample(len(rates) + 1))
        rates.append(compute_min_ess(result) / taken)
        spent += taken
    return float(np.median(rates))


def run_python(*arguments: str, cores: int | None = None, **environment: str) -> str:
    """Run Python in a new process, on some cores if the system allows; return its output."""

    def pin() -> None:
        if cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    command, variables = [sys.executable, *arguments], os.environ | environment
    return subprocess.check_output(command, env=variables, preexec_fn=pin, text=True)
