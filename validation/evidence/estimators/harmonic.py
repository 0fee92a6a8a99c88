"""The harmonic mean estimator, which is usually unreliable and is included for teaching."""

import numpy as np

from ..averages import Estimate, check_tail, estimate_log_mean
from ..posterior import Posterior
from . import bridge


def estimate(posterior: Posterior) -> Estimate:
    """Use 1 / Z = E[1 / likelihood], whose variance is infinite unless the likelihood is weak.

    References
    ----------
    Newton and Raftery (1994), Approximate Bayesian inference with the weighted likelihood
    bootstrap.
    """
    if posterior.log_likelihood is None:
        raise ValueError(
            "This estimator needs a prior and a likelihood, and a plain density has neither. "
            'Use method="bridge".'
        )
    terms = -posterior.log_likelihood()
    result = -estimate_log_mean(terms, chains=True)
    # An estimated Pareto k is uncertain by about 0.1, hence a limit below 1/2.
    if warnings := check_tail(terms, "reciprocal likelihoods", 0.4):
        return result.with_warnings(*warnings)
    # Unvisited prior mass biases the mean, which its terms cannot show.
    difference = result - bridge.estimate(posterior)
    if abs(difference.value) > 4 * difference.error:
        return result.with_warnings(
            f"it differs by {difference.value:+.3g} from bridge sampling: the draws miss part of "
            "the prior"
        )
    # With a high relative sd, a run passes the tail check only by undersampling the tail.
    if (relative_sd := np.exp(terms + result.value).std()) > 1.5:
        return result.with_warnings(
            f"rare draws dominate the mean: the terms have a relative sd of {relative_sd:.1f}"
        )
    return result.with_warnings(*difference.warnings)
