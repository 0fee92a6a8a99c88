"""Bayes factors of hypotheses, against closed forms and quadrature."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import custom_steps as cs
from custom_steps.toolkit import Target
from tests import hypothesis_problems as problems
from tests.custom_steps.support import SEED
from validation import bayes_factor, evaluate_hypothesis, log_evidence
from validation.evidence.hypotheses.parser import parse_hypothesis
from validation.evidence.hypotheses.regions import Region

pytestmark = pytest.mark.slow


def assert_accurate(result, expected, max_mcse=0.08):
    assert result.reliable, result.reason
    assert abs(result.estimate - expected) < 4 * result.mcse < 4 * max_mcse


def make_idata(**draws):
    return az.from_dict({"posterior": draws})


@pytest.mark.parametrize(
    ("kind", "observed"),
    [
        ("direction", [0.05, 0, 0]),
        ("direction", [0.8, 0, 0]),
        ("interval", [0.1, 0, 0]),
        ("interval", [0.9, 0, 0]),
        ("order", [0, 0.1, 0.15]),
        ("order", [0.6, 0, -0.5]),
        ("order", [-1.1, 0, 1.1]),
        ("point", [0.1, 0, 0]),
        ("point", [0.85, 0, 0]),
    ],
    ids=str,
)
def test_normal_means(kind, observed, rng):
    idata, text = problems.sample_means(observed, rng), problems.MEANS_HYPOTHESES[kind]
    result = evaluate_hypothesis(idata, text, problems.get_means_model(), random_seed=rng)
    assert_accurate(result, problems.compute_means_log_factor(kind, observed))
    assert repr(text) in repr(result)


@pytest.fixture
def evaluate_means(rng):
    def evaluate(observed, text, against=None):
        idata = problems.sample_means(observed, rng)
        return evaluate_hypothesis(idata, text, problems.get_means_model(), against, rng)

    return evaluate


def test_overlapping_regions_share_their_error(evaluate_means):
    means, sd = problems.get_means_posterior([0.1, 0, 0])
    result = evaluate_means([0.1, 0, 0], "a > 0.001", against="a > 0")
    posterior, prior = stats.norm(means[0], sd), stats.norm()
    assert_accurate(
        result, np.diff(prior.logsf([0.001, 0]) - posterior.logsf([0.001, 0]))[0], 0.002
    )


def test_equality_and_order_on_a_deterministic(evaluate_means):
    means, sd = problems.get_means_posterior([0, 0.3, -0.2])
    expected = stats.norm.logpdf(0, means[1], sd * 2**0.5) - stats.norm.logpdf(0, 0, 2**0.5)
    expected += stats.norm.logsf(0, means[2], sd) - np.log(0.5)
    result = evaluate_means([0, 0.3, -0.2], "contrast == 0 & mean[c] > 0")
    assert_accurate(result, expected)
    assert result.names[1] == "the unrestricted model"


def test_a_region_with_two_separate_tails(evaluate_means):
    sd = problems.get_means_posterior([0, 0, 0])[1]
    probabilities = 2 * stats.norm.sf([0.6 / sd, 0.6])
    assert_accurate(
        evaluate_means([0, 0, 0], "abs(a) > 0.6"), -np.diff(special.logit(probabilities))[0]
    )


def test_a_point_far_in_the_priors_tail(evaluate_means):
    means, sd = problems.get_means_posterior([6, 0, 0])
    expected = stats.norm.logpdf(6, means[0], sd) - stats.norm.logpdf(6)
    assert_accurate(evaluate_means([6, 0, 0], "a == 6"), expected)


def test_contradictions_are_refused(evaluate_means):
    with pytest.raises(ValueError, match="found no parameter values that satisfy '1 < a < 0'"):
        evaluate_means([0, 0, 0], "1 < a < 0")
    with pytest.raises(ValueError, match=r"the prior rules out 'not \(exp\(a\) > 0\)'"):
        evaluate_means([0, 0, 0], "exp(a) > 0")
    with pytest.raises(ValueError, match="NaN at some draws"):
        evaluate_means([0, 0, 0], "log(a) > 0")


def test_unconverged_or_foreign_draws_are_not_trusted(rng):
    idata, model = problems.sample_means([0, 0, 0], rng), problems.get_means_model()
    idata["posterior"]["mean"][0] += 0.2
    assert "have not converged" in evaluate_hypothesis(idata, "a > 0", model, None, rng).reason
    idata["posterior"]["mean"][1:] += 0.2
    with pytest.raises(ValueError, match="do not belong"):
        evaluate_hypothesis(idata, "a > 0", model, None, rng)


def test_equal_rates(rng):
    successes, trials = np.array([10, 45]), 60
    with pm.Model() as model:
        pm.Binomial("y", trials, pm.Beta("rate", 1, 1, shape=2), observed=successes)
    idata = make_idata(rate=rng.beta(1 + successes, 1 + trials - successes, (4, 1000, 2)))
    expected = special.betaln(56, 66) - special.betaln(1 + successes, 61 - successes).sum()
    assert_accurate(evaluate_hypothesis(idata, "rate[0] == rate[1]", model, None, rng), expected)


def test_a_truncated_prior_and_a_point_on_its_boundary(rng):
    with pm.Model() as model:
        x = pm.Normal("x", transform=pm.distributions.transforms.log, initval=1)
        pm.Normal("y", x, 1, observed=1.0)
    posterior = stats.truncnorm(-(0.5**0.5), np.inf, 0.5, 0.5**0.5)
    idata = make_idata(x=posterior.rvs((4, 1000), random_state=rng))
    expected = special.logit(posterior.sf(1)) - special.logit(stats.halfnorm.sf(1))
    assert_accurate(evaluate_hypothesis(idata, "x > 1", model, None, rng), expected)
    expected = posterior.logpdf(0) - stats.halfnorm.logpdf(0)
    assert_accurate(evaluate_hypothesis(idata, "x == 0", model, None, rng), expected)


def test_a_discrete_variable(rng):
    with pm.Model() as model:
        pm.Normal("y", pm.DiscreteUniform("k", 0, 5), 0.5, observed=2.3)
    log_posterior = special.log_softmax(stats.norm.logpdf(2.3, np.arange(6), 0.5))
    idata = make_idata(k=rng.choice(6, (4, 1000), p=np.exp(log_posterior)))
    for text, expected in [
        ("k == 2", log_posterior[2] + np.log(6)),
        ("k > 4", special.logit(np.exp(log_posterior[5])) + np.log(5)),
    ]:
        assert_accurate(evaluate_hypothesis(idata, text, model, None, rng), expected)


@pytest.fixture(scope="module")
def sleep():
    differences = problems.load_sleep_differences()
    model = problems.build_t_test(differences)
    return differences, model, cs.sample(model=model, random_seed=SEED, quiet=True)


# Under the flat prior, a rejected candidate can make sigma ** 2 underflow.
@pytest.mark.filterwarnings("ignore::custom_steps.DensityWarning")
def test_the_jzs_t_test_on_the_sleep_data(sleep, rng):
    differences, model, idata = sleep
    expected = problems.compute_jzs_log_factor(differences)
    assert np.exp(expected) == pytest.approx(17.26, abs=0.005)
    null = problems.build_t_test(differences, has_effect=False)
    options = {"shared_improper": ["log_sigma"], "random_seed": rng}
    effect = log_evidence(idata, model, name="effect", **options)
    null_idata = cs.sample(model=null, random_seed=SEED, quiet=True)
    result = bayes_factor(effect, log_evidence(null_idata, null, name="null", **options))
    assert_accurate(result, expected, 0.005)
    assert "of 'effect' over 'null'" in repr(result)
    assert "improper prior of ['log_sigma']" in repr(effect)
    assert_accurate(evaluate_hypothesis(idata, "delta == 0", model, None, rng), -expected, 0.02)
    one_sided = problems.compute_jzs_log_factor(differences, bounds=(0, np.inf))
    assert_accurate(evaluate_hypothesis(idata, "delta > 0", model, "delta == 0", rng), one_sided)


def test_odds_that_depend_on_an_improper_prior_are_refused(rng):
    y = np.array([0.3, 1.1, 0.7, -0.2, 1.5])
    with pm.Model() as model:
        sigma = pm.Deterministic("sigma", pm.math.exp(pm.Flat("log_sigma")))
        pm.Normal("y", pm.Normal("mu", 0, sigma), sigma, observed=y)
    mean, squares = y.sum() / 6, y @ y - y.sum() ** 2 / 6
    sigmas = np.sqrt(squares / rng.chisquare(5, (4, 1000)))
    idata = make_idata(log_sigma=np.log(sigmas), mu=rng.normal(mean, sigmas / 6**0.5))
    for text in "sigma > 1", "mu > 0.5":
        with pytest.raises(ValueError, match="independent of 'log_sigma'"):
            evaluate_hypothesis(idata, text, model, None, rng)
    # The sign of mu does not depend on sigma.
    expected = special.logit(stats.t.cdf(mean / np.sqrt(squares / 30), 5))
    assert_accurate(evaluate_hypothesis(idata, "mu > 0", model, None, rng), expected)


def test_a_curved_equality(evaluate_means):
    means, sd = problems.get_means_posterior([0.5, 0.9, 0])

    def compute_density(first, second, sd):
        def evaluate(x):
            return stats.norm.pdf(x, first, sd) * stats.norm.pdf(x**2, second, sd)

        return integrate.quad(evaluate, -3, 3, points=[0.9])[0]

    expected = np.log(compute_density(*means[:2], sd) / compute_density(0, 0, 1))
    assert_accurate(evaluate_means([0.5, 0.9, 0], "b == a ** 2"), expected)


@pytest.fixture(scope="module")
def labelled_target():
    coords = {"term": ["age", "C(g)[T.b]", "x:z", "z"], "year": [2, 1]}
    with pm.Model(coords=coords) as model:
        z, count = pm.Normal("z", dims="term"), pm.Poisson("count", 3)
        pm.Deterministic("beta", 10 * z, dims="term")
        pm.Deterministic("1|site", z[:2, None] * z[None, 2:], dims=("year", None))
        pm.Deterministic("noisy", count + pm.Normal.dist())
    return Target.from_model(model)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("age > z[age]", [9]),
        ("beta['x:z'] ≥ 1e1 and x:z < beta[-1]", [20, 10]),
        ("C(g)[T.b] = beta[C(g)[T.b]] / 4, z == 0", [15, 40]),
        ("0 < 1|site[1, 0] <= 7", [6, 1]),
        ("-z[1]**2 + 2*(1 - z[0]*3) - 1 > sqrt(z[3]) - 2^-1", [-10.5]),
        ("count > 4.0 & count >= 5 & count / 2 > 1", [0.5, 0.5, 1.5]),
    ],
)
def test_text_is_parsed_to_its_margins(labelled_target, text, expected):
    margins = [comparison.margin for comparison in parse_hypothesis(text, labelled_target)[0]]
    graphs = labelled_target.model.replace_rvs_by_values(margins)
    values = labelled_target.evaluate(graphs, np.array([[1.0, 2, 3, 4, 5]]))
    assert np.ravel(values) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a number or one of 'z', 'count'"),
        ("age", "expected one of <"),
        ("ages > 0", "at 'ages > 0'"),
        ("age != 0", "at '!= 0'"),
        ("age > 0 or count > 0", "at 'or count > 0'"),
        ("beta > 0", r"has shape \(4,\)"),
        ("beta[4] > 0", "must be one of 'age'"),
        ("1|site[0, 0] > 0", "must be one of '2', '1'"),
        ("1|site[1] > 0", "takes 2 index"),
        ("count[0] > 0", "is a scalar"),
        ("noisy > 0", "is random"),
        ("2 > 1", "reads no free variable"),
        ("age > 1e999", "not finite"),
        ("print(age) > 0", "expected a number"),
        ("(" * 40 + "age", "nested more than"),
        ("age > 0 & " * 200, "at most 1000 characters"),
    ],
)
def test_invalid_text_is_refused(labelled_target, text, message):
    with pytest.raises(ValueError, match=message):
        parse_hypothesis(text, labelled_target)


@given(st.lists(st.sampled_from([">", ">="]), min_size=1, max_size=4), st.integers(0, 2**32))
def test_a_region_and_its_complement_partition_the_margins(relations, seed):
    margins = np.random.default_rng(seed).integers(-1, 2, (100, len(relations)))
    regions = Region.from_relations("", relations), Region.from_complement("", relations)
    masks = [part.contains(margins) for region in regions for part in region.conjunctions]
    assert (np.sum(masks, axis=0) == 1).all()
