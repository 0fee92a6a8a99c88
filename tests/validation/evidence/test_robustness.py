"""Bayes factors over a range of prior widths, and evidences under shared improper priors."""

from dataclasses import replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from custom_steps.toolkit import Target
from tests import hypothesis_problems as problems
from validation import bayes_factor, evaluate_prior_robustness, log_evidence
from validation.evidence.prior.mass import estimate_log_prior_mass

WIDTHS = [0.01, 0.3, 1, 10]


def assert_accurate(result, expected):
    table = result.table
    assert result.reliable, result.reason
    assert (np.abs(table["log_bayes_factor"] - expected) < 4 * table["mcse"]).all()
    assert table["mcse"].max() < 0.08


@pytest.mark.parametrize(("kind", "observed"), [("point", 0.25), ("direction", 0.45)])
def test_a_hypothesis_is_reweighted_or_refitted(kind, observed, rng):
    data, model = [observed, 0, 0], problems.get_means_model()
    idata, hypothesis = problems.sample_means(data, rng), problems.MEANS_HYPOTHESES[kind]
    result = evaluate_prior_robustness(
        idata, "width", WIDTHS, model=model, hypothesis=hypothesis, random_seed=rng
    )
    assert_accurate(result, [problems.compute_means_log_factor(kind, data, w) for w in WIDTHS])
    assert result.table["refitted"][0.01]
    assert not result.table["refitted"][10]
    assert model["width"].get_value() == 1
    ax = result.plot().axes[0]
    assert list(ax.lines[1].get_ydata()) == list(result.table["log_bayes_factor"])
    assert hypothesis in ax.get_title()
    plt.close("all")


def test_a_complement_grows_with_the_support(rng):
    with pm.Model() as model:
        width = pm.Data("width", 1.0)
        pm.Normal("y", pm.Uniform("x", -width, width), 2, observed=0.0)
    draws = stats.truncnorm(-0.5, 0.5, 0, 2).rvs((4, 1000), random_state=rng)
    idata = az.from_dict({"posterior": {"x": draws}})
    result = evaluate_prior_robustness(
        idata, "width", [3], model=model, hypothesis="0 < x < 1.5", random_seed=rng
    )
    posterior = special.erf(1.5 / 8**0.5) / special.erf(3 / 8**0.5) / 2
    assert_accurate(result, [0, special.logit(posterior) - special.logit(0.25)])


def test_two_models_with_a_growing_support(rng):
    with pm.Model() as bounded:
        x = pm.Normal("x")
        pm.Potential("bound", pm.math.where(abs(x) < pm.Data("width", 1.0), 0, -np.inf))
        pm.Normal("y", x, 1, observed=1.0)
    with pm.Model() as unbounded:
        pm.Normal("y", pm.Normal("x", 0, pm.Data("width", 1.0)), 1, observed=1.0)
    posterior, widths = stats.norm(0.5, 0.5**0.5), np.array([0.9, 1, 1.3])
    uniforms = rng.uniform(*posterior.cdf([-1, 1]), (4, 1000))
    idata = az.from_dict({"posterior": {"x": posterior.ppf(uniforms)}})
    other = az.from_dict({"posterior": {"x": posterior.rvs((4, 1000), random_state=rng)}})
    options = {"model": bounded, "potentials": "prior", "random_seed": rng}
    result = evaluate_prior_robustness(
        idata, "width", widths, against=(other, unbounded), **options
    )
    retained = (posterior.cdf(widths) - posterior.cdf(-widths)) / special.erf(widths / 2**0.5)
    expected = np.log(retained) + stats.norm.logpdf(1, 0, 2**0.5)
    assert_accurate(result, expected - stats.norm.logpdf(1, 0, np.hypot(1, widths)))
    assert list(result.table["refitted"]) == [False, False, True]

    evidence = log_evidence(other, unbounded, name="unbounded", random_seed=rng)
    result = evaluate_prior_robustness(idata, "width", [0.9], against=evidence, **options)
    assert_accurate(result, np.log(retained[:2]))
    assert "over 'unbounded'" in repr(result)
    unreliable = replace(evidence, reliable=False, reason="heavy tails")
    result = evaluate_prior_robustness(idata, "width", [1], against=unreliable, **options)
    assert (result.reliable, result.reason) == (False, "at width = 1, heavy tails")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"width_name": "observed"}, ValueError, r"scalar pm.Data are \['width'\]"),
        ({"widths": [1, 0]}, ValueError, "positive and finite"),
        ({"widths": range(1, 500)}, ValueError, "1 to 200 values"),
        ({"hypothesis": None}, TypeError, "or a second model"),
        ({"against": 3}, TypeError, "is a str"),
    ],
)
def test_invalid_arguments_are_refused(arguments, error, message, rng):
    defaults = {"width_name": "width", "model": problems.get_means_model(), "hypothesis": "a > 0"}
    with pytest.raises(error, match=message):
        evaluate_prior_robustness(problems.sample_means([0, 0, 0], rng), **defaults | arguments)


