"""The workers that make a run's simulator calls."""

import logging
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from custom_steps.driver.executors import fork_workers, is_fork_safe, spawn_workers
from custom_steps.simulation import Simulation
from custom_steps.surrogates.evaluator import Evaluator
from custom_steps.target.threads import count_usable_cores

_MIN_REMOTE_SECONDS = 0.02
"""Single calls that are shorter would spend most of their time in a cluster's scheduler."""


@contextmanager
def start_workers(
    simulation: Simulation, cores: int | None, executor: Executor | None
) -> Iterator[None]:
    """Send the calls of `simulation` to `executor` or, if they are costly, to `cores` processes."""
    is_fast = simulation.evaluator and simulation.evaluator.seconds < _MIN_REMOTE_SECONDS
    if executor and is_fast and not simulation.uses_surrogate:
        simulation.release()  # Whole chains then run on the executor.
    evaluator, worker_count = simulation.evaluator, cores or count_usable_cores()
    if evaluator and executor:
        evaluator.executor = executor
        if node := evaluator.find_inconsistency():
            raise ValueError(f"{node.op} gives other outputs in the executor than in this process")
    is_daemon = multiprocessing.current_process().daemon  # A daemon cannot have child processes.
    if not evaluator or executor or worker_count == 1 or is_daemon or not simulation.is_costly:
        yield
        return
    is_forked = is_fork_safe()
    pool = fork_workers(evaluator.table, worker_count) if is_forked else spawn_workers(worker_count)
    try:
        evaluator.executor = pool
        if not is_forked and (problem := _describe_worker_problem(evaluator)):
            evaluator.executor = None
            logging.getLogger("pymc.hastings").warning(
                "The calls run on one core, because a new process cannot repeat them: %s", problem
            )
        yield
    finally:
        evaluator.table.unregister()
        if is_forked:
            pool.terminate_workers()
        else:
            pool.shutdown(kill_workers=True)


def _describe_worker_problem(evaluator: Evaluator) -> str | None:
    try:
        node = evaluator.find_inconsistency()
    except Exception as error:  # Pickling runs the user's code, which can raise anything.
        return repr(error)
    return node and f"{node.op} gives other outputs there"
