from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as hs

from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.analysis.terms import Terms
from custom_steps.analysis.tracing import Tracer
from custom_steps.target import Target, Variable
from custom_steps.target.graphs import NumpyFunction

pytestmark = pytest.mark.slow

N = 6
INDICES = np.array([3, 0, 0, 5, 1, 3])
ONE_HOT = np.eye(N)[INDICES]
PYTHON_OP = pytensor.wrap_py([pt.dvector], [pt.dvector])(lambda x: x[::-1].cumsum())
scan = partial(pytensor.scan, return_updates=False)

# Each maps two vectors of length N, and one of indices that vary, to another.
OPERATIONS = [
    lambda a, b, k: a * pt.sin(b),
    lambda a, b, k: a[INDICES] + b,
    lambda a, b, k: a[::-1],
    lambda a, b, k: a - a.mean(),
    lambda a, b, k: a.cumsum(),
    lambda a, b, k: a.reshape((2, 3)).T.ravel(),
    lambda a, b, k: a.reshape((2, 3)).cumsum(axis=1).ravel(),
    lambda a, b, k: pt.concatenate([a[:2], b[2:]]),
    lambda a, b, k: pt.stack([a[0], b[1], a[2], 1.0, b[0], b[5]]),
    lambda a, b, k: pt.repeat(a.reshape((3, 2)).sum(axis=1), 2),
    lambda a, b, k: pt.logsumexp(pt.stack([a, b], axis=1), axis=1),
    lambda a, b, k: pt.special.softmax(a.reshape((3, 2)), axis=0).ravel(),
    lambda a, b, k: ONE_HOT @ a,
    lambda a, b, k: a @ (ONE_HOT + np.eye(N)),
    lambda a, b, k: (a.reshape((3, 2)) @ b[:4].reshape((2, 2))).ravel(),
    lambda a, b, k: pt.einsum("ij,ij->i", pt.stack([a, b], axis=1), np.ones((N, 2))),
    lambda a, b, k: a[1:4].set(b[:3]),
    lambda a, b, k: a[[4, 0]].inc(b[:2]),
    lambda a, b, k: a[INDICES].inc(b),
    lambda a, b, k: pt.diagonal(pt.outer(a, b)),
    lambda a, b, k: pt.broadcast_to(a[:2], (3, 2)).ravel(),
    lambda a, b, k: a[k],
    lambda a, b, k: a + b[k[0]],
    lambda a, b, k: pt.stack([a, b, a * b])[k, np.arange(N)],
    lambda a, b, k: pt.stack([a, b, a * b], axis=1)[:, k[:2]].sum(axis=1),
    lambda a, b, k: a * b[: k[0] + 1].shape[0],
    lambda a, b, k: a + b[b > 0].sum(),
    lambda a, b, k: a * (b > 0).nonzero()[0].shape[0],
    lambda a, b, k: pt.sort(a),
    lambda a, b, k: scan(
        lambda x, y, c: x * y.sum() + c, [a, pt.stack([b, a[::-1]]).T], None, k[0]
    ),
    lambda a, b, k: scan(lambda x, previous: x + previous, a, b[0]),
    lambda a, b, k: pt.linalg.solve(
        np.eye(2) + a[:4].reshape((2, 2)) / 99, b.reshape((3, 2)), b_ndim=1
    ).ravel(),
    lambda a, b, k: pt.specify_shape(PYTHON_OP(a), N),
    lambda a, b, k: a * b[0].sum(axis=-1),
]


def count_missed_dependencies(steps, seed):
    """Count the elements that a coordinate changes without being a declared dependency."""
    vector, rng = pt.vector(shape=(3 * N,)), np.random.default_rng(seed)
    variables = [
        Variable(pm.Normal.dist(), None, None, (N,), (N,), slice(k, k + N)) for k in (0, N, 2 * N)
    ]
    graphs, indices = [vector[:N], vector[N : 2 * N]], vector[2 * N :].astype(int)
    for operation, other in steps:
        graphs.append(OPERATIONS[operation](graphs[-1], graphs[other % len(graphs)], indices))
    dependencies = Tracer(vector, variables).trace(graphs[-1]).dependencies
    declared = np.zeros((N, 3 * N + 1), bool)
    for variable, columns in dependencies.items():
        if columns is None:
            declared[:, variable.columns] = True
        else:
            declared[np.arange(N)[:, None], columns] = True
    function, missed_count = NumpyFunction([vector], graphs[-1:]), 0
    point = np.append(rng.normal(size=2 * N), rng.integers(3, size=N))
    before = function(point)[0].copy()
    for column in range(3 * N):
        perturbed = point.copy()
        perturbed[column] = -point[column] if column < 2 * N else (point[column] + 1) % 3
        missed_count += np.sum((function(perturbed)[0] != before) & ~declared[:, column])
    return missed_count


