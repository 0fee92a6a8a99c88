"""Likelihoods with a few columns for each row, compared with PyMC's density and gradient."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import ancestors

from custom_steps.target import Target
from custom_steps.target.graphs import stabilise_graphs
from custom_steps.target.rewrites.columns import split_columns

pytestmark = pytest.mark.slow

ROW_COUNT = 40
RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(ROW_COUNT, 3)), RNG.integers(5, size=ROW_COUNT)
LABELS, COUNTS = RNG.integers(4, size=ROW_COUNT), RNG.poisson(1.0, ROW_COUNT)
ORDERED = pm.distributions.transforms.ordered


def build_ordinal(data):
    cutpoints = pm.Normal("cuts", [-1, 0, 1], transform=ORDERED)
    eta = data("x", X) @ pm.Normal("b", shape=3)
    pm.OrderedLogistic("y", eta, cutpoints, observed=data("labels", LABELS), compute_p=False)


def build_softmax(data):
    eta = data("x", X) @ pm.Normal("b", shape=(3, 3)) + pm.Normal("u", shape=(5, 3))[GROUP]
    logits = pt.concatenate([np.zeros((ROW_COUNT, 1)), eta], axis=1)
    pm.Categorical("y", logit_p=logits, observed=data("labels", LABELS))


def build_mixture(data):
    means, sds = pm.Normal("means", shape=3), pm.HalfNormal("sds", shape=3)
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), means, sds, observed=data("x", X[:, 0]))


def build_zero_inflated(data):
    rate = pt.exp(data("x", X) @ pm.Normal("b", shape=3))
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 2, 2), rate, observed=data("counts", COUNTS))


def build_explicit_reductions(data):
    matrix = pt.exp(data("x", X) * pm.Normal("b", shape=3))
    selected = matrix[GROUP, LABELS % 3 - 3] - matrix[:, ::-1][:, 1:].prod(axis=1)
    pm.Potential("y", selected.sum() - matrix.sum() + pt.logsumexp(matrix, axis=1).sum())


def use_constant(_, values):
    return values


@pytest.mark.parametrize(
    ("build", "data"),
    [
        (build_ordinal, pm.Data),
        (build_softmax, use_constant),
        (build_mixture, pm.Data),
        (build_zero_inflated, use_constant),
        (build_explicit_reductions, pm.Data),
    ],
)
def test_density_and_gradient_match_pymc(build, data):
    with pm.Model() as model:
        build(data)
    target = Target.from_model(model)
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        density, expected_gradient = model.compile_logp(), model.compile_dlogp()
    for point in target.origin + np.random.default_rng(1).normal(0, 0.5, (3, target.size)):
        values = {v.value_name: point[v.columns].reshape(v.value_shape) for v in target.variables}
        log_density, gradient = target.evaluate_gradient(point)
        assert log_density == pytest.approx(density(values), rel=1e-11)
        np.testing.assert_allclose(gradient, expected_gradient(values), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("build", [build_ordinal, build_mixture, build_zero_inflated])
def test_no_tall_matrix_remains_after_splitting(build):
    with pm.Model() as model:
        build(use_constant)
    (split,) = stabilise_graphs(split_columns(stabilise_graphs([model.logp()])))
    shapes = [
        getattr(variable.type, "shape", ()) for variable in ancestors([split]) if variable.owner
    ]
    assert not [shape for shape in shapes if shape[:1] == (ROW_COUNT,) and shape[1:] > (1,)]
