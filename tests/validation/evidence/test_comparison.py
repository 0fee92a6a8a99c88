import arviz as az
import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from validation import Evidence, bayes_factor, compare_evidence, log_evidence
from validation.evidence.observations import Observations


def make_observations(*arrays):
    with pm.Model() as model:
        for index, values in enumerate(arrays):
            pm.Normal(f"y{len(arrays)}{index}", observed=values)
    return Observations.from_model(model)


OBSERVATIONS = make_observations([0, 1, 1, 0])


def make_evidence(estimate, mcse=0.01, reliable=True, observations=OBSERVATIONS):
    return Evidence(estimate, mcse, reliable, "heavy tails", "bridge", 0.0, observations)


def test_identical_models_have_a_bayes_factor_of_one(get_problem, rng):
    problem = get_problem("regression", 10)
    result = bayes_factor(
        *(
            log_evidence(problem.sample_posterior(rng), problem.model, random_seed=rng)
            for _ in range(2)
        )
    )
    assert result.reliable
    assert 0 < abs(result.estimate) < 4 * result.mcse


def test_bayes_factor_value_and_headline():
    result = bayes_factor(make_evidence(-10, 0.03), make_evidence(-10 + np.log(5), 0.04))
    assert (result.factor, result.mcse) == pytest.approx((0.2, 0.05))
    assert "favour the second by 5 to 1" in repr(result)
    assert "neither" in repr(bayes_factor(make_evidence(-10), make_evidence(-10.01)))
    assert "first by 10^1000" in repr(
        bayes_factor(make_evidence(0), make_evidence(-1000 * np.log(10)))
    )


def test_unreliability_propagates():
    good, bad = make_evidence(-1), make_evidence(-2, reliable=False)
    assert "for the second model, heavy tails" in bayes_factor(good, bad).reason
    assert not bayes_factor(good, bad).reliable
    result = compare_evidence({"good": good, "<bad>": bad})
    assert not result.reliable
    assert list(result.table["reliable"]) == [True, False]
    assert "<bad>" not in result._repr_html_()


def test_probabilities_follow_the_prior_odds():
    models = {"a": make_evidence(-341_000 + np.log(2)), "b": make_evidence(-341_000)}
    table = compare_evidence(models, prior_odds={"b": 6, "a": 1}).table
    assert list(table.index) == ["b", "a"]
    assert list(table["probability"]) == pytest.approx([0.75, 0.25])
    assert list(table["log_bayes_factor"]) == pytest.approx([0, np.log(2)])
    assert list(table["probability_mcse"]) == pytest.approx([0.75 * 0.25 * 0.01 * 2**0.5] * 2)


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=6))
def test_probabilities_are_sorted_and_sum_to_one(estimates):
    table = compare_evidence({str(k): make_evidence(z) for k, z in enumerate(estimates)}).table
    assert table["probability"].sum() == pytest.approx(1)
    assert table["probability"].is_monotonic_decreasing
    assert table["log_evidence"].iloc[0] == max(estimates)


@pytest.mark.parametrize(
    "arrays", [[[0, 1, 1, 1]], [[1, 1, 0, 0]], [[0, 1, 1]], [[0, 1], [2, 0]], []]
)
def test_other_data_are_refused(arrays):
    other = make_evidence(-1, observations=make_observations(*arrays))
    with pytest.raises(ValueError, match="the first model and the second model differ"):
        bayes_factor(make_evidence(-1), other)
    with pytest.raises(ValueError, match="observed data of 'a' and 'b' differ"):
        compare_evidence({"a": make_evidence(-1), "b": other})


@pytest.mark.parametrize("arrays", [[[[-0.0, 1.0], [1.0, 0.0]]], [[0, 0], [1, 1]]])
def test_the_same_data_in_another_layout_are_accepted(arrays):
    assert (
        bayes_factor(
            make_evidence(-1), make_evidence(-3, observations=make_observations(*arrays))
        ).estimate
        == 2
    )


