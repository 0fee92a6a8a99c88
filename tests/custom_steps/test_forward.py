import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from scipy import stats

from custom_steps.target.coordinates import Coordinates
from custom_steps.target.forward import ForwardSampler, Prior, make_initial_point_function
from custom_steps.target.plain_form import get_plain_model

COUNT = 3000
NORMAL = stats.norm()
# Each entry creates x with scale s, and has a statistic of x / s with its distribution.
SCALED = {
    "broadcast": (
        lambda s: pm.Normal("x", np.zeros(3), s, shape=(2, 3)),
        lambda x: x.sum(axis=(1, 2)) / np.sqrt(6),
        NORMAL,
    ),
    "half Cauchy": (lambda s: pm.HalfCauchy("x", s, shape=2), lambda x: x[:, 1], stats.halfcauchy),
    "multivariate t": (
        lambda s: pm.MvStudentT("x", nu=4, mu=np.zeros(2), scale=s**2 * np.eye(2)),
        lambda x: (x**2).mean(axis=1),
        stats.f(2, 4),
    ),
    "zero sum": (
        lambda s: pm.ZeroSumNormal("x", s, shape=4),
        lambda x: (x**2).sum(axis=1),
        stats.chi2(3),
    ),
    "mixture": (
        lambda s: pm.Mixture(
            "x",
            [0.25, 0.75],
            [pm.Uniform.dist(0, s), pm.Uniform.dist(s, 4 * s)],
            shape=2,
            default_transform=None,
        ),
        lambda x: x.max(axis=1),
        stats.powerlaw(2, scale=4),
    ),
    "random walk": (
        lambda s: pm.GaussianRandomWalk("x", sigma=s, init_dist=pm.Normal.dist(0, s), steps=3),
        lambda x: x[:, -1] / 2,
        NORMAL,
    ),
    "autoregression": (
        lambda s: pm.AR("x", [0.5], s, init_dist=pm.Normal.dist(0, s), shape=(2, 3)),
        lambda x: x[:, :, -1].sum(axis=1) / np.sqrt(2 * (1 + 1 / 4 + 1 / 16)),
        NORMAL,
    ),
    "truncated": (
        lambda s: pm.Truncated("x", pm.Gamma.dist(1, 1 / s), lower=s, shape=2),
        lambda x: x.sum(axis=1) - 2,
        stats.gamma(2),
    ),
    "named dimensions": (
        lambda s: pmd.ZeroSumNormal("x", pmd.as_xtensor(s), core_dims="g"),
        lambda x: (x**2).sum(axis=1),
        stats.chi2(3),
    ),
}


@pytest.mark.parametrize("name", SCALED)
def test_each_row_is_drawn_given_its_own_parent(name):
    create_variable, statistic, expected = SCALED[name]
    with pm.Model(coords={"g": range(4)}) as model:
        create_variable(pm.LogNormal("s", 0, 2))
    coordinates = create_coordinates(model)
    sampler = ForwardSampler(coordinates, coordinates.variables)
    assert sampler.vectorised
    draws = sampler.draw(np.random.default_rng(1), COUNT)
    assert stats.kstest(statistic((draws["x"].T / draws["s"]).T), expected.cdf).pvalue > 1e-4


def create_coordinates(model):
    model = get_plain_model(model)
    return Coordinates(model, make_initial_point_function(model, {})(0))


def test_rejection_sampler_uses_per_row_parameters():
    with pm.Model() as model:
        pm.Truncated("x", pm.Poisson.dist(1 + 9 * pm.Bernoulli("high", 0.5)), lower=1, shape=2)
    coordinates = create_coordinates(model)
    sampler = ForwardSampler(coordinates, coordinates.variables)
    assert sampler.vectorised
    draws = sampler.draw(np.random.default_rng(1), COUNT)
    rate = 1 + 9 * draws["high"][:, None]
    assert abs(stats.ttest_1samp(draws["x"] - rate / -np.expm1(-rate), 0, axis=None).statistic) < 4


def test_correlations_are_drawn_in_batches():
    with pm.Model() as model:
        pm.LKJCholeskyCov("x", n=3, eta=2, sd_dist=pm.HalfCauchy.dist(1, shape=3))
    coordinates = create_coordinates(model)
    prior = Prior(coordinates, coordinates.variables)
    points = prior.draw(np.random.default_rng(1), COUNT, np.zeros(6))
    correlation = coordinates.constrain(points)["x_corr"][:, 0, 2]
    assert stats.kstest(correlation, stats.beta(2.5, 2.5, -1, 2).cdf).pvalue > 1e-4


def test_only_rows_with_invalid_parameters_are_nan():
    with pm.Model() as model:
        pm.Normal("z", pm.Normal("x", 0, pm.Normal("s", 2, 1)))
    coordinates = create_coordinates(model)
    s, x, z = (
        Prior(coordinates, coordinates.variables).draw(np.random.default_rng(1), 999, np.ones(3)).T
    )
    assert (s < 0).any()
    np.testing.assert_array_equal(np.isnan(z), s < 0)
    assert stats.kstest((x / s)[s > 0], NORMAL.cdf).pvalue > 1e-4


def test_fixed_variable_is_transformed_with_the_drawn_bound():
    with pm.Model() as model:
        pm.Normal("c", pm.Uniform("b", 0, pm.Exponential("a", 0.1)), 0.1)
    coordinates = create_coordinates(model)
    first, _, last = coordinates.variables
    log_a, c = Prior(coordinates, [first, last]).draw(np.random.default_rng(1), 999, np.zeros(3)).T
    assert stats.kstest((c - np.exp(log_a) / 2) / 0.1, NORMAL.cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("build_mean", "compute_mean"),
    [
        (lambda x: x[x > 0].sum(), lambda x: x.clip(0).sum(axis=1)),
        (lambda x: x[: 1 + (x[0] > 0)].sum(), lambda x: x[:, 0] + (x[:, 0] > 0) * x[:, 1]),
        (pt.median, lambda x: np.median(x, axis=1)),
    ],
)
def test_a_parameter_with_a_draw_dependent_shape_or_branch(build_mean, compute_mean):
    with pm.Model() as model:
        pm.Normal("z", build_mean(pm.Normal("x", [3, 1], shape=2)), 0.01)
    coordinates = create_coordinates(model)
    draws = ForwardSampler(coordinates, coordinates.variables).draw(np.random.default_rng(1), 999)
    assert stats.kstest((draws["z"] - compute_mean(draws["x"])) / 0.01, NORMAL.cdf).pvalue > 1e-4
    assert np.abs(draws["z"] - compute_mean(draws["x"])).max() < 0.06