Y = np.array([0.3, 1.1, 0.7, -0.2, 1.5])


def build_scale_model(exponent):
    with pm.Model() as model:
        sigma = pm.HalfFlat("sigma")
        pm.Potential("jeffreys", -exponent * pm.math.log(sigma))
        mu = pm.MvNormal("mu", 0, np.eye(1) * sigma**2, shape=1)
        pm.Normal("y", mu, sigma, observed=Y)
    return model


def estimate_scale_evidence(rng, exponent=1):
    """Return the evidence under a prior of sigma ** -exponent, and its exact value."""
    squares, degrees = Y @ Y - Y.sum() ** 2 / 6, 4 + exponent
    sigma = np.sqrt(squares / rng.chisquare(degrees, (4, 1000)))
    mu = rng.normal(Y.sum() / 6, sigma / 6**0.5)[..., None]
    idata = az.from_dict({"posterior": {"sigma": sigma, "mu": mu}})
    options = {"potentials": "prior", "shared_improper": ["sigma"], "random_seed": rng}
    expected = special.gammaln(degrees / 2) - degrees / 2 * np.log(squares / 2) - np.log(2)
    expected -= 2.5 * np.log(2 * np.pi) + np.log(6) / 2
    return log_evidence(idata, build_scale_model(exponent), **options), expected


def test_only_the_same_improper_prior_can_be_compared(rng):
    (jeffreys, expected), (other, _) = (estimate_scale_evidence(rng, power) for power in (1, 2))
    assert jeffreys.reliable
    assert abs(jeffreys.estimate - expected) < 4 * jeffreys.mcse < 0.04
    assert bayes_factor(jeffreys, jeffreys).estimate == 0
    proper = replace(jeffreys, improper_prior=type(other.improper_prior)())
    for evidence in other, proper:
        with pytest.raises(ValueError, match=r"improper priors of .* differ"):
            bayes_factor(jeffreys, evidence)


def test_invalid_shared_improper_priors_are_refused(rng):
    draws = {"sigma": rng.uniform(0.5, 1, (4, 1000)), "mu": rng.uniform(0.5, 1, (4, 1000))}
    idata = az.from_dict({"posterior": draws})
    with pm.Model() as model:
        sigma = pm.HalfFlat("sigma")
        pm.Normal("y", 0, pm.Normal("mu", 1, sigma), observed=Y)
    for names, message in [
        (["typo"], r"names \['typo'\]"),
        (["sigma", "mu"], "'mu', whose prior is proper"),
        ([], "or name it in shared_improper"),
    ]:
        with pytest.raises(ValueError, match=message):
            log_evidence(idata, model, shared_improper=names)
    with pytest.raises(ValueError, match="needs a proper prior"):
        log_evidence(idata, model, "harmonic", shared_improper=["sigma"])
    # The mass of mu > 0 depends on sigma, so no constant normalises it.
    points = np.column_stack([np.log(draws["sigma"].ravel()), draws["mu"].ravel()])
    with pytest.raises(ValueError, match="same mass for all values of 'sigma'"):
        estimate_log_prior_mass(Target.from_model(model), [], points, rng, [sigma])
