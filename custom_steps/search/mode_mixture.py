"""The modes that a search has found, as a mixture with estimated shapes and masses."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from custom_steps.approximations.importance_sampling import ImportanceSample, adapt_proposal
from custom_steps.approximations.laplace import LaplaceFits, LogDensity
from custom_steps.approximations.refit import MIN_FIT_ESS, refit_mixture
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.search.covering import cover_points
from custom_steps.search.smc import Particles

MAX_GAUSSIAN_SD = 1.0
"""A mode counts as Gaussian if its fit's log importance weights have a smaller sd than this."""
UNEXPLAINED_LOG_RATIO = 3.0
"""A point is unexplained if the log density exceeds the fit's by this much."""


@dataclass(frozen=True)
class ModeMixtureOptions:
    """The settings of a `ModeMixture`."""

    gaussian_log_ratio: float = 1.0
    """Replaces `UNEXPLAINED_LOG_RATIO` at a Gaussian mode."""
    min_log_weight: float = -12
    """Allows for a first estimate of a log mass that is too low by a few units."""
    max_dropped_mass: float = 1e-4
    """The total weight of the lightest components, which are dropped after reweighting."""
    min_unexplained_fraction: float = 0.02
    """Fewer unexplained particles are the ordinary tails of the known modes."""
    draws_per_component: int = 32
    """Gives the mass of a Gaussian mode to a few percent."""
    max_refits: int = 3
    target_log_weight_sd: float = 0.6
    """Refitting stops here, where the acceptance rate is about 2/3."""


_DEFAULT_OPTIONS = ModeMixtureOptions()


