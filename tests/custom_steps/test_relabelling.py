"""Mixtures with exchangeable components: detection, and the weights of their labellings."""

from itertools import permutations

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as hs
from scipy.special import gammaln

import custom_steps as cs
import validation
from custom_steps.kernels.relabelling import Relabelling
from custom_steps.runtime.loop import STATISTICS, Loop, Trace
from custom_steps.runtime.state import State
from custom_steps.search.label_detection import find_label_symmetry
from custom_steps.search.symmetries import list_sign_flips
from custom_steps.spaces.space import Workspace
from custom_steps.target import Target
from custom_steps.target.block import Block
from tests.custom_steps.support import (
    SEED,
    Z_LIMIT,
    assert_distribution,
    assert_mean,
    get_routes,
    sample_compiled,
    sample_with_step,
)

pytestmark = pytest.mark.slow

CENTRES, COUNTS, NOISE_SD = np.array([-9.0, -3, 3, 9]), np.array([10, 14, 18, 22]), 0.3
CLUSTERS = np.repeat(np.arange(4), COUNTS)
DATA = np.random.default_rng(0).normal(CENTRES[CLUSTERS], NOISE_SD)
CLUSTER_MEANS = np.bincount(CLUSTERS, DATA) / COUNTS


@pytest.fixture(scope="module")
def separated():
    """Four clusters that are 20 sd apart, so that each labelling's mass has a closed form."""
    with pm.Model() as model:
        means = pm.Normal("means", pm.Data("prior_means", np.zeros(4)), 6)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(4)), means, NOISE_SD, observed=DATA)
    return model


@pytest.mark.parametrize(
    ("prior_means", "route", "driver"),
    [
        ([0.0, 0, 0, 0], None, sample_compiled),
        ([2.0, 1, 0, -3], None, sample_with_step),
        ([2.0, 1, 0, -3], "relabelling-hmc", sample_compiled),
    ],
)
def test_labellings_have_their_exact_weights(separated, prior_means, route, driver):
    pm.set_data({"prior_means": prior_means}, model=separated)
    idata = driver(separated, cs.Auto(route or ()), 3000)
    if driver is sample_compiled:
        assert get_routes(idata)[0] == (route or "relabelling")
    orders = np.array(list(permutations(range(4))))
    prior = st.norm(prior_means, np.sqrt(36 + NOISE_SD**2 / COUNTS[orders]))
    masses = prior.pdf(CLUSTER_MEANS[orders]).prod(axis=1)
    means, weights = idata.posterior["means"].values, idata.posterior["w"].values
    clusters = means.argsort(axis=-1).argsort(axis=-1)
    for component, cluster in [(0, 0), (0, 3), (1, 2), (3, 0)]:
        expected = masses[orders[:, component] == cluster].sum() / masses.sum()
        assert_mean(clusters[..., component] == cluster, expected)
    first_weight = weights[clusters == 0].reshape(weights.shape[:2])
    assert_distribution(first_weight, st.beta(11, 57), (0.1, 0.5, 0.9))


@pytest.fixture(scope="module")
def prior_only():
    """Its posterior is its prior, whose components overlap and are not exchangeable."""
    with pm.Model() as model:
        label = pm.Categorical("label", pm.Dirichlet("w", np.array([1.0, 2, 3, 4])), shape=2)
        means = pm.Normal("means", np.array([0.5, 0, 0, -0.5]), np.array([1, 0.5, 1, 2]))
        pm.Normal("x", means[label], 1)
    return model


def test_overlapping_components_with_labels_follow_the_prior(prior_only):
    idata = sample_compiled(prior_only, draws=4000)
    assert get_routes(idata)[0] == "relabelling-hmc"  # The sorted fit fails its trial.
    posterior = idata.posterior
    assert_distribution(posterior["means"][..., 1], st.norm(0, 0.5))
    assert_distribution(posterior["means"][..., 3], st.norm(-0.5, 2))
    assert_distribution(posterior["w"][..., 3], st.beta(4, 6))
    assert_mean(posterior["label"][..., 0] == 0, 0.1)


def test_relabelling_does_not_hide_a_stuck_chain(separated, monkeypatch):
    pm.set_data({"prior_means": np.zeros(4)}, model=separated)
    monkeypatch.setattr(  # Only the relabelling moves the chains.
        "custom_steps.planning.routes.relabelling.create_fitted_kernel",
        lambda space: cs.RandomWalk(1e-4, space="unconstrained").create_kernel(space.block),
    )
    start = {"means": CLUSTER_MEANS}
    with pytest.warns(cs.ConvergenceWarning, match="not converged.*sorted means"):
        idata = sample_compiled(
            separated, cs.Auto("relabelling"), 2000, tune=100, chains=1, initvals=start
        )
    assert "sorted means" in idata.sample_stats.attrs["warnings"]


