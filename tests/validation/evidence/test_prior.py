"""Unnormalised priors are renormalised or refused; the others need no simulation."""

import warnings
from math import factorial

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymc.distributions import transforms
from scipy import stats

from custom_steps.target import Target
from tests.custom_steps.support import SEED
from validation import log_evidence
from validation.evidence.prior.conditions import find_parameter_conditions
from validation.evidence.prior.mass import estimate_log_prior_mass
from validation.evidence.prior.ranges import build_range_analysis

pytestmark = pytest.mark.slow

Y = np.array([0, 1, 1, 0, 2, 1])
X = np.linspace(-1, 1, 6)
RING_ADJACENCY = np.roll(np.eye(4, dtype=int), 1, axis=0) + np.roll(
    np.eye(4, dtype=int), -1, axis=0
)
PHI = stats.norm.cdf


def build_model(define):
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        define()
    return model


def estimate_mass(define, rng):
    model = build_model(define)
    target = Target.from_model(model)
    points = np.tile(target.ravel(target.initial_point(0)), (4000, 1))
    return estimate_log_prior_mass(target, model.potentials, points, rng)


def add_ordered(family, size, *parameters, name="x", transform=transforms.ordered):
    start = np.linspace(0.1, 0.9, size)
    return family(name, *parameters, shape=size, transform=transform, initval=start)


def add_normal_scale():
    return pm.Normal("s", initval=1)


def add_exchangeable_orders():
    add_ordered(pm.Normal, 12, np.zeros(12), pm.HalfNormal("spread"))
    add_ordered(pm.Gamma, 3, 2, 1, name="positive")
    pm.OrderedLogistic("y", X, add_ordered(pm.Normal, 9, 0, 2, name="cuts"), observed=Y)


def add_truncating_transforms():
    pm.Normal("positive", transform=transforms.log, initval=1)
    pm.Normal("bounded", transform=transforms.Interval(-1, 1))
    add_ordered(pm.Normal, 2, [-1, 1])
    add_ordered(pm.Normal, 2, name="both", transform=transforms.Ordered(positive=True))


def add_invalid_parameter_ranges():
    pm.Bernoulli("coin", pm.Normal("p", 0.5, 0.5), observed=1)
    pm.Normal("logged", pt.log(pm.Normal("m", 1)), observed=0.3)
    pm.Normal("latent", 0, add_normal_scale())


def add_truncating_potentials():
    x = pm.Normal("x", initval=1)
    pm.Potential("positive", pt.where(x > 0, 0, -np.inf))
    pm.Potential("penalty", -(x**2) / 2)


def add_hierarchical_truncation():
    pm.Normal("x", 0, pm.HalfNormal("spread"), transform=transforms.log, initval=1)


def add_truncation_with_dims():
    pmd.Normal("w", 0, pmd.Normal("s", 1, 1))


def add_opaque_priors():
    pm.Uniform("w", shape=3, default_transform=transforms.simplex, initval=np.ones(3) / 3)
    pm.CustomDist("custom", logp=lambda value: -(value**2) / 2)
    pm.Normal("far", transform=transforms.Interval(6, None), initval=6.1)
    pm.Normal("angle", 0, 2, transform=transforms.circular)
    pm.Potential("density", pm.logp(pm.Logistic.dist(), pm.Flat("flat")))


def test_exchangeable_orders_are_exact(rng):
    mass = estimate_mass(add_exchangeable_orders, rng)
    assert mass.value == pytest.approx(-np.log(factorial(12) * factorial(3) * factorial(9) * 1.0))
    assert mass.error == 0


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (add_truncating_transforms, 0.5 * (2 * PHI(1) - 1) * PHI(2**0.5) / 8),
        (add_invalid_parameter_ranges, (2 * PHI(1) - 1) * PHI(1) * 0.5),
        (add_truncating_potentials, 0.5 / 2**0.5),
        (add_hierarchical_truncation, 0.5),
        (add_truncation_with_dims, PHI(1)),
        (lambda: pm.LKJCholeskyCov("L", n=2, eta=2, sd_dist=pm.Normal.dist(shape=2)), 0.25),
        (add_opaque_priors, 0.5 * np.sqrt(2 * np.pi) * PHI(-6) * (2 * PHI(np.pi / 2) - 1)),
    ],
)
def test_mass_of_truncated_priors(define, expected, rng):
    mass = estimate_mass(define, rng)
    assert abs(mass.value - np.log(expected)) < 4 * mass.error < 0.04


