import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_models
from ppl_models import PARIS


@pytest.mark.parametrize(
    ("arguments", "binomial", "bernoulli"),
    [
        (PARIS, -13.109223, -341962.019333),
        ({**PARIS, "alpha": 3, "beta": 3}, -12.481373, -341961.391483),
        ({"successes": 2, "trials": 10}, np.log(1 / 11), np.log(1 / 495)),
    ],
)
def test_evidence_of_both_likelihoods(arguments, binomial, bernoulli):
    assert ppl_models.beta_log_evidence(**arguments) == pytest.approx(binomial, abs=1e-6)
    as_sequence = ppl_models.beta_log_evidence(**arguments, likelihood="bernoulli")
    assert as_sequence == pytest.approx(bernoulli, abs=1e-6)


@pytest.mark.parametrize("data", [{"successes": 1, "trials": 4}, {"outcomes": [0, 1, 0, 0]}])
def test_model_density_is_posterior_times_evidence(data):
    arguments = {**data, "alpha": 2, "beta": 0.5}
    log_joint = ppl_models.beta_bernoulli(**arguments).compile_logp(jacobian=False)
    posterior = ppl_models.beta_posterior(**arguments)
    for theta in (0.1, 0.7):
        expected = posterior.logpdf(theta) + ppl_models.beta_log_evidence(**arguments)
        assert log_joint({"theta_logodds__": np.log(theta / (1 - theta))}) == pytest.approx(
            expected
        )


@given(st.integers(0, 500), st.integers(0, 500), st.floats(0.01, 100), st.floats(0.01, 100))
def test_evidence_is_the_beta_binomial_probability(successes, failures, alpha, beta):
    expected = stats.betabinom(successes + failures, alpha, beta).logpmf(successes)
    found = ppl_models.beta_log_evidence(successes, successes + failures, alpha, beta)
    assert found == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ["beta_bernoulli", "beta_posterior", "beta_log_evidence"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"successes": 6, "trials": 5}, "cannot exceed trials"),
        ({"successes": -1, "trials": 5}, "successes must not be negative"),
        ({"successes": 1, "trials": 5.5}, "trials must be a whole number"),
        ({"successes": np.nan, "trials": 5}, "successes must be finite"),
        ({"successes": [0, 1], "trials": 2}, "outcomes="),
        ({"successes": 1, "trials": 5, "alpha": 0}, "alpha must be positive"),
        ({"outcomes": [0, 2]}, "only 0 and 1: found 2 at index 1"),
        ({"successes": 1, "trials": 2, "outcomes": [0, 1]}, "either"),
    ],
)
def test_bad_input_names_its_cause(name, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(ppl_models, name)(**arguments)
