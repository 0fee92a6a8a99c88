"""The default finds and weights separated modes, and warns if draws miss one."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as hs
from scipy.special import logsumexp

import custom_steps as cs
import validation
from custom_steps.analysis.structure import ModelStructure
from custom_steps.search.mode_search import find_modes
from custom_steps.search.problem import ReferenceDistribution, SearchProblem, create_block_problem
from custom_steps.search.searcher import ModeSearcher
from custom_steps.search.smc import run_smc
from custom_steps.target import Target
from custom_steps.target.block import Block
from tests.custom_steps.support import (
    SEED,
    Z_LIMIT,
    GridDistribution,
    assert_distribution,
    assert_mean,
    sample_compiled,
    sample_with_step,
)

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(1)
TIMES = np.sort(RNG.uniform(0, 100, 40))
OBSERVATIONS = np.sin(2 * np.pi * 0.731 * TIMES + 1) + 0.5 * RNG.normal(size=40)


@pytest.fixture(scope="module")
def sine():
    with pm.Model() as model:
        angle, b = 2 * np.pi * pm.Uniform("f", 0.01, 2) * TIMES, pm.Normal("b", shape=2)
        pm.Normal("y", b[0] * pt.sin(angle) + b[1] * pt.cos(angle), 0.5, observed=OBSERVATIONS)
    return model


@pytest.fixture(scope="module")
def periodogram():
    """The frequency's unnormalised posterior on a grid, with the amplitudes integrated out."""
    grid = np.linspace(0.01, 2, 40_000)
    angles = 2 * np.pi * grid[:, None] * TIMES
    design = np.stack([np.sin(angles), np.cos(angles)], axis=1) / 0.5
    precisions, scores = design @ design.mT + np.eye(2), (design @ OBSERVATIONS / 0.5)[..., None]
    explained = (scores * np.linalg.solve(precisions, scores)).sum(axis=(1, 2))
    noise_only = st.norm(0, 0.5).logpdf(OBSERVATIONS).sum()
    return grid, noise_only + (explained - np.linalg.slogdet(precisions)[1]) / 2


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_an_unknown_frequency_is_found(sine, periodogram, driver):
    idata = driver(sine, draws=2000)
    assert_distribution(idata.posterior["f"], GridDistribution(*periodogram))
    evidence = validation.log_evidence(idata, sine, random_seed=SEED)
    assert evidence.reliable
    assert (
        abs(evidence.estimate - logsumexp(periodogram[1], b=1 / 40_000)) < Z_LIMIT * evidence.mcse
    )


def test_every_seed_finds_the_frequency(sine):
    for seed in range(SEED, SEED + 6):
        idata = sample_compiled(sine, draws=None, random_seed=seed)
        assert np.abs(idata.posterior["f"] - 0.731).max() < 0.005


def test_draws_from_a_spurious_mode_warn(sine, periodogram):
    grid, log_density = periodogram
    alias = grid[np.where(np.abs(grid - 0.731) > 0.1, log_density, -np.inf).argmax()]
    angles = 2 * np.pi * alias * TIMES
    start = {"f": alias, "b": np.array([np.sin(angles), np.cos(angles)]) @ OBSERVATIONS / 20}
    step = cs.RandomWalk([0.001, 0.1, 0.1])
    with pytest.warns(cs.ConvergenceWarning, match="miss a mode"):
        sample_compiled(sine, step, initvals=start, search_effort=2)
    idata = sample_with_step(sine, step, initvals=start, tune=200)
    evidence = validation.log_evidence(idata, sine, random_seed=SEED)
    assert not evidence.reliable
    assert "miss a mode" in evidence.reason


def test_a_chain_leaves_a_spurious_mode(sine):
    idata = sample_compiled(sine, draws=None, initvals={"f": 1.5})
    assert np.abs(idata.posterior["f"] - 0.731).max() < 0.005


def test_spike_and_slab_weights_are_correct():
    with pm.Model() as model:
        parts = [pm.MvNormal.dist(np.zeros(5), np.eye(5) * sd**2) for sd in (10, 0.01)]
        pm.Mixture("x", [0.7, 0.3], parts)
    assert_mean(np.abs(sample_compiled(model).posterior["x"]).max("x_dim_0") < 0.1, 0.3)


