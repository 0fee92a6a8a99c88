"""Sequential Monte Carlo from the prior to the posterior (Del Moral, Doucet and Jasra 2006).

It finds regions by their mass, over the prior's whole range. The inverse temperatures are chosen
adaptively, and the particles move by differential evolution (ter Braak 2006).
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from custom_steps.approximations.laplace import LogDensity
from custom_steps.runtime.acceptance import accept, log_uniforms
from custom_steps.search.problem import ReferenceDistribution

_INCREMENT_FRACTIONS = 0.85 ** np.arange(400)
"""The candidate increments of the inverse temperature, as fractions of its distance to 1."""
_JOINT_MOVE, _COORDINATE_MOVE, _PRIOR_SCALE_MOVE = range(3)


@dataclass(frozen=True)
class SmcOptions:
    """The settings of `run_smc`."""

    ess_fraction: float = 0.5
    """Each increment of the inverse temperature leaves this fraction of the particles' ESS."""
    max_stages: int = 50
    """A stage about halves the volume, so this reaches 1e-15 of the prior's."""
    min_sweeps: int = 4
    """Metropolis steps at each temperature, plus one for every two coordinates."""
    move_weights: tuple[float, float, float] = (0.35, 0.3, 0.35)
    """Of steps in all coordinates, in one, and in one on the prior's scale (to another mode)."""
    target_accept: float = 0.3
    adaptation_gain: float = 2
    log_scale_sd: float = 1.0
    """Modes differ in width, so step lengths are log-normal around the adapted scale."""


_DEFAULT_OPTIONS = SmcOptions()


class Particles(NamedTuple):
    """Points and their log posterior densities."""

    points: np.ndarray
    values: np.ndarray


def run_smc(
    log_density: LogDensity,
    reference: ReferenceDistribution,
    count: int,
    rng: np.random.Generator,
    options: SmcOptions = _DEFAULT_OPTIONS,
) -> tuple[list[Particles], bool]:
    """Return `count` particles at each temperature, and whether the last are of the posterior."""
    draws = reference.draw(rng, count)
    values, log_priors = log_density(draws), reference.log_density(draws)
    finite = np.isfinite(values - log_priors)
    if not finite.any():
        return [], False
    points, values, log_priors = draws[finite], values[finite], log_priors[finite]
    size, stages, beta = draws.shape[1], [Particles(points, values)], 0.0
    # One for each coordinate, then one for joint moves.
    scales = np.append(np.ones(size), size**-0.5)
    while beta < 1 and len(stages) <= options.max_stages:
        increment, weights = _select_increment(values - log_priors, 1 - beta, options.ess_fraction)
        beta = 1.0 if increment == 1 - beta else beta + increment
        rows = _resample_systematically(weights, count, rng)
        points, values, log_priors = points[rows], values[rows], log_priors[rows]
        for _ in range(options.min_sweeps + size // 2):
            steps, scale_indices = _draw_steps(points, draws, scales, rng, options)
            candidates = points + steps
            new_values, new_priors = log_density(candidates), reference.log_density(candidates)
            log_ratios = beta * (new_values - values) + (1 - beta) * (new_priors - log_priors)
            accepted = accept(log_ratios, log_uniforms(rng, count))
            accepted &= np.isfinite(new_values - new_priors)
            points[accepted], values[accepted] = candidates[accepted], new_values[accepted]
            log_priors[accepted] = new_priors[accepted]
            surplus = np.bincount(scale_indices, accepted - options.target_accept, size + 2)
            attempts = np.bincount(scale_indices, minlength=size + 2)
            factors = np.exp(options.adaptation_gain * surplus / (attempts + 1))
            scales = np.minimum(scales * factors[:-1], 1)
        stages.append(Particles(points, values))
    return stages, beta == 1


def _resample_systematically(
    weights: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    edges = np.cumsum(weights)
    return np.searchsorted(edges, (rng.random() + np.arange(count)) / count * edges[-1])


def _select_increment(
    log_likelihoods: np.ndarray, max_increment: float, ess_fraction: float
) -> tuple[float, np.ndarray]:
    """Return the largest increment of beta that leaves `ess_fraction`, and its weights."""

    def compute_weights(fraction: float) -> np.ndarray:
        return np.exp(max_increment * fraction * (log_likelihoods - log_likelihoods.max()))

    def has_enough_ess(fraction: float) -> bool:
        weights = compute_weights(fraction)
        return bool(weights.sum() ** 2 >= ess_fraction * len(weights) * (weights @ weights))

    index = bisect_left(_INCREMENT_FRACTIONS, True, key=has_enough_ess)
    fraction = _INCREMENT_FRACTIONS[min(index, len(_INCREMENT_FRACTIONS) - 1)]
    return max_increment * fraction, compute_weights(fraction)


def _draw_steps(
    points: np.ndarray,
    reference_draws: np.ndarray,
    scales: np.ndarray,
    rng: np.random.Generator,
    options: SmcOptions,
) -> tuple[np.ndarray, np.ndarray]:
    """Return symmetric steps, and the index of each one's scale, or `len(scales)` for none."""
    count, size = points.shape
    moves = np.searchsorted(np.cumsum(options.move_weights[:-1]), rng.random(count))
    columns, pairs = rng.integers(size, size=count), rng.integers(count, size=(2, count))
    scale_indices = np.choose(moves, [size, columns, size + 1])
    jitters = np.exp(options.log_scale_sd * rng.standard_normal(count))
    lengths = np.append(scales, 1)[scale_indices] * jitters
    steps = (points[pairs[0]] - points[pairs[1]]) * lengths[:, None]
    prior_steps = np.subtract(*reference_draws[pairs % len(reference_draws), columns])
    selected = np.where(moves == _PRIOR_SCALE_MOVE, prior_steps, steps[np.arange(count), columns])
    steps[moves != _JOINT_MOVE] = 0
    steps[np.arange(count), columns] = selected
    return steps, scale_indices
