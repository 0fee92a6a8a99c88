"""Discrete latent variables and group effects, against independent reference values."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import custom_steps as cs
from custom_steps.toolkit import GroupFit, Target, find_group_conditional
from tests import latent_problems
from tests.custom_steps.support import SEED
from validation import log_evidence
from validation.evidence.integrands.group_quadrature import integrate_finest_factor
from validation.evidence.prior.mass import estimate_log_prior_mass

pytestmark = pytest.mark.slow


@cache
def sample_problem(name, *arguments):
    model, expected = getattr(latent_problems, name)(*arguments)
    return (
        cs.sample(1000, chains=4, cores=1, model=model, random_seed=SEED, quiet=True),
        model,
        expected,
    )


def estimate_evidence(idata, model, method="bridge"):
    return log_evidence(idata, model, method, potentials="prior", random_seed=SEED)


def make_idata(**draws):
    dims = {
        k: ["chain", "draw", *(f"{k}_{i}" for i in range(v.ndim - 2))] for k, v in draws.items()
    }
    posterior = xr.Dataset({k: (dims[k], v) for k, v in draws.items()})
    return xr.DataTree.from_dict({"posterior": posterior})


def copy_draws(idata):
    return {name: values.to_numpy().copy() for name, values in idata["posterior"].data_vars.items()}


@pytest.mark.parametrize(
    ("problem", "max_mcse"),
    [
        (("change_point",), 0.005),
        (("labels", False), 0.005),
        (("selection", 13), 0.02),
        (("population",), 0.02),
        (("hidden_chain",), 0.02),
        (("beta_rates",), 0.005),
        (("two_factors", "slopes"), 0.005),
        (("two_factors", "crossed"), 0.02),
    ],
    ids=str,
)
def test_the_estimators_find_the_exact_evidence(problem, max_mcse):
    idata, model, expected = sample_problem(*problem)
    for method in "truncated-harmonic", "chib-jeliazkov", "bridge":
        result = estimate_evidence(idata, model, method)
        assert result.reliable, result.reason
        assert abs(result.estimate - expected) < 4 * result.mcse
    assert result.mcse < max_mcse


def test_the_harmonic_mean_is_unreliable():
    assert not estimate_evidence(*sample_problem("change_point")[:2], "harmonic").reliable


def test_a_model_of_discrete_variables_alone_is_exact():
    with pm.Model() as model:
        pm.Normal("y", pm.DiscreteUniform("k", 0, 5), observed=2.3)
    # The draws are not used, so a constant chain suffices.
    result = estimate_evidence(make_idata(k=np.zeros((2, 100), int)), model)
    expected = logsumexp(stats.norm.logpdf(2.3, np.arange(6))) - np.log(6)
    assert (result.estimate, result.mcse, result.reliable) == (pytest.approx(expected), 0, True)


@pytest.mark.parametrize("check", ["check_label_switching", "find_missed_modes"])
def test_each_check_detects_a_missed_label_mode(check, monkeypatch):
    other = ({"check_label_switching", "find_missed_modes"} - {check}).pop()
    monkeypatch.setattr(f"validation.evidence.fitted_model.{other}", lambda *_: [])
    idata, model, _ = sample_problem("labels", False)
    draws = copy_draws(idata)
    swapped = draws["means"][..., :1] > draws["means"][..., 1:]
    result = estimate_evidence(
        make_idata(means=np.sort(draws["means"]), label=draws["label"] ^ swapped), model
    )
    assert not result.reliable
    assert "miss a mode" in result.reason


def test_a_missed_sign_flip_is_detected(rng):
    y = rng.normal(3 * rng.normal(size=(60, 1)), 1, (60, 3))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("loading", 0, 3) * pm.Normal("z", shape=(60, 1)), observed=y)
    grid, means = np.linspace(1, 6, 5000), y.mean(axis=1, keepdims=True)
    log_densities = stats.norm.logpdf(means, 0, np.sqrt(grid**2 + 1 / 3)).sum(axis=0) - grid**2 / 18
    loading = rng.choice(grid, (4, 300), p=np.exp(log_densities - logsumexp(log_densities)))
    values = loading[..., None, None]
    z = rng.normal(3 * values * means / (1 + 3 * values**2), (1 + 3 * values**2) ** -0.5)
    assert "miss a mode" in estimate_evidence(make_idata(loading=loading, z=z), model).reason
    signs = rng.choice([-1, 1], loading.shape)
    assert estimate_evidence(
        make_idata(loading=signs * loading, z=signs[..., None, None] * z), model
    ).reliable


def test_forward_draws_of_a_count_may_tie(rng):
    target = Target.from_model(sample_problem("population")[1])
    # One pair of Poisson(30) draws in twenty is a tie.
    masses = [estimate_log_prior_mass(target, [], np.array([[30.0, 0.0]]), rng) for _ in range(100)]
    assert {values.value for values in masses} == {0}


def test_a_constant_count_is_refused(rng):
    _, model, _ = sample_problem("population")
    stuck = make_idata(size=np.full((4, 1000), 30), chance=rng.beta(62, 90, (4, 1000)))
    with pytest.raises(ValueError, match="'size' never moved"):
        estimate_evidence(stuck, model)


def test_draws_that_omit_probable_models_are_unreliable():
    idata, model, _ = sample_problem("selection", 13)
    draws = copy_draws(idata)
    frequencies = draws["used"].mean(axis=(0, 1))
    kept = draws["used"][..., np.abs(frequencies - 0.5).argmin()] == 1
    subset = {
        name: values[kept][:1200].reshape(4, 300, *values.shape[2:])
        for name, values in draws.items()
    }
    assert "miss some models" in estimate_evidence(make_idata(**subset), model).reason


def test_quadrature_integrates_both_modes_of_each_group(rng):
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.LogNormal("sd"), shape=8)
        pm.Normal("y", effect**2, 0.2, observed=np.full(8, 4.0))
    target = Target.from_model(model)
    points = np.dstack([rng.normal(0.7, 0.2, (1, 200)), rng.normal(2, 0.05, (1, 200, 8))])
    conditional = find_group_conditional(target, target.variables)
    integrand, _ = integrate_finest_factor(conditional, points, rng)
    effects, step = np.linspace(-3, 3, 3001, retstep=True)
    log_group = stats.norm.logpdf(effects, 0, np.exp(0.6)) + stats.norm.logpdf(effects**2, 4, 0.2)
    expected = 8 * logsumexp(log_group, b=step) + stats.norm.logpdf(0.6)
    actual = integrand.log_density(np.array([[0.6]]))[0] + integrand.correction.value
    assert actual == pytest.approx(expected, abs=0.01)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_whitening_is_invertible_and_matches_the_conditional(seed):
    target, rng = (
        Target.from_model(sample_problem("two_factors", "nested")[1]),
        np.random.default_rng(seed),
    )
    conditional = find_group_conditional(target, target.variables)
    layout = conditional.layout
    fit = rng.normal(size=2 * layout.size + layout.pattern.row_starts[-1])
    fits = GroupFit(layout, np.zeros((1, target.size)), fit[None])
    whitened, root = rng.normal(size=layout.size), conditional.get_covariance_root(fit)
    points = fits.unwhiten(whitened)
    np.testing.assert_allclose(points[0, fits.columns], fit[: layout.size] + root @ whitened)
    np.testing.assert_allclose(fits.whiten(points)[0], whitened)
    expected = stats.norm.logpdf(whitened).sum() - np.linalg.slogdet(root.toarray())[1]
    assert fits.log_density(points)[0] == pytest.approx(expected)
