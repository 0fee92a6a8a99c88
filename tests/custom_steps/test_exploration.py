"""Pilot chains find the modes that a route cannot cross, and annealed jumps weigh them exactly."""

from contextlib import nullcontext

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.stats as st
import xarray as xr
from hypothesis import given
from hypothesis import strategies as hs
from scipy.special import comb, logsumexp, softmax

import custom_steps as cs
import validation
from custom_steps.analysis.log_concavity import is_log_concave
from custom_steps.analysis.partition import partition_columns
from custom_steps.conditionals.annealing import Annealer, AnnealingLayout
from custom_steps.exploration.region import Region
from custom_steps.target import Target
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

BOTH_DRIVERS = pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
SPIN_TOTALS = np.arange(-40, 41, 2)
COUNTS = np.arange(4000)
COUNT_LOG_DENSITIES = st.nbinom(2, 2 / 802).logpmf(COUNTS) + st.norm(300, 5).logpdf(
    abs(COUNTS - 600)
)
SHAPES = np.array([0.4, 1.5, 4.0, 0.7, 2.0, 9.0])


@pytest.fixture(scope="module")
def spins():
    """A Curie-Weiss model, whose two modes overlap in every coordinate."""
    with pm.Model() as model:
        total = (2 * pm.Bernoulli("spin", 0.5, shape=40) - 1).sum()
        pm.Potential("coupling", total**2 / 40 - 0.02 * total)
    return model


@pytest.fixture(scope="module")
def bimodal_count():
    with pm.Model() as model:
        count = pm.NegativeBinomial("count", mu=800, alpha=2)
        pm.Normal("y", abs(count - 600), 5, observed=300.0)
    return model


@pytest.fixture(scope="module")
def skewed():
    """Independent variables of each kind, none near its approximation, with no data."""
    with pm.Model() as model:
        pm.Gamma("rate", SHAPES, pm.LogNormal("scale", 0, 0.5))
        pm.Poisson("count", 20 * SHAPES)
        pm.Categorical("label", [0.7, 0.25, 0.05])
    return model


@BOTH_DRIVERS
def test_modes_that_overlap_in_every_coordinate_get_their_weights(spins, driver):
    weights = softmax(np.log(comb(40, np.arange(41))) + SPIN_TOTALS**2 / 40 - 0.02 * SPIN_TOTALS)
    is_positive = driver(spins, draws=2000).posterior["spin"].sum("spin_dim_0") > 20
    assert_mean(is_positive, weights[SPIN_TOTALS > 0].sum())


@BOTH_DRIVERS
def test_the_modes_of_a_count_get_their_weights(bimodal_count, driver):
    idata = driver(bimodal_count, draws=2000)
    assert_mean(idata.posterior["count"] < 600, softmax(COUNT_LOG_DENSITIES)[:600].sum())
    evidence = validation.log_evidence(idata, bimodal_count, random_seed=SEED)
    assert evidence.reliable
    assert abs(evidence.estimate - logsumexp(COUNT_LOG_DENSITIES)) < Z_LIMIT * evidence.mcse


def test_without_jumps_the_chains_start_in_both_modes_and_say_so(bimodal_count):
    with pytest.warns(cs.ConvergenceWarning, match="not converged"):
        sample_compiled(bimodal_count, cs.Auto(exclude="annealed-jumps"), draws=500)


def test_every_verdict_faults_a_proposal_that_stays_in_one_mode(bimodal_count):
    with pytest.warns(cs.ConvergenceWarning, match="miss a mode, at other values of count"):
        idata = sample_compiled(bimodal_count, cs.RandomWalk(10), initvals={"count": 900})
    assert "miss a mode" in str(validation.convergence(idata))
    anonymous = xr.DataTree.from_dict({"posterior": idata.posterior.to_dataset()})
    for draws in (idata, anonymous):
        evidence = validation.log_evidence(draws, bimodal_count, random_seed=SEED)
        assert not evidence.reliable
        assert "miss a mode" in evidence.reason


@pytest.mark.parametrize("checks", [True, False])
def test_a_short_resume_keeps_the_warning_of_a_missed_mode(bimodal_count, checks):
    options = {"model": bimodal_count, "proposal": cs.RandomWalk(10), "quiet": True}
    with pytest.warns(cs.ConvergenceWarning, match="miss a mode"):
        idata = sample_compiled(initvals={"count": 900}, **options)
    with pytest.warns(cs.ConvergenceWarning, match="miss a mode") if checks else nullcontext():
        idata = cs.resume(idata, 5, compute_convergence_checks=checks, **options)
    assert "miss a mode" in str(validation.convergence(idata))


