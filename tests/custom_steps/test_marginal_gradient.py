"""The gradient with discrete elements summed out, and HMC on that marginal."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from scipy.special import logsumexp, softmax

import custom_steps as cs
from custom_steps.analysis.summation import Summation
from custom_steps.spaces.summed_out import SummedOut
from custom_steps.target import Target
from custom_steps.target.block import Block
from tests.custom_steps.support import assert_mean, get_routes, sample_compiled, sample_with_step

pytestmark = pytest.mark.slow

OBSERVATIONS = np.array([0.2, 1.9, 3.1, 1.0, 0.6])


def add_forbidden_transitions():
    """A left-to-right chain, whose zero probabilities are functions of the parameters too."""
    rates = np.triu(np.ones((3, 3))) * pm.LogNormal("rate", shape=3)
    transitions = rates / rates.sum(axis=1, keepdims=True)
    state = pm.Categorical("state", np.ones(3) / 3, shape=4, initval=np.zeros(4, int))
    pm.Potential("chain", pt.log(transitions[state[:-1], state[1:]]).sum())
    pm.Poisson("y", pt.exp(pm.Normal("level", shape=3)[state]), observed=[0, 2, 1, 5])


def add_unequal_supports():
    """Elements of two and of three values share terms, and a zero mean excludes some data."""
    is_present = pm.Bernoulli("is_present", 0.6, shape=3)
    size = pm.Binomial("size", 2, 0.4)
    slope = pm.Normal("slope")
    pm.Poisson("counts", is_present * pt.exp(slope + size), observed=[0, 3, 0])
    pm.Binomial("y", 4, logit_p=slope * is_present, observed=[1, 4, 2])


@pytest.mark.parametrize("add_variables", [add_forbidden_transitions, add_unequal_supports])
def test_the_gradient_is_that_of_pymcs_density_summed_by_brute_force(add_variables):
    with pm.Model() as model:
        add_variables()
    target = Target.from_model(model)
    discrete = [variable for variable in target.variables if variable.discrete]
    block = Block(target, [v for v in target.variables if not v.discrete])
    summed = Block(target, discrete)
    logp = model.compile_logp(mode="FAST_COMPILE")
    supports = [range(int(count)) for count in target.period[summed.columns]]

    def compute_log_marginal(position):
        points = summed.embed(np.array(list(itertools.product(*supports))), position)
        values = [
            {
                v.value_name: point[v.columns].reshape(v.value_shape).astype(v.value.dtype)
                for v in target.variables
            }
            for point in points
        ]
        with np.errstate(all="ignore"):
            return logsumexp(list(map(logp, values)))

    position = block.embed(np.random.default_rng(0).normal(size=(1, block.size)), target.origin)[0]
    steps = 1e-5 * np.eye(target.size)[block.columns]
    expected = [
        (compute_log_marginal(position + step) - compute_log_marginal(position - step)) / 2e-5
        for step in steps
    ]
    space = SummedOut(block, summed, Summation.from_variables(target, discrete))
    np.testing.assert_allclose(space.gradients(position[None])[0], expected, atol=1e-6)


@pytest.fixture(scope="module")
def counted():
    with pm.Model() as model:
        count = pm.Binomial("count", 3, pm.Beta("p", 2, 2), shape=5)
        pm.Normal("y", count, 0.8, observed=pm.Data("data", OBSERVATIONS))
    return model


@pytest.mark.parametrize(
    ("sample", "required", "observations"),
    [
        (sample_compiled, ["summed-out-hmc"], OBSERVATIONS),
        (sample_compiled, ["gibbs", "hmc"], 3 - OBSERVATIONS / 2),
        (sample_with_step, ["summed-out-hmc"], OBSERVATIONS / 3),
    ],
)
def test_hmc_on_the_marginal_gives_the_joint_posterior(counted, sample, required, observations):
    counted.set_data("data", observations)
    idata = sample(counted, cs.Auto(required))
    if sample is sample_compiled:
        assert get_routes(idata) == required
        assert "Hamiltonian: [p, with count summed out]" in idata.sample_stats.attrs["kernels"]
    grid, counts = np.linspace(0, 1, 2001)[1:-1], np.arange(4)
    priors = st.binom(3, grid[:, None]).pmf(counts)
    likelihoods = st.norm(counts[:, None], 0.8).pdf(observations)
    weights = softmax(st.beta(2, 2).logpdf(grid) + np.log(priors @ likelihoods).sum(axis=1))
    first_count = (priors * counts) @ likelihoods[:, 0] / (priors @ likelihoods[:, 0])
    posterior = idata.posterior
    assert_mean(posterior["p"], weights @ grid)
    assert_mean(posterior["p"] * posterior["count"][..., 0], weights @ (grid * first_count))
