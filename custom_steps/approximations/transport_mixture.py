"""The fitted proposal: a mixture of t distributions and, optionally, a triangular transport map."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from custom_steps.approximations.refit import refit_mixture
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.approximations.transport_map import TriangularMap
from custom_steps.internals import call_address, get_function_address, jit_internal
from custom_steps.internals.routines import Routine

_MAP_WEIGHTS = np.array([0.3, 0.6, 0.9])
"""The map keeps some weight even if it fits worse, since it has separate tails by coordinate."""
_MIN_RELATIVE_MASS = 0.01
"""The map's whitening ignores components with less than this fraction of the mean mass."""
_HEAVY_TAIL_DOF = 3
"""So heavy a tail is rarely the same in all directions, as it is in a t distribution."""


@dataclass(frozen=True)
class TransportMixture:
    """Draws from `map` with probability `map_weight`, and otherwise from `mixture`."""

    mixture: TMixture
    map: TriangularMap | None = None
    map_weight: float = 0.0

    @classmethod
    def from_arrays(
        cls, mixture: list[np.ndarray], mapped: list[np.ndarray] | None, map_weight: Any
    ) -> TransportMixture:
        """Rebuild an instance from the saved arrays of its fields."""
        return cls(
            TMixture(*mixture), TriangularMap(*mapped) if mapped else None, float(map_weight)
        )

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` rows."""
        if not self.map:
            return self.mixture.draw(rng, count)
        mapped = rng.binomial(count, self.map_weight)
        points = np.concatenate(
            [self.map.draw(rng, mapped), self.mixture.draw(rng, count - mapped)]
        )
        return points.take(rng.permutation(count), axis=0)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Evaluate each row of `points`."""
        if not self.map:
            return self.mixture.log_density(points)
        mixture = np.log1p(-self.map_weight) + self.mixture.log_density(points)
        return np.logaddexp(
            mixture, np.log(self.map_weight) + self.map.get_routine().map(points, 1)[:, 0]
        )

    def get_routine(self) -> Routine:
        """Return the log density of one point, for compiled code."""
        mixture = self.mixture.get_routine()
        if not self.map:
            return mixture
        mapped = self.map.get_routine()
        floats = np.concatenate(
            [np.log([1 - self.map_weight, self.map_weight]), mixture.floats, mapped.floats]
        )
        ints = np.append([mixture.address, mapped.address, 2 + len(mixture.floats)], mapped.ints)
        return Routine(get_function_address(_evaluate_log_density), floats, ints)

    def refit(
        self, points: np.ndarray, weights: np.ndarray, ess: float, add_map: bool, split: bool
    ) -> TransportMixture:
        """Fit to weighted points. A map is added with `add_map`, or if a tail is heavy.

        With `split`, the mixture may gain components.
        """
        # More components would add little to a map that has nearly all of the weight.
        mixture = refit_mixture(
            self.mixture, points, weights, ess, split and 0 < self.map_weight < _MAP_WEIGHTS[-1]
        )
        if not (add_map or self.map or self.mixture.dofs.min() < _HEAVY_TAIL_DOF):
            return TransportMixture(mixture)
        return self.fit_with_map(mixture, points, weights, ess)

    @classmethod
    def fit_with_map(
        cls, mixture: TMixture, points: np.ndarray, weights: np.ndarray, ess: float
    ) -> TransportMixture:
        """Fit a map to weighted points, and mix it with `mixture` by maximum likelihood."""
        single = mixture
        if len(mixture.weights) > 1:
            used = mixture.take(
                mixture.get_responsibilities(points) @ weights
                > _MIN_RELATIVE_MASS / len(mixture.weights)
            )
            single = refit_mixture(used.merge_components(), points, weights, ess, split=False)
        # A scale must precede what it scales. In model order it precedes the variables of a
        # hierarchical prior, but often follows the mean of the same likelihood.
        orders = [np.s_[:], np.s_[::-1]][: points.shape[1]]
        maps = [
            TriangularMap.fit(single.means[0], single.factors[0], points, weights, ess, order)
            for order in orders
        ]
        log_densities = np.hstack([candidate.get_routine().map(points, 1) for candidate in maps])
        best = int((weights @ np.maximum(log_densities, -1e300)).argmax())
        mapped, log_ratios = maps[best], log_densities[:, best] - mixture.log_density(points)
        map_weights = _MAP_WEIGHTS[:, None]
        log_likelihoods = (
            np.logaddexp(np.log1p(-map_weights), np.log(map_weights) + log_ratios) @ weights
        )
        return cls(mixture, mapped, _MAP_WEIGHTS[log_likelihoods.argmax()])


@jit_internal()
def _evaluate_log_density(
    point: np.ndarray, floats: np.ndarray, ints: np.ndarray
) -> tuple[np.ndarray]:
    mixture = floats[0] + call_address(ints[0], (point, floats[2 : ints[2]], ints))[0]
    mapped = floats[1] + call_address(ints[1], (point, floats[ints[2] :], ints[3:]))[0]
    return (np.full(1, np.logaddexp(mixture, mapped)),)
