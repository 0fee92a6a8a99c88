import threading

import numpy as np
import pymc as pm
import pytest
import scipy.stats as st
from hypothesis import given
from hypothesis import strategies as hs
from scipy.special import log_expit

import custom_steps as cs
import validation
from custom_steps.target import Target
from custom_steps.target.threads import run_in_batches, use_batch_threads

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20_000, 3)), RNG.integers(0, 2, 20_000)


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", shape=3), observed=Y)
    return model


@given(hs.integers(0, 50), hs.integers(1, 60), hs.integers(1, 4), hs.booleans())
def test_batches_cover_each_row_once(row_count, max_batch_size, cores, use_threads):
    batches = []
    with use_batch_threads(cores):
        run_in_batches(
            lambda rows: batches.append(range(row_count)[rows]),
            row_count,
            max_batch_size,
            use_threads,
        )
    assert sorted(row for batch in batches for row in batch) == list(range(row_count))
    assert all(len(batch) <= max_batch_size for batch in batches)


def test_expensive_batches_run_in_parallel_without_nested_threads():
    barrier, threads = threading.Barrier(2, timeout=60), set()

    def run_nested_batches(_):
        barrier.wait()
        run_in_batches(lambda _: threads.add(threading.current_thread()), 4, 1, use_threads=True)

    with use_batch_threads(2):
        run_in_batches(run_nested_batches, 10, 10, use_threads=True)
    assert len(threads) == 2


def test_exception_in_a_thread_is_propagated():
    with use_batch_threads(2), pytest.raises(ZeroDivisionError):
        run_in_batches(lambda rows: 1 / (5 - rows.start), 10, 1, use_threads=True)


def test_threaded_batch_has_the_expected_density(model):
    points = RNG.normal(size=(301, 3))
    expected = log_expit(points @ X.T * (2 * Y - 1)).sum(1) + st.norm.logpdf(points).sum(1)
    with use_batch_threads(3):
        np.testing.assert_allclose(
            Target.from_model(model).log_density(points), expected, rtol=1e-12
        )


def test_draws_and_evidence_do_not_depend_on_the_cores(model):
    options = {"model": model, "random_seed": 1}
    one, three = (cs.sample(500, cores=n, progressbar=False, **options) for n in (1, 3))
    np.testing.assert_array_equal(one["posterior"]["beta"], three["posterior"]["beta"])
    assert len({validation.log_evidence(one, cores=n, **options).estimate for n in (1, 3)}) == 1
    with pytest.raises(ValueError, match="cores"):
        validation.log_evidence(one, cores=0, **options)
