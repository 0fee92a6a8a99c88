"""Each proof of a prior's mass, on models that meet its conditions and on near misses."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from pymc.logprob.transforms import LogTransform
from scipy import integrate, stats

from custom_steps.toolkit import Target
from validation.evidence.prior.conditions import find_parameter_conditions
from validation.evidence.prior.distributions import is_normalised
from validation.evidence.prior.mass import estimate_log_prior_mass
from validation.evidence.prior.ranges import build_range_analysis
from validation.evidence.prior.refusals import require_evidence

pytestmark = pytest.mark.slow

PHI = stats.norm.cdf


def build_model(define):
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        define()
    return model


def estimate_mass(define, rng):
    target = Target.from_model(build_model(define))
    points = np.tile(target.ravel(target.initial_point(0)), (4000, 1))
    return estimate_log_prior_mass(target, target.model.potentials, points, rng)


def is_mass_proved(model):
    analysis, model_rvs = build_range_analysis(), set(model.basic_RVs)
    return all(is_normalised(rv, model_rvs, analysis) for rv in model.free_RVs) and all(
        condition.is_proved(analysis) for condition in find_parameter_conditions(model)
    )


def add_ordered_custom_dist(dist, size=3):
    initval = np.linspace(0.1, 0.9, size)
    pm.CustomDist("x", dist=dist, shape=size, transform=transforms.ordered, initval=initval)


def add_ordered_with_unequal_means():
    add_ordered_custom_dist(lambda size: pm.Normal.dist(np.arange(3.0), size=size))


def add_ordered_random_walk():
    add_ordered_custom_dist(lambda size: pm.Normal.dist(size=3).cumsum())


def add_ordered_with_unequal_truncation():
    base, options = pm.Exponential.dist(1), {"transform": transforms.ordered, "initval": [1, 3]}
    pm.Truncated("x", base, lower=[0, 1], shape=2, default_transform=None, **options)


def add_scale_from_count():
    pm.Normal("y", 0, pm.Poisson("count", 1.0, initval=1), observed=0.3)


def add_scale_from_comparison():
    x = pm.Normal("x", initval=1)
    pm.Normal("y", 0, abs(x) * (x > -0.5), observed=0.3)


def add_scale_from_table():
    scales = pt.stack([0.0, pm.HalfNormal("s")])
    pm.Normal("y", 0, scales[pm.Bernoulli("index", 0.7, initval=1)], observed=0.3)


def add_scale_from_overflow():
    wrapped = (256 * pm.Uniform("u", initval=0.2)).astype("int64").astype("int8")
    pm.Poisson("y", wrapped * 1.0, observed=2)


def add_weights_from_indicators():
    indicators = pm.Bernoulli("indicators", 0.3, shape=2, initval=[1, 0])
    pm.NormalMixture("y", indicators * 1.0, [0, 1], 1, observed=0.3)


def add_mean_outside_domain():
    pm.Normal("y", pt.arccos(pm.Normal("x")), observed=0.3)


def add_custom_dist_with_undefined_mean():
    mean = pm.Normal("m", initval=1)
    pm.CustomDist("x", mean, dist=lambda m, size: pm.Normal.dist(pt.log(m), size=size))


def add_noncentred_covariance():
    covariance = pt.eye(2) + pm.Normal("rho") * (1 - pt.eye(2))
    mean = pt.linalg.cholesky(covariance) @ pm.Normal("z", shape=2)
    pm.Normal("y", mean, observed=[0.1, 0.2])


def add_log_of_normal():
    pm.CustomDist("x", dist=lambda size: pt.log(pm.Normal.dist(size=size)), initval=0)


def add_fractional_truncation():
    pm.Truncated("x", pm.Poisson.dist(3), lower=2.5, upper=8, initval=4)


def add_truncation_outside_support():
    upper = pm.Normal("upper", 1, initval=1)
    pm.Truncated("x", pm.Exponential.dist(1), upper=upper, initval=0.5)


def add_truncated_custom_density():
    base = pm.CustomDist.dist(
        logp=lambda x: np.log(2) + pm.logp(pm.Normal.dist(), x),
        logcdf=lambda x: pm.logcdf(pm.Normal.dist(), x),
    )
    pm.Truncated("x", base, lower=-1, upper=1, initval=0)


def add_loop(get_sd):
    def step(previous):
        state = pm.Normal.dist(0, get_sd(previous))
        return state, pm.pytensorf.collect_default_updates([state])

    def walk(size):
        return pytensor.scan(step, outputs_info=[pt.ones(())], n_steps=2)[0]

    pm.CustomDist("x", dist=walk, signature="->(n)", initval=np.ones(2))


class LogWithWrongJacobian(LogTransform):
    def log_jac_det(self, value, *inputs):
        return 2 * value


ORDERED_MASS = integrate.quad(lambda x: stats.norm.pdf(x, 1) * PHI(x) * PHI(2 - x), -9, 9)[0]
POISSON = stats.poisson(3)


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (add_ordered_with_unequal_means, ORDERED_MASS),
        (add_ordered_random_walk, 0.25),
        (add_ordered_with_unequal_truncation, 1 - np.exp(-1) / 2),
        (add_scale_from_count, 1 - np.exp(-1)),
        (add_scale_from_comparison, PHI(0.5)),
        (add_scale_from_table, 0.7),
        (add_scale_from_overflow, 0.5),
        (add_weights_from_indicators, 0.42),
        (add_mean_outside_domain, 2 * PHI(1) - 1),
        (add_custom_dist_with_undefined_mean, 0.5),
        (add_noncentred_covariance, 2 * PHI(1) - 1),
        (add_log_of_normal, 0.5),
        (
            add_fractional_truncation,
            POISSON.pmf(range(3, 9)).sum() / POISSON.pmf(range(2, 9)).sum(),
        ),
        (add_truncated_custom_density, 2),
        (lambda: pm.Exponential("x", 2, default_transform=LogWithWrongJacobian()), 0.5),
    ],
)
def test_unproved_mass_is_estimated(define, expected, rng):
    mass = estimate_mass(define, rng)
    assert abs(mass.value - np.log(expected)) <= 4 * mass.error + 1e-12 < 0.04


def test_custom_dist_of_iid_components_is_exact(rng):
    def define():
        add_ordered_custom_dist(lambda size: pm.StudentT.dist(4, size=size), size=5)

    mass = estimate_mass(define, rng)
    assert (mass.value, mass.error) == (pytest.approx(-np.log(120)), 0)


def add_scales_by_label():
    label = pm.Categorical("label", pm.Dirichlet("weights", np.ones(2)), shape=3)
    pm.Normal("y", 0, pm.Gamma("scale", 0.001, 0.001, shape=2)[label], observed=np.zeros(3))


def add_mixture_on_and_off_a_simplex():
    components = [pm.Dirichlet.dist(np.ones(2)), pm.MvNormal.dist(np.zeros(2), np.eye(2))]
    pm.Mixture("x", [0.5, 0.5], components)


def add_affine_custom_dist(scale):
    pm.CustomDist("x", scale, dist=lambda scale, size: 1 + scale * pm.Normal.dist(size=size))


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (add_scales_by_label, True),
        (lambda: add_affine_custom_dist(pm.HalfNormal("s")), True),
        (lambda: add_affine_custom_dist(pm.Bernoulli("s", 0.5)), False),
        (lambda: add_loop(pt.exp), True),
        (lambda: add_loop(lambda previous: previous), False),
        (lambda: pm.Truncated("x", pm.Gamma.dist(2, 1), upper=pm.HalfNormal("u")), True),
        (lambda: pm.Truncated("x", pm.Poisson.dist(pm.HalfNormal("rate")), lower=1), True),
        (lambda: pm.Truncated("x", pm.Uniform.dist(0, pm.HalfNormal("u")), lower=1), False),
        (add_truncation_outside_support, False),
        (add_mixture_on_and_off_a_simplex, False),
        (lambda: pm.Mixture("x", [0.5, 0.5], pm.Dirichlet.dist(np.ones((2, 3)))), True),
        (lambda: pm.GaussianRandomWalk("x", init_dist=pm.Normal.dist(), steps=3), True),
        (lambda: pm.AR("x", [0.5], pm.HalfNormal("s"), init_dist=pm.Normal.dist(), steps=3), True),
        (lambda: pm.ZeroSumNormal("x", pm.HalfNormal("s"), shape=3), True),
        (lambda: pm.MvNormal("x", 0, np.eye(2), observed=np.array([1, np.nan])), True),
    ],
)
@pytest.mark.filterwarnings("ignore:No safe default transform")
def test_mass_is_proved_only_under_its_conditions(define, expected):
    assert is_mass_proved(build_model(define)) == expected


def test_proofs_follow_set_data(rng):
    def define():
        pm.Normal("y", pm.Normal("x", initval=1) ** pm.Data("exponent", 2.0), observed=0.3)

    target = Target.from_model(build_model(define))
    assert estimate_log_prior_mass(target, [], np.ones((4000, 1)), rng).value == 0
    pm.set_data({"exponent": 0.5}, model=target.model)
    mass = estimate_log_prior_mass(target, [], np.ones((4000, 1)), rng)
    assert abs(mass.value - np.log(0.5)) < 4 * mass.error < 0.01


def test_nested_bounds_are_analysed_in_one_pass():
    lower = pm.HalfNormal.dist()
    for _ in range(200):  # A recursive analysis takes 2 ** 200 steps.
        lower = pm.Uniform.dist(lower, lower + 1)
    assert build_range_analysis()(lower).range == (0, np.inf)


def test_proofs_survive_a_deep_graph_with_shared_nodes():
    with pm.Model() as model:
        state = pm.HalfNormal("start")
        for _ in range(1500):
            state = state + pt.sqrt(state)
        pm.Normal("y", 0, state, observed=0.3)
    require_evidence(model, [])
    assert is_mass_proved(model)
