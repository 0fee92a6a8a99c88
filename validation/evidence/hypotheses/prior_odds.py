"""The prior odds of two regions, from forward draws."""

from collections.abc import Sequence

import numpy as np

from ..averages import Estimate, check_tail, estimate_log_ratio_of_means
from ..prior.forward_sampling import ForwardPrior
from .regions import DENSITY, Region, estimate_scales

PILOT_DRAW_COUNT = 100_000
TARGET_ERROR = 0.015
MAX_ERROR = 0.03
INITIAL_BANDWIDTH = 0.4
"""In robust standard deviations of the prior."""


def estimate_forward_log_odds(
    forward: ForwardPrior, regions: Sequence[Region], point: np.ndarray, rng: np.random.Generator
) -> Estimate | None:
    """Return the log prior odds of two `regions`, or None if forward draws cannot estimate them."""
    # A density needs more draws than a probability, to check its bandwidth.
    pilot_count = PILOT_DRAW_COUNT * (4 if any(region.has_density for region in regions) else 1)
    for count in sorted({min(pilot_count, forward.max_draw_count), forward.max_draw_count}):
        try:
            log_weights, margins = forward.sample(count, rng, point)
        except ValueError, NotImplementedError:  # An invalid parameter, or no sampler.
            return None
        estimate = _estimate_log_odds(regions, log_weights, margins)
        if estimate is not None and estimate.error <= TARGET_ERROR:
            break
    return estimate


def _estimate_log_odds(
    regions: Sequence[Region], log_weights: np.ndarray, margins: np.ndarray
) -> Estimate | None:
    if not (is_valid := np.isfinite(log_weights)).all():
        log_weights, margins = log_weights[is_valid], margins[is_valid]
    if np.isnan(margins).any():
        raise ValueError(
            "The hypothesis is NaN on part of the prior, as is the log of a negative value."
        )
    if len(margins) < 100 or (np.ptp(log_weights) and check_tail(log_weights, "weights", 0.5)):
        return None
    weights = np.exp(log_weights - log_weights.max())
    first, second = (_compute_terms(region, weights, margins) for region in regions)
    if first is None or second is None:
        return None
    estimate = estimate_log_ratio_of_means(first[0], second[0])
    return estimate + first[1] + second[1] if estimate.error <= MAX_ERROR else None


def _compute_terms(
    region: Region, weights: np.ndarray, margins: np.ndarray
) -> tuple[np.ndarray, Estimate] | None:
    """Return terms whose mean is the region's probability or density, and the error from bias.

    A density is a Gaussian kernel estimate. Its bandwidth shrinks until two successive estimates
    agree, and the result is None if the sample runs out first, as it does at a pole or a zero.
    """
    if not region.has_density:
        return weights * region.contains(margins), Estimate(0.0)
    (conjunction,) = region.conjunctions
    bandwidths, previous = INITIAL_BANDWIDTH * estimate_scales(margins[:10_000]), None
    divisor = 4 if conjunction.select(DENSITY).sum() == 1 else 2
    while True:
        terms = weights * np.exp(conjunction.evaluate_log_kernel(margins, bandwidths))
        if not estimate_log_ratio_of_means(terms, weights).error <= MAX_ERROR:
            return None
        if previous is not None:
            change = estimate_log_ratio_of_means(terms, previous)
            if abs(change.value) <= 3 * change.error:
                # The bias falls with the bandwidth's square, or at a kink with the bandwidth.
                return terms, Estimate(0.0, abs(change.value) / (2 * divisor - 2))
        bandwidths, previous = bandwidths / divisor, terms
