"""The default kernels for discrete variables, against enumeration and `check_sampler`."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from scipy.special import betaln, comb, logsumexp, softmax

import custom_steps as cs
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    assert_mean,
    get_routes,
    sample_compiled,
)

pytestmark = pytest.mark.slow

COUNTS = np.array([[0, 1], [3, 2], [0, 0], [5, 7], [1, 2]])
DESIGN = np.array([[1, 0.9, 0], [-1, -1.2, 1], [2, 1.8, 1], [0, 0.3, -2], [-1, -0.7, 0], [1, 1, 2]])
RESPONSE = np.array([1.9, -0.4, 3.1, 0.2, 0.1, 1.2])


def get_kernel_description(idata):
    return idata.sample_stats.attrs["kernels"]


@pytest.fixture(scope="module")
def labels():
    with pm.Model() as model:
        means = pm.Normal("means", 0, 3, shape=3)
        z = pm.Categorical("z", np.ones(3) / 3, shape=6)
        pm.Normal("y", means[z], 0.4, observed=[-4.1, -3.9, 0.1, 0.0, 4.1, 4.0])
    return model


@pytest.fixture(scope="module")
def abundance():
    with pm.Model() as model:
        n = pm.Poisson("n", pm.Gamma("rate", 4, 1), shape=len(COUNTS), initval=np.full(5, 8))
        pm.Binomial("y", n[:, None], 0.3, observed=COUNTS)
    return model


@pytest.fixture(scope="module")
def selection():
    with pm.Model() as model:
        effects = pm.Bernoulli("used", 0.4, shape=3) * pm.Normal("b", 0, 2, shape=3)
        sigma = pm.LogNormal("sigma", -0.5, 0.5)
        pm.Normal("y", pm.Normal("a") + DESIGN @ effects, sigma, observed=RESPONSE)
    return model


@pytest.fixture(scope="module")
def totals():
    with pm.Model() as model:
        pm.Multinomial("counts", 1000, np.array([1, 1, 2, 1000]) / 1004, shape=(5, 4))
        one, other = (pm.Poisson(name, 3, shape=4) for name in ("one", "other"))
        pm.Normal("sum", one + other, 1e-3, observed=np.full(4, 6))
    return model


def test_label_permutations_have_equal_probability(labels):
    posterior = sample_compiled(labels, draws=2000).posterior
    z = posterior["z"].to_numpy()
    for first, second in itertools.permutations(range(3), 2):
        assert_mean((z[..., 0] == first) & (z[..., 2] == second), 1 / 6)
    assigned_mean = np.take_along_axis(posterior["means"].to_numpy(), z[..., :1], axis=2)[..., 0]
    precision = 1 / 9 + 2 / 0.16
    assert_distribution(assigned_mean, st.norm(-8 / 0.16 / precision, precision**-0.5))


@pytest.mark.parametrize("short", [False, True])
def test_jointly_updated_counts_are_not_truncated_at_table_length(abundance, short, monkeypatch):
    if short:  # the fourth site's count is then beyond its table for much of the time
        monkeypatch.setattr(
            "custom_steps.spaces.interpolated.get_table_lengths", lambda *_: np.full(5, 14)
        )
    idata = sample_compiled(abundance, draws=4000, compute_convergence_checks=False)
    assert "jointly with n" in get_kernel_description(idata)
    grid, n = np.linspace(0.5, 20, 800), np.arange(80)
    observed = st.binom.logpmf(COUNTS[..., None], n, 0.3).sum(axis=1)
    joint = st.poisson.logpmf(n, grid[:, None, None]) + observed
    log_marginal = logsumexp(joint, axis=2).sum(axis=1) + st.gamma(4).logpdf(grid)
    assert_distribution(idata.posterior["rate"], GridDistribution(grid, log_marginal))
    for site, mean in enumerate(softmax(log_marginal) @ (softmax(joint, axis=2) @ n)):
        assert_mean(idata.posterior["n"][..., site], mean)


@pytest.mark.parametrize("max_block_size", [24, 2])
def test_indicators_and_coefficients_match_enumeration(selection, max_block_size, monkeypatch):
    monkeypatch.setattr("custom_steps.adaptation.quadratic_fit.MAX_BLOCK_SIZE", max_block_size)
    idata = sample_compiled(selection, draws=4000)
    assert "spike and slab: [b, a, used]" in get_kernel_description(idata)
    assignments, grid = np.array(list(itertools.product([0, 1], repeat=3))), np.linspace(-3, 2, 120)
    log_joint, effects = (
        np.empty((len(assignments), len(grid))),
        np.empty((len(assignments), len(grid), 3)),
    )
    for (row, used), (column, log_sigma) in itertools.product(
        enumerate(assignments), enumerate(grid)
    ):
        covariance = 1 + 4 * (DESIGN * used) @ DESIGN.T + np.exp(2 * log_sigma) * np.eye(6)
        log_joint[row, column] = st.multivariate_normal.logpdf(RESPONSE, cov=covariance)
        effects[row, column] = 4 * used * (np.linalg.solve(covariance, RESPONSE) @ DESIGN)
    log_joint += st.bernoulli(0.4).logpmf(assignments).sum(axis=1)[:, None] + st.norm(
        -0.5, 0.5
    ).logpdf(grid)
    probabilities, posterior = softmax(log_joint), idata.posterior
    assert_mean(np.log(posterior["sigma"]), probabilities.sum(axis=0) @ grid)
    for j in range(3):
        used = posterior["used"].to_numpy()[..., j]
        assert_mean(used, probabilities.sum(axis=1) @ assignments[:, j])
        assert_mean(used * posterior["b"][..., j], (probabilities * effects[..., j]).sum())
        assert_mean(
            (1 - used) * posterior["b"][..., j] ** 2,
            4 * probabilities.sum(axis=1) @ (1 - assignments[:, j]),
        )


def test_zero_inflated_counts_are_updated_jointly():
    observed = np.array([0, 0, 0, 3, 1, 0, 2, 4])
    with pm.Model() as model:
        present = pm.Bernoulli("present", 0.6, shape=8, initval=np.ones(8, int))
        n = pm.Poisson("n", present * pm.Gamma("rate", 4, 1), initval=observed + 1)
        pm.Binomial("y", n, 0.5, observed=observed)
    idata, grid = sample_compiled(model, draws=4000), np.linspace(0.1, 20, 800)
    assert "jointly with n" in get_kernel_description(idata)
    probabilities = 0.4 * (observed == 0) + 0.6 * st.poisson.pmf(observed, grid[:, None] / 2)
    log_marginal = np.log(probabilities).sum(axis=1) + st.gamma(4).logpdf(grid)
    assert_distribution(idata.posterior["rate"], GridDistribution(grid, log_marginal))
    assert_mean(
        idata.posterior["present"][..., 0], softmax(log_marginal) @ (1 - 0.4 / probabilities[:, 0])
    )


def test_transfers_preserve_sums_and_mix_with_unequal_probabilities(totals):
    posterior = sample_compiled(totals, draws=4000).posterior
    assert (posterior["counts"].sum("counts_dim_1") == 1000).all()
    assert_distribution(posterior["counts"][..., 0, 3], st.binom(1000, 1000 / 1004))
    assert_distribution(posterior["counts"][..., 4, 0], st.binom(1000, 1 / 1004))
    assert_distribution(posterior["one"][..., 2], st.binom(6, 0.5))


def test_variables_constrained_by_logic_or_observed_sum():
    with pm.Model() as model:
        a, b = pm.Bernoulli("a", 0.01), pm.Bernoulli("b", 0.055)
        either = pm.Bernoulli("either", pt.maximum(a, b))
        pm.Bernoulli("test", pt.where(either, 0.98, 0.05), observed=1)
        c, d = pm.Bernoulli("c", 0.2), pm.Bernoulli("d", 0.6)
        pm.DiracDelta("sum", c + d, observed=1)
        pm.Normal("x", pt.as_tensor([0.0, 1, 12])[pm.Categorical("k", [0.35, 0.35, 0.3])])
    posterior, neither = sample_compiled(model, draws=3000).posterior, 0.99 * 0.945
    assert_mean(posterior["either"], 1 / (1 + 0.05 * neither / (0.98 * (1 - neither))))
    assert_mean(posterior["c"], 0.2 * 0.4 / (0.2 * 0.4 + 0.8 * 0.6))
    assert_mean(posterior["k"] == 2, 0.3)


def test_counts_that_are_indices_stay_in_range():
    with pm.Model() as model:
        few = pm.Truncated("few", pm.Poisson.dist(18), upper=19)
        pm.Normal("y", pt.as_tensor(np.arange(20.0))[few], observed=19)
        pm.Normal("x", pt.as_tensor(np.arange(100.0))[pm.Poisson("many", 2)])
    probabilities = st.poisson(18).pmf(range(20)) * st.norm(19).pdf(range(20))
    posterior = sample_compiled(model, draws=4000).posterior
    assert_mean(posterior["few"] == 19, probabilities[19] / probabilities.sum())
    assert_distribution(posterior["many"], st.poisson(2))


def test_membership_is_summed_out_when_occasions_form_a_factor():
    captures = np.random.default_rng(3).binomial(1, 0.2, (60, 6))
    y = np.vstack([captures[captures.any(axis=1)], np.zeros((100, 6), int)])
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("omega", 1, 1), shape=len(y), initval=np.ones(len(y), int))
        pm.Bernoulli("y", z[:, None] * pm.Beta("p", 1, 1, shape=6), observed=y)
    idata, observed, counts = sample_compiled(model, draws=None), len(y) - 100, y.sum(axis=0)
    assert "with z summed out" in get_kernel_description(idata)
    # Given the population's size, omega and each p integrate to Beta functions.
    sizes = np.arange(observed, len(y) + 1)
    log_p = np.log(comb(100, sizes - observed)) + betaln(sizes + 1, len(y) - sizes + 1)
    log_p += betaln(counts + 1, sizes[:, None] - counts + 1).sum(axis=1)
    assert_mean(idata.posterior["z"].sum("z_dim_0"), softmax(log_p) @ sizes)


def test_markov_chain_written_with_scan():
    def build_markov_chain(transition, size):
        def step(last, rng, transition):
            rng, state = pm.Categorical.dist(transition[last], rng=rng, return_next_rng=True)
            return state, rng

        start = [pt.zeros((), "int64"), pytensor.shared(np.random.default_rng(0))]
        return pytensor.scan(step, None, start, transition, 30, return_updates=False)[0]

    transition, observed = np.array([[0.9, 0.1], [0.3, 0.7]]), np.sin(np.arange(30))
    with pm.Model() as model:
        z = pm.CustomDist("z", transition, dist=build_markov_chain, initval=np.zeros(30, int))
        pm.Normal("y", z, observed=observed)
    idata, filtered = sample_compiled(model, draws=2000), np.array([1, 0])
    assert get_kernel_description(idata) == "Gibbs: [z]"
    for value in observed:
        filtered = filtered @ transition * st.norm([0, 1]).pdf(value)
    assert_mean(idata.posterior["z"][..., -1], filtered[1] / filtered.sum())


def test_lattice_is_sampled_jointly_or_by_colour_class():
    def count_equal_neighbours(z):
        down, across = z[..., 1:, :] - z[..., :-1, :], z[..., 1:] - z[..., :-1]
        return (1 - abs(down)).sum((-2, -1)) + (1 - abs(across)).sum((-2, -1))

    with pm.Model() as model:
        pm.Potential(
            "neighbours", 0.6 * count_equal_neighbours(pm.Bernoulli("z", 0.4, shape=(3, 6)))
        )
    assignments = (np.arange(2**18)[:, None] >> np.arange(18) & 1).reshape(-1, 3, 6)
    probabilities = softmax(
        0.6 * count_equal_neighbours(assignments) + np.log(0.4 / 0.6) * assignments.sum((1, 2))
    )
    for route in ("gibbs", "chromatic-gibbs"):
        idata = sample_compiled(model, cs.Auto(route), draws=3000)
        assert get_routes(idata) == [route]
        z = idata.posterior["z"].to_numpy()
        assert_mean(count_equal_neighbours(z), probabilities @ count_equal_neighbours(assignments))
        assert_mean(z[..., 1, 2], probabilities @ assignments[:, 1, 2])


@pytest.mark.parametrize("name", ["abundance", "selection", "totals"])
def test_resumed_run_equals_uninterrupted_run(name, request):
    model, options = request.getfixturevalue(name), {"compute_convergence_checks": False}
    whole, partial = (sample_compiled(model, draws=n, chains=1, **options) for n in (100, 37))
    resumed = cs.resume(partial, 63, model=model, quiet=True, **options)
    assert resumed.posterior.equals(whole.posterior)
