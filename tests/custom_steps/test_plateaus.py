"""Vague priors with one-sided data, whose posteriors span hundreds of orders of magnitude."""

import numpy as np
import pymc as pm
import pytest
import scipy.stats as st

import custom_steps as cs
from custom_steps.search.plateaus import find_plateau_edges
from custom_steps.target import Target
from custom_steps.target.block import Block
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    get_routes,
    sample_compiled,
    sample_with_step,
)

SHAPE, RATE = 0.002, 0.01  # A quarter of an empty cell's mass is below the smallest float.
EXPOSURE = np.array([[3.0, 2, 0, 50, 1, 4], [2.0, 3, 0, 20, 0, 5]])
EVENTS = np.array([[2, 0, 0, 0, 1, 3], [4, 0, 0, 0, 0, 6]])
LEVELS = 0.05, 0.5, 0.95


@pytest.fixture(scope="module")
def hazards():
    with pm.Model() as model:
        risk = pm.math.exp(pm.Normal("beta", 0, 10) * np.arange(2)[:, None])
        baseline = pm.Gamma("baseline", SHAPE, RATE, shape=6)
        pm.Poisson("events", EXPOSURE * risk * baseline, observed=EVENTS)
    return model


def get_exact_beta():
    """Integrate out the conjugate baseline hazards."""
    grid = np.linspace(-5, 7, 4000)
    rates = RATE + EXPOSURE[0] + np.exp(grid)[:, None] * EXPOSURE[1]
    log_likelihood = EVENTS[1].sum() * grid - np.log(rates) @ (SHAPE + EVENTS.sum(axis=0))
    return GridDistribution(grid, st.norm(0, 10).logpdf(grid) + log_likelihood)


def test_only_the_cells_without_events_have_plateaus(hazards):
    target = Target.from_model(hazards)
    edges = find_plateau_edges(Block(target, target.variables))
    assert np.isfinite(edges).tolist() == [False, *(EVENTS.sum(axis=0) == 0)]
    np.testing.assert_allclose(edges[2:5], -np.log(RATE + EXPOSURE.sum(axis=0)[1:4]), atol=1.5)


def test_hazards_with_vague_gamma_priors_are_right(hazards):
    idata = sample_compiled(hazards, draws=None)
    assert get_routes(idata) == ["warped-hmc"]
    assert_distribution(idata.posterior["beta"], get_exact_beta(), LEVELS)
    unexposed = idata["unconstrained_posterior"]["baseline"][..., 2]
    assert_distribution(unexposed, st.loggamma(SHAPE, -np.log(RATE)), LEVELS)


def test_the_step_method_takes_the_same_route(hazards):
    step = cs.MetropolisHastings(model=hazards)
    idata = sample_with_step(hazards, step=step, draws=1500)
    assert step.plan.routes == ["warped-hmc"]
    assert_distribution(idata.posterior["beta"], get_exact_beta(), LEVELS)


def test_a_wide_normal_prior_on_a_log_rate_is_right():
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("x", 0, 1000, shape=2)), observed=[0, 5])
    idata = sample_compiled(model, draws=None)
    assert get_routes(idata) == ["warped-hmc"]
    grid = np.linspace(-6000, 10, 200_000)
    exact = GridDistribution(grid, st.norm(0, 1000).logpdf(grid) - np.exp(grid))
    assert_distribution(idata.posterior["x"][..., 0], exact, LEVELS)


def test_a_variance_that_overflows_is_right():
    with pm.Model() as model:
        sd = pm.math.sqrt(pm.InverseGamma("variance", SHAPE, RATE, shape=2))
        pm.Normal("y", 0, sd[np.zeros(5, int)], observed=np.linspace(-2, 2, 5))
    idata = sample_compiled(model, draws=None, max_draws=4000)
    log_precision = -idata["unconstrained_posterior"]["variance"][..., 1]
    assert_distribution(log_precision, st.loggamma(SHAPE, -np.log(RATE)), LEVELS)
