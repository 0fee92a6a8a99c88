"""Samplers that were written elsewhere, and the JAX backend."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from tests.custom_steps.support import SEED
from tests.validation.samplers.broken_kernels import Walk
from validation import calibrate, check_kernel, check_sampler
from validation.samplers.problems import build_problem

pytestmark = pytest.mark.slow

check = partial(check_kernel, backend="jax", replicates=1000, random_seed=SEED, progressbar=False)


@pytest.fixture(scope="module")
def others():
    # Not at collection: importing BlackJAX starts JAX's threads, and earlier tests fork.
    return pytest.importorskip("tests.validation.samplers.others", exc_type=ModuleNotFoundError)


@pytest.mark.parametrize(("name", "target"), [("HMC", "positive"), ("MALA", stats.t(5))])
def test_blackjax_passes_and_is_traced_once(others, name, target):
    traces = []

    def step(*arguments):
        traces.append(name)
        return others.ADJUSTED[name](*arguments)

    check(step, target, reversible=True).raise_if_failed()
    assert traces == [name]


@pytest.mark.parametrize("target", ["real", stats.norm()])
def test_an_unadjusted_sampler_fails_as_too_wide(others, target):
    result = check(others.UNADJUSTED["SGLD"], target)
    assert result.verdict == "fail"
    assert "too wide" in result.reason


def test_the_traced_density_of_a_scipy_target_keeps_double_precision(others):
    def step(log_density, x, key):
        errors = (
            log_density(x) + (x**2 + np.log(2 * np.pi)) / 2,
            (log_density.gradient(x) + x) / 1e3,
        )
        return others.jnp.where(abs(errors[0]) + abs(errors[1]) < 1e-11, -x, np.nan)

    assert "not finite" not in check(step, stats.norm(), replicates=100).reason


def test_emcees_stretch_move_is_calibrated(others):
    sample = partial(others.sample_ensemble, others.MOVES["stretch"])
    options = {"replicates": 40, "random_seed": SEED, "progressbar": False}
    calibrate(sample, build_problem("correlated"), **options).raise_if_failed()


def test_a_density_with_the_data_compiled_in_is_called_stale(others):
    from jax import jit
    from pymc.sampling.jax import get_jaxified_logp

    class Jaxified(Walk):
        def __init__(self, model):
            self.vars, self.shapes = model.value_vars, {"mu": ()}
            log_density = jit(get_jaxified_logp(model))
            self.density = lambda x: float(log_density([x[0]]))

    options = {"replicates": 300, "random_seed": SEED, "progressbar": False}
    result = check_sampler(lambda model: Jaxified(model=model), "real", **options)
    assert result.verdict == "inconclusive"
    assert "stale data" in result.reason
