"""Chains of Python densities in worker processes. The scripts have no main guard."""

import pickle
import subprocess
import sys
import textwrap

import pytest

from custom_steps.driver.segments import Segment

pytestmark = pytest.mark.slow

PREAMBLE = """
import os, sys, threading, time, warnings
from pathlib import Path
import numpy as np
import custom_steps as cs
from custom_steps.driver import executors

warnings.simplefilter("error", RuntimeWarning)
executors._SPAWN_DELAY_SECONDS = 0
parent, directory, forks = os.getpid(), Path(sys.argv[1]), []
os.register_at_fork(before=lambda: forks.append(None))
print("started")

def sample(log_p, cores, draws=1000, **options):
    options |= dict(random_seed=1, quiet=True, compute_convergence_checks=False, tune=0)
    idata = cs.sample_density(log_p, 0.5, draws, proposal=cs.RandomWalk(2), cores=cores, **options)
    return idata.posterior["x"]

def record_process():
    if os.getpid() != parent:
        (directory / str(os.getpid())).touch()

def wait_for_workers():
    submit = executors._SpawningExecutor.submit
    def submit_when_loaded(self, *arguments):
        for check in self._pending_checks:
            check.exception()
        return submit(self, *arguments)
    executors._SpawningExecutor.submit = submit_when_loaded
"""


def run_script(body, tmp_path):
    """Return the script's standard error, and the number of workers that evaluated the density."""
    script, directory = tmp_path / "script.py", tmp_path / "workers"
    script.write_text(PREAMBLE + textwrap.dedent(body))
    directory.mkdir()
    process = subprocess.run(
        [sys.executable, script, directory], capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout == "started\n"
    return process.stderr, len(list(directory.iterdir()))


@pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")
def test_a_single_threaded_process_forks_and_keeps_the_same_draws(tmp_path):
    body = """
    import multiprocessing
    multiprocessing.get_context()  # As pm.sample does; this records Python's default method.
    np.ones((500, 500)) @ np.ones((500, 500))  # Starts the BLAS threads.
    def log_p(x):
        record_process()
        return -x * x / 2
    assert sample(log_p, 1).equals(sample(log_p, 2))
    assert len(forks) == 2
    """
    assert run_script(body, tmp_path) == ("", 2)


def test_a_jax_density_runs_in_new_interpreters_with_the_same_draws(tmp_path):
    body = """
    import jax
    jax.config.update("jax_enable_x64", True)
    compute = jax.jit(lambda x: -(x * jax.numpy.ones((300, 300))).mean() ** 2 / 2)
    class SolverError(Exception):
        pass
    def log_p(x):
        record_process()
        if x > 8 and os.getpid() != parent:
            raise SolverError
        return -np.inf if abs(x) > 3 else float(compute(x))
    wait_for_workers()
    expected = sample(log_p, 1, 50)
    try:
        sample(log_p, 2, 10**6)
    except SolverError as error:
        assert "In a worker process" in error.__notes__[1]
        actual = error.idata.posterior["x"]
    assert (actual == expected).all()  # Compares the chains and draws that both have.
    assert not forks
    """
    assert run_script(body, tmp_path)[1] > 0


@pytest.mark.parametrize(
    ("dependency", "message"),
    [("lock.locked()", "PicklingError"), ("(os.getpid() != parent)", "the log density is")],
)
def test_a_density_that_cannot_be_sent_stays_in_a_threaded_process(tmp_path, dependency, message):
    body = f"""
    lock = threading.Lock()
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    def log_p(x):
        return -(x - {dependency}) ** 2 / 2
    wait_for_workers()
    assert sample(log_p, 1).equals(sample(log_p, 2))
    assert not forks
    """
    stderr, _ = run_script(body, tmp_path)
    assert "The chains run on one core" in stderr
    assert message in stderr


class SolverError(Exception):
    def __init__(self, step, reason):
        super().__init__(f"step {step}: {reason}")


def test_an_exception_that_pickle_cannot_rebuild_is_returned_from_a_worker():
    class LocalError(SolverError):
        pass

    unpicklable = SolverError(3, "stiff")
    unpicklable.stream = (line for line in ())
    for error in (SolverError(3, "stiff"), LocalError(3, "stiff"), unpicklable):
        received = pickle.loads(pickle.dumps(Segment(None, error=error))).error
        assert type(received) is (RuntimeError if error is unpicklable else type(error))
        assert "step 3: stiff" in str(received)
        assert "In a worker process" in received.__notes__[0]