def test_weights_of_64_modes_are_correct():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0.2, 2, shape=6) ** 2, 0.3, observed=np.full(6, 4.0))
    grid = np.linspace(-3, 3, 6001)
    log_density = st.norm(0.2, 2).logpdf(grid) + st.norm(4, 0.3).logpdf(grid**2)
    positive = 1 - GridDistribution(grid, log_density).cdf(0)
    regions = (sample_compiled(model).posterior["x"].to_numpy() > 0) @ 2 ** np.arange(6)
    for region in range(64):
        count = region.bit_count()
        assert_mean(regions == region, positive**count * (1 - positive) ** (6 - count))


@pytest.fixture(scope="module")
def swapped_labels():
    """A mixture whose labels, swapped, hold 2% of the mass; and that fraction."""
    y = np.repeat([-2, 2], 40) + np.random.default_rng(2).normal(0, 0.5, 80)
    with pm.Model() as model:
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("means", [-2, 2], 2), 0.5, observed=y)
    halves, prior = y.reshape(2, 40).mean(axis=1), st.norm([-2, 2], np.hypot(2, 0.5 / 40**0.5))
    return model, 1 / (1 + prior.pdf(halves).prod() / prior.pdf(halves[::-1]).prod())


def test_a_minor_relabelled_mode_is_weighted_and_reported_if_absent(swapped_labels):
    model, share = swapped_labels
    idata = sample_compiled(model)
    means = idata.posterior["means"]
    assert_mean(means[..., 0] > 0, share)
    assert validation.log_evidence(idata, model, random_seed=SEED).reliable
    ordered = xr.DataTree.from_dict({"posterior": means.copy(data=np.sort(means)).to_dataset()})
    assert "miss a mode" in validation.log_evidence(ordered, model, random_seed=SEED).reason


def test_a_funnel_is_sampled_into_its_neck():
    with pm.Model() as model:
        v, x = pm.Flat("v"), pm.Flat("x", shape=9)
        pm.Potential("funnel", -(v**2) / 18 - 4.5 * v - (x**2).sum() * pt.exp(-v) / 2)
    assert_distribution(
        sample_compiled(model).posterior["v"], st.norm(0, 3), (0.002, 0.01, 0.1, 0.5, 0.99)
    )


def test_only_mixtures_and_periodic_models_may_be_multimodal(sine, swapped_labels, lopsided):
    may_be_multimodal = [
        ModelStructure(Target.from_model(model)).may_be_multimodal
        for model in (sine, swapped_labels[0], lopsided)
    ]
    assert may_be_multimodal == [True, True, False]


@pytest.mark.parametrize("effort", [0, 0.5, 1e9, np.nan, "hard", True])
def test_an_effort_out_of_range_is_refused(lopsided, effort):
    with pytest.raises(ValueError, match="search_effort must be from 1 to 1000"):
        sample_compiled(lopsided, search_effort=effort)
    with pytest.raises(ValueError, match="search_effort must be from 1 to 1000"):
        cs.MetropolisHastings(model=lopsided, search_effort=effort)


class CountingMixture:
    """A normalised mixture of isotropic normals under a wide normal prior; it counts its calls."""

    def __init__(self, weights, centres, sds, seconds=1e-6, may_be_multimodal=True):
        self.weights, self.centres, self.sds = map(np.array, (weights, centres, sds))
        size, self.evaluations = self.centres.shape[1], 0
        self.prior = ReferenceDistribution(
            lambda rng, count: rng.normal(0, 10, (count, size)),
            lambda points: -(points**2).sum(axis=1) / 200 - size * np.log(10 * (2 * np.pi) ** 0.5),
        )
        self.problem = SearchProblem(size, self.log_density, seconds, self.prior, may_be_multimodal)

    def get_log_terms(self, points):
        squares = (((points[:, None] - self.centres) / self.sds[:, None]) ** 2).sum(axis=2)
        volumes = self.centres.shape[1] * np.log(self.sds * (2 * np.pi) ** 0.5)
        return np.log(self.weights) - squares / 2 - volumes

    def log_density(self, points):
        self.evaluations += len(points)
        return np.logaddexp.reduce(self.get_log_terms(points), axis=1)

    def search(self, seed=SEED, **options):
        return find_modes(self.problem, self.centres[:1], np.random.default_rng(seed), **options)