@pytest.mark.parametrize("odds", [{"a": 1}, {"a": 1, "b": 0}, {"a": 1, "b": np.nan}, [1, 2]])
def test_bad_prior_odds_are_refused(odds):
    with pytest.raises(ValueError, match="prior_odds must"):
        compare_evidence({"a": make_evidence(-1), "b": make_evidence(-2)}, odds)


def test_comparison_requires_two_evidence_results():
    with pytest.raises(TypeError, match="got float"):
        bayes_factor(-3.0, make_evidence(-1))
    with pytest.raises(ValueError, match="at least two"):
        compare_evidence({"a": make_evidence(-1)})


TERMS = {"null": [], "a": ["a"], "b": ["b"], "both": ["a", "b"]}
LOG_EVIDENCES = {"null": 0.0, "a": np.log(4), "b": np.log(0.5), "both": np.log(2)}


def test_inclusion_factors_of_independent_terms_ignore_independent_prior_odds():
    evidences = {name: make_evidence(value) for name, value in LOG_EVIDENCES.items()}
    terms = {name: ["Intercept", *model_terms] for name, model_terms in TERMS.items()}
    result = compare_evidence(evidences, {"null": 1, "a": 3, "b": 1, "both": 3}, terms=terms)
    assert list(result.inclusion.index) == ["a", "b"]
    assert list(result.inclusion["bayes_factor"]) == pytest.approx([4, 0.5])
    assert list(result.inclusion["prior"]) == pytest.approx([0.75, 0.5])
    assert list(result.inclusion["probability"]) == pytest.approx([12 / 13, 1 / 3])
    assert "Inclusion of terms" in repr(result)


def test_inclusion_factors_do_not_overflow():
    evidences = {"null": make_evidence(-5000), "a": make_evidence(0)}
    row = compare_evidence(evidences, terms={"null": [], "a": ["a"]}).inclusion.loc["a"]
    assert (row["log_bayes_factor"], row["mcse"]) == pytest.approx((5000, 0.01 * 2**0.5))


def sample_coefficients(rng):
    """Every included coefficient is Normal(2, 1), in a different position in each model."""
    return {
        name: az.from_dict(
            {"posterior": {"beta": rng.normal(2, 1, (2, 200, len(terms) + 1))}},
            coords={"term": [*terms[::-1], "Intercept"]},
            dims={"beta": ["term"]},
        )
        for name, terms in TERMS.items()
    }


def test_averaged_estimates_and_inclusion_factors_have_calibrated_errors(rng):
    z_scores, uppers = [], []
    for _ in range(60):
        evidences = {
            name: make_evidence(rng.normal(value, 0.1), 0.1)
            for name, value in LOG_EVIDENCES.items()
        }
        idatas = sample_coefficients(rng)
        result = compare_evidence(evidences, terms=TERMS, idatas=idatas, var_names="beta")
        averaged, inclusion = result.averaged.loc["beta[b]"], result.inclusion.loc["a"]
        assert (averaged["lower"], averaged["reliable"]) == (0, True)
        uppers.append(averaged["upper"])
        z_scores.append(
            [
                (averaged["mean"] - 2 / 3) / averaged["mcse"],
                (inclusion["log_bayes_factor"] - np.log(4)) / inclusion["mcse"],
            ]
        )
    p_values = stats.chi2.cdf(np.square(z_scores).sum(axis=0), len(z_scores))
    assert (np.abs(p_values - 0.5) < 0.5 - 1e-4).all()
    assert abs(np.mean(uppers) - stats.norm.isf(0.025 * 3, 2)) < 4 * stats.sem(uppers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"terms": {"a": ["a"]}}, "terms must have one entry for each"),
        ({"terms": dict.fromkeys(TERMS, "a")}, "a list of terms"),
        ({"var_names": None}, "pass the variables to average"),
        ({"var_names": ["typo"]}, r"var_names has \['typo'\]"),
    ],
)
def test_invalid_averaging_arguments_are_refused(arguments, message, rng):
    evidences = {name: make_evidence(value) for name, value in LOG_EVIDENCES.items()}
    defaults = {"idatas": sample_coefficients(rng), "var_names": "beta"}
    with pytest.raises((ValueError, TypeError), match=message):
        compare_evidence(evidences, **defaults | arguments)
