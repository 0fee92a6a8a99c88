import arviz as az
import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special

import custom_steps as cs
import ppl_models
import validation
from custom_steps.bambi_models import get_pymc_model, restore_free_variables

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.normal(3, 1, 60), "g": np.resize(list("abc"), 60)})
FRAME["y"] = RNG.binomial(1, special.expit(FRAME.x - 3.5))
FRAME["site"] = np.repeat(list("pqrs"), 15)
FRAME = FRAME.astype({"g": "category", "site": "category"})


def test_bambi_predictions_and_evidence_match_quadrature():
    priors = dict.fromkeys(["Intercept", "x"], bambi.Prior("Normal", mu=0, sigma=2))
    model = bambi.Model("y ~ x", FRAME, family="bernoulli", priors=priors, auto_scale=False)
    X = np.c_[np.ones(60), FRAME.x - FRAME.x.mean()]
    exact = ppl_models.logistic_quadrature(X, FRAME.y, prior_sd=2)
    idata = cs.sample(model=model, random_seed=1, quiet=True)
    assert "p" not in idata["posterior"]

    average = model.predict(idata, data=pd.DataFrame({"x": [FRAME.x.mean()]}), inplace=False)
    log_odds = special.logit(average["posterior"]["p"].values[..., 0])
    assert log_odds.mean() == pytest.approx(exact.mean[0], abs=4 * az.mcse(log_odds))
    evidence = validation.log_evidence(idata, model, random_seed=1)
    assert evidence.estimate == pytest.approx(exact.log_evidence, abs=4 * evidence.mcse)


@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ x + g + (1 + g | site)", "bernoulli"), ("g ~ x + site", "categorical")],
)
def test_restore_free_variables_inverts_bambi_postprocessing(formula, family):
    model = bambi.Model(formula, FRAME, family=family)
    pymc_model = get_pymc_model(model)
    names = [variable.name for variable in [*pymc_model.free_RVs, *pymc_model.deterministics]]
    prior = pm.sample_prior_predictive(5, pymc_model, names, 1)
    expected = prior["prior"].to_dataset()
    raw = expected.drop_vars("Intercept").rename(Intercept_centered="Intercept")
    fitted = az.from_dict({})
    fitted["posterior"] = raw
    fitted = model.backend._clean_results(fitted, omit_offsets=True, include_response_params=False)
    restored = restore_free_variables(fitted, model)["posterior"]
    assert "Intercept_centered" not in fitted["posterior"]
    for name in names:
        np.testing.assert_allclose(restored[name].transpose(*expected[name].dims), expected[name])


def test_sampling_the_inner_model_warns():
    model = bambi.Model("y ~ x", FRAME, family="bernoulli")
    model.build()
    with pytest.raises(UserWarning, match="Pass the Bambi model itself"):
        cs.sample(model=model.backend.model)


@pytest.mark.parametrize(
    ("formula", "family"),
    [("x ~ (0 + g | site)", "gaussian"), ("g ~ site + (1 | site)", "categorical")],
)
def test_results_have_bambis_axis_order_and_predictions(formula, family):
    model = bambi.Model(formula, FRAME, family=family)
    options = {"model": model, "quiet": True, "compute_convergence_checks": False}
    options["proposal"] = cs.RandomWalk(0.1)
    idata = cs.resume(cs.sample(10, random_seed=1, **options), 10, **options)
    posterior = idata.posterior.to_dataset()
    cleaned = model.backend._clean_results(idata.copy(), False, False)
    assert all(cleaned.posterior[name].dims == posterior[name].dims for name in posterior)

    rows = {"site": xr.DataArray(FRAME.site.astype(str).to_numpy(), dims="__obs__")}
    predicted = model.predict(idata, inplace=False).posterior
    if family == "gaussian":
        levels = xr.DataArray(FRAME.g.astype(str).to_numpy(), dims="__obs__")
        effects = posterior["g|site"].sel(site__factor_dim=rows["site"], g__expr_dim=levels)
        np.testing.assert_allclose(predicted["mu"], posterior["Intercept"] + effects)
    else:
        slopes = posterior["site"].reindex(site_dim=list("pqrs"), fill_value=0)
        expected = posterior["Intercept"] + slopes.sel(site_dim=rows["site"])
        expected = expected + posterior["1|site"].sel(site__factor_dim=rows["site"])
        log_odds = np.log(predicted["p"][..., 1:] / predicted["p"].to_numpy()[..., :1])
        np.testing.assert_allclose(log_odds, expected.transpose(..., "g_reduced_dim"))


def test_bambis_fit_takes_the_step_and_gives_the_same_evidence():
    model = bambi.Model("g ~ site", FRAME, family="categorical")
    step = cs.MetropolisHastings(model=model)
    fitted = model.fit(2000, step=step, chains=2, cores=1, random_seed=1, progressbar=False)
    assert "nan_density" in fitted.sample_stats
    results = fitted, cs.sample(model=model, random_seed=1, quiet=True)
    first, second = (validation.log_evidence(result, model, random_seed=1) for result in results)
    tolerance = 4.5 * np.hypot(first.mcse, second.mcse)
    assert first.estimate == pytest.approx(second.estimate, abs=tolerance)
