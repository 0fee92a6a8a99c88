"""Refitting a mixture of t distributions to weighted points, by expectation-maximisation (EM).

These are the updates of mixture population Monte Carlo (Cappé, Douc, Guillin, Marin and Robert
2008), with shrinkage towards the previous fit.
"""

from dataclasses import dataclass

import numpy as np

from custom_steps.approximations.shrinkage import shrink_moments
from custom_steps.approximations.t_mixture import TMixture, evaluate_log_t, get_max_dof

MIN_FIT_ESS = 2
"""A smaller effective sample size gives no estimate of a variance."""


@dataclass(frozen=True)
class RefitOptions:
    """The settings of `refit_mixture`."""

    max_components: int = 12
    """Splitting stops here, since each component slows every step. A search may supply more."""
    min_weight: float = 0.01
    max_total_min_weight: float = 0.15
    """Weights have a floor, since a mode's mass is estimated only from its own candidates."""
    prior_count: float = 10
    """The previous weights count as this many draws for each component after the first."""
    ess_per_component: float = 15
    """The ESS that a new component needs in excess of its number of parameters."""
    single_component_iterations: int = 2
    iterations: int = 3
    max_dof_growth: float = 2.5
    """Degrees of freedom rise slowly, since one sample may miss a tail by chance."""
    minor_dof: float = 3
    """Light components lie in the tails, where few degrees of freedom cost few candidates."""
    dof_exponents: tuple[float, ...] = (1, 0.75, 0.5, 0.25, 0)
    """The candidate degrees of freedom, as powers of `get_max_dof`."""
    skewness_clip: float = 4
    """Standardised values are clipped here when the direction of a split is chosen."""
    split_offset: float = 0.6
    split_scale: float = 0.8
    """The squares of these two sum to 1, so a split preserves the component's variance."""


_DEFAULT_OPTIONS = RefitOptions()


def refit_mixture(
    previous: TMixture,
    points: np.ndarray,
    weights: np.ndarray,
    ess: float,
    split: bool = False,
    options: RefitOptions = _DEFAULT_OPTIONS,
) -> TMixture:
    """Fit to `points` whose `weights` sum to 1 and have the effective sample size `ess`.

    With `split`, components are first split, as far as `ess` supports more of them.
    """
    size = points.shape[1]
    if split:
        supported_count = int(ess / (options.ess_per_component + size * (size + 3) / 2))
        target_count = min(supported_count, options.max_components, 2 * len(previous.weights) + 1)
        while len(previous.weights) < target_count:
            previous = _split_heaviest(previous, points, weights, options)

    whitened = previous.whiten(points)
    mixture, count = previous, len(previous.weights)
    # Among the many components of a search, a few draws would degrade a Laplace approximation.
    is_large = count > options.max_components
    min_ess = options.ess_per_component + size if is_large else MIN_FIT_ESS
    for _ in range(options.single_component_iterations if count == 1 else options.iterations):
        responsibilities, distances = _compute_responsibilities(mixture, points)
        responsibilities *= weights
        masses = np.maximum(responsibilities.sum(axis=1), 1e-300)
        dofs = _select_dofs(responsibilities, distances, size, options)
        dofs = np.minimum(dofs, options.max_dof_growth * previous.dofs)
        is_minor = masses < masses.max() / 2
        dofs = np.where(is_minor, np.minimum(dofs, options.minor_dof + size / 2), dofs)
        updated = masses * ess > min_ess
        dofs = np.where(updated | (not is_large), dofs, previous.dofs)
        # The E-step of a t distribution gives distant points less weight.
        t_weights = responsibilities * (dofs[:, None] + size) / (dofs[:, None] + distances)
        means, factors = previous.means.copy(), previous.factors.copy()
        for k in np.flatnonzero(updated):
            normalised = t_weights[k] / t_weights[k].sum()
            mean = whitened[k] @ normalised
            centred = whitened[k] - mean[:, None]
            mean, factor = shrink_moments(mean, (centred * normalised) @ centred.T, masses[k] * ess)
            means[k] += previous.factors[k] @ mean
            factors[k] = previous.factors[k] @ factor
        data_fraction = ess / (ess + options.prior_count * (count - 1))
        floor = min(options.min_weight, options.max_total_min_weight / count)
        floored = np.maximum(data_fraction * masses + (1 - data_fraction) * previous.weights, floor)
        mixture = TMixture(floored / floored.sum(), means, factors, dofs)
    return mixture


def _compute_responsibilities(
    mixture: TMixture, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the responsibilities without the defensive parts, and the squared distances."""
    distances = mixture.get_squared_distances(points)
    if len(distances) == 1:
        return np.ones_like(distances), distances
    log_terms = mixture.log_scales[:, None] + evaluate_log_t(
        distances, mixture.dofs[:, None], points.shape[1]
    )
    terms = np.exp(log_terms - log_terms.max(axis=0))
    return terms / terms.sum(axis=0), distances


def _select_dofs(
    responsibilities: np.ndarray, distances: np.ndarray, size: int, options: RefitOptions
) -> np.ndarray:
    candidates = get_max_dof(size) ** np.array(options.dof_exponents)
    log_densities = evaluate_log_t(distances, candidates[:, None, None], size)
    return candidates[np.einsum("ckn,kn->ck", log_densities, responsibilities).argmax(axis=0)]


def _split_heaviest(
    mixture: TMixture, points: np.ndarray, weights: np.ndarray, options: RefitOptions
) -> TMixture:
    """Split the heaviest component in two, along the direction in which its points are skewed."""
    k, size, clip = int(mixture.weights.argmax()), points.shape[1], options.skewness_clip
    responsibilities, distances = _compute_responsibilities(mixture, points)
    whitened = np.clip(mixture.whiten(points)[k], -clip, clip)
    excess = np.minimum(distances[k], clip * size) - size
    skewness = whitened @ (responsibilities[k] * weights * excess) + 1e-12
    direction = skewness / np.linalg.norm(skewness)
    axis = mixture.factors[k] @ direction
    factor = mixture.factors[k] - (1 - options.split_scale) * np.outer(axis, direction)
    indices = np.append(np.arange(len(mixture.weights)), k)
    split = TMixture(*(getattr(mixture, name)[indices] for name in TMixture.__match_args__))
    split.weights[[k, -1]] /= 2
    split.means[[k, -1]] += np.outer([-options.split_offset, options.split_offset], axis)
    split.factors[[k, -1]] = factor
    return split
