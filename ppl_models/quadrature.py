"""The posterior and evidence of a small logistic regression, by quadrature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import interpolate, special, stats

from ppl_models.regression import check_regression

MAX_COEFFICIENTS = 3
MAX_GRID_POINTS = 5_000_000


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The exact answers for a logistic regression.

    Attributes
    ----------
    log_evidence
        The log probability of the sequence of outcomes.
    mean, sd
        The posterior moments of each coefficient.
    marginals
        Each coefficient's posterior as a frozen SciPy distribution, for
        ``compare_to_exact(idata, {"beta": marginals})``.
    """

    log_evidence: float
    mean: np.ndarray
    sd: np.ndarray
    marginals: tuple[Any, ...]


def logistic_quadrature(
    X: ArrayLike, y: ArrayLike, prior_mean: ArrayLike = 0.0, prior_sd: ArrayLike = 10.0
) -> Quadrature:
    """Integrate the model that `logistic` builds from the same arguments, up to 3 coefficients.

    The trapezoidal rule runs on a grid that is whitened at the mode and stretched by sinh, where
    it converges geometrically. The grid grows until its edge holds no mass and every other node
    gives the same integral; a posterior that the largest grid cannot resolve is refused.
    """
    X, y, mean, sd = check_regression(X, y, prior_mean, prior_sd)
    size = len(mean)
    if size > MAX_COEFFICIENTS:
        raise ValueError(f"Quadrature takes at most {MAX_COEFFICIENTS} coefficients, not {size}")
    signed = X * (2 * y - 1)[:, None]

    def log_joint(points: np.ndarray) -> np.ndarray:
        blocks = np.array_split(points, min(len(points), 1 + len(points) * len(y) // 2**18))
        likelihood = [special.log_expit(block @ signed.T).sum(axis=1) for block in blocks]
        return np.concatenate(likelihood) + stats.norm.logpdf(points, mean, sd).sum(axis=1)

    # Newton's method, with the best of many step lengths. It only has to centre the grid.
    mode = np.zeros(size)
    for _ in range(100):
        miss = special.expit(-signed @ mode)
        covariance = np.linalg.inv((signed.T * miss * (1 - miss)) @ signed + np.diag(sd**-2))
        gradient = miss @ signed - (mode - mean) / sd**2
        if gradient @ covariance @ gradient < 1e-8:
            break
        candidates = mode + np.outer(0.5 ** np.arange(30), covariance @ gradient)
        mode = candidates[log_joint(candidates).argmax()]

    grids = [integrate(log_joint, mode, covariance, first) for first in range(size)]
    means, sds = np.transpose([g.moments(g.points[:, first]) for first, g in enumerate(grids)])
    return Quadrature(grids[0].log_integral, means, sds, tuple(g.marginal() for g in grids))


@dataclass(frozen=True, eq=False)
class GridIntegral:
    """A density on a grid: its points and their shares, and one coordinate's mass in fine bins."""

    log_integral: float
    points: np.ndarray
    mass: np.ndarray
    bins: np.ndarray
    edges: np.ndarray

    def moments(self, values: np.ndarray) -> tuple[float, float]:
        """Return the mean and sd of a function's values at the points."""
        mean = self.mass @ values
        return mean, np.sqrt(self.mass @ (values - mean) ** 2)

    def marginal(self, increasing: Callable[[np.ndarray], np.ndarray] = np.positive) -> Any:
        """Return the distribution of an increasing function of that coordinate."""
        edges = increasing(self.edges)
        # SciPy's moments of a histogram cancel unless it is centred.
        centre = edges[np.searchsorted(self.bins.cumsum(), 0.5)]
        # Far out, a bounded function rounds many edges to one.
        shifted, kept = np.unique(edges - centre, return_index=True)
        bins = np.add.reduceat(self.bins, kept[:-1])
        return stats.rv_histogram((bins, shifted), density=False)(centre)


def integrate(
    log_joint: Callable[[np.ndarray], np.ndarray],
    mode: np.ndarray,
    covariance: np.ndarray,
    first: int,
) -> GridIntegral:
    """Integrate a density around its mode, and resolve the marginal of the coordinate `first`."""
    size = len(mode)
    # With this order, the coefficient varies along the grid's first axis only.
    order = np.roll(np.arange(size), -first)
    factor = 2 * np.linalg.cholesky(covariance[np.ix_(order, order)])
    reach, nodes = 2.5, 1025 if size == 1 else 49
    while nodes**size <= MAX_GRID_POINTS:
        axis, step = np.linspace(-reach, reach, nodes, retstep=True)
        grid = np.stack(np.meshgrid(*[axis] * size, indexing="ij"), axis=-1).reshape(-1, size)
        points = mode + np.sinh(grid) @ factor[np.argsort(order)].T
        log_mass = log_joint(points) + np.log(np.cosh(grid) * step * factor.diagonal()).sum(axis=1)
        mass = special.softmax(log_mass).reshape([nodes] * size)
        if mass[(slice(1, -1),) * size].sum() < 1 - 1e-10:
            reach += 1
        elif abs(mass[(slice(None, None, 2),) * size].sum() * 2**size - 1) > 1e-4:
            nodes = 4 * (nodes * 3 // 8) + 1
        else:
            break
    else:
        raise ValueError(
            "The posterior is too far from normal for quadrature, as with separated data under a "
            "wide prior. Use a smaller prior_sd or fewer coefficients."
        )
    weights = mass.reshape(nodes, -1).sum(axis=1)
    edges = np.linspace(-reach, reach, 20_001)
    bins = np.diff(interpolate.CubicSpline(axis, weights).antiderivative()(edges)).clip(0)
    edges = mode[first] + factor[0, 0] * np.sinh(edges)
    log_integral = float(special.logsumexp(log_mass))
    return GridIntegral(log_integral, points, mass.ravel(), bins / bins.sum(), edges)