def test_a_random_bound_keeps_unit_mass(rng):
    model = build_model(lambda: pm.Uniform("b", pm.Uniform("a", 0, 100), 100))
    a = rng.uniform(0, 100, (4, 1000))
    idata = az.from_dict({"posterior": {"a": a, "b": rng.uniform(a, 100)}})
    result = log_evidence(idata, model, random_seed=rng)
    assert result.log_prior_mass == 0
    assert abs(result.estimate) < 4 * result.mcse < 0.02


def test_the_role_of_a_potential_decides_the_evidence(rng):
    model = build_model(add_truncating_potentials)
    idata = az.from_dict({"posterior": {"x": np.abs(rng.normal(0, 0.5**0.5, (4, 1000)))}})
    for roles, expected in [
        (None, 0.5 / 2**0.5),
        ({"positive": "prior", "penalty": "likelihood"}, 1 / 2**0.5),
        ("prior", 1),
    ]:
        result = log_evidence(idata, model, potentials=roles, random_seed=rng)
        assert abs(result.estimate - np.log(expected)) < 4 * result.mcse < 0.04
    with pytest.raises(ValueError, match=r"names \['typo'\]"):
        log_evidence(idata, model, potentials={"typo": "prior"})
    with model:
        pm.Normal("y", model["x"], observed=1.0)
    with pytest.raises(ValueError, match=r"\['penalty'\] could be part of the prior"):
        log_evidence(idata, model, potentials={"positive": "prior"})


def test_an_improper_custom_prior_is_refused(rng):
    with pytest.raises(ValueError, match=r"prior of 'x' .* may be improper"):
        estimate_mass(lambda: pm.CustomDist("x", logp=lambda x: -pt.log1p(abs(x)) / 2), rng)


def test_a_constraint_that_pymc_does_not_enforce_is_refused(rng):
    def define():
        components = [pm.Normal.dist(0, pm.Normal("s", initval=-1)), pm.Normal.dist()]
        pm.Mixture("y", [0.5, 0.5], components, observed=0.2)

    with pytest.raises(ValueError, match="draws of 's' give a distribution an invalid parameter"):
        estimate_mass(define, rng)


def draw_clipped_normal(size):
    return pt.maximum(pm.Normal.dist(size=size), 0)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: pm.Flat("x"), "improper"),
        (lambda: pm.HalfFlat("x"), "improper"),
        (lambda: pm.GaussianRandomWalk("x", init_dist=pm.Flat.dist(), steps=3), "improper"),
        (lambda: pm.Censored("x", pm.Normal.dist(), 0, None), "point mass"),
        (lambda: pm.HurdleGamma("x", 0.5, 2, 1), "point mass"),
        (
            lambda: pm.Mixture(
                "x", [0.5, 0.5], [pm.Censored.dist(pm.Normal.dist(), 0, 1), pm.Normal.dist()]
            ),
            "point mass",
        ),
        (lambda: pm.DiracDelta("x", 1.0), "point mass"),
        (lambda: pm.CustomDist("x", dist=draw_clipped_normal), "point mass"),
        (lambda: pm.ICAR("x", W=RING_ADJACENCY), "ICAR"),
        (
            lambda: pm.CAR(
                "x", np.zeros(4), RING_ADJACENCY, 0.5, pm.HalfNormal("t"), observed=X[:4]
            ),
            "CAR",
        ),
        (
            lambda: pm.Dirichlet("x", np.ones(3), observed=np.array([0.2, np.nan, np.nan])),
            "imputed",
        ),
        (lambda: pm.Normal("x", pm.Normal("m"), observed=X, total_size=60), "total_size"),
        (
            lambda: pm.Normal("x", pm.Normal("m"), observed=pm.Minibatch(X, batch_size=2)),
            "Minibatch",
        ),
        (
            lambda: pm.Simulator("x", lambda rng, m, size: m, pm.Normal("m"), observed=X),
            "Simulator",
        ),
        (lambda: pm.Normal("x", pm.Normal("m"), observed=1, transform=transforms.log), "transform"),
        (lambda: pm.Uniform("x", transform=transforms.circular), "circular"),
    ],
)
def test_models_without_an_evidence_are_refused_by_name(define, message):
    idata = az.from_dict({"posterior": {"x": np.zeros((4, 100))}})
    with pytest.raises(ValueError, match=rf"No evidence can be computed: 'x\w*' .*{message}"):
        log_evidence(idata, build_model(define))


