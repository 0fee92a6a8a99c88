"""Chains start at `initvals`, and otherwise at a point of positive density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st

import custom_steps as cs
from custom_steps.search.feasible import find_feasible_point
from custom_steps.starts import create_starts
from custom_steps.target import Target
from tests.custom_steps.support import SEED, assert_distribution, sample_compiled, sample_with_step

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def thinned_counts():
    """Latent counts that start below the observed ones. The remainder is Poisson(1.5)."""
    with pm.Model() as model:
        pm.Binomial("y", pm.Poisson("n", 3, shape=4), 0.5, observed=[40, 1, 200, 9])
    return model


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_latent_counts_start_above_the_observed_ones(thinned_counts, driver):
    assert_distribution(driver(thinned_counts).posterior["n"][..., 2] - 200, st.poisson(1.5))


def build_invalid_beta_sigma():
    rate = pm.Beta("rate", mu=pm.Beta("mean", 1, 1), sigma=pm.HalfCauchy("sd", 10), shape=4)
    pm.Binomial("y", 50, rate, observed=[35, 44, 40, 29])


def build_observed_indicators():
    pm.Bernoulli("y", pm.Bernoulli("z", 0.5, shape=40), observed=np.arange(40) % 2)


def build_distant_bound():
    pm.Uniform("y", 0, pm.Flat("top"), observed=[2, 5000])


def build_forbidden_transitions():
    """Jolly-Seber by data augmentation, with the states not entered, alive and dead."""
    entry, survival, detection = (pm.Uniform(name) for name in ("entry", "survival", "detection"))
    rows = [[1 - entry, entry, 0], [0, survival, 1 - survival], [0.0, 0, 1]]
    transition, state = pt.stack([pt.stack(row) for row in rows]), np.zeros(60, int)
    for occasion, captures in enumerate(np.random.default_rng(0).binomial(1, 0.2, (4, 60))):
        state = pm.Categorical(f"state{occasion}", transition[state], shape=60)
        pm.Bernoulli(f"y{occasion}", detection * pt.eq(state, 1), observed=captures)


def build_nested_counts():
    present = pm.Bernoulli("present", 0.5, shape=400)
    parts = pm.Multinomial("parts", pm.Poisson("total", 5 * present), [0.6, 0.4])
    pm.Binomial("y", pm.Binomial("adults", parts[:, 0], 0.7), 0.5, observed=np.arange(400) % 23)


def build_negative_support_point():
    pm.Multinomial("parts", pm.Poisson("total", 3), np.full(5, 0.2))


def build_states_and_bound():
    build_forbidden_transitions()
    pm.Uniform("z", 0, pm.Exponential("top", 1), observed=[2, 50])


@pytest.mark.parametrize("build", [build_nested_counts, build_states_and_bound])
def test_prior_draws_are_repaired_and_stay_distinct(build):
    with pm.Model() as model:
        build()
    target, rng = Target.from_model(model), np.random.default_rng(SEED)
    draws = target.draw_prior(rng, 2, target.variables, target.origin)
    points = np.array([find_feasible_point(target, draw, target.variables, rng) for draw in draws])
    assert np.isneginf(target.log_density(draws)).all()
    assert np.isfinite(target.log_density(points)).all()
    assert len(np.unique(points[:, target.discrete], axis=0)) == 2
    changed = [v.name for v in target.variables if (points != draws)[:, v.columns].any()]
    assert not {"entry", "survival", "detection"}.intersection(changed)


@pytest.mark.parametrize(
    "build",
    [
        build_invalid_beta_sigma,
        build_observed_indicators,
        build_distant_bound,
        build_forbidden_transitions,
        build_nested_counts,
        build_negative_support_point,
    ],
)
def test_start_is_found_when_initial_point_has_zero_density(build):
    with pm.Model() as model:
        build()
    target = Target.from_model(model)
    assert not np.isfinite(target.log_density(target.origin[None]))
    starts = create_starts(target, None, np.random.default_rng(SEED).spawn(2))
    assert np.isfinite(target.log_density(starts.points)).all()
    assert not starts.pinned.any()


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_chain_stays_in_mode_of_initvals(driver):
    with pm.Model() as model:
        pm.NormalMixture("x", [0.5, 0.5], [-40, 40], sigma=1)
    with pytest.warns(cs.ConvergenceWarning, match="miss a mode.* [45]\\d%"):
        idata = driver(model, cs.RandomWalk(), 3000, initvals={"x": 40.0})
    assert_distribution(idata.posterior["x"], st.norm(40))


def test_tensor_initval_is_preserved_when_its_bound_is_jittered():
    with pm.Model() as model:
        pm.Uniform("b", pm.Uniform("a", 0, 10), 100)
    target = Target.from_model(model)
    initvals = {"b": 2 * pt.constant(10.0)}
    starts = create_starts(target, initvals, np.random.default_rng(SEED).spawn(3))
    constrained = target.constrain(starts.points)
    np.testing.assert_allclose(constrained["b"], 20)
    assert len(set(constrained["a"])) == 3
    with pytest.raises(ValueError, match="depend on a random variable"):
        create_starts(target, {"b": model["a"] + 1}, np.random.default_rng(SEED).spawn(1))
