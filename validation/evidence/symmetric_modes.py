"""Checks for missed modes that are symmetric images of the draws: label switches and sign flips."""

from itertools import combinations, islice

import numpy as np

from custom_steps.toolkit import Elements, LabelSymmetry, Summation, list_sign_flips

from .integrands.integrand import Integrand, select_evenly

_PERMUTATION_POINT_COUNT, _SIGN_FLIP_POINT_COUNT, _MAX_TRANSPOSITIONS = 40, 15, 45
_MIN_DENSITY_RATIO = 0.01


def check_label_switching(summation: Summation | None, points: np.ndarray) -> list[str]:
    """Return a warning if transposing two components maps the draws to a mode outside their range.

    Unlike a mode search, this check works in any dimension.

    References
    ----------
    Stephens (2000), Dealing with label switching in mixture models.
    """
    if summation is None or (target := summation.target).discrete.all():
        return []
    component_counts = set(Elements.from_columns(target, summation.columns).value_counts.tolist())
    continuous = [variable for variable in target.variables if not variable.discrete]
    if not (
        component_counts := component_counts
        & {length for variable in continuous for length in variable.shape}
    ):
        return []
    rows, log_marginal = (
        select_evenly(points, _PERMUTATION_POINT_COUNT),
        summation.bind().log_marginal,
    )
    constrained, log_densities = target.constrain(rows), log_marginal(rows)
    minima, maxima = points.min(axis=0), points.max(axis=0)
    for component_count in sorted(component_counts):
        symmetry = LabelSymmetry.from_count(continuous, component_count)
        for pair in islice(combinations(range(component_count), 2), _MAX_TRANSPOSITIONS):
            permutation = np.arange(component_count)
            permutation[list(pair)] = pair[::-1]
            images = target.unconstrain(symmetry.permute_values(constrained, permutation))
            is_outside = ((images < minima) | (images > maxima)).any(axis=1)
            is_outside &= np.isfinite(images).all(axis=1)  # an ordered variable has no image
            # By chance a few images of well-mixed draws are outside their range too.
            if is_outside.mean() < 0.5:
                continue
            log_ratios = (
                target.evaluate_or_neg_inf(images[is_outside], log_marginal)
                - log_densities[is_outside]
            )
            if np.median(log_ratios) > np.log(_MIN_DENSITY_RATIO):
                return [
                    f"the draws miss a mode, in which components {pair[0]} and {pair[1]} are "
                    "swapped. Order the components, with the ordered transform"
                ]
    return []


def check_sign_flips(integrand: Integrand, names: list[str]) -> list[str]:
    """Return a warning if a variable has constant sign and its negation has comparable density.

    A loading and its effects can change sign jointly. Once the effects are integrated out, flipping
    the loading alone detects this.
    """
    rows = select_evenly(integrand.draws, _SIGN_FLIP_POINT_COUNT)
    log_densities = integrand.log_density(rows)
    has_constant_sign = np.ptp(np.sign(integrand.draws), axis=(0, 1)) == 0
    flips = list_sign_flips(names, include_coordinates=False)
    for name, signs in zip(dict.fromkeys(names), flips, strict=True):
        if not has_constant_sign[signs < 0].any():
            continue
        log_ratios = np.fmax(integrand.log_density(signs * rows) - log_densities, -np.inf)
        if np.median(log_ratios) > np.log(_MIN_DENSITY_RATIO):
            return [f"the draws miss a mode, in which {name!r} changes sign. Make it positive"]
    return []
