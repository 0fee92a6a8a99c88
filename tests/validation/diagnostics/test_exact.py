import arviz as az
import numpy as np
import pytest
from scipy import stats

from tests.custom_steps.support import SEED
from tests.validation.processes import simulate_ar1
from validation import compare_to_exact


def simulate_draws(distribution, rho=0.5, length=2000, seed=0):
    normal = simulate_ar1(np.random.default_rng(1000 * (SEED - 1) + seed), rho, 4, length)
    return distribution.ppf(stats.norm.cdf(normal))


@pytest.mark.parametrize(
    "exact",
    [
        stats.beta(241946, 251528),
        stats.beta(0.05, 0.05),
        stats.norm(0, 1e-20),
        stats.cauchy(),
        stats.t(3),
        stats.lognorm(2),
        stats.poisson(0.5),
        stats.bernoulli(0.1),
    ],
)
def test_right_draws_pass(exact):
    assert compare_to_exact({"x": simulate_draws(exact)}, {"x": exact}).verdict == "pass"


@pytest.mark.parametrize(
    ("sampled", "exact"),
    [
        (stats.beta(5, 10), stats.beta(3, 8)),
        (stats.norm(0, 1.1), stats.norm()),
        (stats.laplace(0, 0.5**0.5), stats.norm()),
        (stats.truncnorm(-1.8, 9), stats.norm()),
        (stats.cauchy(0.3), stats.cauchy()),
        (stats.poisson(3.3), stats.poisson(3)),
    ],
)
def test_wrong_draws_fail(sampled, exact):
    assert compare_to_exact({"x": simulate_draws(sampled)}, {"x": exact}).verdict == "fail"


@pytest.mark.parametrize("invalid_value", [-0.01, np.nan, np.inf])
def test_one_impossible_draw_fails(invalid_value):
    x = simulate_draws(stats.expon())
    x[0, 5] = invalid_value
    assert compare_to_exact({"x": x}, {"x": stats.expon()}).verdict == "fail"


def test_the_error_of_the_mean_allows_for_autocorrelation():
    result = compare_to_exact(
        {"x": simulate_draws(stats.norm(5, 2), 0.9, 50_000)}, {"x": stats.norm(5, 2)}
    )
    expected = 2 * np.sqrt(1.9 / 0.1 / 200_000)
    assert result.table.loc[("x", "mean"), "mcse"] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    "x", [np.repeat(simulate_draws(stats.norm(), length=4), 500, 1), np.ones((4, 2000))]
)
def test_chains_that_hardly_moved_are_inconclusive_with_that_reason(x):
    accepted = np.tile(np.arange(2000) % 500 == 0, (4, 1))
    idata = az.from_dict({"posterior": {"x": x}, "sample_stats": {"accepted": accepted}})
    result = compare_to_exact(idata, {"x": stats.norm()})
    assert result.verdict == "inconclusive"
    assert "0.2% of proposals were accepted" in result.reason


@pytest.mark.parametrize(
    ("exact", "verdict"),
    [
        ({"b": [stats.norm(), stats.norm(5)]}, "pass"),
        ({"b": stats.norm(loc=[0, 5])}, "pass"),
        ({"b[1]": stats.norm(5)}, "pass"),
        ({"b": stats.norm([5, 0])}, "fail"),
        ({"b": stats.norm()}, "fail"),
    ],
)
def test_arrays_are_matched_element_by_element(exact, verdict):
    b = np.stack([simulate_draws(stats.norm()), simulate_draws(stats.norm(5), seed=1)], axis=-1)
    assert compare_to_exact({"b": b}, exact).verdict == verdict


@pytest.mark.parametrize(
    ("exact", "cause"),
    [
        ({}, "empty"),
        ({"y": stats.norm()}, "no draws of 'y'"),
        ({"x": 0.5}, "frozen univariate"),
        ({"x": stats.beta}, "frozen univariate"),
        ({"x": stats.norm(0, -1)}, "valid parameters"),
        ({"x": [stats.norm()] * 3}, "shape"),
    ],
)
def test_bad_input_names_its_cause(exact, cause):
    with pytest.raises(ValueError, match=cause):
        compare_to_exact({"x": simulate_draws(stats.norm())}, exact)
