import numpy as np
import pymc as pm
import pytest
import scipy.stats as st

import custom_steps as cs
from custom_steps.proposals.independent import GivenIndependence
from tests.custom_steps.support import (
    Z_LIMIT,
    assert_distribution,
    get_max_z_score,
    sample_compiled,
    sample_with_step,
)

pytestmark = pytest.mark.slow

PROPOSALS = {
    "default": None,
    "tuned walk": cs.RandomWalk(),
    "tuned uniform walk": cs.RandomWalk(step="uniform"),
    "fixed walk": cs.RandomWalk(0.3),
    "uniform walk": cs.RandomWalk(0.4, step="uniform"),
    "walk by covariance": cs.RandomWalk(cov=[[0.09]]),
    "unconstrained walk": cs.RandomWalk(1.5, space="unconstrained"),
    "scipy": cs.Independent(st.beta(1, 2)),
    "scipy, overhanging": cs.Independent(st.norm(0.4, 0.4)),
    "pymc": cs.Independent(pm.Beta.dist(1, 2)),
    "unconstrained": cs.Independent(st.t(4, -1), space="unconstrained"),
    "narrow, with a walk": cs.Mixture(
        [(1, cs.Independent(st.uniform(0, 0.3))), (1, cs.RandomWalk())]
    ),
    "fitted": cs.Independent(),
    "langevin": cs.Langevin(),
    "hamiltonian": cs.Hamiltonian(),
    "gradients in a mixture": cs.Mixture([(1, cs.Hamiltonian()), (1, cs.RandomWalk(0.2))]),
    "prior": cs.FromPrior(),
    "mixture": cs.Mixture([(1, cs.FromPrior()), (2, cs.RandomWalk(0.2)), (1, cs.Independent())]),
}


@pytest.mark.parametrize("name", PROPOSALS)
def test_reaches_the_exact_posterior(lopsided, name):
    idata = sample_compiled(lopsided, PROPOSALS[name], 20_000)
    assert_distribution(idata.posterior["theta"], st.beta(3, 8))


def test_the_assertion_detects_a_missing_hastings_term(lopsided, monkeypatch):
    monkeypatch.setattr(
        GivenIndependence, "log_density", lambda self, _, values: np.zeros(len(values))
    )
    theta = sample_compiled(lopsided, cs.Independent(st.beta(3, 3))).posterior["theta"].values
    assert get_max_z_score(theta, st.beta(3, 8)) > Z_LIMIT
    assert_distribution(theta, st.beta(5, 10))


@pytest.mark.parametrize("name", PROPOSALS)
def test_the_drivers_agree_to_rounding(lopsided, name):
    options = {"tune": 300, "draws": 300, "chains": 1, "initvals": {"theta": 0.6}}
    one = sample_compiled(lopsided, PROPOSALS[name], compute_convergence_checks=False, **options)
    other = sample_with_step(lopsided, PROPOSALS[name], **options)
    assert one.sample_stats["accepted"].sum() > 30
    np.testing.assert_allclose(one.posterior["theta"], other.posterior["theta"], rtol=1e-9)
    for statistic in ("accepted", "acceptance_rate", "lp"):
        np.testing.assert_allclose(
            one.sample_stats[statistic], other.sample_stats[statistic], rtol=1e-8
        )


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_a_fixed_step_is_not_tuned_and_is_on_the_constrained_scale(lopsided, driver):
    options = {"compute_convergence_checks": False} if driver is sample_compiled else {}
    idata = driver(lopsided, cs.RandomWalk(0.001, step="uniform"), 2000, tune=2000, **options)
    steps = np.abs(np.diff(idata.posterior["theta"]))
    assert 0.00099 < steps.max() <= 0.001


def test_the_acceptance_probability_is_the_likelihood_ratio_from_the_prior(lopsided):
    idata = sample_compiled(lopsided, cs.FromPrior())
    theta, stats = idata.posterior["theta"].values[0], idata.sample_stats.sel(chain=0)
    moved = stats["accepted"].values[1:] == 1
    assert (moved == (np.diff(theta) != 0)).all()
    ratio = np.minimum(1, ((1 - theta[1:]) / (1 - theta[:-1])) ** 5)
    np.testing.assert_allclose(stats["acceptance_rate"].values[1:][moved], ratio[moved])
    log_density = st.beta(3, 3).logpdf(theta) + 5 * np.log1p(-theta) + np.log(theta * (1 - theta))
    np.testing.assert_allclose(stats["lp"], log_density)


@pytest.fixture(scope="module")
def nested():
    """The bounds of b are random, so its Jacobian depends on a."""
    with pm.Model() as model:
        pm.Uniform("b", pm.Uniform("a", 0, 1), 1)
    return model


