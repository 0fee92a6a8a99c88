from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pymc as pm
import pytest
from scipy import stats

from tests.custom_steps.support import SEED
from validation import check_kernel

pytestmark = pytest.mark.slow

check = partial(check_kernel, replicates=500, random_seed=SEED, progressbar=False)


def walk(log_density, x, rng):
    y = x + rng.normal(size=x.size)
    return y if np.log(rng.random()) < log_density(y) - log_density(x) else x


def langevin(log_density, x, rng, adjusted=True):
    def log_proposal(to, start):
        return -np.sum((to - start - log_density.gradient(start) / 2) ** 2) / 2

    y = x + log_density.gradient(x) / 2 + rng.normal(size=x.size)
    log_ratio = log_density(y) - log_density(x) + log_proposal(x, y) - log_proposal(y, x)
    return y if not adjusted or np.log(rng.random()) < log_ratio else x


def step_integer_walk(log_density, x, rng, up=0.5):
    y = x + np.where(rng.random(x.size) < up, 1, -1)
    return y if np.log(rng.random()) < log_density(y) - log_density(x) else x


def test_a_walk_passes_on_every_built_in_problem():
    result = check(walk, reversible=True)
    result.raise_if_failed()
    assert result.findings["problem"].nunique() == 5


@pytest.mark.parametrize("target", ["positive", stats.Normal(mu=1, sigma=0.8)])
def test_langevin_passes_only_with_its_accept_step(target):
    check(langevin, target).raise_if_failed()
    assert check(partial(langevin, adjusted=False), target, replicates=2000).verdict == "fail"


@pytest.mark.parametrize(
    ("target", "slope"),
    # With mu ~ N(1, 1.5^2) and y ~ N(mu, 1.5^2), the second derivative is the same for all data.
    [("real", -2 / 1.5**2), (stats.norm(3, 2), -1 / 4)],
)
def test_the_gradient_is_the_densitys(target, slope):
    def inspect(log_density, x, rng):
        gradient = log_density.gradient(x)
        assert log_density.gradient(x + 1) - gradient == pytest.approx(slope, abs=1e-6)
        assert log_density(x + 1) - log_density(x) == pytest.approx(gradient + slope / 2, abs=1e-6)
        return x

    assert check(inspect, target, replicates=100, steps=1).verdict == "inconclusive"


@pytest.mark.parametrize(
    "target",
    [
        stats.gamma(2),
        stats.norm([0, 5], [1, 2]),
        stats.multivariate_normal([0, 1], [[1, 0.5], [0.5, 1]]),
        stats.Normal(mu=[1, 2], sigma=2),
    ],
)
def test_scipy_targets_pass_a_walk_and_fail_a_skewed_one(target):
    def skewed(log_density, x, rng):
        y = x + rng.exponential(size=x.size) - 0.7
        return y if np.log(rng.random()) < log_density(y) - log_density(x) else x

    check(walk, target).raise_if_failed()
    assert check(skewed, target).verdict == "fail"


def build_count_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Poisson("n", 3), 2, observed=0.0)
    return model


@pytest.mark.parametrize("make", [lambda: stats.poisson(3), build_count_model])
def test_discrete_targets_have_no_density_between_integers(make):
    target = make()
    check(step_integer_walk, target).raise_if_failed()
    assert check(partial(step_integer_walk, up=0.6), target).direction == "too high"
    assert "hardly moves" in check(walk, target).reason


def test_a_kernel_may_be_jitted_or_change_its_argument():
    def in_place(log_density, x, rng):
        x[:] = walk(log_density, x, rng)
        return x

    first, *others = (check(step, "real").curves for step in (walk, in_place, numba.njit(walk)))
    with ThreadPoolExecutor(2) as threads:
        others.append(check(walk, "real", executor=threads).curves)
    for other in others:
        np.testing.assert_equal(other, first)


def test_a_kernel_that_ignores_the_accept_step_is_not_taken_for_stale():
    assert check(lambda _, x, rng: x + rng.normal(size=1), "real").verdict == "fail"


def test_false_alarms_stay_under_the_level():
    # At twice the level, 60 alarms are expected, and a count under the limit has a chance of 0.1%.
    runs, level = 100, 0.3
    options = {"level": level, "replicates": 100, "steps": 1, "reversible": True}
    verdicts = [
        check(
            lambda _, x, rng: rng.normal(size=1), stats.Normal(), random_seed=rng, **options
        ).verdict
        for rng in np.random.default_rng(SEED).spawn(runs)
    ]
    assert verdicts.count("fail") <= stats.binom.isf(1e-3, runs, level)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"step": 3}, TypeError, "must be a function"),
        ({"step": lambda _, x, rng: (x, True)}, TypeError, r"next x alone.*\(1,\), not tuple"),
        ({"step": lambda _, x, rng: np.ones(2)}, TypeError, r"\(1,\), not \(2,\)"),
        ({"step": lambda f, x, rng: f(np.ones((3, 1)))}, ValueError, "takes one point"),
        ({"backend": "torch"}, ValueError, "'numpy' or 'jax'"),
        ({"model": stats.norm}, TypeError, "with its parameters"),
        ({"model": stats.norm(0, -1)}, ValueError, "scale"),
        ({"model": stats.vonmises(1)}, ValueError, "on a circle"),
        ({"model": stats.dirichlet([1, 2])}, ValueError, "simplex"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        check(**{"step": walk, "model": stats.norm()} | arguments)
