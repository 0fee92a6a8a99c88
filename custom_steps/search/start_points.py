"""Start points for the local maximisations of the full search, each with a first basis."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from custom_steps.approximations.laplace import LogDensity
from custom_steps.search.mode_mixture import UNEXPLAINED_LOG_RATIO, ModeMixture
from custom_steps.search.smc import Particles
from custom_steps.search.symmetries import PointMap

RAY_POSITIONS = np.linspace(0.2, 2, 10)
"""Multiples of the vector from a mode to a ray's target. The last reflects the mode in it."""


@dataclass(frozen=True)
class StartPointOptions:
    """The settings of a `StartPointGenerator`."""

    basis_scale: float = 0.03
    """The first basis relative to the particles' spread: small, to stay within one basin."""
    top_fraction: float = 1 / 3
    """The fraction of starts taken from the particles of highest density; the rest are random."""
    min_convexity: float = 0.1
    """A second difference along a ray that exceeds rounding error and a plateau's curvature."""
    candidates_per_start: int = 4
    min_log_weight: float = -10
    """A candidate costs one evaluation, and becomes a start only if it may have this weight."""


_DEFAULT_OPTIONS = StartPointOptions()


class StartPoints(NamedTuple):
    """Points of positive density, and their bases."""

    points: np.ndarray
    bases: np.ndarray


@dataclass(frozen=True)
class StartPointGenerator:
    """Each method returns at most `count` start points that may lead to modes not in `known`."""

    log_density: LogDensity
    known: ModeMixture
    rng: np.random.Generator
    options: StartPointOptions = _DEFAULT_OPTIONS

    def select_particles(
        self, stages: list[Particles], count: int, fallback_spreads: np.ndarray
    ) -> StartPoints:
        """Select particles from all `stages`. `fallback_spreads` replace spreads of zero."""
        size = len(fallback_spreads)
        starts, bases = [np.empty((0, size))], [np.empty((0, size, size))]
        # The prior's draws get the most weight, since every later stage has lost some basins.
        weights = np.append(len(stages) / 2, np.ones(len(stages)))[: len(stages)]
        counts = self.rng.multinomial(count, weights / weights.sum()) if stages else weights
        for (points, values), stage_count in zip(stages, counts, strict=True):
            negated, rows = np.unique(-values, return_index=True)
            rows, top_count = rows[negated < np.inf], int(self.options.top_fraction * stage_count)
            rows = np.append(rows[:top_count], self.rng.permutation(rows[top_count:]))[:stage_count]
            starts.append(points[rows])
            basis = np.diag(self.options.basis_scale * estimate_spreads(points, fallback_spreads))
            bases.append(np.broadcast_to(basis, (len(rows), size, size)))
        return StartPoints(np.concatenate(starts), np.concatenate(bases))

    def scan_rays(self, targets: np.ndarray, count: int) -> StartPoints:
        """Select points where the log density is convex, on rays from known modes to `targets`.

        In many dimensions a narrow mode's basin holds few prior draws, but any ray that passes
        through it detects it, at a hundredth of the cost of a maximisation.
        """
        modes = self.known.mixture
        origins = self.rng.choice(len(modes.weights), len(targets), p=modes.weights)
        centres = modes.means[origins, None]
        rays = centres + RAY_POSITIONS[:, None] * (targets[:, None] - centres)
        values = self.log_density(rays.reshape(-1, targets.shape[1])).reshape(rays.shape[:2])
        is_convex = np.diff(values, 2, axis=1) > self.options.min_convexity
        rays, values = rays[:, 2:], np.where(is_convex, values[:, 2:], -np.inf)
        rows = np.flatnonzero(values.max(axis=1) > -np.inf)
        points, values = rays[rows, values[rows].argmax(axis=1)], values[rows].max(axis=1)
        origins = origins[rows]
        # A ray may only have reached another known mode, whose normal predicts the value.
        predicted = (modes.log_scales[:, None] - modes.get_squared_distances(points) / 2).max(
            axis=0
        )
        ranks = np.minimum(
            _rank_within_groups(-values, origins), _rank_within_groups(predicted - values, origins)
        )
        rows = np.argsort(ranks + self.rng.random(len(ranks)))[:count]
        return StartPoints(points[rows], modes.factors[origins[rows]])

    def recombine_modes(self, count: int) -> StartPoints:
        """Derive points from known modes, by sign flips, crossover or a lattice translation."""
        modes, rng = self.known.mixture, self.rng
        candidate_count = self.options.candidates_per_start * count
        parents = rng.choice(len(modes.weights), (3, candidate_count), p=modes.weights)
        a, b, c = modes.means[parents]
        mask = rng.random(a.shape) < rng.random((candidate_count, 1))
        variants = [np.where(mask, -a, a), np.where(mask, b, a), a + b - c]
        points = np.choose(rng.integers(len(variants), size=(candidate_count, 1)), variants)
        points, rows = np.unique(points, axis=0, return_index=True)
        values, bases = self.log_density(points), modes.factors[parents[0, rows]]
        # The weight of a mode of the parent's shape that is 2 sd away in every coordinate.
        log_weights = values + np.linalg.slogdet(bases)[1] + 3 * a.shape[1] - self.known.log_mass
        selected = self.known.get_log_ratios(points, values) > UNEXPLAINED_LOG_RATIO
        selected &= log_weights > self.options.min_log_weight
        rows = rng.permutation(np.flatnonzero(selected))[:count]
        return StartPoints(points[rows], bases[rows])

    def relabel_modes(self, swaps: list[PointMap], count: int) -> StartPoints:
        """Apply random ones of the linear maps `swaps` to known modes."""
        modes, candidate_count = self.known.mixture, self.options.candidates_per_start * count
        swaps = swaps or [np.copy]
        pairs = [
            self.rng.choice(len(modes.weights), candidate_count, p=modes.weights),
            self.rng.integers(len(swaps), size=candidate_count),
        ]
        parents, indices = np.unique(pairs, axis=1)
        points = modes.means[parents]
        for index in np.unique(indices):
            points[indices == index] = swaps[index](points[indices == index])
        is_known = self.known.get_bulk_mask(points).any(axis=0)
        values = np.where(is_known, -np.inf, self.log_density(points))
        rows = np.argsort(-values)[: min(count, np.count_nonzero(values > -np.inf))]
        bases = modes.factors[parents[rows]]
        for basis, index in zip(bases, indices[rows], strict=True):
            basis[:] = swaps[index](basis.T).T
        return StartPoints(points[rows], bases)


def _rank_within_groups(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Rank by group, or the rays from a light mode to a heavy one would take every rank."""
    order = np.lexsort([values, groups])
    return (np.arange(len(order)) - np.searchsorted(groups[order], groups[order]))[order.argsort()]


def estimate_spreads(points: np.ndarray, fallback: np.ndarray | float) -> np.ndarray:
    """Return half the range of each coordinate's central two thirds, or `fallback` if it is 0."""
    low, high = np.quantile(points, [1 / 6, 5 / 6], axis=0)
    return np.where(high > low, (high - low) / 2, fallback)
