import pymc as pm
import pytest


@pytest.fixture(scope="session")
def lopsided():
    """0 of 5 under Beta(3, 3). The posterior, Beta(3, 8), shows any fault in the ratio."""
    with pm.Model() as model:
        pm.Binomial("y", 5, pm.Beta("theta", 3, 3), observed=0)
    return model


@pytest.fixture(scope="session")
def pair():
    """Independent a ~ Normal(0, 1) and b ~ Gamma(3, rate 2)."""
    with pm.Model() as model:
        pm.Normal("a")
        pm.Gamma("b", 3, 2)
    return model
