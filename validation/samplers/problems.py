"""The built-in problems: small, asymmetric and conjugate.

With so little data the prior, the likelihood and the Jacobian each shape the posterior, and no
symmetry lets a mistake in one of them cancel. The observed values only fix the data's shape.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm


def _define_real() -> None:
    mu = pm.Normal("mu", 1.0, 1.5)
    pm.Normal("y", mu, 1.5, observed=0.0)


def _define_positive() -> None:
    rate = pm.Gamma("rate", 1.5, 1.0)
    pm.Poisson("y", rate, observed=0)


def _define_unit_interval() -> None:
    theta = pm.Beta("theta", 1.5, 4.0)
    pm.Binomial("y", 5, theta, observed=0)


def _define_simplex() -> None:
    weights = pm.Dirichlet("weights", np.array([1.0, 2.0, 4.0]))
    pm.Multinomial("y", 4, weights, observed=np.array([0, 1, 3]))


def _define_correlated() -> None:
    intercept = pm.Normal("intercept", -1.0, 1.5)
    slope = pm.Normal("slope", 0.5, 1.0)
    pm.Normal("y", intercept + slope * np.array([1.0, 2.0]), 1.2, observed=np.zeros(2))


PROBLEMS: dict[str, Callable[[], None]] = {
    "unit_interval": _define_unit_interval,
    "positive": _define_positive,
    "real": _define_real,
    "correlated": _define_correlated,
    "simplex": _define_simplex,
}


def build_problem(name: str) -> pm.Model:
    """Build the built-in problem of that name."""
    if name not in PROBLEMS:
        raise ValueError(f"There is no built-in problem {name!r}; choose from {list(PROBLEMS)}.")
    with pm.Model(model=None) as model:
        PROBLEMS[name]()
    return model
