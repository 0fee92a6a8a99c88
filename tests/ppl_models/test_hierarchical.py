import numpy as np
import pytest
from scipy import special, stats

import ppl_models

SUCCESSES, TRIALS = np.array([0, 1, 7, 3, 12]), np.array([9, 12, 10, 20, 30])


def test_quadrature_agrees_with_gauss_legendre_on_scipys_beta_binomial():
    nodes, weights = special.roots_sh_legendre(200)
    mu, rho = (grid[..., None] for grid in np.meshgrid(nodes, nodes, indexing="ij"))
    a, b = mu * (1 - rho) / rho, (1 - mu) * (1 - rho) / rho
    mass = stats.betabinom.pmf(SUCCESSES, TRIALS, a, b).prod(axis=-1, keepdims=True)
    mass *= stats.beta.pdf(mu, 2, 3) * np.outer(weights, weights)[..., None]

    def mean(values):
        return (mass * values).sum(axis=(0, 1)) / mass.sum()

    found = ppl_models.hierarchical_quadrature(SUCCESSES, TRIALS, 2, 3)
    theta = stats.beta(a + SUCCESSES, b + TRIALS - SUCCESSES)
    assert found.log_evidence == pytest.approx(np.log(mass.sum()), abs=1e-6)
    assert found.marginals["mu"].mean() == pytest.approx(mean(mu).item(), rel=1e-4)
    assert found.marginals["rho"].mean() == pytest.approx(mean(rho).item(), rel=1e-4)
    assert found.theta_mean == pytest.approx(mean(theta.mean()))
    square = mean(theta.var() + theta.mean() ** 2)
    assert found.theta_sd == pytest.approx(np.sqrt(square - found.theta_mean**2), rel=1e-5)


def test_single_trials_say_nothing_about_the_concentration():
    outcomes = np.arange(30) < 4
    found = ppl_models.hierarchical_quadrature(outcomes, np.ones(30))
    assert found.log_evidence == pytest.approx(ppl_models.beta_log_evidence(outcomes=outcomes))
    assert found.marginals["rho"].cdf([0.01, 0.7]) == pytest.approx([0.01, 0.7], abs=1e-3)


def test_the_model_with_rates_has_the_stated_density():
    model = ppl_models.hierarchical_beta_binomial(SUCCESSES, TRIALS, 2, 3)
    theta = np.linspace(0.1, 0.5, 5)
    values = {
        v.name: special.logit(x) for v, x in zip(model.value_vars, [0.3, 0.2, theta], strict=True)
    }
    exact = stats.beta.logpdf(theta, 1.2, 2.8) + stats.binom.logpmf(SUCCESSES, TRIALS, theta)
    found = model.compile_logp(jacobian=False, mode="FAST_COMPILE")(values)
    assert found == pytest.approx(exact.sum() + stats.beta.logpdf(0.3, 2, 3))


@pytest.mark.parametrize(
    ("counts", "cause"),
    [(([1, 5], [2, 3]), "exceed trials: found 5 at index 1"), (([1], [2, 3]), "shapes")],
)
def test_bad_counts_are_named(counts, cause):
    with pytest.raises(ValueError, match=cause):
        ppl_models.hierarchical_beta_binomial(*counts)
