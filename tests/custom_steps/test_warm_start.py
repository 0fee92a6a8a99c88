"""Refitting on new data from an earlier result."""

import numpy as np
import pymc as pm
import pytest
import scipy.stats as st

import custom_steps as cs
from custom_steps.adaptation.hmc_adaptation import HmcAdaptation
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    assert_mean,
    get_routes,
    sample_compiled,
)

SCALES = np.geomspace(0.01, 10, 12)
LEVELS = 0.1, 0.5, 0.9


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        mean, scales = pm.Data("mean", np.zeros(12)), pm.Data("scales", SCALES)
        pm.Normal("x", mean, scales, shape=12)
    return model


def sample_on_data(model, mean, scales, route="hmc", **options):
    pm.set_data({"mean": mean, "scales": scales}, model)
    return sample_compiled(model, cs.Auto(route), draws=None, **options)


def assert_normal_draws(idata, mean, scales):
    for index in (0, 11):
        exact = st.norm(mean[index], scales[index])
        assert_distribution(idata.posterior["x"][..., index], exact, LEVELS)


@pytest.mark.parametrize(("scales", "adaptation_count"), [(SCALES, 0), (SCALES[::-1].copy(), 1)])
def test_a_saved_mass_matrix_is_reused_only_if_it_fits(
    model, tmp_path, monkeypatch, scales, adaptation_count
):
    cs.save(sample_on_data(model, np.zeros(12), SCALES), tmp_path / "run.nc")
    calls, init = [], HmcAdaptation.init
    monkeypatch.setattr(HmcAdaptation, "init", lambda *args: calls.append(args) or init(*args))
    idata = sample_on_data(model, 2 * SCALES, scales, warm_start=cs.load(tmp_path / "run.nc"))
    assert len(calls) == adaptation_count
    assert_normal_draws(idata, 2 * SCALES, scales)


@pytest.mark.parametrize("shift", [0.02, 50])
def test_a_fitted_proposal_follows_the_new_data(model, shift):
    earlier = sample_on_data(model, np.zeros(12), SCALES, "fitted")
    idata = sample_on_data(model, shift * SCALES, SCALES, "fitted", warm_start=earlier)
    assert_normal_draws(idata, shift * SCALES, SCALES)
    assert idata.posterior.sizes["draw"] < earlier.posterior.sizes["draw"]


def test_a_mode_that_the_new_data_add_is_found():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 5)
        pm.Normal("square", x**2, 0.5, observed=9.0)
        pm.Normal("sign", x, pm.Data("sd", 0.5), observed=3.0)
    earlier = sample_compiled(model, draws=None)
    assert (earlier.posterior["x"] > 0).all()
    pm.set_data({"sd": 1000.0}, model)
    assert_mean(sample_compiled(model, draws=None, warm_start=earlier).posterior["x"] > 0, 0.5)


def test_group_effects_follow_the_new_data():
    y = np.linspace(-2, 3, 12)
    with pm.Model() as model:
        effect = pm.HalfNormal("sd", 2) * pm.Normal("effect", shape=12)
        pm.Normal("y", effect, 0.7, observed=pm.Data("data", y))
    earlier = sample_compiled(model, draws=None)
    pm.set_data({"data": 1.1 * y}, model)
    idata = sample_compiled(model, draws=None, warm_start=earlier)
    assert get_routes(idata) == ["group-effects"]
    sds = np.linspace(0.001, 8, 4000)
    log_likelihood = st.norm(0, np.hypot(sds, 0.7)[:, None]).logpdf(1.1 * y).sum(axis=1)
    exact = GridDistribution(sds, st.norm(0, 2).logpdf(sds) + log_likelihood)
    assert_distribution(idata.posterior["sd"], exact, LEVELS)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("z", 12, r"another model or proposal: it has \[x: "), ("x", 3, "have 12 coordinates")],
)
def test_a_result_of_another_model_is_refused(model, name, size, message):
    earlier = sample_on_data(model, np.zeros(12), SCALES, "fitted")
    with pm.Model() as other:
        pm.Normal(name, shape=size)
    with pytest.raises(ValueError, match=message):
        sample_compiled(other, cs.Auto("fitted"), warm_start=earlier)


def test_anything_but_a_result_of_sample_is_refused(model):
    with pytest.raises(TypeError, match="warm_start must be a result of `sample` or `load`"):
        sample_compiled(model, warm_start="run.nc")
    earlier = sample_on_data(model, np.zeros(12), SCALES, "fitted")
    with pytest.raises(ValueError, match="warm_start has no sampler_state group"):
        sample_compiled(model, warm_start=earlier.drop_nodes("sampler_state"))
