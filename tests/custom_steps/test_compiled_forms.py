"""SIMD functions, sufficient statistics and packed data preserve the density."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.graph import ancestors
from pytensor.sparse import dot as sparse_dot
from scipy import sparse, special, stats

from custom_steps.target import Target
from custom_steps.target.graphs import CompiledGraph
from custom_steps.target.rewrites.sufficient_statistics import _SquaredNorm, sum_terms

pytestmark = pytest.mark.slow

WIDTH = 64
FUNCTIONS = {
    pt.exp: np.exp,
    pt.log: np.log,
    pt.expm1: np.expm1,
    pt.log1mexp: lambda x: np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    pt.log1p: np.log1p,
    pt.softplus: lambda x: np.logaddexp(0, x),
    pt.sigmoid: special.expit,
    pt.gammaln: lambda x: np.where(abs(x) < 1e-300, -np.log(abs(x)), special.gammaln(x)),
}
EDGE_CASES = [
    0,
    1,
    2,
    0.5,
    8,
    1e-20,
    5e-324,
    1e-310,
    700.5,
    709.5,
    709.9,
    745,
    746,
    1e300,
    np.inf,
    np.nan,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
def test_simd_function_matches_numpy(function):
    vector = pt.vector(shape=(WIDTH,), dtype="float64")
    routine = CompiledGraph(vector, [function(vector)]).routine()

    def assert_matches_numpy(values):
        points = np.resize(values, (-(-len(values) // WIDTH), WIDTH))
        with np.errstate(all="ignore"):
            expected = FUNCTIONS[function](points)
        if function is pt.gammaln:
            expected[points == -np.inf] = np.inf  # As in C.
        absolute = 3e-14 if function is pt.gammaln else 1e-307
        np.testing.assert_allclose(routine.map(points, WIDTH), expected, 5e-14, absolute)

    rng = np.random.default_rng(0)
    magnitudes = np.concatenate(
        [EDGE_CASES, rng.uniform(0, 12, 5000), 10 ** rng.uniform(-300, 300, 5000)]
    )
    assert_matches_numpy(np.concatenate([magnitudes, -magnitudes, rng.uniform(-800, 800, 5000)]))
    given(st.lists(st.floats(-1e300, 1e300), min_size=1))(assert_matches_numpy)()


def test_simd_power_matches_numpy():
    vector = pt.vector(shape=(2 * WIDTH,), dtype="float64")
    routine = CompiledGraph(vector, [vector[:WIDTH] ** vector[WIDTH:]]).routine()
    magnitudes = np.concatenate([EDGE_CASES, [3], np.random.default_rng(0).uniform(0, 9, 15)])
    x, y = np.meshgrid(*[np.concatenate([magnitudes, -magnitudes])] * 2)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(routine.map(np.hstack([x, y]), WIDTH), x**y, 3e-13, 1e-307)


RNG = np.random.default_rng(1)
X, Y = RNG.normal(size=(300, 3)) + np.array([0, 1e4, 0]), RNG.gamma(2, size=300)
WEIGHTS, GROUPS = RNG.uniform(1, 2, 300), RNG.integers(3, size=300)
ONE_HOT = sparse.csr_matrix(np.eye(3)[GROUPS])
LIKELIHOODS = {
    "regression": (True, lambda b, s: pm.Normal("y", X @ b + 2, s, observed=Y)),
    "log-normal": (True, lambda b, s: pm.LogNormal("y", b[GROUPS] + s, s, observed=Y)),
    "known errors": (True, lambda b, s: pm.Normal("y", X @ pt.exp(b), WEIGHTS, observed=Y)),
    "summed": (True, lambda b, s: pm.Normal("y", (X * b).sum(axis=1), s, observed=Y)),
    "table": (True, lambda b, s: pm.Normal("y", b, s, observed=Y.reshape(100, 3))),
    "collinear": (True, lambda b, s: pm.Normal("y", X[:, [0, 0, 2]] @ b, s, observed=Y)),
    "explicit": (True, lambda b, s: pm.Potential("y", 3 - ((X @ b - Y) ** 2).sum() / s)),
    "scaled": (True, lambda b, s: pm.Potential("y", -pt.sqr(X @ b - Y) / s - s - WEIGHTS)),
    "series": (
        True,
        lambda b, s: pm.AR("y", b, sigma=s, ar_order=3, init_dist=pm.Normal.dist(), observed=Y),
    ),
    "varying scale": (False, lambda b, s: pm.Normal("y", X @ b, s * WEIGHTS, observed=Y)),
    "nonlinear": (False, lambda b, s: pm.Normal("y", pt.sin(X @ b), s, observed=Y)),
    "divisor": (False, lambda b, s: pm.Potential("y", -s / (X @ b - Y) ** 2)),
    "sparse": (
        False,
        lambda b, s: pm.Normal("y", sparse_dot(ONE_HOT, b[:, None])[:, 0], s, observed=Y),
    ),
    "weighted": (False, lambda b, s: pm.Potential("y", -WEIGHTS * (X @ b - Y) ** 2)),
    "broadcast": (False, lambda b, s: pm.Potential("y", b[:, None] - (X @ b - Y) ** 2)),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_sufficient_statistics_match_pymc(name):
    is_reducible, likelihood = LIKELIHOODS[name]
    with pm.Model(coords={"k": range(3)}) as model:
        likelihood(pm.Normal("b", dims="k"), pm.HalfNormal("s"))
    target = Target.from_model(model)
    terms = target.substitute_vector(target.terms, target.vector)
    total = sum_terms(terms, {target.vector: (4,)}, target.vector)
    nodes = [variable.owner for variable in ancestors([total]) if variable.owner]
    assert any(isinstance(node.op, _SquaredNorm) for node in nodes) == is_reducible

    peer = model.compile_fn([model.logp(), model.dlogp()], mode="FAST_COMPILE")
    for point in np.random.default_rng(2).normal(size=(3, 4)) * [1, 1e-4, 1, 1]:
        value, expected_gradient = peer({"b": point[:3], "s_log__": point[3]})
        assert target.log_density(point[None])[0] == pytest.approx(float(value), rel=1e-9)
        if is_reducible:
            assert target.evaluate_gradient(point)[1] == pytest.approx(expected_gradient, rel=1e-8)


def test_sufficient_statistics_are_accurate_with_a_large_offset():
    y = 1e9 + Y
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mean"), 1, observed=y)
    expected = stats.norm(1e9 + 2).logpdf(y).sum()
    assert Target.from_model(model).log_density([[1e9 + 2]]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", [pm.Normal, pm.Laplace])
def test_set_data_accepts_any_row_count(family):
    with pm.Model() as model:
        mean = pm.Data("x", X) @ pm.Flat("b", shape=3)
        family("y", mean, 2, observed=pm.Data("observed", Y), shape=mean.shape)
        point, peer = (
            np.array([0.3, 1e-4, -1]),
            getattr(stats, {pm.Normal: "norm"}.get(family, "laplace")),
        )
        for rows in (300, 120, 2):
            pm.set_data({"x": X[-rows:], "observed": Y[:rows]})
            expected = peer(X[-rows:] @ point, 2).logpdf(Y[:rows]).sum()
            assert Target.from_model(model).log_density(point[None])[0] == pytest.approx(
                float(expected)
            )


@pytest.mark.parametrize("family", [pm.Normal, pm.Laplace])
def test_models_with_different_constants_share_machine_code(family):
    targets, point = [], np.array([0.3, 1e-4, -1])
    for rows, sd in ((slice(150), 3), (slice(150, None), 7)):
        with pm.Model() as model:
            family("y", X[rows] @ pm.Normal("b", 0, 9 * sd, shape=3), sd, observed=Y[rows])
        targets.append(
            (Target.from_model(model), model.compile_logp(mode="FAST_COMPILE")({"b": point}))
        )
    assert len({target.density.graph for target, _ in targets}) == 1
    for target, expected in targets:
        assert target.log_density(point[None])[0] == pytest.approx(float(expected))


@pytest.mark.parametrize("make_data", [np.asarray, pytensor.shared])
def test_scan_reads_its_constants_and_data(make_data):
    weights, observed = make_data(Y[:40]), X[:40, 0]

    def step(value, previous, rate):
        return 0.3 * pt.log1p(pt.exp(rate * previous * weights)).mean() + value

    with pm.Model() as model:
        path = pytensor.scan(
            step, pt.as_tensor(observed), pt.zeros(()), pm.Flat("rate"), return_updates=False
        )
        pm.Potential("fit", -3 * path.sum())
    path = [0]
    for value in observed:
        path.append(0.3 * np.logaddexp(0, 0.7 * path[-1] * Y[:40]).mean() + value)
    assert Target.from_model(model).log_density([[0.7]])[0] == pytest.approx(-3 * sum(path))
