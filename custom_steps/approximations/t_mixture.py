"""A mixture of multivariate Student-t distributions, each with a heavier defensive part."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba.extending import register_jitable
from scipy.special import gammaln

from custom_steps.approximations.normal_mixture import Components
from custom_steps.internals import get_function_address, jit_internal
from custom_steps.internals.routines import Routine

# One part of each component is wider and heavier, which bounds the importance weights where the
# fit is too light (Hesterberg's defensive mixture, 1995).
_PART_WEIGHTS = np.array([0.96, 0.04])
_PART_SQUARED_SCALES = np.array([1.0, 2.0])
_DEFENSIVE_DOF_RATIO, _DEFENSIVE_DOF_RANGE = 0.25, (0.8, 3)
"""The defensive part has this fraction of the degrees of freedom, clipped to this range."""
_MAX_BASE_DOF, _DOF_PER_COORDINATE = 12.0, 4
"""These give an acceptance rate of 0.9 on a normal posterior of any dimension."""


def get_max_dof(size: int) -> float:
    """Return the maximum degrees of freedom. In many dimensions, few would waste candidates."""
    return _MAX_BASE_DOF + _DOF_PER_COORDINATE * size


@register_jitable
def _evaluate_log_t(squared_distance: Any, constant: Any, denominator: Any, exponent: Any) -> Any:
    # log1p takes twice as long, and only the absolute error of a log density matters.
    return constant - exponent * np.log(1 + squared_distance * (1 / denominator))


def evaluate_log_t(squared_distances: np.ndarray, dofs: np.ndarray, size: int) -> np.ndarray:
    """Return the log density of standard t distributions in `size` dimensions."""
    return _evaluate_log_t(squared_distances, *_get_t_constants(dofs, 1.0, size))


def _get_t_constants(dofs: np.ndarray, squared_scale: Any, size: int) -> tuple[np.ndarray, ...]:
    denominator, exponent = dofs * squared_scale, (dofs + size) / 2
    return (
        gammaln(exponent) - gammaln(dofs / 2) - size / 2 * np.log(np.pi * denominator),
        denominator,
        exponent,
    )


@dataclass(frozen=True)
class TMixture(Components):
    """Each component has its own degrees of freedom."""

    dofs: np.ndarray

    @classmethod
    def from_normals(cls, weights: Any, means: Any, factors: Any) -> TMixture:
        """Create a mixture of nearly normal components, with the maximum degrees of freedom."""
        means = np.array(means, float)
        dofs = np.full(len(means), get_max_dof(means.shape[1]))
        return cls(np.array(weights, float), means, np.array(factors, float), dofs)

    @cached_property
    def _part_dofs(self) -> np.ndarray:
        return np.stack(
            [self.dofs, np.clip(_DEFENSIVE_DOF_RATIO * self.dofs, *_DEFENSIVE_DOF_RANGE)], axis=1
        )

    @cached_property
    def _constants(self) -> np.ndarray:
        """The arguments of `_evaluate_log_t`, shaped (3, components, parts)."""
        constant, denominator, exponent = _get_t_constants(
            self._part_dofs, _PART_SQUARED_SCALES, self.means.shape[1]
        )
        return np.stack(
            [constant + np.log(_PART_WEIGHTS) + self.log_scales[:, None], denominator, exponent]
        )

    def merge_components(self) -> TMixture:
        """Return one component with the mean and scale matrix of the whole mixture."""
        centre = self.weights @ self.means
        parts = np.concatenate([self.factors, (self.means - centre)[:, :, None]], axis=2)
        stacked = np.hstack(list(np.sqrt(self.weights)[:, None, None] * parts))
        return self.from_normals([1], [centre], [np.linalg.qr(stacked.T, mode="r").T])

    def take(self, components: np.ndarray) -> TMixture:
        """Return the mixture of `components`, which is a mask or an array of indices."""
        weights, *rest = (getattr(self, name)[components] for name in self.__match_args__)
        return TMixture(weights / weights.sum(), *rest)

    def concatenate(self, other: TMixture, other_weight: float) -> TMixture:
        """Append the components of `other`, with the total weight `other_weight`."""
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__match_args__[1:])
        weights = np.append((1 - other_weight) * self.weights, other_weight * other.weights)
        return TMixture(weights, *map(np.concatenate, pairs))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` rows."""
        part_counts = rng.multinomial(count, np.outer(self.weights, _PART_WEIGHTS).ravel())
        normals = rng.standard_normal((count, self.means.shape[1]))
        points, order, end = np.empty_like(normals), rng.permutation(count), 0
        for (component, part), size in np.ndenumerate(part_counts.reshape(-1, 2)):
            rows = slice(end, end := end + int(size))
            dof = self._part_dofs[component, part]
            scales = np.sqrt(dof * _PART_SQUARED_SCALES[part] / rng.chisquare(dof, (size, 1)))
            offsets = (normals[rows] * scales) @ self.factors[component].T
            points[rows] = self.means[component] + offsets
        return points.take(order, axis=0)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Evaluate each row of `points`."""
        chunks = (self._get_scaled_terms(part) for part in self._split_rows(points))
        return np.concatenate(
            [largest + np.log(terms.sum(axis=(0, 1))) for largest, terms in chunks]
        )

    def get_responsibilities(self, points: np.ndarray) -> np.ndarray:
        """Return each component's probability given each point, of shape (components, points)."""
        terms = np.hstack(
            [self._get_scaled_terms(part)[1].sum(axis=1) for part in self._split_rows(points)]
        )
        return terms / terms.sum(axis=0)

    def _get_scaled_terms(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of each point's largest term, and all terms divided by the largest."""
        terms = _evaluate_log_t(
            self.get_squared_distances(points)[:, None], *self._constants[..., None]
        )
        largest = terms.max(axis=(0, 1))
        return largest, np.exp(terms - largest)

    def get_routine(self) -> Routine:
        """Return the log density of one point, for compiled code."""
        parts = self._constants.transpose(1, 2, 0), self.means, self.inverses
        floats = np.hstack([part.reshape(len(self.weights), -1) for part in parts]).ravel()
        return Routine(get_function_address(_evaluate_log_density), floats)


@jit_internal(fastmath={"contract", "reassoc"})
def _evaluate_log_density(
    point: np.ndarray, floats: np.ndarray, ints: np.ndarray
) -> tuple[np.ndarray]:
    size = len(point)
    total = np.empty(1)
    total[0] = -np.inf
    for start in range(0, len(floats), 6 + size + size * size):
        mean, squared_distance = floats[start + 6 :], 0.0
        for row in range(size):
            inverse, whitened = mean[size + row * size :], 0.0
            for column in range(size):
                whitened += inverse[column] * (point[column] - mean[column])
            squared_distance += whitened * whitened
        for offset in (start, start + 3):
            term = _evaluate_log_t(
                squared_distance, floats[offset], floats[offset + 1], floats[offset + 2]
            )
            total[0] = np.logaddexp(total[0], term)
    return (total,)
