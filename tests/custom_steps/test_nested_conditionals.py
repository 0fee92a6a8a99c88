"""Discrete variables above groups, and groups with several modes, against quadrature."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import custom_steps as cs
from custom_steps.conditionals.grouped.conditional import find_group_conditional
from custom_steps.target import Target
from tests import nested_problems
from tests.custom_steps.support import SEED, assert_mean, sample_compiled, sample_with_step
from validation import log_evidence

pytestmark = pytest.mark.slow

JUMPS, MODES = "discrete jumps with the groups", "mode jumps within groups"


@cache
def create_problem(name, *arguments):
    return getattr(nested_problems, f"create_{name}")(*arguments)


def assert_statistic(problem, idata):
    draws = np.asarray(problem.statistic(idata.posterior), float)
    if problem.expected_mean == pytest.approx(1, abs=1e-5):
        assert draws.mean() > 0.999
    else:
        assert_mean(draws, problem.expected_mean)


@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [
        (("certain_indicator",), JUMPS),
        (("uncertain_indicator", "factor"), JUMPS),
        (("uncertain_indicator", "scale"), JUMPS),
        (("link_choice",), JUMPS),
        (("change_point",), JUMPS),
        (("outlying_group", "fixed", 11.7), MODES),
        (("outlying_group", "centred", 20), MODES),
        (("bimodal_groups", "centred"), MODES),
    ],
    ids=str,
)
def test_posterior_and_evidence_match_quadrature(arguments, kernel):
    problem = create_problem(*arguments)
    idata = sample_compiled(problem.model, draws=1500)
    assert kernel in idata.sample_stats.attrs["kernels"]
    assert_statistic(problem, idata)
    result = log_evidence(idata, problem.model, random_seed=SEED, progressbar=False)
    assert result.reliable, result.reason
    # The reference grids have an error of their own.
    assert abs(result.estimate - problem.log_evidence) < 4 * result.mcse + 0.005


@pytest.mark.parametrize(
    "arguments", [("uncertain_indicator", "factor"), ("bimodal_groups", "non-centred")], ids=str
)
def test_step_method_matches_quadrature(arguments):
    problem = create_problem(*arguments)
    assert_statistic(problem, sample_with_step(problem.model, draws=2500))


def test_indicator_of_another_step_method_is_not_moved():
    model = create_problem("uncertain_indicator", "factor").model
    step = cs.MetropolisHastings(model.continuous_value_vars, model=model)
    names = [kernel.name for kernel in step._sampler.kernel.iter_tree() if not kernel.children]
    assert "group by group" in names
    assert JUMPS not in names


@pytest.mark.parametrize("arguments", [("change_point",), ("bimodal_groups", "centred")], ids=str)
def test_resumed_run_equals_uninterrupted_run(arguments, tmp_path):
    options = {"quiet": True, "compute_convergence_checks": False}
    model = create_problem(*arguments).model
    cs.save(sample_compiled(model, draws=100, chains=1, **options), tmp_path / "run.nc")
    resumed = cs.resume(cs.load(tmp_path / "run.nc"), 100, model=model, **options)
    expected = sample_compiled(model, draws=200, chains=1, **options)
    np.testing.assert_array_equal(resumed.posterior["sd"], expected.posterior["sd"])


def create_idata(**draws):
    dims = {
        name: ["chain", "draw", *(f"{name}_{axis}" for axis in range(values.ndim - 2))]
        for name, values in draws.items()
    }
    posterior = xr.Dataset({name: (dims[name], values) for name, values in draws.items()})
    return xr.DataTree.from_dict({"posterior": posterior})


def test_evidence_distrusts_draws_that_miss_an_indicator_value():
    rng = np.random.default_rng(SEED)
    model, shape = create_problem("uncertain_indicator", "factor").model, (4, 500)
    idata = create_idata(
        included=np.zeros(shape, int),
        sd=abs(rng.normal(size=shape)),
        sigma=rng.normal(1.05, 0.05, shape),
        effect=rng.normal(size=(*shape, 40, 1)),
    )
    result = log_evidence(idata, model, random_seed=SEED, progressbar=False)
    assert "'included' has another value" in result.reason


def test_evidence_distrusts_draws_that_miss_a_group_mode():
    rng = np.random.default_rng(SEED)
    model, shape = create_problem("outlying_group", "centred", 20).model, (4, 300)
    effects = np.median(model.rvs_to_values[model["y"]].eval(), axis=1) + np.zeros((*shape, 1))
    effects += rng.normal(0, 0.005, effects.shape)
    effects[..., 0] = rng.normal(0.5, 0.8, shape)
    idata = create_idata(sd=rng.lognormal(-0.17, 0.13, shape), effect=effects)
    result = log_evidence(idata, model, random_seed=SEED, progressbar=False)
    assert "miss a mode of some group" in result.reason


Y = np.arange(12) % 2


@pytest.mark.parametrize(
    ("add_likelihood", "expected"),
    [
        (lambda u: pm.Bernoulli("y", logit_p=pm.Normal("a") * u + 1, observed=Y), True),
        (lambda u: pm.Poisson("y", 3 * pm.math.exp(u)[::-1], observed=Y), True),
        (lambda u: pm.Normal("y", u, pm.HalfNormal("sigma"), observed=Y), True),
        (lambda u: pm.Normal("y", u * u, observed=Y), False),
        (lambda u: pm.Normal("y", pm.math.exp(u), observed=Y), False),
        (lambda u: pm.Normal("y", u, pm.math.exp(u), observed=Y), False),
        (lambda u: pm.Cauchy("y", u, 1, observed=Y), False),
        (lambda u: pm.Bernoulli("y", 0.1 + 0.8 * pm.math.sigmoid(u), observed=Y), False),
        (lambda u: pm.Potential("y", pm.math.cos(u)), False),
        (lambda u: pm.Normal("y", u + pm.Cauchy("v", 0, 1, shape=12), observed=Y), False),
    ],
)
def test_log_concavity_is_proved_only_where_it_holds(add_likelihood, expected):
    with pm.Model() as model:
        add_likelihood(pm.Normal("u", 0, pm.HalfNormal("sd"), shape=12))
    target = Target.from_model(model)
    assert find_group_conditional(target, target.variables).is_log_concave == expected