@pytest.mark.parametrize("operation", range(len(OPERATIONS)))
def test_no_op_hides_a_dependency(operation):
    assert count_missed_dependencies([(operation, 0)], 0) == 0


@settings(max_examples=60)
@given(
    hs.lists(
        hs.tuples(hs.integers(0, len(OPERATIONS) - 1), hs.integers(0, 9)), min_size=2, max_size=4
    ),
    hs.integers(0, 2**32),
)
def test_composed_ops_hide_no_dependency(steps, seed):
    assert count_missed_dependencies(steps, seed) == 0


def test_dependency_check_detects_an_injected_fault(monkeypatch):
    monkeypatch.setattr(
        "custom_steps.analysis.tracing.merge_axes", lambda dependencies, axes: dependencies
    )
    assert count_missed_dependencies([(4, 0)], 0) > 0


@pytest.fixture(scope="module")
def mixed_model():
    with pm.Model() as model:
        group = pm.Data("group", np.arange(20) % 10)
        u = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=10)
        scale = pm.Normal("scale", 3, 1, shape=10)
        label = pm.Categorical("label", np.ones(3) / 3, shape=10)
        transitions = pm.Dirichlet("transitions", np.ones((3, 3)))
        pm.Potential("chain", pm.logp(pm.Categorical.dist(transitions[label[:-1]]), label[1:]))
        pm.Binomial("a", 5, logit_p=u[group], observed=np.arange(20) % 6)
        pm.Poisson("b", pt.exp(u + label), observed=np.arange(10))
        pm.ZeroInflatedPoisson("c", 0.5, pt.exp(u), observed=np.arange(10))
        pm.Normal("d", u, scale, observed=np.zeros(10))
    return model


def evaluate_terms(target, points):
    terms = Terms.from_target(target)
    sums, out = terms.bind_sums(np.arange(terms.count)), np.empty((len(points), terms.count))
    evaluate_term_sums(sums.handle, np.array(points), out)
    return out


@given(hs.integers(0, 2**32))
def test_terms_sum_to_the_density_and_respect_their_dependencies(mixed_model, seed):
    target, rng = Target.from_model(mixed_model), np.random.default_rng(seed)
    point, other = (
        np.where(
            target.discrete,
            rng.integers(3, size=target.size),
            target.origin + rng.normal(0, 1.5, target.size),
        )
        for _ in range(2)
    )
    points = np.vstack([np.where(np.eye(target.size), other, point), point])
    values = evaluate_terms(target, points)
    np.testing.assert_allclose(values.sum(axis=1), target.log_density(points), rtol=1e-12)
    columns = Terms.from_target(target).get_dependencies(target.variables).toarray()
    assert not ((values[:-1] != values[-1]) & ~columns.T).any()


def test_dependencies_are_minimal_and_follow_set_data(mixed_model):
    target = Target.from_model(mixed_model)
    terms = Terms.from_target(target)
    assert [v.name for v in target.variables if terms.is_local(v)] == ["u", "scale", "label"]
    u, label = target.variables[1], target.variables[3]
    by_source = {block.source.name: block.dependencies for block in terms.blocks}
    assert (by_source["chain"][label] - label.columns.start).tolist() == [
        [t, t + 1] for t in range(9)
    ]
    assert (by_source["a"][u][:, 0] - u.columns.start).tolist() == [*range(10)] * 2
    assert Terms.from_target(target) is terms
    pm.set_data({"group": np.arange(20) // 2}, mixed_model)
    by_source = {
        block.source.name: block.dependencies
        for block in Terms.from_target(Target.from_model(mixed_model)).blocks
    }
    assert (by_source["a"][u][:, 0] - u.columns.start).tolist() == [row // 2 for row in range(20)]