def add_regressions():
    eta, a = X * pm.Normal("b", 0, 1000), pm.Gamma("a", 0.001, 0.001)
    pm.Normal("y0", eta, tau=a, observed=Y)
    pm.Bernoulli("y1", pm.math.invprobit(eta), observed=Y > 0)
    pm.Binomial("y2", 5, 1 / (1 + pt.exp(-eta)), observed=Y)
    pm.NegativeBinomial("y3", mu=pt.exp(eta), alpha=a, observed=Y)
    pm.Gamma("y4", mu=pt.exp(eta), sigma=pt.sqrt(a), observed=Y + 1)
    pm.Beta("y5", mu=pt.sigmoid(eta), nu=a, observed=(Y + 1) / 5)
    pm.Categorical("y6", logit_p=pt.stack([eta, 0 * eta, -eta], axis=1), observed=Y)
    pm.StudentT("y7", nu=a + 1, sigma=pm.Uniform("s", 0, 10, shape=3)[Y], observed=Y)


def add_multivariate_likelihoods():
    weights = pm.Dirichlet("w", np.ones(3))
    pm.Multinomial("y0", 5, weights, observed=[1, 2, 2])
    pm.NormalMixture("y1", weights, [0, 1, 2], pm.HalfCauchy("s", 1), observed=Y)
    chol, _, _ = pm.LKJCholeskyCov("L", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y2", 0, chol=chol, observed=X.reshape(3, 2))


def add_scan_likelihood():
    def walk(sd, size):
        def step(previous, sd):
            rng_update = pm.pytensorf.collect_default_updates([x := pm.Normal.dist(previous, sd)])
            return x, rng_update

        return pytensor.scan(step, outputs_info=[pt.zeros(())], non_sequences=[sd], n_steps=6)[0]

    pm.CustomDist("y", add_normal_scale(), dist=walk, observed=X)


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        (add_regressions, True),
        (add_multivariate_likelihoods, True),
        (add_scan_likelihood, False),
        (lambda: pm.Normal("y", 0, pt.maximum(add_normal_scale(), 0), observed=X), False),
        (lambda: pm.Normal("y", add_normal_scale() ** 0.5, observed=X), False),
        (lambda: pm.Poisson("y", 1 + X * pm.HalfNormal("b"), observed=Y), False),
        (
            lambda: pm.MvNormal(
                "y", 0, pt.eye(2) + add_normal_scale() * (1 - pt.eye(2)) / 2, observed=X[:2]
            ),
            False,
        ),
        (lambda: pm.Potential("y", pm.logp(pm.Normal.dist(0, add_normal_scale()), X)), False),
    ],
)
def test_only_valid_parameters_are_proved_valid(define, expected):
    conditions = find_parameter_conditions(build_model(define))
    assert conditions
    assert all(condition.is_proved(build_range_analysis()) for condition in conditions) == expected


