import numba
import numpy as np
import pymc as pm
import pytest
import scipy.stats as st

import custom_steps as cs
from tests.custom_steps.support import (
    Z_LIMIT,
    assert_distribution,
    get_max_z_score,
    sample_compiled,
    sample_with_step,
)


def draw_multiplicative(x, rng):
    return x * np.exp(0.6 * rng.standard_normal(x.size))


def evaluate_multiplicative_density(x, y):
    return -np.log(y) - np.log(y / x) ** 2 / (2 * 0.6**2)


def draw_skewed_step(x, rng):
    x += 0.3 * (rng.exponential() - 1)  # in place, on purpose
    return x


def evaluate_skewed_density(x, y):
    size = (y[0] - x[0]) / 0.3 + 1
    return -size if size >= 0 else -np.inf


JITTED = cs.Proposer(numba.njit(draw_multiplicative), numba.njit(evaluate_multiplicative_density))
PROPOSERS = {
    "multiplicative": cs.Proposer(draw_multiplicative, evaluate_multiplicative_density),
    "compiled": JITTED,
    "exponential steps": cs.Proposer(draw_skewed_step, evaluate_skewed_density),
    "symmetric": cs.Proposer(lambda x, rng: x + rng.laplace(0, 0.2), symmetric=True),
    "mixed": cs.Mixture([(1, JITTED), (1, cs.Independent())]),
}


@pytest.mark.slow
@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
@pytest.mark.parametrize("name", PROPOSERS)
def test_reaches_the_exact_posterior(lopsided, driver, name):
    idata = driver(lopsided, PROPOSERS[name], 8000)
    assert_distribution(idata.posterior["theta"], st.beta(3, 8))


def test_a_false_claim_of_symmetry_biases_the_draws(lopsided):
    theta = (
        sample_compiled(lopsided, cs.Proposer(draw_multiplicative, symmetric=True))
        .posterior["theta"]
        .values
    )
    assert get_max_z_score(theta, st.beta(3, 8), levels=[0.5]) > Z_LIMIT


def test_compiling_the_functions_changes_no_draw(lopsided):
    plain, jitted = (
        sample_compiled(lopsided, PROPOSERS[n]) for n in ("multiplicative", "compiled")
    )
    np.testing.assert_allclose(plain.posterior["theta"], jitted.posterior["theta"])


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_crank_nicolson_with_scipy(driver):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", shape=2), observed=[1, -2])
    proposer = cs.Proposer(
        lambda x, rng: st.norm.rvs(0.6 * x, 0.8, random_state=rng),
        lambda x, y: st.norm.logpdf(y, 0.6 * x, 0.8),
    )
    x = driver(model, proposer, 2000, tune=100, chains=2).posterior["x"]
    assert_distribution(x[..., 1], st.norm(-1, np.sqrt(0.5)))


def return_wrong_shape(x, rng):
    return np.zeros(2)


def return_nan_array(x, rng):
    return x * np.nan


def return_neg_inf(x, y):
    return -np.inf


def return_nan(x, y):
    return np.nan


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
@pytest.mark.parametrize(
    ("proposer", "message"),
    [
        (
            cs.Proposer(return_wrong_shape, symmetric=True),
            "return_wrong_shape returned the wrong shape",
        ),
        (cs.Proposer(return_nan_array, symmetric=True), "return_nan_array returned NaN"),
        (
            cs.Proposer(numba.njit(return_nan_array), symmetric=True),
            "return_nan_array returned NaN",
        ),
        (
            cs.Proposer(draw_multiplicative, return_neg_inf),
            "return_neg_inf returned -inf for a candidate from draw_multiplicative",
        ),
        (cs.Proposer(draw_multiplicative, return_nan), "return_nan returned NaN"),
    ],
)
def test_a_faulty_function_is_named(lopsided, driver, proposer, message):
    with pytest.raises(ValueError, match=message):
        driver(lopsided, proposer)


def test_symmetry_is_never_assumed():
    with pytest.raises(ValueError, match="log_trans_prob or"):
        cs.Proposer(draw_multiplicative)
