"""The plan: its rules, the routes that a user requires or excludes, and the selector."""

import numpy as np
import pymc as pm
import pytest
import scipy.stats as st
from scipy.special import softmax

import custom_steps as cs
from custom_steps.planning.planner import JUMP_ROUTE, RULES
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    assert_mean,
    get_routes,
    sample_compiled,
    sample_with_step,
)

GROUP_MEANS = np.linspace(-2, 3, 12)
COUNT_OBSERVATIONS = np.array([0.2, 1.9, 3.1])


@pytest.fixture(scope="module")
def grouped():
    with pm.Model() as model:
        effect = pm.HalfNormal("sd", 2) * pm.Normal("effect", shape=12)
        pm.Normal("y", effect, 0.7, observed=GROUP_MEANS)
    return model


@pytest.fixture(scope="module")
def counted():
    with pm.Model() as model:
        count = pm.Binomial("count", 3, pm.Beta("p", 2, 2), shape=3)
        pm.Normal("y", count, 0.8, observed=COUNT_OBSERVATIONS)
    return model


def test_the_plan_has_a_decision_with_a_reason_for_every_rule(grouped):
    plan = cs.plan_sampler(grouped)
    assert [decision.route for decision in plan.decisions] == [
        *(rule.name for rule in RULES),
        JUMP_ROUTE,
    ]
    assert all(decision.reason in str(plan) for decision in plan.decisions)
    assert plan.routes == ["group-effects"]
    assert [d.route for d in plan.decisions if d.status == "fallback"] == [
        "fitted",
        "hmc",
        JUMP_ROUTE,
    ]


@pytest.mark.parametrize("route", ["coupled-effects", "group-effects", "fitted", "hmc"])
def test_each_continuous_route_can_be_required(grouped, route):
    idata = sample_compiled(grouped, cs.Auto(route), draws=4000, compute_convergence_checks=False)
    assert get_routes(idata) == [route]
    sds = np.linspace(0.001, 8, 4000)
    log_likelihood = st.norm(0, np.hypot(sds, 0.7)[:, None]).logpdf(GROUP_MEANS).sum(axis=1)
    exact = GridDistribution(sds, st.norm(0, 2).logpdf(sds) + log_likelihood)
    assert_distribution(idata.posterior["sd"], exact, (0.1, 0.5, 0.9))


@pytest.mark.parametrize("route", ["summed-out", "gibbs", "chromatic-gibbs", "integer-walk"])
def test_each_discrete_route_can_be_required(counted, route):
    idata = sample_compiled(counted, cs.Auto(route))
    assert get_routes(idata) == ([route] if route == "summed-out" else [route, "fitted"])
    grid, counts = np.linspace(0, 1, 2001)[1:-1], np.arange(4)
    likelihoods = st.binom(3, grid[:, None]).pmf(counts) @ st.norm(counts[:, None], 0.8).pdf(
        COUNT_OBSERVATIONS
    )
    weights = softmax(st.beta(2, 2).logpdf(grid) + np.log(likelihoods).sum(axis=1))
    assert_mean(idata.posterior["p"], weights @ grid)


def test_an_excluded_route_gives_way_to_the_next(grouped, counted):
    assert cs.plan_sampler(grouped, proposal=cs.Auto(exclude="group-effects")).routes == ["fitted"]
    proposal = cs.Auto(exclude=["summed-out", "gibbs"])
    assert cs.plan_sampler(counted, proposal=proposal).routes == ["integer-walk", "fitted"]


def test_the_step_logs_and_keeps_its_plan(grouped, caplog):
    step = cs.MetropolisHastings(proposal=cs.Auto("fitted"), model=grouped)
    step.setup_chain(np.random.default_rng(0), 100, 10)
    with caplog.at_level("INFO", "pymc"):
        step.step(grouped.initial_point())
    assert caplog.messages[0] == "Plan: fitted"
    sample_with_step(grouped, step=step, draws=10, tune=100, chains=1)
    assert step.plan.routes == ["fitted"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"require": "nuts"}, "require has .'nuts'., but the routes are"),
        ({"require": "hmc", "exclude": ["hmc"]}, "both required and excluded"),
        ({"require": "gibbs"}, "'gibbs' cannot be used: no discrete variable"),
        ({"exclude": ["group-effects", "fitted", "hmc"]}, "No route is left for .'sd', 'effect'."),
    ],
)
def test_an_impossible_request_names_its_cause(grouped, arguments, message):
    with pytest.raises(ValueError, match=message):
        cs.plan_sampler(grouped, proposal=cs.Auto(**arguments))


@pytest.mark.slow
def test_a_run_whose_fit_is_poor_returns_to_warmup_with_hmc():
    with pm.Model() as model:
        pm.Normal("y", pm.math.sqrt((pm.Normal("x", shape=10) ** 2).sum()), 0.02, observed=3.0)
    assert cs.plan_sampler(model).routes == ["fitted"]
    idata = sample_compiled(model, draws=None, target_ess=500)
    assert get_routes(idata) == ["hmc"]
    assert_distribution((idata.posterior["x"][..., 0] / 3 + 1) / 2, st.beta(4.5, 4.5), (0.1, 0.5))
    assert get_routes(cs.resume(idata, 10, model=model, quiet=True)) == ["hmc"]
