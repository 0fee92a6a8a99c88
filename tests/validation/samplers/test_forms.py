"""Every way to write a model can be tested on."""

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data, freeze_model
from pymc.step_methods.compound import BlockedStep

from tests.custom_steps.support import SEED
from tests.validation.samplers.test_functions import walk
from validation import calibrate, check_kernel, check_sampler, observed

pytestmark = pytest.mark.slow

OPTIONS = {"random_seed": SEED, "progressbar": False}


def build_plain_model():
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        rate = pm.Gamma("rate", 2, 1, dims="group")
        pm.Exponential("y", rate, observed=pm.Data("data", [1.0, 2], dims="group"), dims="group")
    return model


def build_dims_model():
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        rate = pmd.Gamma("rate", 2, 1, dims="group")
        pmd.Exponential("y", rate, observed=pmd.Data("data", np.array([1.0, 2]), dims="group"))
    return model


@pytest.fixture(params=["frozen, in float32", "dims"])
def model(request):
    if request.param == "dims":
        yield build_dims_model()
    else:
        with pytensor.config.change_flags(floatX="float32"):
            yield freeze_model(freeze_dims_and_data(build_plain_model()))


def sample_exact(model, seed, shape=3):
    draws = np.random.default_rng(seed).gamma(shape, 1 / (1 + observed(model, "y")), (1, 200, 2))
    return az.from_dict({"posterior": {"rate": draws}})


def test_the_sampler_tests_take_it(model):
    check_sampler(lambda m: pm.Metropolis(), model, replicates=150, **OPTIONS).raise_if_failed()
    check_kernel(walk, model, replicates=150, **OPTIONS).raise_if_failed()
    calibrate(sample_exact, model, replicates=50, **OPTIONS).raise_if_failed()
    wrong = calibrate(lambda m, seed: sample_exact(m, seed, 6), model, replicates=50, **OPTIONS)
    assert wrong.verdict == "fail"


def test_values_that_repeat_in_single_precision_are_no_fault():
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        pm.Normal("x", 100, 0.01)

    class Exact(BlockedStep):
        def __init__(self, model):
            self.vars = model.value_vars

        def step(self, point):
            return {"x": np.float32(self.rng.normal(100, 0.01))}, [{}]

    check_sampler(lambda m: Exact(model=m), model, steps=1, **OPTIONS).raise_if_failed()
