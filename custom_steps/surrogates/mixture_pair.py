"""The mixture that a surrogate screens: one part fitted to its bulk, and one to its tails."""

from dataclasses import dataclass, replace

import numpy as np

from custom_steps.approximations.importance_sampling import ImportanceSample
from custom_steps.approximations.laplace import LogDensity
from custom_steps.approximations.refit import MIN_FIT_ESS, RefitOptions, refit_mixture
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.approximations.transport_mixture import TransportMixture
from custom_steps.deadline import Deadline


@dataclass(frozen=True)
class MixtureOptions:
    """The settings of a `MixturePair`."""

    tail_variance: float = 3.5
    """Tempering multiplies a normal posterior's variance by 1 + this / sqrt(size)."""
    tail_weight: float = 0.3
    max_tail_dof: float = 6.0
    min_draws: int = 3000
    draws_per_coordinate: int = 150
    draw_factors: tuple[int, ...] = (1, 1, 2, 3, 3)
    """The relative size of each iteration's sample."""
    good_efficiency: float = 0.35
    max_components: int = 24


class MixturePair:
    """Approximations of a density and of its power `tail_exponent`, at first given normals."""

    def __init__(
        self,
        weights: np.ndarray,
        means: np.ndarray,
        factors: np.ndarray,
        options: MixtureOptions = MixtureOptions(),
    ) -> None:
        self._options, self._size = options, means.shape[1]
        self.tail_exponent = 1 / (1 + options.tail_variance / np.sqrt(self._size))
        self._bulk = TransportMixture(TMixture.from_normals(weights, means, factors))
        self._tails = TMixture.from_normals(weights, means, factors / np.sqrt(self.tail_exponent))

    def combine(self) -> TransportMixture:
        """Return the mixture of both parts."""
        options, bulk = self._options, self._bulk
        tails = replace(self._tails, dofs=np.minimum(self._tails.dofs, options.max_tail_dof))
        map_weight = bulk.map_weight * (1 - options.tail_weight)
        components = bulk.mixture.concatenate(tails, options.tail_weight / (1 - map_weight))
        return TransportMixture(components, bulk.map, map_weight)

    def adapt(self, log_density: LogDensity, rng: np.random.Generator, deadline: Deadline) -> None:
        """Refit both parts by adaptive importance sampling from their combination."""
        options = self._options
        draw_count = max(options.min_draws, options.draws_per_coordinate * self._size)
        refit_options = RefitOptions(max_components=options.max_components)
        for index, factor in enumerate(options.draw_factors):
            mixture = self.combine()
            points = mixture.draw(rng, factor * draw_count)
            values, log_proposals = log_density(points), mixture.log_density(points)
            bulk = ImportanceSample.from_log_weights(points, values - log_proposals)
            tails = ImportanceSample.from_log_weights(
                points, self.tail_exponent * values - log_proposals
            )
            if bulk.tempered.ess <= MIN_FIT_ESS:
                return
            is_good = bulk.efficiency > options.good_efficiency and not bulk.has_heavy_weights
            split = index > 0 and not is_good
            self._tails = refit_mixture(self._tails, *tails.tempered, split, refit_options)
            components = refit_mixture(self._bulk.mixture, *bulk.tempered, split, refit_options)
            self._bulk = (
                TransportMixture(components)
                if not (split or self._bulk.map)
                else (TransportMixture.fit_with_map(components, *bulk.tempered))
            )
            if is_good or deadline.expired:
                return
