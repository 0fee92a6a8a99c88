"""Small targets that show how Metropolis-Hastings behaves, with their exact answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from scipy import stats

from ppl_models import checks


@dataclass(frozen=True, eq=False)
class TeachingTarget:
    """A normalised density over one variable ``x``, so that its log evidence is 0.

    Attributes
    ----------
    model
        The PyMC model.
    start
        An instructive starting point, for ``initvals=``.
    exact
        The marginal distributions, for ``compare_to_exact(idata, exact)``.
    density
        The joint density at an array of points, coordinates last, for curves and contours.
    """

    model: pm.Model
    start: dict[str, Any]
    exact: dict[str, Any]
    density: Callable[[np.ndarray], np.ndarray]


def standard_normal() -> TeachingTarget:
    """Return a standard normal in one dimension, started out in its tail at -3."""
    with pm.Model(model=None) as model:
        pm.Normal("x")
    return TeachingTarget(model, {"x": -3.0}, {"x": stats.norm()}, stats.norm.pdf)


def correlated_normal(correlation: float = 0.8) -> TeachingTarget:
    """Return two correlated standard normals, started off their ridge at (1.5, 0)."""
    if not -1 < correlation < 1:
        raise ValueError(f"correlation must lie strictly between -1 and 1, not {correlation}")
    covariance = np.array([[1, correlation], [correlation, 1]], dtype=float)
    with pm.Model(model=None) as model:
        pm.MvNormal("x", mu=np.zeros(2), cov=covariance)
    density = stats.multivariate_normal(cov=covariance).pdf
    return TeachingTarget(model, {"x": np.array([1.5, 0.0])}, {"x": [stats.norm()] * 2}, density)


def two_modes(distance: float = 8.0, weight: float = 0.3) -> TeachingTarget:
    """Return a mixture of two normals of sd 1, started in the left one, which holds `weight`."""
    if not 0 < weight < 1:
        raise ValueError(f"weight must lie strictly between 0 and 1, not {weight}")
    half = float(checks.check_positive("distance", distance)) / 2
    with pm.Model(model=None) as model:
        pm.NormalMixture("x", w=[weight, 1 - weight], mu=[-half, half], sigma=1.0)
    exact = _TwoNormals(name="two_modes")(half, weight)
    return TeachingTarget(model, {"x": -half}, {"x": exact}, exact.pdf)


class _TwoNormals(stats.rv_continuous):
    def _pdf(self, x: np.ndarray, half: float, weight: float) -> np.ndarray:
        return weight * stats.norm.pdf(x + half) + (1 - weight) * stats.norm.pdf(x - half)

    def _cdf(self, x: np.ndarray, half: float, weight: float) -> np.ndarray:
        return weight * stats.norm.cdf(x + half) + (1 - weight) * stats.norm.cdf(x - half)

    def _stats(self, half: float, weight: float) -> tuple[float, float, None, None]:
        return half * (1 - 2 * weight), 1 + 4 * half**2 * weight * (1 - weight), None, None
