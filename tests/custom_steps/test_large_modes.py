"""A small variable's modes are found in a model that is too large for a joint search."""

import numpy as np
import pymc as pm
import pytest
import scipy.stats as st
import xarray as xr

import validation
from tests.custom_steps.support import SEED, assert_mean, sample_compiled

GRID = np.linspace(-12, 12, 24001)
CLUSTERED_DATA = np.array([-6, -6.1, -5.9, 2, 2.1, 1.9])


def add_squared_likelihood(x):
    pm.Normal("w", x**2, 0.3, observed=9.0)
    return st.norm.logpdf(9, GRID**2, 0.3)


def add_cauchy_likelihood(x):
    pm.Cauchy("w", x, 0.1, observed=CLUSTERED_DATA)
    return st.cauchy.logpdf(CLUSTERED_DATA, GRID[:, None], 0.1).sum(axis=1)


def build_with_regression(likelihood):
    """Return the model, and the exact probability that x is positive."""
    design, y = np.hsplit(np.random.default_rng(0).normal(size=(160, 71)), [70])
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("b", shape=70), 1, observed=y[:, 0])
        density = np.exp(likelihood(pm.Normal("x", 1, 4)) + st.norm.logpdf(GRID, 1, 4))
    return model, density[GRID > 0].sum() / density.sum()


@pytest.mark.parametrize("likelihood", [add_squared_likelihood, add_cauchy_likelihood])
def test_mode_weights_are_correct(likelihood):
    model, share = build_with_regression(likelihood)
    assert_mean(1.0 * (sample_compiled(model, draws=None).posterior["x"] > 0), share)


def test_the_evidence_detects_draws_of_one_sign():
    model, _ = build_with_regression(add_squared_likelihood)
    posterior = sample_compiled(model, draws=None).posterior.to_dataset()
    folded = xr.DataTree.from_dict({"posterior": posterior.assign(x=abs(posterior["x"]))})
    result = validation.log_evidence(folded, model, random_seed=SEED)
    assert not result.reliable
    assert "'x' changes sign" in result.reason
