"""The mass matrix that is fitted to draws and gradients."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from custom_steps.approximations.mass_matrix import MassMatrix, fit_mass_matrix


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):
        yield


def fit_to_normal(covariance, draws, rng):
    size = len(covariance)
    points = rng.standard_normal((4, draws, size)) @ np.linalg.cholesky(covariance).T
    gradients = -points @ np.linalg.inv(covariance)
    return fit_mass_matrix(points, gradients, MassMatrix.from_scales(np.ones(size)), False)[0]


def get_condition_number(mass_matrix, covariance):
    """Return the ratio of the largest variance to the smallest, after whitening."""
    inverse, forward = mass_matrix.whiten(*[np.eye(len(covariance))] * 2)
    np.testing.assert_allclose(inverse.T @ forward, np.eye(len(covariance)), atol=1e-6)
    return np.linalg.cond(inverse.T @ covariance @ inverse)


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(2, 20), st.integers(0, 2**32))
def test_a_normal_posterior_is_whitened_from_few_draws(size, seed):
    rng = np.random.default_rng(seed)
    factor = np.exp(rng.uniform(-4, 4, (size, 1))) * rng.standard_normal((size, size + 1))
    covariance = factor @ factor.T
    # Directions within a factor of 1.4 of the rest are left alone.
    assert get_condition_number(fit_to_normal(covariance, 20, rng), covariance) < 1.01 * 1.4**2


def test_a_long_series_is_whitened_by_autoregression():
    times = np.arange(1.0, 601)
    covariance = np.minimum.outer(times, times)
    mass_matrix = fit_to_normal(covariance, 100, np.random.default_rng(0))
    assert np.linalg.cond(covariance) > 1e5
    assert get_condition_number(mass_matrix, covariance) < 5


def test_one_common_factor_is_not_taken_for_a_series():
    covariance = np.eye(300) + 10
    mass_matrix = fit_to_normal(covariance, 50, np.random.default_rng(0))
    assert not len(mass_matrix.links)
    assert get_condition_number(mass_matrix, covariance) < 10
