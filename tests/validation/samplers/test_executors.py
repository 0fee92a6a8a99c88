"""Replicates and chains give the same results on an executor as they do serially."""

import os
import signal
from concurrent.futures import Executor, ThreadPoolExecutor

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import custom_steps as cs
from tests.custom_steps.support import SEED
from validation import calibrate, check_sampler
from validation.samplers.problems import build_problem

pytestmark = pytest.mark.slow

MODEL = build_problem("real")


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=50,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


class WorkerKillingExecutor(Executor):
    """Kills the worker that has just computed the second job, before it can hand that back."""

    def __init__(self, client, marker):
        self.executor, self.marker, self.submitted = client.get_executor(), marker, 0

    def submit(self, function, *arguments):
        self.submitted += 1
        marker = self.marker if self.submitted == 2 else None

        def job(*arguments):
            result = function(*arguments)
            if marker and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return self.executor.submit(job, *arguments)


def run_check(executor):
    # Slice keeps its tuning from one chain to the next, unless it is put back.
    options = {"replicates": 1000, "steps": 2, "tune": 20, "progressbar": False}
    return check_sampler(
        lambda m: pm.Slice(), MODEL, random_seed=SEED, executor=executor, **options
    )


def test_a_calibration_on_a_cluster_gives_the_serial_result(client):
    def sample_prior(model, seed):
        return az.from_dict({"posterior": {"mu": np.random.default_rng(seed).normal(size=(1, 50))}})

    options = {"replicates": 20, "progressbar": False, "random_seed": SEED}
    serial = calibrate(sample_prior, MODEL, **options)
    assert_same(calibrate(sample_prior, MODEL, executor=client.get_executor(), **options), serial)


def run_chains(executor):
    return cs.sample(2000, model=MODEL, random_seed=SEED, progressbar=False, executor=executor)


def assert_same(first, second):
    if isinstance(first, xr.DataTree):
        for group in ("posterior", "sample_stats"):
            xr.testing.assert_equal(first[group].to_dataset(), second[group].to_dataset())
    else:
        assert repr(first) == repr(second)
        pd.testing.assert_frame_equal(first.findings, second.findings)
        np.testing.assert_equal(first.curves, second.curves)


@pytest.mark.parametrize("work", [run_check, run_chains])
def test_threads_and_a_cluster_that_loses_a_worker_give_the_serial_result(work, client, tmp_path):
    serial = work(None)
    with ThreadPoolExecutor(2) as threads:
        assert_same(work(threads), serial)
    assert_same(work(client.get_executor()), serial)
    assert_same(work(WorkerKillingExecutor(client, tmp_path / "killed")), serial)
    assert (tmp_path / "killed").exists()
    client.wait_for_workers(2, timeout=60)


def test_an_exception_comes_back_from_the_cluster(client):
    with pytest.raises(ZeroDivisionError):
        check_sampler(lambda model: 1 / 0, MODEL, executor=client.get_executor())
