"""The default sampler on generated models, and the rank tests that judge it."""

import numpy as np
import pytest
import scipy.stats as st
from scipy.signal import lfilter

from benchmarks.generated import classify_run
from tests.custom_steps.support import SEED
from tests.model_generator import GeneratedModel
from tests.posterior_ranks import compute_rank, compute_uniformity_p_value, find_outliers

pytestmark = pytest.mark.slow

DRAW_SHAPE = 4, 1000


@pytest.mark.parametrize("seed", [9, 37])
def test_generated_model_is_not_silently_wrong(seed):
    generated = GeneratedModel(seed)
    result = classify_run(generated, SEED)
    assert result["outcome"] != "silently wrong", (generated.description, result)


def test_draws_for_another_data_set_are_silently_wrong():
    assert classify_run(GeneratedModel(7), SEED, "control")["outcome"] == "silently wrong"


def test_simulation_depends_only_on_the_two_seeds():
    used, fresh = GeneratedModel(28), GeneratedModel(28)
    assert used.simulate_data(0)["intercept"] != used.simulate_data(1)["intercept"]
    np.testing.assert_equal(used.simulate_data(2), fresh.simulate_data(2))
    np.testing.assert_equal(used.model["data"].get_value(), fresh.model["data"].get_value())


@pytest.mark.parametrize("distribution", [st.norm(), st.laplace(), st.gamma(0.5), st.poisson(3)])
def test_correct_autocorrelated_draws_are_rarely_flagged(distribution):
    """Up to 5 flags in 4,000 runs are consistent with the nominal level, at p = 0.002."""
    rng = np.random.default_rng(SEED)
    flag_count = 0
    for _ in range(40):
        normals = lfilter([0.6], [1, -0.8], rng.normal(size=DRAW_SHAPE))
        draws = distribution.ppf(st.norm.cdf(normals))
        values = distribution.rvs(100, random_state=rng)
        draws = {"x": draws.astype(values.dtype)}
        flag_count += sum(bool(find_outliers(draws, {"x": value})) for value in values)
    assert flag_count <= 5


def test_missed_mode_and_stuck_indicator_are_flagged():
    draws = np.random.default_rng(SEED).normal(size=(*DRAW_SHAPE, 100))
    mirrored = np.append(np.zeros(99), 15.0)
    outliers = find_outliers(
        {"effect": draws, "included": np.zeros(DRAW_SHAPE, int)},
        {"effect": mirrored, "included": np.array(1)},
    )
    assert [outlier.split()[0] for outlier in outliers] == ["effect[99]", "included"]


@pytest.mark.parametrize(("mean", "sd"), [(0, 1), (0.5, 1), (0, 0.6)])
def test_pooled_ranks_are_uniform_only_for_correct_draws(mean, sd):
    rng = np.random.default_rng(SEED)
    ranks = [compute_rank(rng.normal(mean, sd, 500), rng.normal(), rng) for _ in range(400)]
    assert (compute_uniformity_p_value(ranks) > 1e-4) == ((mean, sd) == (0, 1))
