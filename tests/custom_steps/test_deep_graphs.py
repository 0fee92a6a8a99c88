"""Graphs from unrolled loops, which are thousands of nodes deep and have 2^depth paths."""

import sys

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from pytensor.graph import ancestors
from scipy.special import logsumexp

from custom_steps.analysis.addends import split_addends
from custom_steps.analysis.local_checks import localise_checks
from custom_steps.analysis.tracing import Tracer
from custom_steps.target import Target, Variable, inspection
from custom_steps.target.graphs import find_dependents
from custom_steps.target.rewrites.affine import find_affine_inputs
from custom_steps.target.rewrites.cancellation import guard_terms, is_mixture
from custom_steps.target.rewrites.columns import split_columns
from custom_steps.target.rewrites.sufficient_statistics import sum_terms
from tests.custom_steps.support import GridDistribution, assert_distribution, sample_compiled

pytestmark = pytest.mark.slow

DEPTH = 1000
STEPS = {
    "linear": (lambda x: x[0], lambda a, b: 2 * b - a),
    "sums": (lambda x: (x**2).sum(), lambda a, b: b / 2 + a),
    "log gamma": (lambda x: pt.exp(x[0]), lambda a, b: pt.gammaln(a + b) - a),
    "exponentials": (pt.exp, lambda a, b: a * b + b),
    "matrix": (lambda x: pt.exp(np.ones((30, 1)) * x), lambda a, b: pt.logaddexp(a, b)),
}


@pytest.fixture
def low_recursion_limit():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(400)
    yield
    sys.setrecursionlimit(limit)


@pytest.mark.parametrize("name", STEPS)
def test_every_walk_is_iterative_and_linear(name, low_recursion_limit):
    start, step = STEPS[name]
    vector = pt.vector(shape=(2,))
    previous = current = start(vector)
    for _ in range(DEPTH):
        previous, current = current, step(previous, current)
    term = current.sum(axis=-1) if current.ndim else current
    tracer = Tracer(vector, [Variable(pm.Normal.dist(), None, None, (2,), (2,), slice(0, 2))])
    results = [
        guard_terms([term], [vector]),
        [sum_terms([term], {vector: (2,)}, vector)],
        split_columns([term]),
        split_addends(localise_checks([term], tracer))[0],
        find_affine_inputs(term, find_dependents([term], [vector]), vector),
    ]
    size = len(list(ancestors([term])))
    assert all(0 < len(list(ancestors(graphs))) < 30 * size for graphs in results)
    assert tracer.trace(term).dependencies
    assert is_mixture(term) == (name == "matrix")
    assert not inspection.has_atoms(term)


def test_an_unrolled_recursion_has_pymcs_density_and_survives_pickling(low_recursion_limit):
    with pm.Model() as model:
        innovation = pm.Normal("innovation", 0, 0.01, shape=45)
        states = [innovation[0], innovation[1]]
        for index in range(2, 45):
            states.append(2 * states[-1] - states[-2] + innovation[index])
        pm.Poisson("y", pt.exp(pt.stack(states)), observed=np.ones(45, int))
    target = cloudpickle.loads(cloudpickle.dumps(Target.from_model(model)))
    point = np.random.default_rng(0).normal(0, 0.01, 45)
    path = np.cumsum(np.cumsum(point - np.eye(45)[1] * 2 * point[0]))
    expected = st.norm(0, 0.01).logpdf(point).sum() + st.poisson(np.exp(path)).logpmf(1).sum()
    assert target.log_density(point[None])[0] == pytest.approx(expected)


def test_an_unrolled_forward_algorithm_is_sampled():
    observed = np.random.default_rng(0).normal(np.repeat([0, 3, 0], 10))
    log_transitions = np.log([[0.9, 0.1], [0.1, 0.9]])

    def compute_log_likelihood(mean, logsumexp):
        emissions = -((observed[:, None] - mean * np.arange(2)) ** 2) / 2
        alpha = emissions[0]
        for index in range(1, len(observed)):
            alpha = logsumexp(alpha[:, None] + log_transitions, axis=0) + emissions[index]
        return logsumexp(alpha)

    with pm.Model() as model:
        pm.Potential("y", compute_log_likelihood(pm.Normal("mean", 3, 1), pt.logsumexp))
    grid = np.linspace(1, 5, 400)
    log_density = [compute_log_likelihood(mean, logsumexp) for mean in grid] - (grid - 3) ** 2 / 2
    assert_distribution(
        sample_compiled(model, draws=2000).posterior["mean"], GridDistribution(grid, log_density)
    )