def test_a_short_resume_is_checked_with_the_previous_draws(bimodal_count):
    idata = sample_compiled(bimodal_count, draws=2000)
    assert (
        "warnings" not in cs.resume(idata, 60, model=bimodal_count, quiet=True).sample_stats.attrs
    )
    options = {"model": bimodal_count, "proposal": cs.RandomWalk(10), "quiet": True}
    idata = sample_compiled(initvals={"count": 900}, compute_convergence_checks=False, **options)
    with pytest.warns(cs.ConvergenceWarning, match="miss a mode"):
        cs.resume(idata, 5, **options)


def test_an_exception_in_the_check_for_modes_is_a_warning_and_not_an_error():
    @pytensor.wrap_py(itypes=[pt.lvector], otypes=[pt.dscalar])
    def evaluate(count):
        if abs(count).max() > 1:
            raise ArithmeticError("outside the table")
        return np.asarray(-(count @ count), float)

    with pm.Model() as model:
        pm.Potential("y", evaluate(pm.DiscreteUniform("count", -1000, 1000, shape=3)))
    proposal = cs.Proposer(lambda count, rng: rng.integers(-1, 2, size=3), symmetric=True)
    with pytest.warns(cs.ConvergenceWarning, match="raised ArithmeticError .outside the table"):
        idata = sample_compiled(model, proposal, draws=1000)
    assert_mean(idata.posterior["count"][..., 0] == 0, 1 / (1 + 2 / np.e))


def test_jumps_follow_new_group_indices():
    with pm.Model() as model:
        group, y = pm.Data("group", np.arange(5)), pm.Data("observed", np.zeros(5))
        pm.Normal("y", pm.Normal("effect", shape=5)[group], observed=y, shape=group.shape)
    step = cs.MetropolisHastings(proposal=cs.Auto(("hmc", "annealed-jumps")), model=model)
    sample_with_step(model, draws=10, step=step, chains=1)
    pm.set_data({"group": np.repeat([4, 0], 20), "observed": np.ones(40)}, model=model)
    assert step._sampler.is_outdated()
    effect = sample_with_step(model, draws=1000, step=step).posterior["effect"]
    assert_distribution(effect[..., 4], st.norm(20 / 21, 21**-0.5))


def test_the_evidence_checks_draws_that_were_edited_after_their_verdict(bimodal_count):
    idata = sample_compiled(bimodal_count, draws=1000)
    idata["posterior"]["count"] = 600 + abs(idata.posterior["count"] - 600)
    assert "miss a mode" in validation.log_evidence(idata, bimodal_count, random_seed=SEED).reason


def test_a_chain_that_starts_in_a_negligible_mode_leaves_it():
    with pm.Model() as model:
        pm.Normal("y", abs(pm.Poisson("count", 420) - 600), 5, observed=200.0)
    idata = sample_compiled(model, draws=1000, initvals={"count": 800})
    assert (idata.posterior["count"] < 600).all()


def test_a_run_with_jumps_resumes_as_if_unbroken(bimodal_count, tmp_path):
    options = {"model": bimodal_count, "quiet": True, "compute_convergence_checks": False}
    first = sample_compiled(draws=50, **options)
    cs.save(first, tmp_path / "run.nc")
    in_memory, from_file = (
        cs.resume(run, 2000, **options) for run in (first, cs.load(tmp_path / "run.nc"))
    )
    assert get_routes(from_file) == ["integer-walk", "annealed-jumps"]
    assert from_file.posterior.equals(in_memory.posterior)
    assert_mean(from_file.posterior["count"] < 600, softmax(COUNT_LOG_DENSITIES)[:600].sum())


def test_exchangeable_rates_above_group_effects_are_sampled_in_both_orders():
    rng, times = np.random.default_rng(0), np.geomspace(0.05, 20, 12)
    expected = rng.normal(size=(12, 1)) + 5 * (np.exp(-0.2 * times) + np.exp(-3 * times))
    with pm.Model() as model:
        rate = pm.LogNormal("rate", 0, 1.5, shape=2)
        intercept = pm.Normal("intercept", 0, pm.HalfNormal("sd"), shape=(12, 1))
        curve = 5 * (pt.exp(-rate[0] * times) + pt.exp(-rate[1] * times))
        pm.Normal(
            "y", intercept + curve, pm.HalfNormal("sigma"), observed=rng.normal(expected, 0.1)
        )
    assert_mean(np.diff(sample_compiled(model, draws=2000).posterior["rate"])[..., 0] > 0, 0.5)


