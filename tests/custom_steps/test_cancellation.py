"""Densities at extreme points, where cancellation dominates PyMC's own."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from hypothesis import given
from hypothesis import strategies as hs
from scipy.special import logsumexp

from custom_steps.target import Target
from tests.custom_steps.support import GridDistribution, assert_distribution, sample_compiled

pytestmark = pytest.mark.slow

Y = np.array([0, 0, 1, 1, 2, 2, 3, 4, 4, 6, 9, 0, 5, 1, 7])
PROBABILITIES, COUNTS = np.array([0.2, 0.3, 0.5]), np.array([[3, 1, 6], [0, 4, 6]])
BINOMIAL = st.binom(20, 0.15).logpmf(Y).sum()


def create_beta_binomial(k):
    return pm.BetaBinomial.dist(n=20, alpha=0.15 * k, beta=0.85 * k)


def compute_negative_binomial_logp(y, k):
    log_coefficient = pt.gammaln(y + k) - pt.gammaln(k) - pt.gammaln(y + 1)
    return log_coefficient + k * pt.log(k / (k + 3)) + y * pt.log(3 / (k + 3))


# A log likelihood of k, and its limit as k grows.
EXACT = {
    "beta-binomial": (lambda k: pm.logp(create_beta_binomial(k), Y), BINOMIAL),
    "t": (lambda k: pm.logp(pm.StudentT.dist(k), Y), st.norm.logpdf(Y).sum()),
    "multivariate t": (
        lambda k: pm.logp(pm.MvStudentT.dist(k, mu=np.zeros(3), scale=np.eye(3)), COUNTS),
        st.norm.logpdf(COUNTS).sum(),
    ),
    "Dirichlet-multinomial": (
        lambda k: pm.logp(pm.DirichletMultinomial.dist(10, k * PROBABILITIES), COUNTS),
        st.multinomial(10, PROBABILITIES).logpmf(COUNTS).sum(),
    ),
    "mixture": (
        lambda k: pm.logp(
            pm.Mixture.dist([0.5, 0.5], [create_beta_binomial(k), create_beta_binomial(k)]), Y
        ),
        BINOMIAL,
    ),
}
BOUNDED = {
    "explicit": (lambda k: compute_negative_binomial_logp(Y, k), st.poisson(3).logpmf(Y).sum()),
    "Lomax": (lambda k: k * pt.log(k) - (k + 1) * pt.log(k + Y) + pt.log(k), -Y.sum()),
    "truncated normal": (
        lambda k: pm.logp(pm.TruncatedNormal.dist(-k, k**0.5, lower=0), Y + 0.5),
        -(Y + 0.5).sum(),
    ),
    "gamma": (lambda k: pm.logp(pm.Gamma.dist(k, k), 1.0) - pt.log(k) / 2, st.norm.logpdf(0)),
    "beta": (
        lambda k: pm.logp(pm.Beta.dist(k, k), 0.5) - pt.log(8 * k) / 2,
        st.norm.logpdf(0),
    ),
}


@pytest.mark.parametrize("name", EXACT | BOUNDED)
def test_density_does_not_exceed_its_limit(name):
    build, limit = (EXACT | BOUNDED)[name]
    with pm.Model() as model:
        pm.Potential("likelihood", build(pt.exp(pm.Flat("log_k"))))
    target = Target.from_model(model)
    moderate_points = np.linspace(-5, 13, 30)[:, None]
    np.testing.assert_allclose(
        target.log_density(moderate_points),
        target.evaluate([model.logp()], moderate_points)[0],
        atol=1e-5,
    )
    extreme_values = target.evaluate_or_neg_inf(np.linspace(23, 200, 500)[:, None])
    assert extreme_values.max() < limit + 1e-4
    assert name in BOUNDED or extreme_values.min() > limit - 1e-4


@pytest.fixture(scope="module")
def concentration():
    with pm.Model() as model:
        k = pm.LogNormal("k", 2, 20)
        pm.BetaBinomial("y", n=20, alpha=0.15 * k, beta=0.85 * k, observed=[2, 3, 4, 3])
    return model


def compute_exact_log_density(log_k):
    """Write the rising factorials out as products, which do not cancel."""
    k, y = np.exp(log_k)[:, None], [2, 3, 4, 3]
    log_rising_factorial = lambda x, n: np.log(x + np.arange(n)).sum(axis=1)  # noqa: E731
    total = sum(
        log_rising_factorial(0.15 * k, n)
        + log_rising_factorial(0.85 * k, 20 - n)
        - log_rising_factorial(k, 20)
        for n in y
    )
    return total + st.binom(20, 0.5).logpmf(y).sum() + 80 * np.log(2) + st.norm(2, 20).logpdf(log_k)


@cache
def build_gradient_graph(target):
    return pt.grad(sum(term.sum() for term in target.terms), target.variables[0].value)


@given(hs.floats(-20, 200))
def test_density_and_gradient_are_accurate_at_any_concentration(concentration, log_k):
    target = Target.from_model(concentration)
    expected, below, above = compute_exact_log_density(log_k + np.array([0, -1e-4, 1e-4]))
    assert target.log_density([[log_k]])[0] == pytest.approx(expected, abs=1e-7)
    gradient = target.evaluate([build_gradient_graph(target)], np.array([[log_k]]))[0]
    assert gradient == pytest.approx((above - below) / 2e-4, abs=1e-5)


def test_mass_is_sampled_where_pymcs_density_is_inaccurate(concentration):
    grid = np.linspace(-20, 150, 5000)
    log_density = compute_exact_log_density(grid)
    assert logsumexp(log_density[grid > 35]) - logsumexp(log_density) > np.log(0.05)
    assert_distribution(
        np.log(sample_compiled(concentration).posterior["k"]), GridDistribution(grid, log_density)
    )


def test_a_singular_or_infinite_matrix_has_zero_density():
    with pm.Model() as model:
        matrix = pt.exp(pm.Flat("scale")) * (np.eye(2) + pm.Flat("r") * (1 - np.eye(2)))
        pm.MvNormal("y", np.zeros(2), tau=matrix, observed=np.eye(2))
        pm.Potential("z", pt.where(pt.linalg.inv(matrix)[0, 1] < 0, 0, -np.inf))
    points = np.array([[0, 0.3], [0, 1], [-800, 0], [800, 0]])
    target = Target.from_model(model)
    (expected,) = target.evaluate([model.logp()], points[:1])[0]
    np.testing.assert_allclose(target.log_density(points), [expected, -np.inf, -np.inf, -np.inf])
