"""Every rewrite preserves PyMC's density, and one that does not is detected and disabled."""

import os

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from numba.core.event import install_recorder
from pytensor.compile import Mode

from custom_steps.analysis.addends import split_addends
from custom_steps.analysis.local_checks import localise_checks
from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.analysis.terms import Terms
from custom_steps.analysis.tracing import Tracer
from custom_steps.target import Target
from custom_steps.target.coordinates import Coordinates
from custom_steps.target.graphs import NumpyFunction
from custom_steps.target.rewrites import sufficient_statistics
from custom_steps.target.rewrites.cancellation import guard_terms
from custom_steps.target.rewrites.columns import split_columns
from custom_steps.target.rewrites.options import ALL_REWRITES, FALLBACKS
from custom_steps.target.rewrites.sufficient_statistics import sum_terms
from tests.custom_steps.rewrite_patterns import PATTERNS, add_matrix_function, build_model
from tests.custom_steps.support import SEED

pytestmark = pytest.mark.slow

# The number of models for each pattern that are compiled. Ten times as many are interpreted.
MODEL_COUNT = int(os.environ.get("HASTINGS_REWRITE_MODELS", "1"))
RNG = np.random.default_rng(0)
Y = RNG.normal(size=200)


def draw_points(seed, count):
    """Return values of beta, log(scale) and level."""
    rng = np.random.default_rng(seed)
    return np.column_stack([rng.normal(size=(count, 4)), rng.integers(4, size=count)])


def compile_peer(model, outputs):
    """Return PyMC's own function of the flat vector, interpreted without optimisations."""
    with pytensor.config.change_flags(cxx=""):
        function = model.compile_fn(
            outputs, inputs=model.value_vars, mode=Mode("py", "o1"), on_unused_input="ignore"
        )

    @np.errstate(all="ignore")
    def evaluate(point):
        return function({"beta": point[:3], "scale_log__": point[3], "level": int(point[4])})

    return evaluate


@pytest.mark.parametrize("pattern", PATTERNS)
def test_graph_rewrites_preserve_the_density(pattern):
    for seed in range(1000 * SEED, 1000 * SEED + 5 * MODEL_COUNT):
        model = build_model(pattern, seed)
        origin = {"beta": np.zeros(3), "scale_log__": np.zeros(()), "level": np.array(1)}
        coordinates, vector = Coordinates(model, origin), pt.vector(shape=(5,))
        terms = guard_terms(model.logp(sum=False), model.continuous_value_vars)
        terms = coordinates.substitute_vector(terms, vector)
        addends = split_addends(localise_checks(terms, Tracer(vector, coordinates.variables)))
        totals = [
            *split_columns([sum_terms(terms, {vector: (5,)}, vector)]),
            sum(addend.sum() for parts in addends for addend in parts),
        ]
        evaluate, peer = NumpyFunction([vector], totals), compile_peer(model, model.logp())
        for point in draw_points(seed, 5):
            np.testing.assert_allclose(evaluate(point), peer(point), 1e-6, 1e-6, err_msg=str(seed))


# Compiling LAPACK's wrappers takes as long as all other patterns together.
@pytest.mark.parametrize("pattern", PATTERNS + [add_matrix_function] * (MODEL_COUNT > 1))
@pytest.mark.parametrize("index", range(MODEL_COUNT))
def test_compiled_density_gradient_terms_and_deterministics_equal_pymcs(pattern, index):
    model = build_model(pattern, seed := 1000 * SEED + index)
    target, points = Target.from_model(model), draw_points(seed, 6)
    assert target.rewrites == ALL_REWRITES, "a fallback would hide the fault"
    peer = compile_peer(model, [model.logp(), *model.replace_rvs_by_values(model.deterministics)])
    log_densities, predictors, row_sums = zip(*map(peer, points), strict=True)
    np.testing.assert_allclose(target.log_density(points), log_densities, 1e-6, 1e-6)
    deterministics = target.constrain(points)
    np.testing.assert_allclose(deterministics["predictor"], predictors, 1e-6, 1e-9)
    np.testing.assert_allclose(deterministics["row_sums"], row_sums, 1e-6)
    np.testing.assert_allclose(sum_all_terms(target, points), log_densities, 1e-6, 1e-6)
    peer_gradient = compile_peer(model, model.dlogp(model.free_RVs[:2]))
    for point in points[np.isfinite(log_densities)]:
        expected = peer_gradient(point)
        tolerance = 1e-6 * (1 + np.abs(np.nan_to_num(expected)).max())
        defined = np.flatnonzero(np.isfinite(expected))
        gradient = target.evaluate_gradient(point)[1]
        np.testing.assert_allclose(gradient[defined], expected[defined], atol=tolerance)


def sum_all_terms(target, points):
    terms, totals = Terms.from_target(target), np.empty((len(points), 1))
    sums = terms.bind_sums(np.zeros(terms.count, int))
    evaluate_term_sums(sums.handle, points, totals)
    return totals[:, 0]


