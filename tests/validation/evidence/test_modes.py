"""Draws that cover several separated modes, and densities of large data sets."""

from itertools import product

import arviz as az
import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from custom_steps.toolkit import NormalMixture, Target, label_modes
from validation import log_evidence

SIZE = 3
EYE = np.eye(SIZE)
CORRELATED_FACTOR = np.array([[1.0, 0, 0], [2, 0.3, 0], [-1, 1, 0.5]])
MIXTURES = {
    "unequal": (
        [0.6, 0.3, 0.1],
        [[0, 0, 0], [9, -7, 4], [-20, 9, 9]],
        [CORRELATED_FACTOR, EYE / 50, 2 * EYE],
    ),
    "minor": (
        [0.98, 0.02],
        [[0, 0, 0], [10, -10, 10]],
        [CORRELATED_FACTOR, CORRELATED_FACTOR.T / 3],
    ),
    "spike in a slab": ([0.5, 0.5], np.zeros((2, SIZE)), [10 * EYE, EYE / 100]),
    "signs": ([1 / 8] * 8, list(product([-2, 2], repeat=SIZE)), [EYE / 10] * 8),
}


@pytest.fixture(scope="module")
def model():
    """A mixture of Student-t distributions, which no normal fits exactly. Its evidence is one."""
    with pm.Model() as model:
        x = pm.Normal("x", shape=SIZE)
        means, inverses = pm.Data("means", np.zeros((2, SIZE))), pm.Data("inverses", [EYE, EYE])
        whitened = (inverses * (x - means)[:, None]).sum(axis=-1)
        terms = pm.Data("scales", np.zeros(2)) + pm.logp(pm.StudentT.dist(10), whitened).sum(
            axis=-1
        )
        pm.Potential("ratio", pm.math.logsumexp(terms) - pm.logp(pm.Normal.dist(), x).sum())
    return model


def sample_mixture(name, model, rng, repeated=0.0):
    mixture = NormalMixture(*(np.array(values, float) for values in MIXTURES[name]))
    data = {"scales": mixture.log_scales, "means": mixture.means, "inverses": mixture.inverses}
    pm.set_data(data, model=model)
    points = mixture.transform_standard(rng, rng.standard_t(10, (4000, SIZE)))
    moves = np.maximum.accumulate(np.where(rng.random(4000) < repeated, 0, np.arange(4000)))
    return az.from_dict({"posterior": {"x": points[moves].reshape(4, 1000, SIZE)}})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "max_mcse"),
    [("bridge", 0.01), ("chib-jeliazkov", 0.015), ("truncated-harmonic", 0.03)],
)
@pytest.mark.parametrize("name", MIXTURES)
def test_separated_modes_are_integrated_accurately(model, name, method, max_mcse, rng):
    result = log_evidence(sample_mixture(name, model, rng), model, method, random_seed=rng)
    assert result.reliable
    assert abs(result.estimate) < 4 * result.mcse < 4 * max_mcse


def test_mcse_is_calibrated_over_several_modes(model, rng, monkeypatch):
    monkeypatch.setattr("validation.evidence.fitted_model.find_missed_modes", lambda *_: None)
    runs = [
        log_evidence(sample_mixture("unequal", model, rng, repeated=0.6), model, random_seed=rng)
        for _ in range(50)
    ]
    chi_square = sum((run.estimate / run.mcse) ** 2 for run in runs)
    assert 1e-4 < stats.chi2.cdf(chi_square, len(runs)) < 1 - 1e-4


@given(
    st.sampled_from([stats.norm(), stats.cauchy(), stats.expon(), stats.uniform()]),
    st.integers(1, 12),
    st.integers(0, 2**32),
)
def test_a_unimodal_sample_has_one_label(distribution, size, seed):
    points = distribution.rvs((2000, size), random_state=np.random.default_rng(seed))
    assert not label_modes(points, distribution.logpdf(points).sum(axis=1)).any()


def test_reflection_preserves_the_mixture_density(rng):
    mixture = NormalMixture(
        np.array([0.7, 0.3]), np.array([[0.0], [2]]), np.array([[[1]], [[0.3]]])
    )
    components = stats.norm([0, 2], [1, 0.3])
    points = mixture.draw(rng, 20_000)
    assert np.allclose(
        np.exp(mixture.log_density(points)), components.pdf(points) @ mixture.weights
    )
    for values in points, mixture.reflect(rng, points):
        test = stats.kstest(values[:, 0], lambda x: components.cdf(x[:, None]) @ mixture.weights)
        assert test.pvalue > 1e-4


@pytest.mark.parametrize(("successes", "thinned"), [(20_000, True), (1, False)])
def test_many_rows_take_few_evaluations_if_the_posterior_is_normal(
    successes, thinned, rng, monkeypatch
):
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=np.arange(50_000) < successes)
    shapes = successes + 1, 50_001 - successes
    idata = az.from_dict({"posterior": {"p": rng.beta(*shapes, (4, 1000))}})
    counts, evaluate = [], Target.log_density
    monkeypatch.setattr(
        Target, "log_density", lambda self, rows: counts.append(len(rows)) or evaluate(self, rows)
    )
    result = log_evidence(idata, model, random_seed=rng)
    assert (sum(counts) < 4000) == thinned
    assert result.reliable
    assert abs(result.estimate - special.betaln(*shapes)) < 4 * result.mcse
    assert not thinned or result.mcse < 0.0003  # what all 4,000 draws give a normal posterior
