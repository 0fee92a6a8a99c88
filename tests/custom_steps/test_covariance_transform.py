"""Covariance matrices among the shared parameters, as sds and partial correlations."""

import numpy as np
import pymc as pm
import pytest
import scipy.stats as st
from hypothesis import given
from hypothesis import strategies as hs
from scipy.optimize import approx_fprime

from custom_steps.conditionals.grouped.covariance_transform import (
    find_transform_pairs,
    transform_rows,
)
from custom_steps.target import Target
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    sample_compiled,
)

Y = np.random.default_rng(0).normal(0.3, 1.4, 20)


@pytest.fixture(scope="module")
def model():
    """The data inform only the first of three correlated effects, so the rest keep their prior."""
    with pm.Model() as built:
        mean = pm.Normal("mean")
        factor, *_ = pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=pm.HalfNormal.dist(shape=3))
        pm.Normal("y", mean + (pm.Normal("z", shape=(20, 3)) @ factor.T)[:, 0], observed=Y)
    return built


@pytest.mark.slow
def test_funnel_of_a_small_variance_is_sampled(model):
    idata, sds = sample_compiled(model), np.linspace(0.005, 4.005, 401)
    posterior = idata.posterior
    # A stuck chain would fall back to the general kernel.
    assert "L, jointly with the groups" in idata.sample_stats.attrs["kernels"]
    log_p = [st.multivariate_normal(cov=1 + (1 + sd**2) * np.eye(20)).logpdf(Y) for sd in sds]
    assert_distribution(posterior["L_stds"][..., 0], GridDistribution(sds, log_p - sds**2 / 2))
    for row in (1, 2):
        assert_distribution(posterior["L_stds"][..., row], st.halfnorm())
        assert_distribution(posterior["L_corr"][..., row, row - 1], st.beta(2.5, 2.5, -1, 2))


@given(seed=hs.integers(0, 2**16))
def test_backward_jacobian_matches_finite_differences(model, seed):
    pairs = find_transform_pairs(Target.from_model(model).variables[:2])
    transformed = np.random.default_rng(seed).normal(size=7)

    def transform_back(values):
        return tuple(result[0] for result in transform_rows(pairs, values[None], -1))

    original, log_jacobian = transform_back(transformed)
    (round_trip,), (round_trip_jacobian,) = transform_rows(pairs, original[None])
    assert [*round_trip, round_trip_jacobian] == pytest.approx([*transformed, log_jacobian])
    assert np.linalg.norm([*original[4:6], np.exp(original[6])]) == pytest.approx(
        np.exp(transformed[6])
    )
    jacobian = approx_fprime(transformed, lambda values: transform_back(values)[0])
    assert np.linalg.slogdet(jacobian)[1] == pytest.approx(log_jacobian, abs=1e-4)