@pytest.mark.parametrize(("sigma", "mean"), [(10**10, 3e10), (1e28, 2e30)])
def test_large_scales_do_not_overflow_or_absorb_the_design(sigma, mean):
    observed = mean + sigma * Y
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu", initval=mean), sigma, observed=observed)
    target = Target.from_model(model)
    assert target.rewrites == ALL_REWRITES
    expected = st.norm(mean + sigma, sigma).logpdf(observed).sum()
    assert target.log_density([[mean + sigma]])[0] == pytest.approx(expected)


def test_the_guard_does_not_flatten_boolean_or_unsigned_sums():
    """PyTensor's own rewrites do flatten them, so the random models cannot include these."""
    x = pt.dscalar()
    addends = (x > 0) + (x > 1), x.astype("uint8") - np.uint8(9)
    terms = guard_terms([pt.gammaln(x + 1) - pt.gammaln(x) - addend for addend in addends], [x])
    values = NumpyFunction([x], terms, optimise=False)(2.0)
    np.testing.assert_allclose(values, np.log(2) - np.array([1, 249]))


def test_checks_that_cannot_fail_keep_a_zero_inflated_likelihood_local():
    with pm.Model() as model:
        mu = pt.exp(pm.Normal("u", shape=20)) * np.arange(1, 21)
        alpha = pm.HalfNormal("alpha")
        pm.ZeroInflatedNegativeBinomial("y", 0.5, mu=mu, alpha=alpha, observed=np.arange(20))
    target = Target.from_model(model)
    assert Terms.from_target(target).is_local(target.variables[0])


def build_normal_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), 2, observed=pm.Data("observed", Y))
    return model


def assert_normal_density(target):
    points = np.array([[0.7]])
    expected = st.norm(0.7, 2).logpdf(Y).sum()
    assert target.log_density(points)[0] == pytest.approx(expected)
    assert sum_all_terms(target, points)[0] == pytest.approx(expected)
    assert target.evaluate_gradient(points[0])[1] == pytest.approx((Y - 0.7).sum() / 4)


def test_a_faulty_fast_path_is_disabled(monkeypatch, caplog):
    monkeypatch.setattr(sufficient_statistics, "_sum_as_float", lambda x: 1.001 * x.sum())
    target = Target.from_model(build_normal_model())
    assert target.rewrites == FALLBACKS[0]
    assert "differs from PyMC's" in caplog.text
    assert_normal_density(target)


def test_a_faulty_cancellation_guard_is_disabled(monkeypatch):
    monkeypatch.setattr(
        "custom_steps.target.target.guard_terms", lambda terms, _: [2 * term for term in terms]
    )
    target = Target.from_model(build_normal_model())
    assert target.rewrites == FALLBACKS[1]
    assert_normal_density(target)


def test_a_faulty_split_into_terms_is_disabled(monkeypatch):
    monkeypatch.setattr(
        "custom_steps.analysis.terms.split_addends", lambda terms: [[x, x] for x in terms]
    )
    assert_normal_density(Target.from_model(build_normal_model()))


def test_a_fault_that_only_new_data_reveal_is_detected(monkeypatch):
    monkeypatch.setattr("custom_steps.target.rewrites.affine._COLUMN_SCALE", 1e-3)
    with pm.Model() as model:
        observed = pm.Data("observed", Y)
        pm.Normal("y", pm.Normal("mu", observed.mean()), 2, observed=observed)
    assert Target.from_model(model).rewrites == ALL_REWRITES
    pm.set_data({"observed": Y + 1e8}, model)
    assert Target.from_model(model).rewrites == FALLBACKS[0]


def build_saturated_logit():
    pm.Bernoulli("y", logit_p=pm.Flat("slope", initval=1) * 9 * Y, observed=Y > 1)


def build_large_concentration():
    k = pm.LogNormal("k", 33, 1)
    pm.BetaBinomial("y", n=20, alpha=0.15 * k, beta=0.85 * k, observed=[2, 3, 4, 3])


def build_stochastic_op():
    add_noise = pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.array(x + RNG.normal()))
    pm.Potential("y", add_noise(pm.Normal("x")))


@pytest.mark.parametrize(
    "build", [build_saturated_logit, build_large_concentration, build_stochastic_op]
)
def test_noise_in_pymcs_density_causes_no_recompilation(build, monkeypatch):
    monkeypatch.setattr("custom_steps.target.target.FALLBACKS", None)
    with pm.Model() as model:
        build()
    assert Target.from_model(model).rewrites == ALL_REWRITES


def test_the_reference_check_compiles_nothing():
    with pm.Model() as model:
        rate = pm.Normal("rate")
        path = pytensor.scan(
            lambda x, a: pt.tanh(a * x), None, np.float64(1), rate, 9, return_updates=False
        )
        pm.MvNormal("y", path, np.eye(9), observed=Y[:9])
    target = Target.from_model(model)
    with install_recorder("numba:compiler_lock") as recorder:
        target._verify_or_fall_back()
    assert target.reference_values
    assert not recorder.buffer
