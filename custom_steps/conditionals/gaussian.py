"""The interface that the Gaussian conditionals of group effects and of coupled effects share.

A conditional q(u | theta) of latent variables u is a triangular map u = m(theta) + L(theta) z of
standard normal z. It is a deterministic function of theta, so it serves both as a proposal and as
a change of variables, and a poor fit never biases a result.

There are two implementations of the fit. `grouped` needs no gradient: it takes differences of all
groups at once, and its cost is linear in the number of groups. `coupled` differentiates the
gradient, and factorises a matrix that may be dense. Neither can use `approximations.laplace`,
whose dense differences take a number of evaluations that is quadratic in the size of u; both use
it for the marginal of theta.
"""

from abc import ABC, abstractmethod

import numpy as np


class GaussianFit(ABC):
    """The conditional at the `theta` of each of some whole `points`."""

    points: np.ndarray
    columns: np.ndarray
    """The columns of u."""

    @property
    @abstractmethod
    def log_jacobians(self) -> np.ndarray:
        """The log determinant of L, for each point."""

    @abstractmethod
    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Return z for the latent variables of each row of `points`."""

    @abstractmethod
    def unwhiten(self, whitened: np.ndarray) -> np.ndarray:
        """Return whole points whose z is `whitened`: one row for all, or a row for each."""

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Return the points with their latent variables drawn from the conditional."""
        return self.unwhiten(rng.standard_normal((len(self.points), len(self.columns))))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return log q of the latent variables of each row of `points`."""
        squared_norms = np.square(self.whiten(points)).sum(axis=1)
        return -(squared_norms + len(self.columns) * np.log(2 * np.pi)) / 2 - self.log_jacobians


class Conditional(ABC):
    """A Gaussian approximation to the conditional of some latent variables."""

    @abstractmethod
    def fit(self, points: np.ndarray) -> GaussianFit:
        """Fit the conditional given the other variables of each row of `points`."""
