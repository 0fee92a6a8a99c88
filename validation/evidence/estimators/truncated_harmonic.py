"""THAMES: the harmonic mean, truncated to an ellipsoid so that its variance is finite."""

import numpy as np
from scipy.special import gammaln

from custom_steps.toolkit import NormalMixture

from ..averages import Estimate, check_overlap, estimate_log_mean
from ..posterior import Posterior


def estimate(posterior: Posterior) -> Estimate:
    """Use 1 / Z = E[h / density], for a density h that is zero wherever the posterior is small.

    h is uniform on an ellipsoid of radius sqrt(size + 1) around each mode, less the part where the
    terms are above those of 95% of the draws in it. That bounds them even where an ellipsoid
    crosses the boundary of the support. Uniform points estimate the retained fraction of h.

    References
    ----------
    Metodiev, Perrot-Dockès, Ouadah, Irons, Latouche and Raftery (2025), Easily computed marginal
    likelihoods from posterior simulation using the THAMES estimator.
    """
    size, rng = posterior.draws.shape[-1], posterior.rng
    radius = np.sqrt(size + 1)
    log_volume = size * np.log(radius * np.sqrt(np.pi)) - gammaln(size / 2 + 1)

    def evaluate_log_uniform(fit: NormalMixture, rows: np.ndarray) -> np.ndarray:
        inside = fit.get_squared_distances(rows) < radius**2
        return np.logaddexp.reduce(np.where(inside, fit.log_scales[:, None], -np.inf)) - log_volume

    def draw_uniform(fit: NormalMixture, rows: np.ndarray) -> np.ndarray:
        normals = rng.standard_normal(rows.shape)
        directions = normals / np.linalg.norm(normals, axis=1, keepdims=True)
        return fit.transform_standard(
            rng, directions * radius * rng.random((len(rows), 1)) ** (1 / size)
        )

    terms = posterior.map_folds(evaluate_log_uniform, posterior.draws) - posterior.log_density
    inside = np.isfinite(terms)
    max_term = np.quantile(terms[inside], 0.95) if inside.any() else -np.inf
    terms[terms > max_term] = -np.inf

    uniform = posterior.map_folds(draw_uniform, posterior.draws)
    is_retained = (
        posterior.map_folds(evaluate_log_uniform, uniform) - posterior.evaluate_log_density(uniform)
        <= max_term
    )
    retained_terms = np.where(is_retained, 0.0, -np.inf)

    result = estimate_log_mean(retained_terms) - estimate_log_mean(terms, chains=True)
    return result.with_warnings(*check_overlap(terms, retained_terms))