class ModeMixture:
    """A `mixture` that approximates the unnormalised density when scaled by exp(`log_mass`)."""

    def __init__(
        self,
        log_density: LogDensity,
        first_fit: LaplaceFits,
        options: ModeMixtureOptions = _DEFAULT_OPTIONS,
    ) -> None:
        self._log_density, self._options = log_density, options
        self.mixture = TMixture.from_normals([1], first_fit.centres, first_fit.bases)
        self.log_mass = float(np.nan_to_num(first_fit.log_masses[0]))
        self.log_weight_sd = float(first_fit.log_weight_sds[0])
        self.sample = first_fit.centres, np.ones(1)
        """The points and normalised weights from which the masses were last estimated."""

    @property
    def is_reweighted(self) -> bool:
        """Whether the masses come from importance sampling, and not only from Laplace fits."""
        return len(self.sample[1]) > 1

    def get_log_ratios(self, points: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the log densities `values` at `points` minus those of the scaled mixture."""
        return values - self.log_mass - self.mixture.log_density(points)

    def get_bulk_mask(self, points: np.ndarray) -> np.ndarray:
        """Return which components' bulks contain which points, of shape (components, points)."""
        size = points.shape[1]
        # The mean of a chi-squared variable, plus four of its standard deviations.
        return self.mixture.get_squared_distances(points) < size + 4 * np.sqrt(2 * size)

    def add_modes(self, fits: LaplaceFits) -> int:
        """Add the unexplained ones of `fits`, heaviest first, and return their number."""
        options, rows = self._options, np.argsort(-fits.log_masses)
        max_log_mass = max(self.log_mass, fits.log_masses.max(initial=-np.inf))
        fits = fits.take(rows[fits.log_masses[rows] > max_log_mass + options.min_log_weight])
        if not len(fits.centres):
            return 0
        is_gaussian = fits.log_weight_sds < MAX_GAUSSIAN_SD
        margins = np.where(is_gaussian, options.gaussian_log_ratio, UNEXPLAINED_LOG_RATIO)
        thresholds = self._log_density(fits.centres) - margins
        fitted = self.log_mass + self.mixture.log_density(fits.centres)
        added: list[int] = []
        while (unexplained := thresholds > fitted).any():
            added.append(row := int(unexplained.argmax()))
            component = TMixture.from_normals([1], fits.centres[[row]], fits.bases[[row]])
            # A component explains its own centre, however low the estimate of its mass.
            log_densities = component.log_density(fits.centres)
            log_scale = thresholds[row] + margins[row] - log_densities[row]
            fitted = np.logaddexp(fitted, log_densities + log_scale)
        self._add_components(*fits.take(added)[:3])
        return len(added)

    def cover_particles(self, particles: Particles, rng: np.random.Generator) -> int:
        """Add components for the unexplained posterior `particles`, and return their number."""
        options = self._options
        unexplained = particles.points[self.get_log_ratios(*particles) > UNEXPLAINED_LOG_RATIO]
        if len(unexplained) < options.min_unexplained_fraction * len(particles.points):
            return 0
        normals = cover_points(np.unique(unexplained, axis=0))
        for mean, factor in normals:
            component = TMixture.from_normals([1], [mean], [factor])
            sample = ImportanceSample.draw(
                component, self._log_density, rng, options.draws_per_component
            )
            # The particles show that there is mass here, even if these few draws miss it.
            log_fraction = np.log(len(unexplained) / len(normals) / len(particles.points))
            log_mass = max(sample.log_mass, self.log_mass + log_fraction)
            self._add_components(component.means, component.factors, np.array([log_mass]))
        return len(normals)

    def reweight(self, min_draw_count: int, rng: np.random.Generator) -> None:
        """Estimate the masses by adaptive importance sampling, refitting poor shapes."""
        options = self._options
        count = max(min_draw_count, 2 * options.draws_per_component * len(self.mixture.weights))

        def refit(_: TMixture, samples: list[ImportanceSample]) -> TMixture:
            self.mixture = refit_mixture(self.mixture, *samples[-1].tempered)
            return self._get_balanced_mixture()

        def should_stop(samples: list[ImportanceSample]) -> bool:
            if len(samples[-1].points):
                self._update_masses(samples[-1])
            return (
                self.log_weight_sd < options.target_log_weight_sd
                or len(samples) > options.max_refits
                or samples[-1].tempered.ess <= MIN_FIT_ESS
            )

        adapt_proposal(
            self._get_balanced_mixture(),
            self._log_density,
            rng,
            [count] * (options.max_refits + 1),
            refit,
            should_stop,
            refit_at_stop=False,
        )
        order = np.argsort(self.mixture.weights)
        self.mixture = self.mixture.take(
            order[self.mixture.weights[order].cumsum() > options.max_dropped_mass]
        )

    def _get_balanced_mixture(self) -> TMixture:
        """Return the mixture with half of its weight spread evenly, to sample light modes too."""
        weights = self.mixture.weights
        return replace(self.mixture, weights=(weights + 1 / len(weights)) / 2)

    def _update_masses(self, sample: ImportanceSample) -> None:
        points, self.log_mass = sample.points, sample.log_mass
        values = sample.log_weights + self._get_balanced_mixture().log_density(points)
        weights = np.exp(sample.log_weights - self.log_mass) / sample.draw_count
        self.sample = points, weights
        masses = self.mixture.get_responsibilities(points) @ weights
        masses = np.maximum(masses, np.finfo(float).tiny)
        self.mixture = replace(self.mixture, weights=masses / masses.sum())
        # Log-normal weights whose log has the sd s have the second moment exp(s^2).
        second_moment = weights @ np.exp(self.get_log_ratios(points, values))
        self.log_weight_sd = float(np.sqrt(max(np.log(second_moment), 0)))

    def _add_components(
        self, centres: np.ndarray, bases: np.ndarray, log_masses: np.ndarray
    ) -> None:
        if not len(centres):
            return
        log_masses = np.append(self.log_mass + np.log(self.mixture.weights), log_masses)
        self.log_mass = float(logsumexp(log_masses))
        added = TMixture.from_normals(np.ones(len(centres)), centres, bases)
        log_weights = log_masses - self.log_mass
        mixture = replace(self.mixture.concatenate(added, 0.5), weights=np.exp(log_weights))
        self.mixture = mixture.take(log_weights > self._options.min_log_weight)
