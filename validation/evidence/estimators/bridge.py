"""Optimal bridge sampling with Warp-III."""

import numpy as np
from scipy.special import expit, log_expit

from ..averages import Estimate, check_overlap, estimate_log_mean
from ..posterior import Posterior

MAX_ITERATIONS = 200
TOLERANCE = 1e-8


def estimate(posterior: Posterior) -> Estimate:
    """Estimate the log integral by optimal bridge sampling, after Warp-III about each mode.

    References
    ----------
    Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity.
    Meng and Schilling (2002), Warp bridge sampling.
    Frühwirth-Schnatter (2004), Estimating marginal likelihoods for mixture and Markov switching
    models using bridge sampling techniques (the error).
    """
    draw_log_weights = _symmetrise_weights(posterior, posterior.draws, posterior.log_weights)
    proposal_log_weights = _symmetrise_weights(
        posterior, posterior.proposals, posterior.proposal_log_weights
    )
    # The optimal bridge weights each sample by its effective size.
    log_odds = np.log(np.fmin(np.median(posterior.ess) / draw_log_weights.size, 1))

    log_z, warnings = float(np.median(draw_log_weights)), []
    for _ in range(MAX_ITERATIONS):
        offset = log_odds - log_z
        proposal_terms, draw_terms = (
            expit(proposal_log_weights + offset),
            expit(-draw_log_weights - offset),
        )
        step = np.log(max(proposal_terms.mean(), 1e-300) / draw_terms.mean()) - log_odds
        log_z += step
        if abs(step) < TOLERANCE:
            break
    else:
        warnings.append(f"the bridge iteration did not converge in {MAX_ITERATIONS} steps")

    numerator = log_expit(proposal_log_weights + log_odds - log_z)
    denominator = log_expit(log_z - log_odds - draw_log_weights)
    # The folds' proposals differ, and so do their means, which would pass for autocorrelation.
    centred = posterior.map_folds(
        lambda _, rows: rows - estimate_log_mean(rows).value, denominator[..., None]
    )
    ratio = estimate_log_mean(numerator) - estimate_log_mean(centred[..., 0], chains=True)
    return Estimate(float(log_z), ratio.error).with_warnings(
        *warnings, *check_overlap(numerator, denominator)
    )


def _symmetrise_weights(
    posterior: Posterior, points: np.ndarray, log_weights: np.ndarray
) -> np.ndarray:
    """Average each weight with its reflection's, which preserves the integral and removes skew."""
    reflected = posterior.map_folds(lambda fit, rows: fit.reflect(posterior.rng, rows), points)
    return np.logaddexp(log_weights, posterior.evaluate_log_weights(reflected)) - np.log(2)
