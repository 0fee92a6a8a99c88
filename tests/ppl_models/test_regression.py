import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import ppl_models


def test_density_and_gradient_are_exact_at_a_linear_predictor_of_1000():
    model = ppl_models.logistic([1.0, -1.0, 1.0, -1.0], [1, 1, 0, 0], prior_mean=1, prior_sd=100)
    evaluate = model.compile_fn([model.logp(), model.dlogp()])
    for beta in (1000.0, -1000.0):
        log_density, gradient = evaluate({"beta": np.array([beta])})
        assert log_density == pytest.approx(-2000 + stats.norm(1, 100).logpdf(beta), rel=1e-12)
        assert gradient == pytest.approx(-2 * np.sign(beta) - (beta - 1) / 100**2)


def test_columns_of_a_frame_name_the_coefficients():
    model = ppl_models.logistic(pd.DataFrame({"one": [1, 1], "age": [20, 30]}), [True, False])
    assert model.coords["coefficient"] == ("one", "age")


def test_simulated_outcomes_have_the_stated_probability():
    X = np.tile([1.0, 2.0], (10_000, 1))
    y = ppl_models.simulate_logistic(X, [0.5, -1], random_seed=1)
    assert stats.binomtest(y.sum(), len(y), special.expit(-1.5)).pvalue > 1e-4
    assert (y == ppl_models.simulate_logistic(X, [0.5, -1], random_seed=1)).all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, 2], [0, 2]), "y must hold only 0 and 1"),
        (([[1, 2], [3, np.nan]], [0, 1]), "X must be finite.* at index 1, 1"),
        ((["a", "b"], [0, 1]), "X must hold only numbers"),
        (([1, 2, 3], [0, 1]), "X has 3 rows, but y has 2"),
        (([], []), "rows and columns"),
        (([1, 2], [0, 1], [0, 0]), "prior_mean must be one number or one for each"),
        (([1, 2], [0, 1], 0, 0), "prior_sd must be positive"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ppl_models.logistic(*arguments)


@pytest.mark.parametrize(("successes", "prior_sd"), [(3, 2.0), (10, 50.0)])
def test_quadrature_matches_adaptive_integration(successes, prior_sd):
    def moment(power, upper=1000):
        def integrand(b):
            likelihood = special.expit(b) ** successes * special.expit(-b) ** (10 - successes)
            return b**power * likelihood * stats.norm.pdf(b, 1, prior_sd)

        return integrate.quad(integrand, -100, upper, points=[-5, -2], epsabs=0, limit=200)[0]

    exact = ppl_models.logistic_quadrature(np.ones(10), np.arange(10) < successes, 1, prior_sd)
    mass, mean = moment(0), moment(1) / moment(0)
    assert exact.log_evidence == pytest.approx(np.log(mass), abs=1e-7)
    assert exact.mean[0] == pytest.approx(mean)
    assert exact.sd[0] == pytest.approx(np.sqrt(moment(2) / mass - mean**2))
    assert moment(0, exact.marginals[0].ppf(0.9)) / mass == pytest.approx(0.9, abs=1e-5)


@pytest.mark.parametrize("size", [2, 3])
def test_quadrature_matches_a_plain_grid_on_correlated_coefficients(size):
    X = np.random.default_rng(0).normal(1, 1, (12, size))
    y, prior_sd = np.arange(12) % 3 == 0, np.array([1.0, 0.7, 0.5])[:size]
    grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 61)] * size), axis=-1).reshape(-1, size)
    mass = stats.bernoulli.pmf(y, special.expit(grid @ X.T)).prod(axis=1)
    mass *= stats.norm.pdf(grid, 0, prior_sd).prod(axis=1) * 0.2**size
    mean = mass @ grid / mass.sum()
    sd = np.sqrt(mass @ (grid - mean) ** 2 / mass.sum())

    exact = ppl_models.logistic_quadrature(X, y, prior_sd=prior_sd)
    assert exact.log_evidence == pytest.approx(np.log(mass.sum()), abs=1e-5)
    assert exact.mean == pytest.approx(mean, abs=1e-5)
    assert [marginal.std() for marginal in exact.marginals] == pytest.approx(sd, rel=1e-4)


def test_quadrature_refuses_many_coefficients():
    with pytest.raises(ValueError, match="at most 3"):
        ppl_models.logistic_quadrature(np.eye(4), [0, 1, 0, 1])
