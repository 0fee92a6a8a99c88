"""The report's checks of the model, on exact draws from conjugate posteriors."""

import re

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

from tests.custom_steps.support import SEED
from validation import report
from validation.diagnostics import draws
from validation.html.model_checks import CONFLICT, check_model
from validation.html.model_draws import ModelDraws

Y = stats.norm.ppf((np.arange(20) + 0.5) / 20, loc=3)


def compute_posterior(y, prior_sd):
    precision = prior_sd**-2 + len(y)
    return stats.norm(y.sum() / precision, precision**-0.5)


def build_problem(prior_sd, y=Y):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, prior_sd)
        pm.Deterministic("twice", 2 * mu)
        pm.Normal("y", mu, 1, observed=y)
    mu = compute_posterior(y, prior_sd).rvs((2, 500), random_state=SEED)
    return az.from_dict({"posterior": {"mu": mu, "twice": 2 * mu}}), model


def run_checks(idata, model):
    scalars = draws.split_quantities(draws.get_posterior(idata))
    return check_model(idata, model, scalars, scalars, SEED)


def test_priors_predictions_and_loo_match_their_closed_forms():
    checks = run_checks(*build_problem(10))
    assert (checks.omitted, checks.list_findings()) == ({}, [])
    assert stats.kstest(checks.priors["twice"], stats.norm(0, 20).cdf).pvalue > 1e-4
    posterior = compute_posterior(Y, 10)
    predictive = stats.norm(posterior.mean(), np.hypot(1, posterior.std()))
    assert stats.kstest(checks.predictive[0].replicates[:, 0], predictive.cdf).pvalue > 1e-4
    others = [compute_posterior(np.delete(Y, index), 10) for index in range(len(Y))]
    exact = stats.norm.logpdf(Y, [p.mean() for p in others], [np.hypot(1, p.std()) for p in others])
    # The error is that of the mean total log likelihood, whose sd is sqrt(1/2), over 1,000 draws.
    assert checks.loo.elpd == pytest.approx(exact.sum(), abs=4 * 2 * np.sqrt(0.5 / 1000))


def test_a_conflict_stands_beside_the_sampling_verdict(tmp_path):
    idata, model = build_problem(0.3)
    assert run_checks(idata, model).sensitivity.loc["mu", "finding"] == CONFLICT
    page = report(idata, tmp_path / "r.html", model=model, random_seed=SEED).read_text("utf-8")
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert headings[:2] == ["Sampling passed its checks", "The model needs attention"]
    assert headings[3:8] == [
        "Priors and posteriors",
        "Prior sensitivity",
        "Pairs of parameters",
        "Posterior predictive check",
        "Leave-one-out prediction (LOO)",
    ]
    assert page.index("may conflict") < page.index("<h2>Summary")


def test_overdispersed_data_are_a_misfit():
    (finding,) = run_checks(*build_problem(100, 3 * Y)).list_findings()
    assert "statistics of y: sd" in finding


@pytest.mark.parametrize("is_centred", [True, False])
def test_only_top_level_priors_are_scaled(is_centred):
    with pm.Model() as model:
        sd, beta = pm.HalfNormal("sd"), pm.Normal("beta", shape=2)
        effects = pm.Normal("u", 0, sd, shape=3) if is_centred else sd * pm.Normal("u", shape=3)
        pm.Normal("y", np.ones((3, 2)) @ beta + effects, observed=np.zeros(3))
    rng = np.random.default_rng(SEED)
    values = {"sd": rng.random((1, 9)), "beta": rng.random((1, 9, 2)), "u": rng.random((1, 9, 3))}
    posterior = az.from_dict({"posterior": values})["posterior"].to_dataset()
    expected = stats.halfnorm.logpdf(values["sd"]) + stats.norm.logpdf(values["beta"]).sum(-1)
    assert ModelDraws(model, posterior).compute_log_prior() == pytest.approx(expected[0])


def test_an_lkj_prior_is_scaled_on_sds_and_correlations():
    with pm.Model() as model:
        pm.LKJCholeskyCov("L", 2, 3, pm.HalfNormal.dist(shape=3), compute_corr=False)
    covariances = stats.wishart(5, np.eye(3) / 5).rvs(6, random_state=SEED)
    packed = np.linalg.cholesky(covariances)[:, *np.tril_indices(3)]
    posterior = az.from_dict({"posterior": {"L": packed[None]}})["posterior"].to_dataset()
    sds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    log_determinant = np.linalg.slogdet(covariances)[1] - 2 * np.log(sds).sum(1)
    expected = log_determinant + stats.halfnorm.logpdf(sds).sum(1)
    actual = ModelDraws(model, posterior).compute_log_prior()
    assert np.diff(actual) == pytest.approx(np.diff(expected))


def test_draws_of_other_data_or_shapes_are_not_checked():
    idata, model = build_problem(10)
    wide = az.from_dict({"posterior": {"mu": np.dstack([idata["posterior"]["mu"]] * 2)}})
    assert "have shape (2,)" in run_checks(wide, model).omitted["loo"]
    idata["observed_data"] = az.from_dict({"observed_data": {"y": Y + 1}})["observed_data"]
    assert "other values" in run_checks(idata, model).omitted["loo"]


def test_a_prior_that_pymc_would_draw_wrongly_is_left_out():
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        pair = pm.Normal("pair", shape=2, transform=ordered, initval=[0, 1])
        pm.Normal("y", pair + pm.Flat("flat"), pm.HalfNormal("sd"), observed=[0, 1])
    rng = np.random.default_rng(SEED)
    values = {name: rng.random((2, 100)) for name in ("flat", "sd")}
    idata = az.from_dict({"posterior": values | {"pair": np.sort(rng.random((2, 100, 2)))}})
    assert list(run_checks(idata, model).priors) == ["sd"]
    pm.Potential("penalty", -model["sd"], model=model)
    assert ["Potentials" in reason for reason in run_checks(idata, model).omitted.values()] == [
        True
    ] * 4


def test_without_a_model_the_results_own_groups_are_used():
    mu, rng = build_problem(0.3)[0]["posterior"]["mu"].to_numpy(), np.random.default_rng(SEED)
    groups = {
        "posterior": {"mu": mu},
        "prior": {"mu": rng.normal(0, 0.3, (1, 500))},
        "log_prior": {"mu": stats.norm.logpdf(mu, 0, 0.3)},
        "log_likelihood": {"y": stats.norm.logpdf(Y, mu[..., None])},
        "posterior_predictive": {"y": rng.normal(mu[..., None], 1, (*mu.shape, len(Y)))},
        "observed_data": {"y": Y},
    }
    stored, derived = run_checks(az.from_dict(groups), None), run_checks(*build_problem(0.3))
    assert stored.omitted == {}
    assert stored.loo.elpd == pytest.approx(derived.loo.elpd)
    assert stored.sensitivity["prior"]["mu"] == pytest.approx(derived.sensitivity["prior"]["mu"])
