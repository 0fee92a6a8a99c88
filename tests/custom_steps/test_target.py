import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from hypothesis import given
from hypothesis import strategies as hs
from scipy.special import betaln, log_expit

from custom_steps.target import Target

RNG = np.random.default_rng(0)
X = RNG.normal(size=(700, 5)) * [1, 10, 0.01, 1e-9, 1]
Y = RNG.integers(0, 2, 700)
GROUPS = np.arange(700) % 50


def create_coefficients(size=5):
    return pm.Normal("beta", shape=size)


# Each form of regression, and whether the kernel is expected to use a design matrix.
REGRESSIONS = {
    "product": (lambda: pm.Bernoulli("y", logit_p=X @ create_coefficients(), observed=Y), True),
    "data": (
        lambda: pm.Bernoulli(
            "y", logit_p=pm.Data("X", X) @ create_coefficients() + 3, observed=pm.Data("Y", Y)
        ),
        True,
    ),
    "explicit sigmoid": (
        lambda: pm.Binomial(
            "y", 1 + GROUPS, 1 / (1 + pt.exp(-(X * create_coefficients()).sum(1))), observed=Y
        ),
        True,
    ),
    "deterministic": (
        lambda: pm.Bernoulli(
            "y",
            pm.Deterministic("p", pm.math.invlogit(pm.Normal("a") - pm.HalfNormal("b") * X[:, 0])),
            observed=Y,
        ),
        True,
    ),
    "poisson": (
        lambda: pm.Poisson("y", pt.exp(create_coefficients() @ X.T / 10), observed=GROUPS),
        True,
    ),
    "many groups": (
        lambda: pm.Bernoulli("y", logit_p=create_coefficients(50)[GROUPS], observed=Y),
        False,
    ),
    "nonlinear": (
        lambda: pm.Bernoulli("y", logit_p=pt.sin(X @ create_coefficients()), observed=Y),
        False,
    ),
    "sequence": (lambda: pm.Bernoulli("y", pm.Beta("theta", 2, 3), observed=Y), False),
    "broadcast": (
        lambda: pm.Bernoulli("y", logit_p=create_coefficients(), observed=Y.reshape(-1, 5)),
        False,
    ),
}


@pytest.mark.parametrize("name", REGRESSIONS)
def test_glm_kernel_matches_pymc(name):
    build, has_design = REGRESSIONS[name]
    with pm.Model() as model:
        build()
    target = Target.from_model(model)
    (regression,) = target.regressions.values()
    assert (regression.design is not None) == has_design
    points = np.random.default_rng(1).normal(size=(5, target.size)) / 4
    (expected,) = target.evaluate([model.logp()], points)
    np.testing.assert_allclose(target.log_density(points), expected, rtol=1e-12)


@pytest.fixture(scope="module")
def slope_model():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Flat("slope") * X[:40, 0], observed=pm.Data("Y", Y[:40]))
    return model


@given(hs.floats(-1e4, 1e4))
def test_the_kernel_is_exact_for_any_predictor(slope_model, value):
    expected = log_expit(value * X[:40, 0] * (2 * Y[:40] - 1)).sum()
    assert Target.from_model(slope_model).log_density([[value]])[0] == pytest.approx(
        expected, rel=1e-13
    )


def test_impossible_data_have_zero_density(slope_model):
    pm.set_data({"Y": Y[:40] + 1}, slope_model)
    assert Target.from_model(slope_model).log_density([[0.0]])[0] == -np.inf
    pm.set_data({"Y": Y[:40]}, slope_model)


@given(hs.floats(-30, 30), hs.floats(-30, 5))
def test_the_density_has_its_jacobian_and_the_maps_invert(pair, a, log_b):
    target, point = Target.from_model(pair), np.array([[a, log_b]])
    expected = st.norm.logpdf(a) + st.gamma(3, scale=0.5).logpdf(np.exp(log_b)) + log_b
    assert target.log_density(point)[0] == pytest.approx(expected)
    np.testing.assert_allclose(target.unconstrain(target.constrain(point)), point, atol=1e-12)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pm.Binomial("y", 3, pm.Beta("theta", 0.05, 0.05), observed=3),
        lambda: pm.Bernoulli("y", pm.Beta("theta", 0.05, 0.05), observed=[1, 1, 1]),
    ],
)
def test_density_is_accurate_where_a_probability_saturates(build):
    with pm.Model() as model:
        build()
    x = np.array([-800, -40, 0, 40, 100, 800])
    expected = 3.05 * log_expit(x) + 0.05 * log_expit(-x) - betaln(0.05, 0.05)
    np.testing.assert_allclose(Target.from_model(model).log_density(x[:, None]), expected)


def test_values_on_a_bound_are_finite_and_those_beyond_are_not(lopsided):
    points = Target.from_model(lopsided).unconstrain({"theta": np.array([0.0, 1.0, 1.5])})
    assert list(np.isfinite(points[:, 0])) == [True, True, False]


def test_minibatch_is_rejected():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m"), observed=pm.Minibatch(X[:, 0], batch_size=9), total_size=700)
    with pytest.raises(ValueError, match="Minibatch"):
        Target.from_model(model)
