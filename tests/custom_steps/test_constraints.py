"""Discrete variables under exact constraints, against closed forms and enumeration."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from hypothesis import given, settings
from hypothesis import strategies as hs
from hypothesis.extra.numpy import arrays
from scipy import sparse
from scipy.special import logsumexp, softmax

import custom_steps as cs
from custom_steps.analysis.constraints import find_constraints
from custom_steps.analysis.lattice import find_lattice
from custom_steps.target import Target
from tests.custom_steps.support import (
    SEED,
    Z_LIMIT,
    GridDistribution,
    assert_distribution,
    assert_mean,
    sample_compiled,
    sample_with_step,
)
from validation import check_sampler, log_evidence

pytestmark = pytest.mark.slow

DRIVERS = pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
MEANS = np.array([-1.5, 0, 1.5])
RESPONSE = np.array([-1.9, -1.2, 0.3, -0.2, 1.1, 2.4, 1.6, -0.7, 0.8, 1.4])


def assert_evidence(idata, model, expected):
    result = log_evidence(idata, model=model, random_seed=SEED, progressbar=False)
    assert result.reliable
    assert result.mcse < 0.02
    assert abs(result.estimate - expected) < Z_LIMIT * result.mcse + 1e-6


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(int, (2, 4), elements=hs.integers(-3, 3)))
def test_lattice_generates_every_integer_solution(matrix):
    basis = find_lattice(sparse.csr_array(matrix), np.arange(4)).basis.toarray()
    assert len(basis) == 4 - np.linalg.matrix_rank(matrix)
    assert not (matrix @ basis.T).any()
    grid = np.array(list(itertools.product(range(-3, 4), repeat=4)))
    solutions = grid[~(grid @ matrix.T).any(axis=1)]
    coordinates = np.rint(solutions @ np.linalg.pinv(basis))
    np.testing.assert_array_equal(coordinates @ basis, solutions)


@pytest.mark.parametrize(
    "build_constraint",
    [
        lambda a, b: pm.Potential("c", pt.where(pt.eq(a.sum(), 2 * b), 0, -np.inf)),
        lambda a, b: pm.Potential("c", pt.where((a[0] >= a[1]) | (b > a[0]), -1e10, 0)),
        lambda a, b: pm.Potential("c", pt.log(pt.all(a < b))),
        lambda a, b: pm.DiracDelta("c", a + b, observed=[3, 4]),
        lambda a, b: pm.Binomial("c", a - a[::-1] + b, 0.5, observed=[1, 2]),
        lambda a, b: pm.Multinomial("c", a + b, [0.5, 0.5], observed=[[1, 2], [2, 3]]),
        lambda a, b: pm.Bernoulli("c", pt.where(a[1] > b, 1.0, 0.0), observed=1),
    ],
)
def test_constraints_are_violated_exactly_where_the_density_is_zero(build_constraint):
    with pm.Model() as model:
        build_constraint(pm.DiscreteUniform("a", 0, 4, shape=2), pm.DiscreteUniform("b", 0, 4))
    target, points = Target.from_model(model), np.indices((5, 5, 5)).reshape(3, -1).T
    constraints = find_constraints(target)
    is_violated = [constraints.find_violations(point).any() for point in points]
    log_densities = sum(t.reshape(125, -1).sum(1) for t in target.evaluate(target.terms, points))
    assert 0 < np.mean(is_violated) < 1
    np.testing.assert_array_equal(is_violated, ~(log_densities > -1e9))


@pytest.fixture(scope="module")
def latent_totals():
    """Each part is Poisson, and each `y` observes half of a first part."""
    with pm.Model() as model:
        parts = pm.Multinomial("parts", pm.Poisson("total", 14, shape=4), [0.5, 0.3, 0.2])
        pm.Binomial("y", parts[:, 0], 0.5, observed=[2, 30, 0, 5])
    return model


@DRIVERS
def test_latent_total_moves_with_its_parts(latent_totals, driver):
    assert cs.plan_sampler(latent_totals).routes == ["lattice-walk"]
    idata = driver(latent_totals)
    assert_distribution(idata.posterior["total"][..., 1] - 30, st.poisson(10.5))
    assert_distribution(idata.posterior["parts"][..., 3, 2], st.poisson(2.8))
    assert_evidence(idata, latent_totals, st.poisson(3.5).logpmf([2, 30, 0, 5]).sum())


@pytest.mark.parametrize("proposal", [None, cs.RandomWalk()])
def test_bounded_total_moves_although_it_can_be_enumerated(proposal):
    with pm.Model() as model:
        total = pm.Binomial("total", 9, pm.Beta("p", 1, 1))
        pm.DirichletMultinomial("parts", total, [1.0, 2.0])
    assert_distribution(sample_compiled(model, proposal).posterior["total"], st.randint(0, 10))


def test_overdispersed_total_scales_its_parts():
    with pm.Model() as model:
        total = pm.NegativeBinomial("total", n=3, p=1e-4)
        pm.Multinomial("parts", total, [0.5, 0.3, 0.2])
        pm.Binomial("survivors", pm.Binomial("adults", total, 0.999), 0.4)
    assert_distribution(sample_compiled(model, draws=None).posterior["total"], st.nbinom(3, 1e-4))


def test_long_ordered_sequence_of_counts_moves_together():
    with pm.Model() as model:
        count = pm.Poisson("count0", 500, shape=5)
        for stage in range(1, 4):
            count = pm.Binomial(f"count{stage}", count, 0.9999)
    assert_distribution(
        sample_compiled(model).posterior["count3"][..., 2], st.poisson(500 * 0.9999**3)
    )


def test_table_with_fixed_margins():
    """Its tables are the permutation matrices, which single basis vectors do not connect."""
    weights = np.array([[5, 1, 1], [1, 3, 2], [2, 1, 4.0]])
    with pm.Model() as model:
        table = pm.Poisson("table", weights)
        pm.DiracDelta("rows", table.sum(axis=1), observed=np.ones(3, int))
        pm.DiracDelta("columns", table.sum(axis=0), observed=np.ones(3, int))
    tables = np.eye(3)[list(itertools.permutations(range(3)))]
    log_joint = st.poisson.logpmf(tables, weights).sum(axis=(1, 2))
    idata = sample_compiled(model, draws=None)
    for table, probability in zip(tables, softmax(log_joint), strict=True):
        assert_mean((idata.posterior["table"].to_numpy() == table).all((-2, -1)), probability)
    assert_evidence(idata, model, logsumexp(log_joint))


def test_total_that_the_data_determine():
    with pm.Model() as model:
        total = pm.Poisson("total", pm.Gamma("rate", 4, 0.2))
        pm.Multinomial("y", total, [0.6, 0.4], observed=[20, 17])
    idata = sample_compiled(model)
    assert_distribution(idata.posterior["rate"], st.gamma(4 + 37, scale=1 / 1.2))
    expected = st.nbinom.logpmf(37, 4, 0.2 / 1.2) + st.binom.logpmf(20, 37, 0.6)
    assert_evidence(idata, model, expected)


def test_weighted_sum():
    """Its solutions are (2, 3) and (5, 1)."""
    with pm.Model() as model:
        pm.DiracDelta("sum", pm.Poisson("k", [3, 2]) @ [2, 3], observed=13)
    log_joint = st.poisson.logpmf([[2, 3], [5, 1]], [3, 2]).sum(axis=1)
    assert_mean(sample_compiled(model).posterior["k"][..., 0] == 2, softmax(log_joint)[0])


def test_indicators_with_an_observed_sum():
    probabilities = np.linspace(0.1, 0.6, 30)
    with pm.Model() as model:
        pm.DiracDelta("sum", pm.Bernoulli("z", probabilities).sum(), observed=5)
    idata, evidence = sample_compiled(model), st.poisson_binom(probabilities).pmf(5)
    expected = 0.6 * st.poisson_binom(probabilities[:-1]).pmf(4) / evidence
    assert_mean(idata.posterior["z"][..., -1], expected)
    assert_evidence(idata, model, np.log(evidence))


def test_nonlinear_total():
    with pm.Model() as model:
        total = pm.Bernoulli("present", 0.7) * pm.Poisson("abundance", 2)
        pm.Multinomial("parts", total, [0.6, 0.4])
    posterior = sample_compiled(model, draws=None).posterior
    assert_mean(posterior["present"], 0.7)
    assert_mean(posterior["parts"][..., 0], 0.7 * 2 * 0.6)


@pytest.fixture(scope="module")
def one_hot_labels():
    with pm.Model() as model:
        labels = pm.Multinomial("label", 1, [0.2, 0.3, 0.5], shape=(len(RESPONSE), 3))
        pm.Normal("y", labels @ MEANS, pm.HalfNormal("sd"), observed=RESPONSE)
    return model


@DRIVERS
def test_one_hot_labels_are_summed_out(one_hot_labels, driver):
    assert cs.plan_sampler(one_hot_labels).routes == ["summed-out"]
    grid, spacing = np.linspace(0.01, 5, 2000, retstep=True)
    joint = st.norm.logpdf(RESPONSE[:, None], MEANS, grid[:, None, None]) + np.log([0.2, 0.3, 0.5])
    log_marginal = logsumexp(joint, axis=2).sum(axis=1) + st.halfnorm.logpdf(grid)
    idata = driver(one_hot_labels)
    assert_distribution(idata.posterior["sd"], GridDistribution(grid, log_marginal))
    expected = softmax(log_marginal) @ softmax(joint, axis=2)[:, 7, 0]
    assert_mean(idata.posterior["label"][..., 7, 0], expected)
    assert_evidence(idata, one_hot_labels, logsumexp(log_marginal) + np.log(spacing))


def test_rows_with_many_categories_or_several_trials_follow_new_data():
    means = np.linspace(-2, 2, 20)
    with pm.Model() as model:
        labels = pm.Multinomial("label", 1, np.full(20, 0.05), shape=(10, 20))
        pm.Normal("y", (labels * means).sum(axis=1), observed=RESPONSE)
        counts = pm.Multinomial("counts", pm.Data("n", np.array([1, 2, 0])), [0.2, 0.3, 0.5])
        pm.Normal("z", counts[:, 0], observed=np.ones(3))
    for totals in ([1, 2, 0], [4, 1, 3]):
        model.set_data("n", np.array(totals))
        idata, values = sample_compiled(model, draws=1000), np.arange(5)[:, None]
        assert cs.plan_sampler(model).routes == ["gibbs"]
        joint = st.binom.pmf(values, totals, 0.2) * st.norm.pdf(values - 1)
        assert_mean(idata.posterior["counts"][..., 0, 0], np.average(range(5), weights=joint[:, 0]))
        likelihoods = [*st.norm.pdf(RESPONSE[:, None], means).mean(axis=1), *joint.sum(axis=0)]
        assert_evidence(idata, model, np.log(likelihoods).sum())


def test_lattice_walk_passes_check_sampler(latent_totals):
    check_sampler(
        lambda model: cs.MetropolisHastings(),
        latent_totals,
        replicates=400,
        random_seed=SEED,
        progressbar=False,
    ).raise_if_failed()


def test_cyclic_states_mix_beside_many_continuous_variables():
    """Each state determines the next, so that only a joint update can change any of them."""
    with pm.Model() as model:
        pm.Normal("unrelated", shape=41)
        state = pm.Categorical("state0", np.full(5, 0.2), shape=3)
        for period in (1, 2):
            transition = pt.as_tensor(np.roll(np.eye(5), 1, axis=1))
            state = pm.Categorical(f"state{period}", transition[state], shape=3)
        pm.Bernoulli("y", 0.2 * state, observed=[1, 1, 0])
    posterior = sample_compiled(model, draws=2000).posterior
    assert_mean(posterior["state0"][..., 0] == 2, 0.4)
    assert_mean(posterior["state2"][..., 2] == 0, 1 / 3)
