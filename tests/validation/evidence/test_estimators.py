"""The estimators against closed forms, on exact draws."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from custom_steps.toolkit import fit_normals
from validation import log_evidence
from validation.evidence.averages import check_overlap, estimate_log_mean
from validation.evidence.estimators import bridge

pytestmark = pytest.mark.slow

CONSISTENT_METHODS = ["bridge", "chib-jeliazkov", "truncated-harmonic"]
PARIS = ("proportion", 241_945, 493_472)


@pytest.mark.parametrize("method", CONSISTENT_METHODS)
@pytest.mark.parametrize(
    "case",
    [
        PARIS,
        ("proportion", 2, 10),
        ("normal_mean", 1000),
        ("regression", 10),
        ("normal_scale",),
        ("uniform_limit",),
        ("direction",),
    ],
    ids=str,
)
def test_estimate_is_within_its_error(get_problem, case, method, rng):
    problem = get_problem(*case)
    result = log_evidence(problem.sample_posterior(rng), problem.model, method, random_seed=rng)
    assert result.reliable
    assert abs(result.estimate - problem.exact_log_evidence) < 4 * result.mcse < 0.15


@pytest.mark.parametrize("method", CONSISTENT_METHODS[:2])
@pytest.mark.parametrize(
    "case", [("regression", 60), ("dirichlet_multinomial",), ("hierarchical",)], ids=str
)
def test_bridges_handle_large_and_skewed_posteriors(get_problem, case, method, rng):
    problem = get_problem(*case)
    result = log_evidence(problem.sample_posterior(rng), problem.model, method, random_seed=rng)
    assert result.reliable
    assert abs(result.estimate - problem.exact_log_evidence) < 4 * result.mcse < 0.3


@pytest.mark.parametrize("method", CONSISTENT_METHODS)
def test_mcse_is_calibrated_for_autocorrelated_chains(get_problem, method, rng):
    problem = get_problem("proportion", 2, 10)
    runs = [
        log_evidence(
            problem.sample_posterior(rng, 2000, rho=0.9), problem.model, method, random_seed=rng
        )
        for _ in range(60)
    ]
    chi_square = sum(((run.estimate - problem.exact_log_evidence) / run.mcse) ** 2 for run in runs)
    assert 1e-4 < stats.chi2.cdf(chi_square, len(runs)) < 1 - 1e-4


@pytest.mark.parametrize("case", [PARIS, ("normal_mean", 1000), ("normal_mean", 10)], ids=str)
def test_harmonic_mean_is_unreliable_under_a_wide_prior(get_problem, case, rng):
    problem = get_problem(*case)
    result = log_evidence(problem.sample_posterior(rng), problem.model, "harmonic", random_seed=rng)
    assert not result.reliable
    assert "Pareto k" in result.reason
    assert "UNRELIABLE" in repr(result)


def test_harmonic_mean_is_accurate_under_a_narrow_prior(get_problem, rng):
    problem = get_problem("normal_mean", 0.1)
    result = log_evidence(problem.sample_posterior(rng), problem.model, "harmonic", random_seed=rng)
    assert result.reliable
    assert abs(result.estimate - problem.exact_log_evidence) < 4 * result.mcse < 0.02


def test_harmonic_mean_is_unreliable_where_the_likelihood_is_zero_on_part_of_the_prior(
    get_problem, rng
):
    problem = get_problem("uniform_limit")
    result = log_evidence(problem.sample_posterior(rng), problem.model, "harmonic", random_seed=rng)
    assert not result.reliable
    assert "miss part of the prior" in result.reason


def test_harmonic_mean_is_unreliable_when_its_terms_are_bounded_but_uneven(get_problem, rng):
    problem = get_problem("direction")
    result = log_evidence(
        problem.sample_posterior(rng, 10_000), problem.model, "harmonic", random_seed=rng
    )
    assert not result.reliable
    assert "rare draws" in result.reason


def test_draws_rounded_onto_a_bound(get_problem, rng):
    theta = rng.beta(0.05, 0.05, (4, 10_000))
    assert (theta == 1).mean() > 0.05
    idata = az.from_dict({"posterior": {"theta": theta}})
    for method in CONSISTENT_METHODS:
        result = log_evidence(
            idata, get_problem("proportion", 0, 0, 0.05, 0.05).model, method, random_seed=rng
        )
        assert result.reliable
        assert abs(result.estimate) < 4 * result.mcse


def test_unfinished_bridge_iteration_is_reported(get_problem, rng, monkeypatch):
    monkeypatch.setattr(bridge, "MAX_ITERATIONS", 1)
    problem = get_problem("proportion", 2, 10)
    result = log_evidence(problem.sample_posterior(rng), problem.model, random_seed=rng)
    assert not result.reliable
    assert "did not converge" in result.reason


def test_low_effective_size_gives_an_overlap_warning(rng):
    assert not check_overlap(rng.normal(0, 0.5, 4000))
    assert "hardly overlaps" in check_overlap(rng.normal(0, 10, 4000))[0]
    assert "hardly overlaps" in check_overlap(np.full(4000, -np.inf))[0]


@given(st.floats(-1e6, 1e6))
def test_log_mean_neither_overflows_nor_underflows(shift):
    result = estimate_log_mean(np.log([1.0, 2.0, 6.0]) + shift)
    assert result.value == pytest.approx(np.log(3) + shift, abs=1e-8)
    assert result.error == pytest.approx(stats.sem([1, 2, 6]) / 3)


@given(st.integers(1, 8), st.integers(0, 2**32), st.floats(-8, 8))
def test_a_normal_posterior_is_recovered_beyond_its_draws_accuracy(size, seed, log_scale):
    rng = np.random.default_rng(seed)
    root = (np.eye(size) + np.triu(rng.uniform(-1, 1, (size, size)), 1)) * 10**log_scale
    z = rng.standard_normal((2000, size))
    log_densities, labels = -np.square(z).sum(axis=1) / 2, np.zeros(len(z), int)
    fit = fit_normals(z @ root, log_densities, labels, np.ones(size), widening=1.01)
    mean, fitted = fit.means[0], fit.factors[0].T
    relative = fitted @ np.linalg.inv(root)
    assert np.abs(mean @ np.linalg.inv(root)).max() < 1e-5
    assert np.ptp(np.linalg.svdvals(relative)) < 1e-5
    assert np.linalg.norm(relative, 2) == pytest.approx(1.01, abs=1e-5)
