"""Draws from real samplers and files, and draws that must be refused or marked unreliable."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import custom_steps as cs
import ppl_models
from custom_steps.toolkit import Target
from tests import datasets
from tests.custom_steps.support import SEED
from validation import bayes_factor, log_evidence
from validation.evidence import progress
from validation.evidence.given_draws import read_unconstrained_draws


@pytest.fixture
def small_problem(get_problem):
    return get_problem("proportion", 2, 10)


def make_theta_draws(theta):
    return az.from_dict({"posterior": {"theta": theta}})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior_sd", "expected_values"), [(10, (-257.2326, -259.8576)), (1, (-247.3036, -247.5627))]
)
def test_pima(prior_sd, expected_values):
    results = []
    for columns, expected in zip(
        (datasets.PIMA_MODEL_1, datasets.PIMA_MODEL_2), expected_values, strict=True
    ):
        model = ppl_models.logistic(
            *datasets.load_pima(columns, standardise=True), prior_sd=prior_sd
        )
        idata = cs.sample(2500, model=model, random_seed=SEED, progressbar=False)
        results.append(result := log_evidence(idata, model, random_seed=SEED))
        assert result.reliable
        assert result.mcse < 0.0005
        assert (
            abs(result.estimate - expected) < 4 * result.mcse + 5e-5
        )  # the reference has four decimals
        assert not log_evidence(idata, model, "harmonic", random_seed=SEED).reliable
    assert bayes_factor(*results).factor == pytest.approx(
        np.exp(expected_values[0] - expected_values[1]), rel=0.003
    )


def test_paris_as_a_sequence(get_problem, rng):
    girls = np.arange(493_472) < 241_945
    model = ppl_models.beta_bernoulli(outcomes=girls, alpha=3, beta=3)
    idata = make_theta_draws(rng.beta(241_948, 251_530, (2, 200)))
    result = log_evidence(idata, model, random_seed=rng)
    assert abs(result.estimate + 341961.391483) < 4 * result.mcse < 0.01


def test_nuts_draws_from_a_netcdf_file(small_problem, tmp_path):
    idata = pm.sample(
        500, tune=300, chains=4, cores=1, model=small_problem.model, random_seed=SEED, quiet=True
    )
    idata.to_netcdf(tmp_path / "nuts.nc")
    with xr.open_datatree(tmp_path / "nuts.nc") as saved, small_problem.model:
        result = log_evidence(saved, random_seed=SEED)
    assert result.reliable
    assert abs(result.estimate - np.log(1 / 11)) < 4 * result.mcse
    assert result.estimate == log_evidence(idata, small_problem.model, random_seed=SEED).estimate


def test_chib_jeliazkov_after_an_asymmetric_proposal(small_problem):
    proposal = cs.Independent(stats.beta(1, 2))
    idata = cs.sample(
        3000, model=small_problem.model, proposal=proposal, random_seed=SEED, progressbar=False
    )
    result = log_evidence(idata, small_problem.model, "chib-jeliazkov", random_seed=SEED)
    assert abs(result.estimate - np.log(1 / 11)) < 4 * result.mcse < 0.02


def test_plain_density():
    def log_p(x):
        return -np.inf if x[0] <= 0 else 2 * np.log(x[0]) - x[0] - x[1] ** 2 / 2

    idata = cs.sample_density(log_p, [1.0, 0.0], draws=2000, random_seed=SEED, progressbar=False)
    result = log_evidence(idata, log_p, random_seed=SEED)
    assert result.reliable
    assert abs(result.estimate - np.log(2 * np.sqrt(2 * np.pi))) < 4 * result.mcse < 0.04
    model = cs.density_model(log_p, [1.0, 0.0])
    assert log_evidence(idata, model, random_seed=SEED).estimate == result.estimate
    with pytest.raises(ValueError, match="needs a prior and a likelihood"):
        log_evidence(idata, log_p, "harmonic")


def test_one_chain_and_any_order_of_dimensions(small_problem, rng):
    idata = small_problem.sample_posterior(rng, 2000, chains=1)
    idata["posterior"] = idata["posterior"].to_dataset().transpose("draw", "chain")
    result = log_evidence(idata, small_problem.model, random_seed=rng)
    assert result.reliable
    assert abs(result.estimate - small_problem.exact_log_evidence) < 4 * result.mcse


def test_angles_spanning_several_periods(get_problem, rng):
    problem = get_problem("direction")
    idata = problem.sample_posterior(rng)
    idata["posterior"]["angle"] += 2 * np.pi * np.arange(4)[:, None]
    result = log_evidence(idata, problem.model, random_seed=rng)
    assert result.reliable
    assert abs(result.estimate - problem.exact_log_evidence) < 4 * result.mcse


def test_set_data_is_followed(get_problem, rng):
    model, narrow = get_problem("normal_mean", 3).model, get_problem("normal_mean", 0.1)
    before = cs.sample(1000, model=model, random_seed=SEED, progressbar=False)
    pm.set_data({"prior_sd": 0.1}, model=model)
    result = log_evidence(narrow.sample_posterior(rng), model, random_seed=rng)
    assert abs(result.estimate - narrow.exact_log_evidence) < 4 * result.mcse
    with pytest.raises(ValueError, match="other values of 'prior_sd'"):
        log_evidence(before, model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda r: az.from_dict({"posterior": {"p": r.random((4, 500))}}), "no variable 'theta'"),
        (lambda r: make_theta_draws(r.random((4, 500, 2))), "has shape"),
        (lambda r: make_theta_draws(r.normal(size=(4, 500))), "'theta' are NaN or outside"),
        (lambda r: make_theta_draws(r.beta(3, 9, (4, 20))), "Too few draws"),
        (lambda r: make_theta_draws(np.full((4, 500), 0.3)), "'theta' never moved"),
        (lambda r: make_theta_draws(r.beta(5, 11, (4, 1000))), "do not belong"),  # another prior
        (
            lambda r: make_theta_draws(r.beta(6, 18, (4, 1000))),
            "do not belong",
        ),  # the data counted twice
        (lambda r: make_theta_draws(r.beta(900, 100, (4, 1000))), "do not belong"),
        (lambda r: make_theta_draws(r.random((4, 1000))), "do not belong"),  # the prior's draws
    ],
)
def test_unusable_draws_are_refused(small_problem, rng, make, message):
    with pytest.raises(ValueError, match=message):
        log_evidence(make(rng), small_problem.model, random_seed=rng)


def test_draws_for_other_observations_are_refused(small_problem, rng):
    name = small_problem.model.observed_RVs[0].name
    idata = small_problem.sample_posterior(rng)
    idata["observed_data"] = xr.Dataset({name: 3})
    with pytest.raises(ValueError, match=f"other values of '{name}'"):
        log_evidence(idata, small_problem.model)


def test_draws_of_zero_density_are_refused(get_problem, rng):
    idata = az.from_dict({"posterior": {"limit": rng.exponential(size=(4, 500))}})
    with pytest.raises(ValueError, match="not finite"):
        log_evidence(idata, get_problem("uniform_limit").model)


def test_bad_arguments_are_named(small_problem, rng):
    idata = small_problem.sample_posterior(rng)
    with pytest.raises(ValueError, match="choose from bridge, chib-jeliazkov"):
        log_evidence(idata, small_problem.model, "laplace")
    with pytest.raises(ValueError, match="Pass the model"):
        log_evidence(idata)
    with pytest.raises(TypeError, match="posterior group"):
        log_evidence(np.zeros(3), small_problem.model)
    with pytest.raises(TypeError, match="not str"):
        log_evidence(idata, "bridge")


@pytest.mark.parametrize("defect", ["slow", "separated", "stuck"])
def test_unconverged_chains_are_unreliable(small_problem, rng, defect):
    theta = small_problem.sample_posterior(rng, rho=0.995 if defect == "slow" else 0)["posterior"][
        "theta"
    ].to_numpy()
    if defect == "separated":
        theta[0] = 1 - theta[0]
    if defect == "stuck":
        theta[:, :900] = 0.3
    result = log_evidence(make_theta_draws(theta), small_problem.model, random_seed=rng)
    assert not result.reliable
    assert "have not converged: 'theta'" in result.reason


def test_sampler_warnings_propagate(small_problem, rng):
    idata = small_problem.sample_posterior(rng)
    diverging = ("chain", "draw"), rng.random((4, 1000)) < 0.05
    idata["sample_stats"] = xr.Dataset({"diverging": diverging}, attrs={"warnings": "heavy tails"})
    result = log_evidence(idata, small_problem.model, random_seed=rng)
    assert not result.reliable
    assert "heavy tails" in result.reason
    assert "divergent" in result.reason


@pytest.fixture(scope="module")
def vague_prior_model():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.001, 0.001), observed=[0, 0, 0])
    return model


@pytest.mark.parametrize("saved", ["complete", "longer", "stale", "absent"])
def test_draws_that_underflow_to_zero(vague_prior_model, saved, rng):
    # A Gamma(a) variable is a Gamma(a + 1) one times a uniform to the power of 1 / a.
    logs = np.log(rng.gamma(1.001, 1 / 3.001, (4, 2000))) - rng.exponential(1000, (4, 2000))
    groups = {"posterior": {"rate": np.exp(logs)}}
    if saved != "absent":
        groups["unconstrained_posterior"] = {"rate_log__": logs - 500 * (saved == "stale")}
    idata = az.from_dict(groups)
    if saved == "longer":
        idata["posterior"] = idata["posterior"].to_dataset().isel(draw=slice(500, None))
    read = read_unconstrained_draws(idata, Target.from_model(vague_prior_model), rng)[..., 0]
    assert np.array_equal(read, logs[:, -read.shape[1] :]) == (saved in ("complete", "longer"))
    result = log_evidence(idata, vague_prior_model, random_seed=rng)
    assert result.reliable
    assert abs(result.estimate - 0.001 * np.log(0.001 / 3.001)) < 4 * result.mcse < 0.04


@pytest.mark.parametrize("enabled", [True, False])
def test_progressbar_controls_the_display(small_problem, rng, enabled, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    log_evidence(
        small_problem.sample_posterior(rng, 100),
        small_problem.model,
        random_seed=rng,
        progressbar=enabled,
    )
    assert ("Evaluating the density" in capsys.readouterr().err) == enabled
