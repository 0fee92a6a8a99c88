"""Coupled latent variables, against answers in which they are integrated out."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as hs
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import custom_steps as cs
from custom_steps.analysis.linearity import find_hierarchy
from custom_steps.conditionals.coupled.conditional import CoupledConditional
from custom_steps.conditionals.coupled.gaussian import (
    Expansion,
)
from custom_steps.target import Target
from custom_steps.target.block import Block
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    assert_mean,
    sample_compiled,
    sample_with_step,
)

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
ROW, COLUMN = RNG.integers(12, size=60), RNG.integers(5, size=60)
Y = RNG.normal(0, 0.3, 12)[ROW] + RNG.normal(size=5)[COLUMN] + RNG.normal(1, 1, 60)
QUIET = {"quiet": True, "compute_convergence_checks": False}


@pytest.fixture(scope="module")
def model():
    """Centred rows, whose sd may well be zero, crossed with columns that sum to zero."""
    with pm.Model() as built:
        rows = pm.Normal("rows", pm.Normal("mean", 0, 2), pm.HalfNormal("row_sd"), shape=12)
        columns = pm.ZeroSumNormal("columns", pm.HalfNormal("column_sd"), shape=5)
        pm.Normal("y", rows[ROW] + columns[COLUMN], observed=pm.Data("values", Y))
    return built


def integrate_posterior(y):
    """The posteriors of the two sds, and the mean's expectation, by quadrature."""
    sds = np.linspace(0.0125, 4.0125, 161)
    by_row, by_column = ROW[:, None] == ROW, (COLUMN[:, None] == COLUMN) - 1 / 5
    log_p, means = np.empty((2, len(sds), len(sds)))
    for k, sd in enumerate(sds):
        covariances = 4 + np.eye(60) + sd**2 * by_row + sds[:, None, None] ** 2 * by_column
        solved = np.linalg.solve(covariances, y)
        log_p[k] = -(solved @ y + np.linalg.slogdet(covariances)[1] + sd**2 + sds**2) / 2
        means[k] = 4 * solved.sum(axis=1)
    mean = (np.exp(log_p - logsumexp(log_p)) * means).sum()
    return (
        GridDistribution(sds, logsumexp(log_p, axis=1)),
        GridDistribution(sds, logsumexp(log_p, axis=0)),
        mean,
    )


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_a_funnel_crossed_with_a_zero_sum(model, driver):
    posterior, (row_sd, column_sd, mean) = driver(model).posterior, integrate_posterior(Y)
    assert_distribution(posterior["row_sd"], row_sd, (0.05, 0.2, 0.5, 0.9, 0.99))
    assert_distribution(posterior["column_sd"], column_sd)
    assert_mean(posterior["mean"], mean)


def test_step_method_follows_new_data(model):
    step, point, draws = cs.MetropolisHastings(model=model), model.initial_point(), []
    step.setup_chain(np.random.default_rng(1), 1000, 8000)
    for step_index in range(9000):
        if step_index == 1000:
            pm.set_data({"values": Y + 0.3 * (ROW % 2)}, model)
        draws.append((point := step.step(point)[0])["row_sd_log__"])
    pm.set_data({"values": Y}, model)
    assert_distribution(
        np.exp([draws[1100:]]), integrate_posterior(Y + 0.3 * (ROW % 2))[0], (0.1, 0.5, 0.9)
    )


@pytest.mark.parametrize("options", [{"tune": 0}, {"initvals": {"row_sd": 20.0}}], ids=str)
def test_posterior_is_correct_without_tuning_and_from_initvals(model, options):
    row_sd = sample_compiled(model, **options, **QUIET).posterior["row_sd"][:, 500:]
    assert_distribution(row_sd, integrate_posterior(Y)[0], (0.1, 0.5, 0.9))


