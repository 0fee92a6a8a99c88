"""The one gateway to a run's simulator calls: cache, count, budget, checkpoint and workers."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from itertools import batched
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from pytensor.graph import Apply

from custom_steps.deadline import NO_DEADLINE, Deadline, DeadlineExpiredError, EvaluationLimitError
from custom_steps.process_local import ProcessLocal
from custom_steps.surrogates.call_log import Arrays, CallLog
from custom_steps.surrogates.tasks import Call, NodeTable, Outcome, run_call, run_calls
from custom_steps.target.interception import CALL_HANDLER, detach_node, perform_node

# NumPy and numba round a simulator's inputs differently, so keys omit their last bits (1e-13).
# Inputs on both sides of a boundary of one grid share a cell of another.
_IGNORED_BITS, _GRID_OFFSETS = 9, (256, 85, 427)


@dataclass(frozen=True)
class EvaluatorOptions:
    """The settings of an `Evaluator`."""

    max_cache_bytes: int = 2**30
    entry_overhead_bytes: int = 700
    task_seconds: float = 0.02
    max_task_calls: int = 8
    """Shorter calls than `task_seconds` share a task, to amortise the executor's overhead."""
    polling_seconds: float = 0.1
    tolerance: float = 1e-9
    """The relative difference between two answers that a parallel sum's rounding explains."""