@settings(max_examples=15)
@given(hs.integers(0, 2**32), hs.integers(1, 4), hs.integers(2, 6))
def test_mode_masses_are_estimated(seed, size, count):
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.full(count, 3))
    density = CountingMixture(weights, rng.normal(0, 8, (count, size)), rng.uniform(0.3, 1, count))
    mode_mixture = density.search(seed).mode_mixture
    points, sample_weights = mode_mixture.sample
    terms = density.get_log_terms(points)
    parts = np.exp(terms - logsumexp(terms, axis=1, keepdims=True)) * sample_weights[:, None]
    errors = np.linalg.norm(parts - np.outer(sample_weights, weights), axis=0)
    assert (np.abs(parts.sum(axis=0) - weights) < Z_LIMIT * errors).all()
    assert abs(mode_mixture.log_mass) < Z_LIMIT * np.linalg.norm(sample_weights)


def test_smc_particles_follow_the_posterior():
    density, rng = (
        CountingMixture([0.75, 0.25], [[-8, 0], [9, 3]], [1, 0.5]),
        np.random.default_rng(SEED),
    )
    shares = []
    for _ in range(30):
        stages, reached_posterior = run_smc(density.log_density, density.prior, 1000, rng)
        assert reached_posterior
        shares.append((stages[-1].points[:, 0] > 0).mean())
    assert abs(np.mean(shares) - 0.25) < Z_LIMIT * st.sem(shares)


def test_more_effort_finds_a_narrow_mode_that_the_initial_search_misses():
    density = CountingMixture([0.5, 0.5], [[0, 0], [3, 4]], [10, 0.01], may_be_multimodal=False)
    assert density.search().mode_mixture is None
    mode_mixture = density.search(effort=20).mode_mixture
    assert mode_mixture.get_bulk_mask(np.array([[3.0, 4]]))[:, 0].sum() == 2


def test_a_costly_density_is_searched_in_proportion_to_the_run():
    one, two = (
        CountingMixture(np.ones(n) / n, np.eye(3)[:n] * 12, np.ones(n), 1e-3, False) for n in (1, 2)
    )
    assert one.search(evaluations=8000).mode_mixture is None
    assert len(two.search(evaluations=8000).modes.weights) == 2
    assert one.evaluations < 2000
    assert two.evaluations < 16_000


def test_too_many_modes_for_the_budget_warn():
    rng = np.random.default_rng(SEED)
    density = CountingMixture(
        np.full(300, 1 / 300), rng.normal(0, 10, (300, 3)), np.full(300, 0.05), 1e-3
    )
    result = density.search()
    points, weights = result.mode_mixture.sample
    assert "search_effort" in result.get_warning(points[rng.choice(len(points), 4000, p=weights)])


def test_a_singularity_warns_and_is_not_sampled():
    with pm.Model() as model:
        x, log_sd = pm.Normal("x", 0, 5), pm.Normal("log_sd", 0, 10)
        regular = -(x**2 + log_sd**2) / 2
        on_three_ties = 3 * pm.logp(pm.Normal.dist(x, pt.exp(log_sd)), 7.0) - 10
        pm.Potential("fit", pt.logaddexp(regular, on_three_ties))
    with pytest.warns(cs.ConvergenceWarning, match="is unbounded"):
        idata = sample_compiled(model, draws=2000, search_effort=3)
    assert_mean(idata.posterior["x"] ** 2, 1 / (1 + 1 / 25))

    # A conditional search, whose result is otherwise not recorded, warns too.
    target, searcher = Target.from_model(model), ModeSearcher(3)
    block, starts = Block(target, target.variables), np.zeros((1, 2))
    given = replace(create_block_problem(block, starts[0]), is_full_posterior=False)
    searcher.search(given, block.columns, starts, np.random.default_rng(SEED))
    assert "is unbounded" in searcher.get_warning(starts)
