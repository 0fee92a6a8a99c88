"""A mixture of multivariate normal distributions, and the base class of all mixtures."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_CHUNK_ELEMENTS, _MIN_CHUNK_ROWS = 2**16, 256
"""Points are evaluated in chunks that fit the CPU cache but amortise NumPy's call overhead."""


@dataclass(frozen=True)
class Components:
    """Mixture components along axis 0. `factors` are square roots of the scale matrices."""

    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray

    @cached_property
    def inverses(self) -> np.ndarray:
        return np.linalg.inv(self.factors)

    @cached_property
    def log_scales(self) -> np.ndarray:
        """Each component's log weight minus the log determinant of its factor."""
        return np.log(self.weights) - np.linalg.slogdet(self.factors)[1]

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Standardise `points` by each component; the shape is (components, size, points)."""
        return self.inverses @ (np.ascontiguousarray(points.T) - self.means[:, :, None])

    def get_squared_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distances, of shape (components, points)."""
        chunks = map(self.whiten, self._split_rows(points))
        return np.hstack([np.einsum("kdn,kdn->kn", chunk, chunk) for chunk in chunks])

    def _split_rows(self, points: np.ndarray) -> list[np.ndarray]:
        row_count = max(_CHUNK_ELEMENTS // self.means.size, _MIN_CHUNK_ROWS)
        return [
            points[start : start + row_count] for start in range(0, max(len(points), 1), row_count)
        ]


@dataclass(frozen=True)
class NormalMixture(Components):
    """Normal components, whose scale matrices are their covariances."""

    def transform_standard(self, rng: np.random.Generator, standard: np.ndarray) -> np.ndarray:
        """Apply to each row of `standard` the affine map of a component drawn by weight."""
        if len(self.weights) == 1:
            return self.means[0] + standard @ self.factors[0].T
        labels = rng.choice(len(self.weights), len(standard), p=self.weights)
        points = np.empty_like(standard)
        for label, (mean, factor) in enumerate(zip(self.means, self.factors, strict=True)):
            points[labels == label] = mean + standard[labels == label] @ factor.T
        return points

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` rows."""
        return self.transform_standard(rng, rng.standard_normal((count, self.means.shape[1])))

    def get_log_terms(self, points: np.ndarray) -> np.ndarray:
        """Return each component's weighted log density, of shape (components, points)."""
        constant = self.means.shape[1] * np.log(2 * np.pi)
        return self.log_scales[:, None] - (self.get_squared_distances(points) + constant) / 2

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Evaluate each row of `points`."""
        terms = self.get_log_terms(points)
        return np.logaddexp.reduce(terms)

    def reflect(self, rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
        """Reflect each of `points` through the mean of a component.

        The component is drawn by its responsibility for the point, so the move is reversible with
        respect to the mixture.
        """
        if len(self.weights) == 1:
            return 2 * self.means[0] - points
        terms = self.get_log_terms(points)
        return 2 * self.means[(terms + rng.gumbel(size=terms.shape)).argmax(axis=0)] - points
