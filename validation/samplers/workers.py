"""Run jobs here or on an executor, building what they share once in each process."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any

from rich.console import Console
from rich.progress import track

from custom_steps.toolkit import ProcessLocal

# A sampler and its data are mutable, so the threads of one process must use them one at a time.
_JOB_LOCK = threading.Lock()


class Workers:
    """Hands jobs to the methods of what `build()` returns.

    Progress is shown under the label, if there is one.
    """

    def __init__(
        self, build: Callable[[], Any], executor: Executor | None, label: str | None
    ) -> None:
        self._process_local, self._executor, self._label = ProcessLocal(build), executor, label

    def map(self, method: str, jobs: list[Any], title: str) -> list[Any]:
        """Return the results in the order of the jobs."""
        if self._executor is None:
            function = getattr(self._process_local.value, method)
            return self._collect(map(function, jobs), len(jobs), title)
        futures = [
            self._executor.submit(_run_job, self._process_local, method, job) for job in jobs
        ]
        try:
            return self._collect((future.result() for future in futures), len(jobs), title)
        finally:
            for future in futures:
                future.cancel()

    def _collect(self, results: Iterable[Any], total: int, title: str) -> list[Any]:
        console = Console(stderr=True)
        # A log cannot be redrawn, and keeps a line for each finished stage instead.
        live = console.is_terminal or console.is_jupyter
        title, hidden = f"{self._label}: {title}", self._label is None
        return list(track(results, title, total, console=console, transient=live, disable=hidden))


def _run_job(process_local: ProcessLocal[Any], method: str, job: Any) -> Any:
    with _JOB_LOCK:
        return getattr(process_local.value, method)(job)
