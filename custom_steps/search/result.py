"""The result of a search for modes, and the comparison of draws with it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import factorial, pdtr

from custom_steps.approximations.laplace import LogDensity
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.search.initial_search import find_points_in_other_basins
from custom_steps.search.mode_mixture import ModeMixture
from custom_steps.search.smc import Particles
from custom_steps.search.symmetries import PermutationTable


@dataclass(frozen=True)
class SearchResultOptions:
    """How a `ModeSearchResult` draws starts and checks draws."""

    start_candidates: int = 8
    min_start_weight: float = 0.02
    """A start is the best of the candidates from a mode with this relative weight."""
    max_compared_draws: int = 4000
    """Enough to detect a missed mode of 1%."""
    autocorrelation_time: float = 8
    """About this many draws count as one independent visit to a mode."""
    missed_ratio: float = 0.25
    """A mode is missed if its share of the draws is less than this fraction of its mass."""
    outer_mass: float = 1e-3
    """The mass outside the level set of the mixture within which draws belong to a mode."""
    min_ess_per_coordinate: float = 2
    """With a smaller ESS, a fitted covariance is too narrow in most directions."""
    max_reweighted_size: int = 20
    """Up to this dimension, uneven weights indicate narrow modes and not curvature."""
    min_reported_mass: float = 0.01
    """Less is within the Monte Carlo error of a default run."""
    min_labelling_ratio: float = 0.8
    """Draws must visit this fraction of the labellings expected under an exact symmetry."""
    upper_tail_levels: tuple[float, ...] = (0.01, 0.001)
    upper_tail_factor: float = 2
    """The particles may exceed these upper quantiles of the draws' density this much more often."""


