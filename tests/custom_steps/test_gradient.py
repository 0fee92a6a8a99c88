"""The gradient of the target, compared with finite differences of its density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.ops import wrap_py

from custom_steps.target import Target


@pytest.fixture(scope="module")
def regressions():
    """Each family of the GLM kernel, with and without a design, and an ordinary term."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        x = pm.Data("x", rng.standard_normal((700, 5)))
        indicator = pm.Bernoulli("indicator", 0.5)
        scale = pm.HalfNormal("scale")
        beta = scale * pm.Normal("z", shape=5)
        pm.Bernoulli("a", logit_p=x @ beta + indicator, observed=rng.integers(2, size=700))
        pm.Poisson("b", pt.exp(pt.sin(x[:, 0] * scale)), observed=rng.poisson(2, 700))
        pm.Binomial("c", 9, logit_p=beta, observed=[0, 3, 9, 4, 1])
    return model


def assert_matches_differences(target, point):
    log_density, gradient = target.evaluate_gradient(point)
    steps = 1e-5 * np.eye(target.size)[1:]
    differences = (target.log_density(point + steps) - target.log_density(point - steps)) / 2e-5
    assert log_density == target.log_density(point[None])[0]
    np.testing.assert_allclose(gradient, [0, *differences], rtol=1e-6, atol=1e-5)


@settings(deadline=None, derandomize=True, max_examples=25)
@given(st.integers(0, 1), st.lists(st.floats(-2, 2), min_size=6, max_size=6))
def test_gradient_matches_finite_differences(regressions, indicator, rest):
    assert_matches_differences(Target.from_model(regressions), np.array([indicator, *rest], float))


def test_the_gradient_follows_new_data(regressions):
    point = np.array([1, 0.1, 0.2, -0.3, 0.4, 0.5, -0.6])
    before = Target.from_model(regressions).evaluate_gradient(point)[1]
    pm.set_data({"x": regressions["x"].get_value()[::-1].copy()}, model=regressions)
    assert not np.allclose(Target.from_model(regressions).evaluate_gradient(point)[1], before)
    assert_matches_differences(Target.from_model(regressions), point)


def test_gradient_is_nan_outside_the_support(regressions):
    log_density, gradient = Target.from_model(regressions).evaluate_gradient(np.full(7, 2.0))
    assert log_density == -np.inf
    assert np.isnan(gradient).all()


def test_an_operation_without_a_gradient_is_named():
    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def black_box(x):
        return np.asarray(-x * x)

    with pm.Model() as model:
        pm.Normal("free")
        pm.Potential("box", black_box(pm.Normal("x")))
    target = Target.from_model(model)
    with pytest.raises(ValueError, match=r"no gradient.*black_box"):
        target.evaluate_gradient(np.zeros(2))
    assert target.get_gradient(target.variables[:1]).unavailable_reason is None
