"""Summing out, on random graphs of factors, against enumeration."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from hypothesis import given, settings
from hypothesis import strategies as hs
from scipy import sparse
from scipy.special import logsumexp, softmax

import custom_steps as cs
from custom_steps.analysis.addends import split_addends
from custom_steps.analysis.couplings import find_colour_classes
from custom_steps.analysis.elimination import plan_elimination
from custom_steps.target import Target
from custom_steps.toolkit import NumpyFunction, Summation
from tests.custom_steps.support import (
    SEED,
    GridDistribution,
    assert_distribution,
    assert_mean,
    sample_compiled,
    sample_with_step,
)

pytestmark = pytest.mark.slow

SIZE, FACTORS = 6, 5


@pytest.fixture(scope="module")
def graph():
    """Each factor reads up to three elements, and forbids some of their values."""
    with pm.Model() as model:
        scopes = pm.Data("scopes", np.zeros((3, FACTORS), int))
        tables, constraints = (
            pm.Data(name, np.zeros((FACTORS, 3, 3, 3))) for name in ("tables", "bans")
        )
        weight = pm.Normal("weight")
        z = pm.DiscreteUniform("z", 0, pm.Data("last", np.full(SIZE, 2)), shape=SIZE)
        indices = np.arange(FACTORS), z[scopes[0]], z[scopes[1]], z[scopes[2]]
        pm.Potential("factors", weight * tables[indices].sum() + constraints[indices].sum())
    return model


def set_random_factors(model, seed, chain=False):
    """Set new data; return every assignment, and their log densities as a function of `weight`."""
    rng = np.random.default_rng(seed)
    scopes = rng.integers(SIZE, size=(3, FACTORS))
    scopes = np.where(rng.random(scopes.shape) < rng.random(), scopes[0], scopes)
    last = rng.integers(3, size=SIZE)
    if chain:
        scopes, last = np.arange(FACTORS) + np.array([[0], [1], [1]]), np.array([2, 1, 2, 2, 1, 2])
    tables = rng.normal(0, 0.5 if chain else 1, (FACTORS, 3, 3, 3))
    constraints = np.where(rng.random(tables.shape) < 0.15, -np.inf, 0)
    constraints[:, 0, 0, 0] = 0
    pm.set_data({"scopes": scopes, "tables": tables, "bans": constraints, "last": last}, model)
    assignments = np.array(list(itertools.product(*map(range, last + 1))))
    indices = np.arange(FACTORS), *assignments[:, scopes].swapaxes(0, 1)

    def log_joint(weights):
        rest = (
            constraints[indices].sum(axis=1)
            - np.log(len(assignments))
            + st.norm.logpdf(weights)[:, None]
        )
        return np.outer(weights, tables[indices].sum(axis=1)) + rest

    return assignments, log_joint


@settings(max_examples=40, deadline=None)
@given(hs.integers(0, 2**32))
def test_marginal_and_draws_match_enumeration(graph, seed):
    assignments, log_joint = set_random_factors(graph, seed)
    target, weights = Target.from_model(graph), np.array([0.7, -30, 0])
    summation = Summation.from_variables(target, target.variables[1:])
    points = np.pad(weights[:, None], [(0, 0), (0, SIZE)])
    np.testing.assert_allclose(
        summation.bind().log_marginal(points), logsumexp(log_joint(weights), axis=1), rtol=1e-11
    )
    draws = summation.bind().redraw_points(points[[0] * 3000], np.random.default_rng(seed))[:, 1:]
    counts = (draws[:, None] == assignments).all(axis=2).sum(axis=0)
    probabilities = softmax(log_joint(weights)[0])
    assert counts.sum() == len(draws)
    exact = st.binom(len(draws), probabilities.clip(max=1))
    assert min(exact.cdf(counts).min(), exact.sf(counts - 1).min()) > 1e-7


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_a_hidden_chain_and_its_parameter(graph, driver):
    assignments, log_joint = set_random_factors(graph, 0, chain=True)
    grid = np.linspace(-15, 15, 3001)
    idata, log_joint = driver(graph, draws=3000), log_joint(grid)
    weight, z = idata.posterior["weight"].to_numpy(), idata.posterior["z"].to_numpy()
    assert_distribution(weight, GridDistribution(grid, logsumexp(log_joint, axis=1)))
    # Each recorded z must be a draw given the weight of the same step.
    assert_mean(weight * z.sum(axis=2), grid @ softmax(log_joint) @ assignments.sum(axis=1))
    points = np.column_stack([weight[0], z[0]])
    np.testing.assert_allclose(
        idata.sample_stats["lp"][0], Target.from_model(graph).log_density(points)
    )


def test_tables_follow_another_step_and_a_resumed_run(graph):
    assignments, log_joint = set_random_factors(graph, 0, chain=True)
    grid = np.linspace(-15, 15, 3001)
    steps = [cs.MetropolisHastings([graph[name]], model=graph) for name in ("z", "weight")]
    posterior = sample_with_step(graph, step=steps, draws=4000).posterior
    expected = grid @ softmax(log_joint(grid)) @ assignments.sum(axis=1)
    assert_mean(posterior["weight"] * posterior["z"].sum("z_dim_0"), expected)

    options = {"compute_convergence_checks": False, "progressbar": False}
    uninterrupted, part = (sample_compiled(graph, draws=n, chains=1, **options) for n in (100, 37))
    assert "with z summed out" in uninterrupted.sample_stats.attrs["kernels"]
    assert cs.resume(part, 63, model=graph, **options).posterior.equals(uninterrupted.posterior)


def reads_of(scopes, size):
    rows = np.repeat(np.arange(len(scopes)), np.shape(scopes)[1])
    indices = rows, np.ravel(scopes)
    return sparse.csr_array((np.ones(len(rows), bool), indices), (len(scopes), size))


def test_evaluation_count_is_independent_of_element_count():
    rng, lengths = np.random.default_rng(SEED), np.full(500, 3)
    tree = [(child, rng.integers(child)) for child in range(1, 500)]
    ring = [(k, (k + 1) % 500) for k in range(500)]
    for scopes, probes in [(np.arange(500)[:, None], 3), (tree, 9), (ring, 27)]:
        assert plan_elimination(reads_of(scopes, 500), lengths, 100).assignment_count == probes
    assert plan_elimination(reads_of(rng.integers(500, size=(2000, 2)), 500), lengths, 100) is None
    assert len(find_colour_classes(reads_of(tree, 500))) == 2


@given(hs.lists(hs.lists(hs.integers(0, 11), min_size=3, max_size=3), min_size=1, max_size=15))
def test_no_term_reads_two_elements_of_a_colour(scopes):
    classes = find_colour_classes(reads_of(scopes, 12))
    assert sorted(np.concatenate(classes)) == list(range(12))
    assert all(len(set(scope) & set(members)) <= 1 for scope in scopes for members in classes)


def test_sums_are_split_only_if_the_total_is_preserved():
    x = pt.dvector("x")
    total, count = x.sum(), (x > 0).sum()
    separable = [
        2 * total,
        x[0] - total / 3,
        -(total + count),
        x[1] * count,
        pt.where(x[0] > 0, total, -np.inf),
    ]
    unsplit = [total * count, 1 / total, pt.exp(total), pt.where(x[0] > 0, total, 1.0)]
    for graph in separable + unsplit:
        (parts,) = split_addends([graph])
        assert any(part.ndim for part in parts) == (graph in separable)
        function = NumpyFunction([x], [graph, *parts])
        for sign in (1, -1):
            expected, *found = function(sign * np.array([1.5, -2, 4]))
            assert sum(map(np.sum, found)) == pytest.approx(expected)