def test_a_centred_random_intercept_raises_no_false_alarm():
    rng = np.random.default_rng(28)
    ward, age = np.repeat(np.arange(28), 9), rng.normal(6, 1, 252)
    y = rng.binomial(1, st.logistic.cdf(-3 + 0.45 * age + rng.normal(0, 0.4, 28)[ward]))
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("sd"), shape=28)
        predictor = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * age + effect[ward]
        pm.Bernoulli("y", logit_p=predictor, observed=y)
    idata = sample_compiled(model, draws=None)
    del idata["sample_stats"]
    for seed in range(SEED, SEED + 3):
        assert validation.log_evidence(idata, model, random_seed=seed).reliable


def test_required_jumps_leave_the_posterior_invariant(skewed):
    idata = sample_compiled(skewed, cs.Auto("annealed-jumps"))
    assert get_routes(idata)[-1] == "annealed-jumps"
    posterior = idata.posterior
    assert_distribution(posterior["scale"], st.lognorm(0.5))
    assert_distribution(posterior["rate"][..., 0] * posterior["scale"], st.gamma(SHAPES[0]))
    assert_distribution(posterior["count"][..., -1], st.poisson(20 * SHAPES[-1]))
    assert_mean(posterior["label"] == 2, 0.05)


@pytest.mark.parametrize("temperature_count", [0, 1, 6])
def test_annealed_weights_average_to_the_normalising_constant(skewed, temperature_count):
    """The model has no data, so its density integrates to one."""
    target, rng = Target.from_model(skewed), np.random.default_rng(SEED)
    layout = AnnealingLayout(target, partition_columns(target))
    draws = target.draw_prior(rng, 20_000, target.variables, target.origin)
    fit = layout.fit_mode(draws)
    annealer = Annealer(layout, [fit._replace(scales=1.3 * fit.scales)], np.ones(1), rng)
    forward, reverse = annealer.get_log_weights(0, temperature_count, draws)
    # Crooks's identity, for a bounded function whose Monte Carlo error is therefore known.
    terms = st.logistic.cdf(forward), st.logistic.cdf(-reverse)
    standard_error = np.sqrt(sum(values.var() for values in terms) / len(draws))
    assert abs(terms[0].mean() - terms[1].mean()) < Z_LIMIT * standard_error


@given(seed=hs.integers(0, 2**16), size=hs.integers(1, 200), degrees=hs.floats(1, 30))
def test_a_region_holds_its_own_distribution_and_not_a_shifted_one(seed, size, degrees):
    draws, others = np.random.default_rng(seed).standard_t(degrees, (2, 400, size))
    region = Region(draws)
    assert region.find_overlaps(others).all()
    assert region.get_outside_fraction(others)[0] < 0.06
    others[:, -1] += 2 * np.ptp(draws[:, -1]) + np.ptp(others[:, -1])
    assert not region.find_overlaps(others).all()
    assert region.get_outside_fraction(others) == (1, size - 1)


X = np.linspace(-1, 1, 6)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: pm.Binomial("y", 9, pm.Beta("p", 0.5, 0.5), observed=2), True),
        (
            lambda: pm.Bernoulli("y", logit_p=pm.Normal("a") + pm.Flat("b") * X, observed=X > 0),
            True,
        ),
        (lambda: pm.Poisson("y", pt.exp(pm.Normal("b", pm.Normal("a")) * X), observed=X > 0), True),
        (lambda: pm.Bernoulli("y", logit_p=pm.Cauchy("b", 0, 1) * X, observed=X > 0), False),
        (lambda: pm.Normal("y", pm.Normal("a") * pm.Normal("b"), observed=X), False),
        (lambda: pm.Normal("y", pm.Normal("a") ** 2, observed=X), False),
        (lambda: pm.Normal("y", pm.Normal("a"), pm.HalfNormal("sd"), observed=X), False),
        (lambda: pm.Normal("y", pt.exp(pm.Normal("a")), observed=X), False),
        (lambda: pm.Normal("y", pm.Beta("p", 1, 1), observed=X), False),
        (lambda: pm.StudentT("y", 1, mu=pm.Normal("a"), observed=X), False),
        (lambda: pm.Potential("y", pt.sin(pm.Normal("a"))), False),
        (lambda: pm.Beta("p", pt.exp(pm.Normal("a")), 1), False),
    ],
)
def test_log_concavity_is_proved_only_where_it_holds(build, expected):
    with pm.Model() as model:
        build()
    target = Target.from_model(model)
    assert is_log_concave(target, target.variables) == expected
