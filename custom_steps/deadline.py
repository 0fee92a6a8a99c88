"""The deadline of a phase of warmup, and log densities that stop at it or at a work budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from custom_steps.clock import get_time

_CHECK_INTERVAL_SECONDS, _MAX_BUDGETED_ROWS = 0.02, 8


class BudgetExceededError(Exception):
    """Raised by a limited log density. The phase catches it, and keeps its results so far."""


class DeadlineExpiredError(BudgetExceededError):
    """Raised by a log density from `Deadline.limit`."""


class EvaluationLimitError(BudgetExceededError):
    """Raised instead of a simulator call that would exceed `max_evaluations`."""

    def __str__(self) -> str:
        return f"max_evaluations={self.args[0]:,} was spent before there were any draws"


@dataclass(frozen=True)
class Deadline:
    """A time on `clock.get_time`. The default never expires, and so never affects the draws."""

    end_time: float = np.inf
    is_exhausted: Callable[[], bool] | None = None
    """Another reason to expire: a budget of simulator calls is spent."""

    @property
    def remaining_seconds(self) -> float:
        return self.end_time - get_time()

    @property
    def expired(self) -> bool:
        return self.remaining_seconds <= 0 or bool(self.is_exhausted and self.is_exhausted())

    def allocate(self, fraction: float) -> Deadline:
        """Return the earlier deadline of a phase that may use `fraction` of the remaining time."""
        if self.end_time == np.inf:
            return self
        return replace(
            self, end_time=self.end_time - (1 - fraction) * max(self.remaining_seconds, 0)
        )

    def limit(
        self, log_density: Callable[[np.ndarray], np.ndarray]
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Wrap a batched `log_density`, so that it raises `DeadlineExpiredError` on expiry.

        A batch is evaluated in chunks of about `_CHECK_INTERVAL_SECONDS`, since one batch of a
        slow likelihood can outlast the deadline.
        """
        if self == NO_DEADLINE:
            return log_density
        chunk_size = 1

        def evaluate_until_deadline(points: np.ndarray) -> np.ndarray:
            nonlocal chunk_size
            values, start = np.empty(len(points)), 0
            while start < len(points):
                if self.expired:
                    raise DeadlineExpiredError
                start_time, stop = get_time(), min(start + chunk_size, len(points))
                values[start:stop] = log_density(points[start:stop])
                rate = (stop - start) / max(get_time() - start_time, 1e-9)
                chunk_size = int(np.clip(rate * _CHECK_INTERVAL_SECONDS, 1, 4 * chunk_size))
                chunk_size = (
                    min(chunk_size, _MAX_BUDGETED_ROWS) if self.is_exhausted else chunk_size
                )
                start = stop
            return values

        return evaluate_until_deadline


NO_DEADLINE = Deadline()


def limit_evaluations(
    log_density: Callable[[np.ndarray], np.ndarray], max_count: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Wrap `log_density`, to raise `BudgetExceededError` instead of exceeding `max_count` rows."""
    count = 0

    def evaluate_within_budget(points: np.ndarray) -> np.ndarray:
        nonlocal count
        if (count := count + len(points)) > max_count:
            raise BudgetExceededError
        return log_density(points)

    return evaluate_within_budget
