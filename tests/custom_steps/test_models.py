"""Common kinds of model, through both drivers."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from scipy.special import gammaln, log_expit, logsumexp

import custom_steps as cs
from custom_steps.target import Target
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    assert_mean,
    sample_compiled,
    sample_with_step,
)

pytestmark = pytest.mark.slow

both_drivers = pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
RATES = np.array([0.5, 7, 300, 10_000])
WIDTHS = np.array([1, 3, 20, 100])
COUNTS = np.array([4, 5, 4, 1, 5, 3, 2, 0, 1, 2, 0, 0, 1, 0])


@pytest.fixture(scope="module")
def discrete():
    with pm.Model() as model:
        pm.Poisson("count", RATES)
        pm.Bernoulli("flag", np.array([0.5, 0.5, 0.1]))
        category = pm.Categorical("category", [0.6, 0.1, 0.3])
        pm.Normal("y", pt.as_tensor([0.0, 1, 2])[category], observed=1.5)
    return model


@both_drivers
def test_counts_flags_and_categories(discrete, driver):
    posterior = driver(discrete).posterior
    assert all(posterior[name].dtype.kind == "i" for name in posterior.data_vars)
    for index, rate in enumerate(RATES):
        assert_distribution(posterior["count"][..., index], st.poisson(rate))
    assert_mean(posterior["flag"][..., 2], 0.1)
    assert_mean(posterior["flag"][..., 0] == posterior["flag"][..., 1], 0.5)
    probabilities = np.array([0.6, 0.1, 0.3]) * st.norm([0, 1, 2]).pdf(1.5)
    assert_mean(posterior["category"] == 2, probabilities[2] / probabilities.sum())


@pytest.mark.parametrize(
    "proposal",
    [
        cs.RandomWalk(2 * np.sqrt(RATES) / 2),
        cs.Independent(st.nbinom(2 * RATES, 2 / 3)),
        cs.FromPrior(),
        cs.Proposer(lambda x, rng: x + rng.integers(-WIDTHS, WIDTHS + 1), symmetric=True),
    ],
    ids=lambda proposal: type(proposal).__name__,
)
def test_given_proposals_on_counts(discrete, proposal):
    idata = sample_compiled(discrete, {"count": proposal}, compute_convergence_checks=False)
    for index, rate in enumerate(RATES):
        assert_distribution(idata.posterior["count"][..., index], st.poisson(rate))


@both_drivers
def test_a_change_point(driver):
    with pm.Model() as model:
        change = pm.DiscreteUniform("change", 1, len(COUNTS) - 1)
        rates = pm.Exponential("rates", 1, shape=2)
        rate = pt.where(np.arange(len(COUNTS)) < change, rates[0], rates[1])
        pm.Poisson("y", rate, observed=COUNTS)
    indices = np.arange(1, len(COUNTS))
    before = np.cumsum(COUNTS)[:-1]
    log_probabilities = sum(
        gammaln(total + 1) - (total + 1) * np.log(length + 1)
        for total, length in [(before, indices), (COUNTS.sum() - before, len(COUNTS) - indices)]
    )
    probabilities = np.exp(log_probabilities - logsumexp(log_probabilities))
    posterior = driver(model).posterior
    assert_distribution(posterior["change"], st.rv_discrete(values=(indices, probabilities)))
    assert_mean(posterior["rates"][..., 0], probabilities @ ((before + 1) / (indices + 1)))


@pytest.fixture(scope="module")
def linked():
    """A priori and a posteriori, b ~ Normal(0, sqrt 2) and is correlated with a."""
    with pm.Model() as model:
        pm.Normal("b", pm.Normal("a"))
    return model


@pytest.mark.parametrize(
    ("other", "proposal"),
    [(pm.NUTS, None), (pm.Slice, cs.FromPrior()), (pm.Slice, cs.RandomWalk(2))],
)
def test_beside_another_step_method(linked, other, proposal):
    with linked:
        step = [cs.MetropolisHastings([linked["b"]], proposal), other([linked["a"]])]
    idata = sample_with_step(linked, step=step, draws=1500)
    assert_distribution(idata.posterior["b"], st.norm(0, np.sqrt(2)))
    assert_distribution(idata.posterior["b"] - idata.posterior["a"], st.norm())
    # Neither step's statistics hide the other's.
    a, b, stats = idata.posterior["a"], idata.posterior["b"], idata.sample_stats
    assert stats["acceptance_rate"].ndim == (3 if other is pm.NUTS else 2)
    assert stats["mh_lp"].ndim == 2
    if other is pm.NUTS:
        np.testing.assert_allclose(stats["lp"], st.norm.logpdf(a) + st.norm.logpdf(b - a))


def test_a_proposal_for_each_variable(linked):
    posterior = sample_compiled(linked, {linked["a"]: cs.Independent(st.t(3))}, 10_000).posterior
    assert_distribution(posterior["a"], st.norm())
    assert_distribution(posterior["b"] - posterior["a"], st.norm())


@pytest.fixture(scope="module")
def constrained():
    with pm.Model() as model:
        pm.Normal(
            "ordered", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
        )
        pm.VonMises("angle", np.pi, 4)
        pm.ZeroSumNormal("balanced", shape=2)
        pm.LKJCorr("correlation", n=2, eta=2)
    return model


def test_ordered_circular_zero_sum_and_lkj(constrained):
    posterior = sample_compiled(constrained).posterior
    assert_distribution(
        posterior["ordered"].diff("ordered_dim_0")[..., 0], st.halfnorm(0, np.sqrt(2))
    )
    assert_distribution(posterior["angle"] % (2 * np.pi), st.vonmises(4, np.pi))
    assert np.abs(posterior["angle"]).max() <= np.pi
    assert_distribution(posterior["balanced"][..., 0], st.norm(0, np.sqrt(0.5)))
    assert_distribution(posterior["correlation"][..., 1, 0], st.beta(2, 2, -1, 2))


def test_walks_on_the_constrained_scale(constrained):
    walks = {name: cs.RandomWalk(1) for name in ("ordered", "angle", "balanced")}
    posterior = sample_compiled(constrained, walks, 10_000).posterior
    assert_distribution(
        posterior["ordered"].diff("ordered_dim_0")[..., 0], st.halfnorm(0, np.sqrt(2))
    )
    assert_distribution(posterior["angle"] % (2 * np.pi), st.vonmises(4, np.pi))
    assert_distribution(posterior["balanced"][..., 0], st.norm(0, np.sqrt(0.5)))


@both_drivers
def test_imputed_data(driver):
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", pm.Normal("mean"), observed=np.array([1, np.nan, 2]))
    posterior = driver(model).posterior
    assert_distribution(posterior["y_unobserved"][..., 0], st.norm(1, np.sqrt(4 / 3)))
    assert (posterior["y"][..., 2] == 2).all()


@both_drivers
def test_a_bambi_model(driver):
    import bambi

    x = np.linspace(-2, 2, 20)
    frame = pd.DataFrame({"x": x, "y": (np.sin(7 * x) + x > 0).astype(int)})
    priors = {"x": bambi.Prior("Normal", mu=0, sigma=2)}
    built = bambi.Model("y ~ 0 + x", frame, family="bernoulli", priors=priors)
    built.build()
    grid = np.linspace(-3, 12, 3001)
    signed = np.outer(grid, x * (2 * frame["y"] - 1))
    exact = GridDistribution(grid, log_expit(signed).sum(axis=1) - grid**2 / 8)
    assert_distribution(driver(built.backend.model).posterior["x"], exact)


def test_a_model_with_named_dimensions():
    with pm.Model(coords={"row": range(3)}) as model:
        scale = pmd.HalfNormal("scale")
        pmd.Normal("x", 0, 1, dims="row")
    posterior = sample_compiled(model, {scale: cs.RandomWalk(1)}).posterior
    assert_distribution(posterior["scale"], st.halfnorm())
    assert posterior["x"].dims == ("chain", "draw", "row")


def test_multinomial_counts_keep_their_totals():
    with pm.Model() as model:
        pm.Multinomial("k", [10, 500], [0.2, 0.3, 0.5])
    k = sample_compiled(model).posterior["k"]
    assert_distribution(k[..., 0, 0], st.binom(10, 0.2))
    assert_distribution(k[..., 1, 2], st.binom(500, 0.5))


def test_a_binomial_variable_as_an_index():
    with pm.Model() as model:
        pm.Normal("y", pt.as_tensor([0.0, 1, 2])[pm.Binomial("k", 2, 0.5)], observed=2)
    probabilities = st.binom(2, 0.5).pmf([0, 1, 2]) * st.norm([0, 1, 2]).pdf(2)
    assert_mean(sample_compiled(model).posterior["k"] == 2, probabilities[2] / probabilities.sum())


def test_a_discrete_variable_that_cannot_move_warns(discrete):
    with pytest.warns(cs.ConvergenceWarning, match="count never moved"):
        sample_compiled(discrete, {"count": cs.RandomWalk(0.05)}, 1000)
    with pm.Model() as tied:
        pm.DiracDelta("product", pm.Poisson("k", [100, 200]).prod(), observed=100 * 200)
    with pytest.warns(cs.ConvergenceWarning, match="k never moved"):
        sample_compiled(tied, draws=200)


def test_a_latent_point_mass_is_refused():
    with pm.Model() as model:
        pm.Censored("x", pm.Normal.dist(), 0, None)
    with pytest.raises(ValueError, match="x has a point mass"):
        sample_compiled(model)


def test_rounding_in_the_lkj_density_is_not_an_infinite_density():
    with pm.Model() as model:
        pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
    assert Target.from_model(model).log_density(np.array([[22, -0.06, 0.2]])) < -1e9


def test_a_row_with_no_exposure():
    exposure = np.array([0.0, 1, 2, 3])
    with pm.Model() as model:
        log_rate = pt.log(pm.Gamma("rate", 2, 1))
        pm.Poisson("y", pt.exp(log_rate + pt.log(exposure)), observed=[0, 1, 4, 2])
    assert_distribution(sample_compiled(model).posterior["rate"], st.gamma(9, scale=1 / 7))


@pytest.mark.parametrize(
    ("name", "dist"), [("count", st.Binomial(n=5, p=0.5)), ("x", st.Normal(mu=1, sigma=2))]
)
def test_scipys_newer_distributions_as_proposals(name, dist):
    with pm.Model() as model:
        pm.Binomial("count", 5, 0.3)
        pm.Normal("x")
    posterior = sample_compiled(model, {name: cs.Independent(dist)}).posterior
    assert_distribution(posterior["count"], st.binom(5, 0.3))
    assert_distribution(posterior["x"], st.norm())


def test_labels_that_netcdf_lacks_are_saved_as_text(tmp_path):
    coords = {
        "pair": pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
        "month": pd.period_range("2020", periods=2, freq="M"),
    }
    with pm.Model(coords=coords) as model:
        x = pm.Normal("x", dims=("pair", "month"))
    idata = sample_compiled(model, var_names=[x])
    assert idata.posterior["pair"].values.tolist() == [("a", 1), ("b", 2)]
    cs.save(idata, tmp_path / "run.nc")
    longer = cs.resume(cs.load(tmp_path / "run.nc"), 5000, model=model, progressbar=False)
    assert list(map(str, longer.posterior["month"].values)) == ["2020-01", "2020-02"]
    assert longer.posterior.sizes["draw"] == 10_000


def test_a_named_category_as_an_index_beside_an_empty_variable():
    with pm.Model(coords={"kind": range(3), "unit": range(2)}) as model:
        pm.Normal("none", shape=0)
        probabilities = pmd.as_xtensor(np.full((3, 2), 1 / 3), dims=("kind", "unit"))
        k = pmd.Categorical("k", p=probabilities, core_dims="kind")
        pm.Normal("y", pt.as_tensor([0.0, 1, 2])[k.values], observed=[2, 2])
    probabilities = st.norm([0, 1, 2]).pdf(2)
    assert_mean(
        sample_compiled(model).posterior["k"][..., 0] == 2, probabilities[2] / probabilities.sum()
    )


def test_prior_draws_of_an_angle_are_not_wrapped():
    with pm.Model() as model:
        pm.Normal("angle", 2, 2, transform=pm.distributions.transforms.circular)
    exact = st.truncnorm((-np.pi - 2) / 2, (np.pi - 2) / 2, 2, 2)
    assert_distribution(sample_compiled(model, cs.FromPrior()).posterior["angle"], exact)
