"""Segments: time-limited parts of one chain, which executors run as pure tasks."""

import contextlib
import pickle
import time
import traceback
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import cloudpickle
import numpy as np

from custom_steps.adaptation.window import Steps
from custom_steps.chain import Chain, ChainState, StepBatch
from custom_steps.process_local import ProcessLocal
from custom_steps.runtime.loop import STATISTICS
from custom_steps.sampler import Proposals, Sampler
from custom_steps.target import Target

_MAX_STORED_WEIGHTS = 100_000


class Job(ProcessLocal[Sampler]):
    """A picklable sampler, which each process builds once."""

    def __init__(self, target: Target, proposal: Proposals) -> None:
        super().__init__(partial(Sampler, target, proposal))
        self.value = Sampler(target, proposal)  # Eagerly, to validate `proposal`.

    @property
    def sampler(self) -> Sampler:
        return self.value


@dataclass
class Segment:
    """A chain's state after a segment, and the segment's draws."""

    chain: ChainState
    points: list[np.ndarray] = field(default_factory=list)
    statistics: list[np.ndarray] = field(default_factory=list)
    log_weights: list[np.ndarray] = field(default_factory=list)
    """Importance weights of the chain's first independence candidates after tuning."""
    nan_densities: int = 0
    error: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"error": self.error and _RemoteException(self.error)}


@dataclass
class _RemoteException:
    """Pickles an exception of any class, with its traceback as a note."""

    error: Exception

    def __reduce__(self) -> tuple[Any, ...]:
        error, error_type = self.error, type(self.error)
        frames = "".join(traceback.format_tb(error.__traceback__))
        notes = [*getattr(error, "__notes__", []), f"In a worker process:\n{frames}"]
        state = {"args": error.args, **vars(error), "__notes__": notes}
        # Unpickling calls the class on `args`, which its __init__ may not accept. Only cloudpickle
        # can return a class that a spawned worker received from the main script.
        for dumps, reduction in product(
            (pickle.dumps, cloudpickle.dumps), (error.__reduce__()[:2], (_allocate, (error_type,)))
        ):
            with contextlib.suppress(Exception):
                payload = dumps((*reduction, state))
                _rebuild_exception(payload)
                return _rebuild_exception, (payload,)
        return RuntimeError, (f"{error_type.__name__}: {error}",), {"__notes__": notes}


def _allocate(error_type: type[Exception]) -> Exception:
    return error_type.__new__(error_type)


def _rebuild_exception(payload: bytes) -> Exception:
    constructor, arguments, state = pickle.loads(payload)
    error = constructor(*arguments)
    error.__setstate__(state)
    return error


def run_segment(
    job: Job, saved: ChainState, steps: int, thin: int, columns: np.ndarray, seconds: float
) -> Segment:
    """Advance `saved` towards `steps` post-tuning steps, for about `seconds` at most."""
    saved = saved.fork()
    chain, segment = Chain(job.sampler.kernel, saved), Segment(saved)
    deadline, chunk_steps = time.perf_counter() + seconds, 2
    while (tuning := saved.tuning) or saved.steps < (saved.tune or 0) + steps:
        previous_steps, start_time = saved.steps, time.perf_counter()
        max_steps = (
            chunk_steps if tuning else min(chunk_steps, (saved.tune or 0) + steps - previous_steps)
        )
        try:
            batch = chain.advance(max_steps)[0]
        except Exception as error:
            segment.error = error
            if saved.batch is None:
                break
            batch = saved.batch
        if not tuning:
            _record_draws(segment, job.sampler, batch, previous_steps, thin, columns)
        now = time.perf_counter()
        if segment.error or now > deadline:
            break
        # Size the next chunk to take about half of `seconds`.
        seconds_per_step = (now - start_time) / (saved.steps - previous_steps)
        chunk_steps = max(2, int(seconds / 2 / seconds_per_step))
    return segment


def _record_draws(
    segment: Segment,
    sampler: Sampler,
    batch: StepBatch,
    previous_steps: int,
    thin: int,
    columns: np.ndarray,
) -> None:
    trace, sampled_steps = batch.trace, previous_steps - (segment.chain.tune or 0)
    start, stop = previous_steps - batch.first, segment.chain.steps - batch.first
    thinned = slice(start + (-sampled_steps - 1) % thin, stop, thin)
    points = trace.positions[thinned] if thin == 1 else trace.positions[thinned].copy()
    segment.points.append(points if len(columns) == points.shape[1] else points[:, columns])
    segment.statistics.append(trace.statistics[thinned].copy())
    segment.nan_densities += int(
        trace.statistics[start:stop, STATISTICS.index("nan_density")].sum()
    )
    rows = np.arange(start, min(stop, start + _MAX_STORED_WEIGHTS - sampled_steps))
    if (
        weights := sampler.kernel.log_weights(Steps(batch.random_inputs, trace.info, rows))
    ) is not None:
        segment.log_weights.append(weights)
