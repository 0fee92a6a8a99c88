"""The default sampler, with no settings, on posteriors that defeat an independence sampler."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from scipy.special import log_expit, logsumexp

import custom_steps as cs
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    assert_mean,
    sample_compiled,
)

pytestmark = pytest.mark.slow

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def build_cauchy():
    pm.Cauchy("x", 0, 1)
    return st.cauchy()


def build_one_heavy_tail():
    pm.Deterministic("x", pm.StudentT("all", nu=np.array([30, 1.5, 30, 3]))[1])
    return st.t(1.5)


def build_heavy_tailed_groups():
    pm.Deterministic("x", pm.Cauchy("all", pm.Normal("centre", 0, 1e-3), 1, shape=12)[5])
    return st.cauchy()


def build_strong_skew():
    pm.Deterministic("x", pm.Gamma("all", 0.1, 1, shape=3)[0])
    return st.gamma(0.1)


def build_boundary():
    pm.Exponential("x", 1, default_transform=None)
    return st.expon()


def build_curved_ridge():
    pm.Normal("ridge", pm.Normal("x") ** 2, 0.2)
    return st.norm()


def build_sparse_simplex():
    pm.Deterministic("x", pm.Dirichlet("all", np.array([0.5, 1, 2, 8, 0.3]))[0])
    return st.beta(0.5, 11.3)


def build_tight_correlation():
    both = pm.MvNormal("all", np.zeros(4), cov=0.999 + 0.001 * np.eye(4))
    pm.Deterministic("x", both[0] + (both[2] - both[1]) / np.sqrt(0.002))
    return st.norm(0, np.sqrt(2))


def build_extreme_scales():
    both = pm.Normal("all", np.array([1, 5e6]), np.array([1e-6, 1e6]), initval=np.zeros(2))
    pm.Deterministic("x", (both[0] - 1) * 1e6 + both[1] / 1e6)
    return st.norm(5, np.sqrt(2))


def build_separated_data():
    x = np.linspace(-2, 2, 30)
    pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 10) + pm.Normal("x", 0, 10) * x, observed=x > 0)
    a, b = np.meshgrid(np.linspace(-30, 30, 401), np.linspace(0, 70, 701))
    signed = (a[..., None] + b[..., None] * x) * np.sign(x)
    return GridDistribution(
        b[:, 0], logsumexp(log_expit(signed).sum(-1) - (a**2 + b**2) / 200, axis=1)
    )


def build_separated_modes():
    pm.NormalMixture("x", [0.8, 0.2], [-20, 30], [1, 0.3])
    grid = np.linspace(-26, 33, 20_001)
    parts = np.log(0.8) + st.norm(-20).logpdf(grid), np.log(0.2) + st.norm(30, 0.3).logpdf(grid)
    return GridDistribution(grid, np.logaddexp(*parts))


def build_mean_before_its_scale():
    y = np.array([1, 2, 0.5, 4])
    pm.Normal("y", pm.Flat("mean"), pm.HalfCauchy("x", 5), observed=y)
    grid = np.linspace(0.01, 200, 200_000)
    return GridDistribution(
        grid, -3 * np.log(grid) - 2 * y.var() / grid**2 - np.log1p(grid**2 / 25)
    )


def build_two_hundred_normals():
    pm.Deterministic("x", pm.Normal("all", np.arange(200.0), np.geomspace(0.1, 10, 200))[0])
    return st.norm(0, 0.1)


def build_schools(centred=False):
    mean, scale = pm.Normal("mean", 0, 5), pm.HalfCauchy("x", 5)
    effects = (
        pm.Normal("z", mean, scale, shape=8) if centred else mean + scale * pm.Normal("z", shape=8)
    )
    pm.Normal("y", effects, ERRORS, observed=EFFECTS)
    grid = np.linspace(0, 200, 100_001)
    variances = ERRORS**2 + grid[:, None] ** 2
    precision, weighted = (1 / variances).sum(1) + 1 / 25, (EFFECTS / variances).sum(1)
    deviance = (np.log(variances) + EFFECTS**2 / variances).sum(1) + np.log(precision)
    return GridDistribution(grid, (weighted**2 / precision - deviance) / 2 - np.log1p(grid**2 / 25))


def build_centred_schools():
    return build_schools(centred=True)


def build_funnel():
    pm.Normal("neck", 0, pt.exp(pm.Normal("x", 0, 3) / 2), shape=9)
    return st.norm(0, 3)


@pytest.mark.parametrize(
    "build",
    [
        build_cauchy,
        build_one_heavy_tail,
        build_heavy_tailed_groups,
        build_strong_skew,
        build_boundary,
        build_curved_ridge,
        build_sparse_simplex,
        build_tight_correlation,
        build_extreme_scales,
        build_separated_data,
        build_separated_modes,
        build_mean_before_its_scale,
        build_two_hundred_normals,
        build_schools,
        build_centred_schools,
        build_funnel,
    ],
)
def test_quantiles_match_in_the_centre_and_the_tails(build):
    with pm.Model() as model:
        exact = build()
    assert_distribution(sample_compiled(model, draws=None, target_ess=3000).posterior["x"], exact)


def test_a_walk_that_misses_the_neck_of_a_funnel_warns():
    with pm.Model() as model:
        build_centred_schools()
    with pytest.warns(cs.ConvergenceWarning, match="neck of a funnel"):
        sample_compiled(
            model, cs.RandomWalk(1, space="unconstrained"), 300, tune=0, initvals={"x": 9}
        )


def test_a_sign_flipped_mode_has_the_correct_weight():
    with pm.Model() as model:
        x = pm.Flat("x", shape=5)
        wide, narrow = (
            pm.logp(pm.Normal.dist(*parameters), x).sum() for parameters in [(-20, 1), (20, 0.3)]
        )
        pm.Potential("modes", pt.logaddexp(np.log(0.8) + wide, np.log(0.2) + narrow))
    assert_mean(sample_compiled(model).posterior["x"][..., 0] > 0, 0.2)
    with pytest.warns(cs.ConvergenceWarning, match="have not converged: x"):
        sample_compiled(model, cs.RandomWalk())


def test_a_spent_budget_names_the_variables(pair):
    with pytest.warns(cs.ConvergenceWarning, match=r"not converged: [ab] \(ESS \d+.*Try"):
        idata = sample_compiled(pair, cs.RandomWalk(0.01), draws=None, max_draws=3000)
    assert idata.posterior.sizes["draw"] == 3000


def test_a_proposal_with_too_light_a_tail_warns(pair):
    with pytest.warns(cs.ConvergenceWarning, match="Pareto k"):
        sample_compiled(pair, cs.Independent(st.norm([0, 1.2], [0.3, 0.3])))


def test_mass_where_a_probability_rounds_to_one_is_sampled_or_warns():
    with pm.Model() as stable:
        pm.Binomial("y", 3, pm.Beta("x", 0.05, 0.05), observed=3)
    log_odds = sample_compiled(stable, draws=None).unconstrained_posterior["x"]
    assert_mean(log_odds > 40, st.beta(0.05, 3.05).cdf(np.exp(-40)))
    with pm.Model() as unstable:
        pm.Kumaraswamy("x", 2, 0.05)
    with pytest.warns(cs.ConvergenceWarning, match="x come so close to a bound"):
        sample_compiled(unstable)
