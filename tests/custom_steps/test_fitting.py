import arviz as az
import numpy as np
import pytest
import scipy.stats as st
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as hs
from scipy.signal import lfilter

from custom_steps.approximations.laplace import fit_laplace
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.approximations.transport_mixture import TransportMixture
from custom_steps.diagnostics import (
    compute_autocovariance,
    compute_ess_and_rhat,
    compute_mean_ess,
    estimate_pareto_k,
)
from tests.custom_steps.support import SEED, assert_mean

seeds = hs.integers(0, 2**32)


@pytest.fixture(scope="module", params=["mixture", "with a map"])
def fit(request):
    normals = np.random.default_rng(SEED).standard_normal((3000, 3))
    a, b, c = normals.T
    points = np.column_stack([a, a**2 + b, np.exp(a / 2) * c + b])
    fit = TransportMixture(
        TMixture.from_normals([0.3, 0.7], [[0, 0, 0], [0, 2, 0]], [np.eye(3), 2 * np.eye(3)])
    )
    return fit.refit(points, np.full(3000, 1 / 3000), 3000, request.param != "mixture", False)


def test_a_fit_draws_from_its_own_density(fit):
    # Weighted by g / q, draws from q have the moments of any density g.
    points = fit.draw(np.random.default_rng(SEED), 200_000)
    other = st.multivariate_normal([0.5, 1, 0], 0.3)
    weights = np.exp(other.logpdf(points) - fit.log_density(points))[None]
    assert_mean(weights, 1)
    assert_mean(weights * points[:, 1], 1)


def test_compiled_and_batched_densities_match(fit):
    points = fit.draw(np.random.default_rng(SEED), 500)
    np.testing.assert_allclose(fit.get_routine().map(points, 1)[:, 0], fit.log_density(points))


@given(seeds)
def test_the_mode_of_a_normal_is_found_in_any_units(seed):
    rng = np.random.default_rng(seed)
    factor = 10 ** rng.uniform(-4, 4, (3, 1)) * (np.eye(3) + np.tril(rng.normal(size=(3, 3)), -1))
    mean, inverse = factor @ rng.normal(0, 100, 3), np.linalg.inv(factor)

    def log_density(points):
        return -(((points - mean) @ inverse.T) ** 2).sum(axis=1) / 2

    with np.errstate(all="ignore"):
        laplace = fit_laplace(log_density, np.zeros(3), np.eye(3), rng)
    assert np.abs(inverse @ (laplace.centres[0] - mean)).max() < 0.5
    np.testing.assert_allclose(np.linalg.svd(inverse @ laplace.bases[0])[1], 1, atol=0.01)


@given(seeds, hs.integers(8, 300), hs.integers(0, 3), hs.sampled_from([1, 0.7, 0, -0.8]))
def test_diagnostics_match_arviz(seed, draws, decimals, coefficient):
    noise = np.random.default_rng(seed).normal(size=(3, draws))
    values = lfilter([1], [1, -coefficient], noise).round(decimals)
    expected = az.ess(values), az.ess(values, method="tail", prob=0.05), az.rhat(values)
    np.testing.assert_allclose(np.ravel(compute_ess_and_rhat(values[..., None])), expected)
    assert compute_mean_ess(1e-20 * values) == pytest.approx(az.ess(values, method="mean"))
    arviz_value = array_stats.autocov(values).mean(axis=0)
    np.testing.assert_allclose(compute_autocovariance(values), arviz_value, atol=1e-12)


def test_a_stuck_chain_has_no_ess():
    assert np.isnan(compute_ess_and_rhat(np.ones((4, 100, 1)))).all()


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_recovers_the_shape(shape):
    log_weights = shape * np.random.default_rng(SEED).exponential(size=100_000)
    standard_error = (1 + shape) / np.sqrt(3 * np.sqrt(100_000))
    assert abs(estimate_pareto_k(log_weights) - shape) < 4.5 * standard_error
    arviz_value = array_stats.pareto_khat(np.exp(log_weights)[None], r_eff=1, tail="right")
    assert estimate_pareto_k(log_weights) == pytest.approx(arviz_value, abs=0.005)
