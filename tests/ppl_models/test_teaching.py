import numpy as np
import pymc as pm
import pytest

import ppl_models


@pytest.mark.parametrize("name", ["standard_normal", "correlated_normal", "two_modes"])
def test_stated_density_is_the_models(name):
    target = getattr(ppl_models, name)()
    start = target.start["x"]
    log_density = pm.logp(target.model["x"], start).eval(mode="FAST_COMPILE")
    assert np.exp(log_density) == pytest.approx(target.density(start))


def test_moments_and_quantiles_of_two_modes_follow_from_its_density():
    target = ppl_models.two_modes(distance=6, weight=0.2)
    exact, x = target.exact["x"], np.linspace(-12, 12, 24_001)
    mass = target.density(x) / 1000
    assert exact.mean() == pytest.approx(mass @ x)
    assert exact.var() == pytest.approx(mass @ x**2 - (mass @ x) ** 2)
    assert mass[x < exact.ppf(0.4)].sum() == pytest.approx(0.4, abs=1e-3)