@pytest.fixture(scope="module")
def hidden_markov():
    """A target with a doubly permuted simplex, labels from 1, and an unrelated axis of length 4."""
    with pm.Model() as model:
        transition = pm.Dirichlet("transition", np.ones((4, 4)))
        means, sds = pm.Normal("means", shape=(2, 4)), pm.HalfNormal("sds", shape=4)
        state = pm.DiscreteUniform("state", 1, 4, shape=3) - 1
        pm.Potential("chain", pt.log(transition[state[:-1], state[1:]]))
        offset = pm.Normal("slopes", shape=4) @ np.arange(4.0)
        pm.Normal("y", offset + means[:, state], sds[state], observed=np.eye(2, 3))
    target = Target.from_model(model)
    return target, find_label_symmetry(target, target.variables, 4)


def test_only_the_components_axes_are_permuted(hidden_markov):
    symmetry, is_exact, _ = hidden_markov[1]
    axes = [(variable.name, axis) for variable, axis in symmetry.axes]
    assert axes == [("transition", 0), ("transition", 1), ("means", 1), ("sds", 0)]
    assert [variable.name for variable in symmetry.labels] == ["state"]
    assert is_exact


@settings(max_examples=20)
@given(hs.integers(0, 2**32))
def test_permutations_act_as_on_the_constrained_scale(hidden_markov, seed):
    (target, (symmetry, *_)), rng = hidden_markov, np.random.default_rng(seed)
    table, permutation = symmetry.create_table(Block(target, target.variables)), rng.permutation(4)
    point = np.where(target.discrete, rng.integers(1, 5, target.size), rng.normal(size=target.size))
    (permuted,) = table.permute(point[None], permutation)
    expected = symmetry.permute_values(target.constrain(point[None]), permutation)
    expected["state"] = 1 + permutation.argsort()[expected["state"] - 1]
    for name, values in target.constrain(permuted[None]).items():
        np.testing.assert_allclose(values, expected[name])
    np.testing.assert_allclose(table.sort(permuted[None]), table.sort(point[None]), atol=1e-12)

    # The compiled kernel accepts the same permutation, and then rejects the exchange of keys.
    kernel = Relabelling(target, symmetry, True)
    state = State.from_position(point, target.log_density(point[None])[0])
    trace = Trace(*(np.zeros((1, width)) for width in (target.size, len(STATISTICS), 1)))
    loop = Loop(kernel.bind((), Workspace(state, rng, [])), state)
    loop.run(np.array([[*permutation, -1e-9, 0, np.inf]]), trace, 0, 1)
    np.testing.assert_allclose(state.position, permuted, atol=1e-12)


def build_exchangeable_coordinates():
    x = pm.Flat("x", shape=5)
    pm.Potential("modes", pt.logaddexp(-((x - 20) ** 2).sum(), -((x + 20) ** 2).sum()))


def build_ordered_components():
    ordered = pm.distributions.transforms.ordered
    means = pm.Normal("means", shape=4, transform=ordered, initval=CENTRES)
    pm.NormalMixture(
        "y", pm.Dirichlet("w", np.ones(4)), means, pm.HalfNormal("sd", shape=4), observed=DATA
    )


def build_identifying_prior():
    pm.NormalMixture("y", np.ones(4) / 4, pm.Normal("means", CENTRES, 1), 1, observed=DATA)


@pytest.mark.parametrize(
    "build", [build_exchangeable_coordinates, build_ordered_components, build_identifying_prior]
)
def test_a_model_without_label_switching_is_not_relabelled(build):
    with pm.Model():
        build()
        assert cs.plan_sampler().routes == ["fitted"]


def test_a_relabelled_run_resumes_as_if_unbroken(separated, tmp_path):
    options = {"compute_convergence_checks": False}
    unbroken = sample_compiled(separated, draws=60, random_seed=SEED, **options)
    cs.save(sample_compiled(separated, draws=25, **options), tmp_path / "run.nc")
    resumed = cs.resume(cs.load(tmp_path / "run.nc"), 35, model=separated, quiet=True, **options)
    np.testing.assert_allclose(resumed.posterior["means"], unbroken.posterior["means"])


def test_the_evidence_counts_every_labelling_or_is_unreliable(separated):
    pm.set_data({"prior_means": np.zeros(4)}, model=separated)
    expected = gammaln(5) + gammaln(4) + gammaln(1 + COUNTS).sum() - gammaln(4 + len(DATA))
    for cluster, count in enumerate(COUNTS):
        covariance = 36 + NOISE_SD**2 * np.eye(count)
        expected += st.multivariate_normal(cov=covariance).logpdf(DATA[cluster == CLUSTERS])
    idata = sample_compiled(separated)
    evidence = validation.log_evidence(idata, separated, random_seed=SEED)
    assert abs(evidence.estimate - expected) < Z_LIMIT * evidence.mcse

    posterior = idata.posterior.to_dataset()
    order = posterior["means"].values.argsort(axis=-1)
    posterior = posterior.map(lambda x: x.copy(data=np.take_along_axis(x.values, order, axis=-1)))
    one_labelling = xr.DataTree.from_dict({"posterior": posterior})
    assert "miss a mode" in validation.log_evidence(one_labelling, separated, random_seed=1).reason


def test_sign_flips_negate_each_variable_and_each_coordinate():
    assert list_sign_flips("aab", include_coordinates=False).tolist() == [[-1, -1, 1], [1, 1, -1]]
    assert len(list_sign_flips("aab")) == 4
