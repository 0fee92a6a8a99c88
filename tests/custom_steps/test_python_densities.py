"""Likelihoods that are Python code with no gradient, and plain functions."""

import math

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from pytensor.graph.traversal import toposort
from scipy.integrate import odeint

import custom_steps as cs
from custom_steps.toolkit import is_user_op
from tests.custom_steps.support import (
    SEED,
    GridDistribution,
    assert_distribution,
    sample_compiled,
    sample_with_step,
)

QUIET = {"random_seed": SEED, "progressbar": False}
TIMES = np.linspace(0, 2, 5)
OBSERVED = np.array([1.1, 0.5, 0.45, 0.2, 0.1])

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Numba will use object mode")]


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_ode_likelihood_matches_quadrature(driver):
    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])
    def solve_decay(rate):
        return odeint(lambda y, t: -rate * y, 1.0, TIMES)[:, 0]

    with pm.Model() as model:
        pm.Normal("y", solve_decay(pm.HalfNormal("rate", 2)), 0.2, observed=OBSERVED)
    grid = np.linspace(0, 10, 5001)
    residuals = ((np.exp(-np.outer(grid, TIMES)) - OBSERVED) ** 2).sum(axis=1) / 0.08
    assert_distribution(
        driver(model, draws=1000).posterior["rate"],
        GridDistribution(grid, -residuals - grid**2 / 8),
    )


def test_custom_dist_matches_the_conjugate_posterior():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1)
        pm.CustomDist("y", rate, logp=lambda y, rate: pt.log(rate) - rate * y, observed=[0.5, 1.5])
    assert_distribution(sample_compiled(model).posterior["rate"], st.gamma(4, scale=1 / 3))


def gamma_normal_log_density(x):
    return -np.inf if x[0] <= 0 else 2 * np.log(x[0]) - x[0] - (x[1] - x[0]) ** 2 / 2


@pytest.mark.parametrize("proposal", [None, cs.RandomWalk(1.5)])
def test_sample_density_matches_the_exact_distribution(proposal):
    idata = cs.sample_density(gamma_normal_log_density, [1, 1], proposal=proposal, cores=1, **QUIET)
    x = idata.posterior["x"]
    assert_distribution(x[..., 0], st.gamma(3))
    assert_distribution(x[..., 1] - x[..., 0], st.norm())


@pytest.mark.parametrize("cores", [1, 2])
def test_exception_reports_the_point_and_carries_the_draws(cores):
    def log_p(x):
        if x > 5.5:
            raise ZeroDivisionError("too far")
        return -(x**2) / 2

    with pytest.raises(ZeroDivisionError, match=r"too far\nThis happened at x=[56]\.\d+") as caught:
        cs.sample_density(log_p, 0, 10**6, proposal=cs.RandomWalk(1), tune=0, cores=cores, **QUIET)
    x = caught.value.idata.posterior["x"]
    assert x.size > 0
    assert np.abs(x).max() < 5.5


def test_nan_densities_are_counted_and_reported():
    def log_p(x):
        return np.nan if x > 1 else -(x**2) / 2

    with pytest.warns(cs.DensityWarning, match="NaN at") as caught:
        idata = cs.sample_density(log_p, 0, 3000, proposal=cs.RandomWalk(2), cores=1, **QUIET)
    assert f"{int(idata.sample_stats['nan_density'].sum()):,} candidates" in str(caught[0].message)
    with pytest.warns(cs.DensityWarning):
        idata = sample_with_step(cs.density_model(log_p, 0), cs.RandomWalk(2), 300)
    assert idata.sample_stats["nan_density"].sum() > 0


@pytest.mark.parametrize("proposal", [None, cs.RandomWalk(2)])
def test_infinite_density_raises(proposal):
    def log_p(x):
        return np.inf if x > 1 else -(x**2) / 2

    with pytest.raises(ValueError, match=r"log density is \+inf"):
        cs.sample_density(log_p, 0, proposal=proposal, cores=1, **QUIET)


@pytest.mark.parametrize(
    ("log_p", "start", "message"),
    [
        (gamma_normal_log_density, [-1, 0], "start has zero density"),
        (gamma_normal_log_density, [np.nan, 0], "start must hold finite numbers"),
        (np.negative, [1, 1], "negative must return one number"),
    ],
)
def test_invalid_start_or_return_value_raises(log_p, start, message):
    with pytest.raises(ValueError, match=message):
        cs.sample_density(log_p, start, **QUIET)


def test_convergence_checks_tolerate_domain_errors():
    def log_p(x):
        return sum(math.log(value) - 1000 * value for value in x) - math.log(x[0])

    scaling = cs.Proposer(lambda x, rng: x * rng.lognormal(size=2), lambda x, y: -np.log(y))
    idata = cs.sample_density(log_p, [0.001, 0.001], 4000, proposal=scaling, cores=1, **QUIET)
    assert_distribution(idata.posterior["x"][..., 0], st.expon(scale=0.001))


def test_user_op_may_retain_and_overwrite_its_inputs():
    cache = [None, None]

    @pytensor.wrap_py(itypes=[pt.dvector, pt.dvector], otypes=[pt.dscalar])
    def evaluate_with_cache(x, centre):
        if not np.array_equal(x, cache[0]):
            centre -= x
            cache[:] = x, np.array(-centre @ centre / 2)
        return cache[1]

    with pm.Model() as model:
        pm.Potential("fit", evaluate_with_cache(pm.Flat("x", shape=2), pt.as_tensor([3.0, -3.0])))
    assert_distribution(sample_compiled(model, draws=1000).posterior["x"][..., 0], st.norm(3))


def test_density_function_is_a_user_op():
    model = cs.density_model(lambda x: -x @ x, np.zeros(2))
    assert any(is_user_op(node.op) for node in toposort(model.potentials))