def test_resumed_run_equals_uninterrupted_run(model, tmp_path):
    """Without tuning, as the search's budget goes by the run's length."""
    cs.save(sample_compiled(model, draws=300, tune=0, **QUIET), tmp_path / "run.nc")
    resumed = cs.resume(cs.load(tmp_path / "run.nc"), 300, model=model, **QUIET)
    uninterrupted = sample_compiled(model, draws=600, tune=0, **QUIET)
    assert "[rows, columns, mean, standardised]" in uninterrupted.sample_stats.attrs["kernels"]
    np.testing.assert_array_equal(resumed.posterior["rows"], uninterrupted.posterior["rows"])


@given(diagonal_size=hs.integers(0, 13), seed=hs.integers(0, 2**16), density=hs.floats(0, 1))
def test_sparse_factorisation_matches_numpy(model, diagonal_size, seed, density):
    target, rng, size = Target.from_model(model), np.random.default_rng(seed), 13
    upper = np.triu(rng.normal(0, 0.5, (size, size)) * (rng.random((size, size)) < density), 1)
    upper[:, :diagonal_size] = 0
    upper += np.diag(rng.uniform(1, 2, size))
    precision, mode, whitened = upper.T @ upper, *rng.normal(size=(2, size))
    stored = np.column_stack([np.triu(precision, 1)[:, diagonal_size:], precision.diagonal()])
    storage_indices = np.flatnonzero(stored).astype(np.uint32)
    tables = np.array([[-1.0, 1]]), np.zeros((2, size + 1))
    expansion = Expansion(
        mode,
        stored.flat[storage_indices],
        *[0 * storage_indices] * 2,
        storage_indices,
        *tables,
        size - diagonal_size,
    )
    latent = Block(target, [v for v in target.variables if v.name in ("rows", "mean")])
    hyper = Block(target, [v for v in target.variables if v.name == "row_sd"])
    point = latent.embed(mode[None], np.zeros(target.size))
    fit = CoupledConditional(latent, hyper, expansion).fit(point)
    newton = np.linalg.solve(precision, target.evaluate_gradient(point[0])[1][latent.columns])
    result, expected = fit.unwhiten(whitened), mode + newton + np.linalg.solve(upper, whitened)
    assert result[0, latent.columns] == pytest.approx(expected, rel=1e-7)
    assert fit.whiten(result)[0] == pytest.approx(whitened)
    normal = multivariate_normal(mode + newton, np.linalg.inv(precision))
    assert fit.log_density(result)[0] == pytest.approx(normal.logpdf(expected))


def test_a_log_scale_is_a_hyperparameter():
    with pm.Model() as model:
        u = pm.math.exp(pm.Normal("log_sd")) * pm.Normal("z", shape=12)
        pm.Poisson("y", pm.math.exp(pm.Normal("mean") + u - u.mean()), observed=np.arange(12))
    hierarchy = find_hierarchy(Target.from_model(model))
    assert [[v.name for v in variables] for variables in hierarchy[:3]] == [
        ["z", "mean"],
        ["log_sd"],
        ["z"],
    ]
    assert hierarchy.is_unimodal


@pytest.mark.parametrize(
    "location",
    [
        lambda u: u**2,
        lambda u: pm.math.sin(u),
        lambda u: pm.math.abs(u),
        lambda u: u * pm.Normal("loading"),
        lambda u: u * pm.Uniform("loading", -1, 1),
    ],
)
def test_non_injective_models_are_not_whitened(location):
    with pm.Model() as model:
        pm.Normal(
            "y", location(pm.ZeroSumNormal("u", pm.HalfNormal("sd"), shape=12)), observed=Y[:12]
        )
    assert find_hierarchy(Target.from_model(model)) is None


def test_a_negative_binomial_with_an_exposure_is_generalised_linear():
    with pm.Model() as model:
        effect = pm.ZeroSumNormal("effect", pm.HalfNormal("sd"), shape=12)
        mean = np.arange(1, 13) * pm.math.exp(effect)
        pm.NegativeBinomial("y", mu=mean, alpha=pm.Gamma("alpha", 4, 1), observed=np.arange(12))
    assert cs.plan_sampler(model).routes == ["coupled-effects"]