@dataclass(frozen=True)
class ModeSearchResult:
    """What is known of a posterior before any chain has run."""

    modes: TMixture
    """A first approximation, in which every mode has enough weight for its mass to be measured."""
    log_density: LogDensity | None = None
    """None if there was no search."""
    is_non_gaussian: bool = False
    mode_mixture: ModeMixture | None = None
    """The modes with their masses, if the full search ran."""
    particles: Particles | None = None
    """Its final SMC particles."""
    broad_proposal: TMixture | None = None
    """A distribution as wide as the prior, if the full search ran."""
    singleton_mass: float = 0.0
    """The fraction of the mass that only one of its independent rounds found."""
    has_unbounded_density: bool = False
    """Whether the full search was discarded because it ended at a singularity."""
    is_complete: bool = True
    """False if the search was stopped by its deadline, or by its limit on evaluations."""
    symmetry: PermutationTable | None = None
    """That of the `SearchProblem`."""
    options: SearchResultOptions = SearchResultOptions()

    @cached_property
    def has_several_modes(self) -> bool:
        """Whether a valley separates some components, which may also be parts of one basin."""
        means, log_density = self.modes.means, self.log_density
        if log_density is None or len(means) == 1:
            return False
        highest = means[log_density(means).argmax()]
        with np.errstate(invalid="ignore"):
            return bool(find_points_in_other_basins(log_density, means, highest).any())

    @property
    def has_degenerate_weights(self) -> bool:
        """Whether the posterior is too large and curved for importance sampling.

        A few points then hold all of the weight, which is no evidence of other modes.
        """
        if self.mode_mixture is None:
            return False
        points, weights = self.mode_mixture.sample
        size = points.shape[1]
        return size > self.options.max_reweighted_size and bool(1 / (weights @ weights) < size)

    def draw_start(self, chain_index: int, rng: np.random.Generator) -> np.ndarray:
        """Draw a start. Chains cycle through the modes, so R-hat shows if they cannot cross."""
        modes = self.mode_mixture.mixture if self.mode_mixture else self.modes
        heavy = np.flatnonzero(modes.weights > self.options.min_start_weight * modes.weights.max())
        mode = heavy[chain_index % len(heavy)]
        count = self.options.start_candidates if self.mode_mixture and self.is_complete else 1
        normals = rng.standard_normal((count, modes.means.shape[1]))
        points = modes.means[mode] + normals @ modes.factors[mode].T
        if count > 1 and self.log_density:
            return points[self.log_density(points).argmax()]
        return points[0]

    def get_warning(self, draws: np.ndarray) -> str | None:
        """Return a warning if rows of `draws` miss a known mode, or if modes may be unknown."""
        if self.has_unbounded_density:
            return (
                "The density is unbounded as a scale goes to zero, as when a mixture's component "
                "collapses onto tied data. The draws are of the regular mode nearest the start, "
                "and may miss others. Use a prior that keeps the scale away from zero, such as a "
                "LogNormal."
            )
        if not self.is_complete:
            return (
                "The search for modes was cut short, by max_seconds or by its limit on work, "
                "so the draws may miss a mode. Raise max_seconds or, if it is not set, "
                "search_effort."
            )
        if self.symmetry and self._misses_labellings(self.symmetry.get_sort_orders(draws)):
            return (
                "The draws miss a mode: they cover only a few labellings of a mixture's "
                "components. Sample with cs.sample's default proposal, or order the components."
            )
        missed_mass = self._get_missed_mass(self.mode_mixture, draws) if self.mode_mixture else 0
        if missed_mass > self.options.min_reported_mass:
            return (
                "The draws miss a mode: a search of the prior's range finds at least "
                f"{missed_mass:.0%} of the posterior's mass in regions with few or no draws. "
                "Sample with cs.sample's default proposal, which moves between modes."
            )
        if self.singleton_mass and not self.has_degenerate_weights:
            return (
                f"The posterior may have modes that were not found: {self.singleton_mass:.0%} of "
                "the known mass was found by only one of several independent searches. Set "
                "search_effort=10, or narrow the priors."
            )
        return None

    def covers_high_density(self, log_densities: np.ndarray) -> bool:
        """Return whether draws reach high `log_densities` as often as the SMC particles do."""
        if self.particles is None:
            return False
        options, values = self.options, self.particles.values
        levels = np.array(options.upper_tail_levels)
        fractions = (values[:, None] > np.quantile(log_densities, 1 - levels)).mean(axis=0)
        variances = levels * (1 / len(values) + options.autocorrelation_time / len(log_densities))
        return bool((fractions < options.upper_tail_factor * levels + 3 * np.sqrt(variances)).all())

    def _misses_labellings(self, orders: np.ndarray) -> bool:
        """Return whether rows of `orders` have fewer distinct values than uniform ones would."""
        total = factorial(min(orders.shape[1], 20))  # More are as good as infinitely many.
        expected = -total * np.expm1(-len(orders) / self.options.autocorrelation_time / total)
        return bool(len(np.unique(orders, axis=0)) < self.options.min_labelling_ratio * expected)

    def _get_missed_mass(self, known: ModeMixture, draws: np.ndarray) -> float:
        """Return the mass of the modes that `draws` miss, minus what chance could explain."""
        options, mixture, (points, weights) = self.options, known.mixture, known.sample
        draws = draws[:: 1 + len(draws) // options.max_compared_draws]
        draws = self.symmetry.sort(draws) if self.symmetry else draws
        responsibilities = mixture.get_responsibilities(points)
        masses = responsibilities @ weights
        # Draws in a mode that the search found negligible belong to no component.
        order = np.argsort(fitted := mixture.log_density(points))
        threshold = fitted[order[np.searchsorted(np.cumsum(weights[order]), options.outer_mass)]]
        # A fit to a few heavy points covers only part of each mode, and its masses are noisy.
        margin = 0.0
        if (ess := 1 / float(weights @ weights)) < options.min_ess_per_coordinate * draws.shape[1]:
            threshold, margin = -np.inf, float(ess) ** -0.5
        assigned = draws[mixture.log_density(draws) > threshold]
        shares = mixture.get_responsibilities(assigned).sum(axis=1) / len(draws)
        missed = shares < options.missed_ratio * masses
        visits = masses * len(draws) / options.autocorrelation_time
        expected_missed_mass = masses @ pdtr(np.floor(options.missed_ratio * visits), visits)
        terms = responsibilities[missed].sum(axis=0) * weights
        margin += 2 * float(np.linalg.norm(terms - weights * terms.sum()))
        return float(terms.sum() - expected_missed_mass - margin)
