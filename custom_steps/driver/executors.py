"""The default executors: threads, or processes for chains that need Python's global lock."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from custom_steps.driver.segments import Job
from custom_steps.process_local import ProcessLocal
from custom_steps.target.graphs import PYTENSOR_LOCK
from custom_steps.target.threads import get_blas_controller

_SPAWN_DELAY_SECONDS = 1.0
"""Runs shorter than this start no interpreters, which take several seconds to import PyMC."""
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}
"""The allocator of pyarrow, which pandas imports, has its own fork handlers."""


@contextmanager
def create_local_executor(job: Job, worker_count: int, points: np.ndarray) -> Iterator[Executor]:
    """Yield an executor for the segments of `job`. `points` are valid positions of its target."""
    executor: Executor
    if worker_count == 1 or not job.sampler.calls_python:
        executor = ThreadPoolExecutor(worker_count)
    elif multiprocessing.current_process().daemon:  # A daemon cannot have child processes.
        executor = ThreadPoolExecutor(1)
    elif is_fork_safe():
        executor = fork_workers(job, worker_count)
    else:
        executor = _SpawningExecutor(job, worker_count, points)
    completed = False
    try:
        yield executor
        completed = True
    finally:
        executor.shutdown(wait=completed, cancel_futures=True)
        job.unregister()


def fork_workers(shared: ProcessLocal[Any], worker_count: int) -> Any:
    """Return a process pool whose workers inherit `shared`, including its compiled code."""
    shared.register()
    pool = ProcessPoolExecutor(
        worker_count, multiprocessing.get_context("fork"), _initialize_worker
    )
    with PYTENSOR_LOCK:  # Fork now, before the progress bar starts its thread.
        pool.submit(int).result()
    return pool


def spawn_workers(worker_count: int) -> Any:
    """Return a pool of new interpreters, which do not import the main script."""
    from joblib.externals import loky  # Slow to import.

    environment = {}
    if jax := sys.modules.get("jax"):
        environment["JAX_ENABLE_X64"] = str(int(jax.config.jax_enable_x64))
    return loky.ProcessPoolExecutor(worker_count, initializer=_initialize_worker, env=environment)


def is_fork_safe() -> bool:
    """Return whether this is a Linux process with no thread that a forked child would miss.

    A child that uses the thread pool of JAX, PyTorch or OpenMP waits for ever on such a thread.
    """
    # Python records its default start method, forkserver, on first use, so that is not a choice.
    prefers_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
    if sys.platform != "linux" or prefers_spawn or threading.active_count() > 1:
        return False
    if _count_native_threads() > 1:
        # OpenBLAS stops its threads on fork(), which `group` makes subprocess use over vfork().
        subprocess.run([sys.executable, "-V"], stdout=subprocess.DEVNULL, group=os.getegid())
    return _count_native_threads() == 1


def _count_native_threads() -> int:
    count = 0
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has just exited.
            count += path.read_text().strip() not in _FORK_SAFE_THREADS
    return count


class _SpawningExecutor(Executor):
    """Runs tasks on one thread until new interpreters have loaded the job, and then on those.

    The interpreters are loky's, which do not import the main script, so it needs no main guard.
    If they cannot load the job, or compute another log density, the tasks stay on the thread.
    """

    def __init__(self, job: Job, worker_count: int, points: np.ndarray) -> None:
        self._job, self._worker_count = job, worker_count
        target = job.sampler.target
        # The chains may share one start, at which different densities could agree by symmetry.
        jitter = np.random.default_rng(0).normal(0, 0.01, points.shape) * ~target.discrete
        self._points = points + jitter
        self._expected = target.evaluate_or_neg_inf(self._points)
        self._thread = ThreadPoolExecutor(1)
        self._active: Executor = self._thread
        self._pool: Any = None
        self._pending_checks: list[Future[None]] = []
        self._spawn_time = time.perf_counter() + _SPAWN_DELAY_SECONDS

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self._pool is None and time.perf_counter() >= self._spawn_time:
            self._spawn_workers()
        if self._pending_checks and all(check.done() for check in self._pending_checks):
            if error := next(filter(None, (c.exception() for c in self._pending_checks)), None):
                logging.getLogger("pymc.hastings").warning(
                    "The chains run on one core, because a new process cannot load the model: %r",
                    error,
                )
            else:
                self._active = self._pool
            self._pending_checks = []
        return self._active.submit(fn, *args, **kwargs)

    def _spawn_workers(self) -> None:
        self._pool = spawn_workers(self._worker_count)
        self._pending_checks = [
            self._pool.submit(_check_job, self._job, self._points, self._expected)
            for _ in range(self._worker_count)
        ]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._thread.shutdown(wait, cancel_futures=cancel_futures)
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)


def _check_job(job: Job, points: np.ndarray, expected: np.ndarray) -> None:
    """Compile `job`, and raise if its density depends on state that the worker lacks."""
    actual = job.sampler.target.evaluate_or_neg_inf(points)
    if not np.allclose(actual, expected, rtol=1e-12, atol=1e-12):
        raise RuntimeError(f"the log density is {actual} there and {expected} here")


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    get_blas_controller().limit(limits=1)