class Evaluator:
    """Makes each distinct call of some Ops once. Threads may share it.

    Attributes
    ----------
    count
        The calls so far, including those that the checkpoint answered.
    limit
        The `count` beyond which a call raises `EvaluationLimitError`.
    executor
        Where calls run, if not in the calling thread.
    on_progress
        Receives `count` after each call.
    """

    def __init__(
        self, nodes: Sequence[Apply], options: EvaluatorOptions = EvaluatorOptions()
    ) -> None:
        self.nodes = list({node.op: detach_node(node) for node in nodes}.values())
        self.table = ProcessLocal(NodeTable(self.nodes))
        self.count, self.replayed_count, self.limit = 0, 0, np.inf
        self.log: CallLog | None = None
        self.executor: Executor | None = None
        self.on_progress: Callable[[int], object] = int
        self._options, self._lock = options, threading.RLock()
        self._indices = {node.op: index for index, node in enumerate(self.nodes)}
        self._cache: OrderedDict[bytes, Arrays] = OrderedDict()
        self._cache_bytes = 0
        self._min_seconds = np.full(len(self.nodes), np.inf)
        self._examples: dict[int, tuple[Arrays, Arrays]] = {}
        """The inputs and outputs of each Op's first call with finite outputs."""

    @staticmethod
    def get_active() -> Evaluator | None:
        """Return the evaluator that handles this thread's calls, if any."""
        handler = CALL_HANDLER.get()
        return handler if isinstance(handler, Evaluator) else None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Handle this thread's calls from every graph, within this context."""
        token = CALL_HANDLER.set(self)
        try:
            yield
        finally:
            CALL_HANDLER.reset(token)

    @contextmanager
    def restrict(self, fraction: float) -> Iterator[None]:
        """Within this context, allow only `fraction` of the remaining calls."""
        limit = self.limit
        self.limit = limit if limit == np.inf else self.count + int(fraction * (limit - self.count))
        try:
            yield
        finally:
            self.limit = limit

    def limit_deadline(self, deadline: Deadline, fraction: float) -> Deadline:
        """Return a `deadline` that also expires once `fraction` of the remaining calls are made."""
        if self.limit == np.inf:
            return deadline
        last_count = self.count + fraction * (self.limit - self.count)
        return Deadline(deadline.end_time, lambda: self.count >= last_count)

    @property
    def seconds(self) -> float:
        """The shortest wall time that was measured for each Op, summed."""
        return float(self._min_seconds[self._min_seconds < np.inf].sum())

    def get_index(self, node: Apply) -> int | None:
        """Return the `operation` of the calls of `node`, or None for another Op."""
        return self._indices.get(node.op)

    def __call__(self, node: Apply, inputs: Sequence[Any]) -> Sequence[Any]:
        if (index := self.get_index(node)) is None:
            return perform_node(node, inputs)
        (outputs,) = self.evaluate([Call(index, [np.array(value) for value in inputs])])
        return [output.copy() for output in outputs or ()]

    def evaluate(
        self, calls: Sequence[Call], deadline: Deadline = NO_DEADLINE, allow_failures: bool = False
    ) -> list[Arrays | None]:
        """Return the outputs of `calls`, with None for an exception if `allow_failures` is set.

        Whatever interrupts a batch, its finished calls stay recorded.
        """
        keys = [_compute_keys(call) for call in calls]
        results = {k[0]: self._look_up(call, k) for k, call in zip(keys, calls, strict=True)}
        pending = {k[0]: call for k, call in zip(keys, calls, strict=True) if not results[k[0]]}
        affordable = list(pending.items())[: int(min(self.limit - self.count, len(pending)))]
        for key, outcome in self._iter_outcomes(affordable, deadline, allow_failures):
            if outcome.outputs is None and not allow_failures:
                outcome = self._call_here(pending[key])  # This raises the exception itself.
            results[key] = self._record(pending[key], outcome)
        if len(affordable) < len(pending):
            raise EvaluationLimitError(self.limit)
        if len(pending) > 1 and not any(results[key] for key in pending):
            self.find_inconsistency()  # This raises if known good inputs now fail too.
        return [results[key[0]] for key in keys]

    def get_cached(self, call: Call) -> Arrays | None:
        """Return the outputs of `call` if it has been made and is still in memory."""
        with self._lock:
            return next(filter(None, map(self._cache.get, _compute_keys(call))), None)

    def find_inconsistency(self) -> Apply | None:
        """Repeat a call of each Op, and return the node of the first that answers differently."""
        for index, (inputs, expected) in list(self._examples.items()):
            if not self.reproduces(Call(index, inputs), expected):
                return self.nodes[index]
        return None

    def reproduces(self, call: Call, expected: Arrays) -> bool:
        """Make `call`, whether or not it is cached, and return whether it gives `expected`."""
        if self.executor is None:
            outcome = self._call_here(call)
        else:
            ((_, outcome),) = self._iter_outcomes([(b"", call)], NO_DEADLINE, True)
        if outcome.outputs is None:
            name = self.nodes[call.operation].op
            raise RuntimeError(f"{name} fails in a worker at valid inputs:\n{outcome.failure}")
        self._min_seconds[call.operation] = min(self._min_seconds[call.operation], outcome.seconds)
        tolerance = self._options.tolerance
        return all(
            actual.shape == value.shape
            and np.allclose(actual, value, tolerance, tolerance**2 * np.abs(value).max(initial=0))
            for actual, value in zip(outcome.outputs, expected, strict=True)
        )

    def _reserve(self, call_count: int) -> None:
        with self._lock:
            if self.count + call_count > self.limit:
                raise EvaluationLimitError(self.limit)
            self.count += call_count

    def _call_here(self, call: Call) -> Outcome:
        self._reserve(1)
        try:
            return run_call(self.nodes, call)
        except Exception as error:
            values = ", ".join(
                np.array2string(x, separator=", ", threshold=20) for x in call.inputs
            )
            error.add_note(f"The inputs of {self.nodes[call.operation].op} were {values}")
            raise

    def _iter_outcomes(
        self, calls: Sequence[tuple[bytes, Call]], deadline: Deadline, allow_failures: bool
    ) -> Iterator[tuple[bytes, Outcome]]:
        if self.executor is not None and calls:
            yield from self._iter_remote_outcomes(self.executor, calls, deadline)
            return
        for key, call in calls:
            if deadline.expired:
                raise DeadlineExpiredError
            if allow_failures:
                self._reserve(1)
                yield key, run_calls(self.table, [call])[0]
            else:
                yield key, self._call_here(call)

    def _iter_remote_outcomes(
        self, executor: Executor, calls: Sequence[tuple[bytes, Call]], deadline: Deadline
    ) -> Iterator[tuple[bytes, Outcome]]:
        options = self._options
        task_size = options.task_seconds / max(self.seconds, 1e-9)
        task_size = 1 if self.log else int(np.clip(task_size, 1, options.max_task_calls))
        finished: SimpleQueue[Future[list[Outcome]]] = SimpleQueue()
        running: dict[Future[list[Outcome]], list[bytes]] = {}
        try:
            for task in batched(calls, task_size, strict=False):
                self._reserve(len(task))
                future = executor.submit(run_calls, self.table, [call for _, call in task])
                running[future] = [key for key, _ in task]
                future.add_done_callback(finished.put)
            while running:
                try:
                    future = finished.get(timeout=options.polling_seconds)
                except Empty:
                    pass
                else:
                    yield from zip(running.pop(future), future.result(), strict=True)
                if running and finished.empty() and deadline.expired:
                    raise DeadlineExpiredError
        finally:
            cancelled = [future for future in reversed(running) if future.cancel()]
            self._reserve(-sum(len(running.pop(future)) for future in cancelled))
            unrecorded = dict(calls) if running else {}
            for future, keys in running.items():
                if future.done() and not future.exception():
                    for key, outcome in zip(keys, future.result(), strict=True):
                        self._record(unrecorded[key], outcome)

    def _look_up(self, call: Call, keys: Sequence[bytes]) -> Arrays | None:
        with self._lock:
            outputs = next(filter(None, map(self._cache.get, keys)), None)
            if not outputs and self.log and (outputs := self.log.read_outputs(keys[0])):
                self._reserve(1)
                self.replayed_count += 1
                self._store(keys, outputs)
                self._keep_example(call, outputs)
            return outputs

    def _keep_example(self, call: Call, outputs: Arrays) -> None:
        if call.operation not in self._examples and all(np.isfinite(x).all() for x in outputs):
            self._examples[call.operation] = call.inputs, outputs

    def _record(self, call: Call, outcome: Outcome) -> Arrays | None:
        (index, inputs), outputs = call, outcome.outputs
        if outputs is not None:
            keys = _compute_keys(call)
            with self._lock:
                if self.log:
                    self.log.append(keys[0], index, inputs, outputs)
                self._store(keys, outputs)
                self._min_seconds[index] = min(self._min_seconds[index], outcome.seconds)
                self._keep_example(call, outputs)
        self.on_progress(self.count)
        return outputs

    def _store(self, keys: Sequence[bytes], outputs: Arrays) -> None:
        def count_bytes(arrays: Arrays) -> int:
            total = self._options.entry_overhead_bytes + sum(array.nbytes for array in arrays)
            return total // len(keys)

        for key in keys:
            self._cache[key] = outputs
            self._cache_bytes += count_bytes(outputs)
        while self._cache_bytes > self._options.max_cache_bytes and len(self._cache) > len(keys):
            self._cache_bytes -= count_bytes(self._cache.popitem(last=False)[1])


def _compute_keys(call: Call) -> list[bytes]:
    """Return a digest of `call` for each grid to which its float64 inputs are rounded."""
    header = blake2b(
        repr((call.operation, [x.shape for x in call.inputs])).encode(), digest_size=16
    )
    floats = [np.empty(0)]
    for array in call.inputs:
        if array.dtype == np.float64:
            floats.append(array)
        else:
            header.update(array.tobytes())
    bits, keys = np.concatenate(floats, axis=None).view(np.int64), []
    for offset in _GRID_OFFSETS:
        digest = header.copy()
        digest.update(((bits + offset) >> _IGNORED_BITS).tobytes() + offset.to_bytes(2))
        keys.append(digest.digest())
    return keys
