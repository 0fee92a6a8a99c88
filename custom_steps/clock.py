"""The clock of `max_seconds`, which stops while any thread of this process is compiling."""

import os
import threading
import time

from numba.core import event


class _Clock(event.Listener):
    def __init__(self) -> None:
        self._pause_count, self._paused_seconds, self._pause_start = 0, 0.0, 0.0
        self._create_lock()
        if hasattr(os, "register_at_fork"):  # Another thread may hold the lock during a fork.
            os.register_at_fork(after_in_child=self._create_lock)

    def _create_lock(self) -> None:
        self._lock = threading.Lock()

    def get_time(self) -> float:
        """Return `time.perf_counter` minus the time spent compiling."""
        with self._lock:
            now = self._pause_start if self._pause_count else time.perf_counter()
            return now - self._paused_seconds

    def __enter__(self) -> None:
        with self._lock:
            if not self._pause_count:
                self._pause_start = time.perf_counter()
            self._pause_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._pause_count -= 1
            if not self._pause_count:
                self._paused_seconds += time.perf_counter() - self._pause_start

    def on_start(self, _: event.Event) -> None:
        self.__enter__()

    def on_end(self, _: event.Event) -> None:
        self.__exit__()


CLOCK_PAUSE = _Clock()
"""A context manager that stops the clock. It may be nested."""
get_time = CLOCK_PAUSE.get_time
event.register("numba:compiler_lock", CLOCK_PAUSE)
