"""Multithreaded evaluation of expensive batches, while no chain is using the cores."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from math import ceil

from threadpoolctl import ThreadpoolController

# Each chain's thread has its own context, and therefore uses one core.
_THREAD_COUNT = ContextVar("cores", default=1)


def count_usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def get_blas_controller() -> ThreadpoolController:
    """Return a controller of the BLAS libraries, whose threads would compete with the chains."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def use_batch_threads(cores: int | None) -> Iterator[None]:
    """Within this context, evaluate batches on `cores` threads, or on all cores if None."""
    token = _THREAD_COUNT.set(cores or count_usable_cores())
    try:
        yield
    finally:
        _THREAD_COUNT.reset(token)


def run_in_batches(
    function: Callable[[slice], None], row_count: int, max_batch_size: int, use_threads: bool
) -> None:
    """Call `function` on slices that cover `row_count` rows, in parallel if allowed."""
    thread_count = min(_THREAD_COUNT.get(), row_count) if use_threads else 1
    batch_size = (
        min(max_batch_size, ceil(row_count / thread_count)) if thread_count > 1 else max_batch_size
    )
    batches = [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]
    if thread_count > 1:
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(function, batches))
    else:
        for rows in batches:
            function(rows)