UNARY = [pt.exp, pt.abs, pt.neg, pt.sqr, pt.sqrt, pt.log, pt.sigmoid, pt.softplus, pt.reciprocal]
UNARY += [pt.tanh, pt.erfc, pt.sum, lambda x: x**3, lambda x: x**-2, lambda x: x - 0.5]
UNARY += [
    lambda x, dtype=dtype: (100 * pt.tanh(x) + 90).astype(dtype) * 1.0 for dtype in ("int8", "bool")
]
UNARY += [lambda x: pt.clip(x, pt.exp(x), 0.5), pt.arccos, pt.sign]
BINARY = [pt.add, pt.sub, pt.mul, pt.true_div, pt.maximum, pt.minimum, pt.pow]
LEAVES = [pm.Normal.dist(size=4), pm.HalfNormal.dist(size=4), pm.Uniform.dist(-2, -1, size=4)]
EXPRESSIONS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.builds(lambda f, x: f(x), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, x, y: f(x, y), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=4,
)


@given(st.lists(EXPRESSIONS, min_size=5, max_size=5))
def test_ranges_contain_every_value(expressions):
    with np.errstate(all="ignore"):
        draws = pm.draw(expressions, 20, random_seed=SEED, mode=pytensor.compile.Mode("py", None))
    for expression, values in zip(expressions, draws, strict=True):
        low, high = build_range_analysis()(expression).range
        assert not (values < low - 1e-9 * abs(low)).any()
        assert not (values > high + 1e-9 * abs(high)).any()


def add_penalised_order(penalty, y):
    means = pm.Normal("means", 0, 3, shape=len(y), initval=y)
    pm.Potential("order", pt.where(pt.all(means[1:] > means[:-1]), 0, -penalty))
    pm.Normal("y", means, 0.1, observed=y)


def sample_means(y, rng):
    return az.from_dict(
        {"posterior": {"means": rng.normal(y / 9.01 * 9, 0.3 / 9.01**0.5, (4, 1000, len(y)))}}
    )


def test_a_finite_penalty_on_every_forward_draw(rng):
    y = np.arange(8.0) - 3.5
    model = build_model(lambda: add_penalised_order(100.0, y))
    result = log_evidence(sample_means(y, rng), model, potentials="prior", random_seed=rng)
    expected = stats.norm(0, 9.01**0.5).logpdf(y).sum() + np.log(factorial(8))
    assert result.reliable
    assert abs(result.estimate - expected) < 4 * result.mcse < 0.1


def test_a_penalty_on_every_posterior_draw_is_refused(rng):
    y = 6 - np.arange(12.0)
    model = build_model(lambda: add_penalised_order(100.0, y))
    with pytest.raises(ValueError, match="region that they favour was never sampled"):
        log_evidence(sample_means(y, rng), model, potentials="prior", random_seed=rng)


def test_constant_potentials_are_exact(rng):
    def define():
        x = pm.Uniform("x", shape=10)
        pm.Potential("flat", pm.logp(pm.Uniform.dist(-50, 50), x))
        pm.Potential("fixed", pt.as_tensor([-100.0, -1.0]))

    mass = estimate_mass(define, rng)
    assert (mass.value, mass.error) == (pytest.approx(-10 * np.log(100) - 101), 0)


@pytest.mark.parametrize("solver", ["python", "scan"])
def test_the_mass_never_runs_the_likelihoods_solver(solver, rng):
    calls = []

    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])
    def solve_in_python(rate):
        calls.append(rate)
        return 1 - rate * np.arange(6) / 6

    def solve_by_euler(rate):
        return pytensor.scan(
            lambda level, rate: level - rate * level,
            outputs_info=[pt.ones(())],
            non_sequences=[rate],
            n_steps=6,
            return_updates=False,
        )

    def define():
        levels = (solve_in_python if solver == "python" else solve_by_euler)(
            pm.LogNormal("rate", -1)
        )
        pm.LogNormal("y", pt.log(levels), add_normal_scale(), observed=Y + 1)

    mass = estimate_mass(define, rng)
    assert abs(mass.value - np.log(0.5)) < 4 * mass.error < 0.01
    assert len(calls) <= 2  # One comparison of the compiled density with PyMC's.
