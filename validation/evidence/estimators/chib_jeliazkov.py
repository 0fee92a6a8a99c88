"""Chib and Jeliazkov's estimator, from the detailed balance of a Metropolis-Hastings kernel."""

import numpy as np

from ..averages import Estimate, check_overlap, estimate_log_mean
from ..posterior import Posterior


def estimate(posterior: Posterior) -> Estimate:
    """Divide the unnormalised density at one point, x*, by the posterior ordinate there.

    The ordinate is E_p[a(x, x*) q(x, x*)] / E_q[a(x*, y)] for any proposal q with acceptance
    probability a, whichever sampler made the draws. Here q is the fitted mixture, an asymmetric
    proposal, so a(x, y) = min(1, w(y) / w(x)) with w = p / q. x* has the median weight,
    which keeps both averages away from zero in many dimensions.

    References
    ----------
    Chib and Jeliazkov (2001), Marginal likelihood from the Metropolis-Hastings output.
    """
    reference_log_weight = float(np.median(posterior.log_weights))
    log_accept_to = np.minimum(0, reference_log_weight - posterior.log_weights)
    log_accept_from = np.minimum(0, posterior.proposal_log_weights - reference_log_weight)
    result = (
        Estimate(reference_log_weight)
        + estimate_log_mean(log_accept_from)
        - estimate_log_mean(log_accept_to, chains=True)
    )
    return result.with_warnings(*check_overlap(log_accept_from, log_accept_to))