@pytest.mark.parametrize(
    "proposal",
    [
        cs.RandomWalk(0.3),
        cs.Independent(st.uniform()),
        cs.FromPrior(),
        {"a": cs.RandomWalk(0.4), "b": cs.RandomWalk(0.3)},
        {"a": cs.FromPrior(), "b": cs.FromPrior()},
    ],
    ids=str,
)
def test_jacobians_with_a_random_bound(nested, proposal):
    draws = 800 if "FromPrior" in str(proposal) else 40_000
    posterior = sample_compiled(nested, proposal, draws, tune=200).posterior
    assert_distribution(posterior["a"], st.uniform())
    assert_distribution((posterior["b"] - posterior["a"]) / (1 - posterior["a"]), st.uniform())


@pytest.fixture(scope="module")
def simplex():
    with pm.Model() as model:
        pm.Multinomial("y", 4, pm.Dirichlet("w", np.array([1.0, 2, 1])), observed=[3, 0, 1])
    return model


@pytest.mark.parametrize(
    "proposal",
    [
        None,
        cs.RandomWalk(0.2),
        cs.Independent(st.dirichlet([2, 1, 1])),
        cs.Independent(pm.Dirichlet.dist(np.ones(3))),
        cs.FromPrior(),
    ],
    ids=str,
)
def test_a_simplex(simplex, proposal):
    w = sample_compiled(simplex, proposal, 4000).posterior["w"].values
    assert_distribution(w[..., 0], st.beta(4, 4))
    assert_distribution(w[..., 2], st.beta(2, 6))


@pytest.mark.parametrize("proposal", [None, cs.FromPrior(), cs.Independent(st.beta(0.05, 0.05))])
def test_mass_that_rounds_onto_a_bound_is_kept(proposal):
    with pm.Model() as model:
        pm.Beta("theta", 0.05, 0.05)
    theta = sample_compiled(model, proposal).posterior["theta"].values
    assert_distribution(theta, st.beta(0.05, 0.05), levels=(0.05, 0.5, 0.8))


def test_the_order_of_vars_is_the_proposals_order(pair):
    proposal = cs.Independent(st.t(5, loc=[1.5, 0], scale=[1, 1]))
    step = cs.MetropolisHastings([pair["b"], pair["a"]], proposal, model=pair)
    idata = sample_with_step(pair, step=step)
    assert idata.sample_stats["accepted"].mean() > 0.5
    assert_distribution(idata.posterior["a"], st.norm())
    assert_distribution(idata.posterior["b"], st.gamma(3, scale=0.5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cs.RandomWalk(0), "scale must be positive"),
        (lambda: cs.RandomWalk([1, np.nan]), "scale must be positive"),
        (lambda: cs.RandomWalk(1, cov=[[1]]), "not both"),
        (lambda: cs.RandomWalk(cov=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: cs.RandomWalk(1, step="cauchy"), "step must be"),
        (lambda: cs.RandomWalk(1, space="log"), "space must be"),
        (lambda: cs.RandomWalk([1, 2]), "2 scales.*1 elements in theta"),
        (lambda: cs.Independent(st.beta), "frozen SciPy distribution"),
        (lambda: cs.Independent(st.norm(0, -1)), "invalid parameters"),
        (lambda: cs.Independent(st.uniform(0, 0.9)), "does not cover the support of theta"),
        (lambda: cs.Independent(pm.Uniform.dist(0.01, 1)), "does not cover the support"),
        (lambda: cs.Independent(st.poisson(1)), "is discrete"),
        (lambda: cs.Independent(st.multivariate_normal([0, 0])), "draws 2 elements"),
        (lambda: cs.Mixture([]), "at least one"),
        (lambda: cs.Mixture([(0, cs.RandomWalk())]), "weights must be positive"),
        (lambda: cs.Mixture([cs.RandomWalk()]), "pairs"),
        (lambda: cs.RandomWalk, "an instance of"),
        (lambda: {"phi": cs.RandomWalk()}, "'phi' is not a free variable"),
    ],
)
def test_a_bad_proposal_is_refused(lopsided, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cs.MetropolisHastings(proposal=make(), model=lopsided)


def test_proposals_that_cannot_work_on_a_model_are_refused(simplex):
    with pytest.raises(ValueError, match="jointly constrained"):
        sample_compiled(simplex, cs.Independent(st.uniform()))
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mean"), observed=0)
    with pytest.raises(ValueError, match="cannot draw from the prior of mean"):
        sample_compiled(model, cs.FromPrior())
    with pytest.raises(ValueError, match="does not cover"):
        sample_compiled(model, cs.Independent(st.uniform(-1000, 2000)))
