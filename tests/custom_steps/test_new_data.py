"""Cached results are invalidated when a model's data change."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.stats as st

from custom_steps.target import Target
from tests.custom_steps.support import assert_distribution, sample_compiled


def test_set_data_updates_the_category_count():
    with pm.Model() as model:
        pm.Categorical("k", pm.Data("probabilities", np.full(5, 1 / 5)))
        sample_compiled(model)
        pm.set_data({"probabilities": np.full(20, 1 / 20)})
    assert_distribution(sample_compiled(model).posterior["k"], st.randint(0, 20))


@pytest.mark.parametrize("has_design", [True, False])
def test_regression_accepts_zero_exposure_and_empty_data(has_design):
    with pm.Model() as model:
        a, exposure = pm.Flat("a"), pm.Data("exposure", np.ones(3))
        predictor = a + pt.log(exposure) if has_design else pt.log(exposure + a**2) + a
        pm.Poisson("y", pt.exp(predictor), observed=pm.Data("counts", np.array([0, 2, 1])))
    Target.from_model(model)
    for exposure, counts in [([0.0, 1, 2], [0, 2, 1]), ([0.0, 1, 2], [1, 2, 1]), ([], [])]:
        pm.set_data({"exposure": exposure, "counts": np.array(counts, int)}, model)
        expected = st.poisson.logpmf(counts, exposure).sum()
        assert Target.from_model(model).log_density([[0.0]])[0] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["shared", "constant", "closure"])
def test_in_place_data_edits_are_detected(kind):
    values = np.eye(1000)[0]
    data = pt.as_tensor(values) if kind == "constant" else pytensor.shared(values, borrow=True)
    with pm.Model() as model:
        if kind == "closure":
            pm.CustomDist("a", logp=lambda a: -((a - data) ** 2).sum())
        else:
            pm.Potential("fit", -((pm.Flat("a") - data) ** 2))
    assert Target.from_model(model).log_density([[0.0]])[0] == pytest.approx(-1)
    values[1] = 3
    assert Target.from_model(model).log_density([[0.0]])[0] == pytest.approx(-10)
    if kind == "shared":  # as between two steps
        target = Target.from_model(model)
        values[:] = 1
        target.refresh()
        assert target.log_density([[0.0]])[0] == pytest.approx(-1000)


def test_set_data_updates_the_initial_point():
    with pm.Model() as model:
        pm.Normal("a", pm.Data("mean", 0.0))
    Target.from_model(model)
    pm.set_data({"mean": 7.0}, model)
    assert Target.from_model(model).origin == [7]
