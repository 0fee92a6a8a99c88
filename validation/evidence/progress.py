"""A progress bar that is displayed only after a delay."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from time import perf_counter

import numpy as np
from rich.console import Console
from rich.progress import Progress

DISPLAY_DELAY_SECONDS = 1.0
"""A task that finishes sooner displays no bar."""
_BATCH_SECONDS = 0.5
_MIN_BATCH_SIZE = 16
PROGRESS_ENABLED = ContextVar("progress", default=False)


@contextmanager
def enable_progress(enabled: bool) -> Iterator[None]:
    """Enable or disable progress bars in the current context."""
    token = PROGRESS_ENABLED.set(enabled)
    try:
        yield
    finally:
        PROGRESS_ENABLED.reset(token)


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that advances a task's progress toward `total`."""
    bar: Progress | None = None
    completed, start_time = 0, np.inf

    def advance(amount: int) -> None:
        nonlocal bar, completed, start_time
        # The timer starts after the first batch, which may include compilation.
        completed, start_time = completed + amount, min(start_time, perf_counter())
        if (
            bar is None
            and PROGRESS_ENABLED.get()
            and completed < total
            and perf_counter() - start_time >= DISPLAY_DELAY_SECONDS
        ):
            bar = stack.enter_context(Progress(console=Console(stderr=True), redirect_stdout=False))
            bar.add_task(description, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=completed)

    with ExitStack() as stack:
        yield advance


def map_rows(
    function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, description: str
) -> np.ndarray:
    """Apply `function` to `rows` in batches of about `_BATCH_SECONDS`, reporting progress."""
    results, completed, batch_size = np.empty(len(rows)), 0, _MIN_BATCH_SIZE
    with track_progress(description, len(rows)) as advance:
        while completed < len(rows):
            start_time, batch = perf_counter(), rows[completed : completed + batch_size]
            results[completed : completed + batch_size] = function(batch)
            advance(len(batch))
            completed += len(batch)
            batch_size = max(
                _MIN_BATCH_SIZE,
                int(len(batch) * _BATCH_SECONDS / (perf_counter() - start_time + 1e-6)),
            )
    return results
