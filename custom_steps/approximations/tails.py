"""Estimating a posterior's tails from its density at points that no draw of a first fit reaches.

Refits use only the proposal's own draws, so they cannot correct a tail that starts too light.
"""

from dataclasses import dataclass

import numpy as np

from custom_steps.approximations.laplace import LogDensity
from custom_steps.approximations.t_mixture import TMixture


@dataclass(frozen=True)
class TailOptions:
    """The settings of `add_tail_components`. Distances are in standard deviations."""

    near_distance: float = 5.0
    far_distance: float = 15.0
    max_long_tail_drop: float = 7.5
    """At `near_distance` a normal log density has dropped by 12.5, an exponential by about 5."""
    max_components: int = 3
    relative_weight: float = 0.12
    max_scale: float = 3.0
    offset: float = 1.8
    widening: float = 0.5
    """With `offset`, places a tail's component where the main one becomes too light."""
    dof: float = 8


_DEFAULT_OPTIONS = TailOptions()


@np.errstate(all="ignore")
def add_tail_components(
    log_density: LogDensity,
    fit: TMixture,
    follow_ridges: bool = False,
    options: TailOptions = _DEFAULT_OPTIONS,
) -> TMixture:
    """Lower each component's dof to match its heaviest tail, and add components for long tails.

    With `follow_ridges`, the other coordinates follow their regression on the one that is varied,
    as when two variances trade off, and each new component is scaled to the length of its tail.
    """
    dofs, tails = fit.dofs.copy(), []
    near_distance, far_distance = options.near_distance, options.far_distance
    for k, (mean, factor) in enumerate(zip(fit.means, fit.factors, strict=True)):
        # One conditional standard deviation along each coordinate.
        units = (fit.inverses[k] / np.linalg.norm(fit.inverses[k], axis=0)).T
        if follow_ridges:
            units = np.concatenate([units, factor / np.linalg.norm(factor, axis=1)[:, None]])
        units = np.concatenate([units, -units])
        steps = units @ factor.T
        offsets = np.concatenate([near_distance * steps, far_distance * steps, 0 * steps[:1]])
        values = log_density(mean + offsets)
        near, far = values[:-1].reshape(2, -1)
        # A t density decays with the exponent dof + 1. A negative exponent means another mode.
        exponents = (near - far) / np.log(far_distance / near_distance)
        dofs[k] = np.clip(exponents[exponents > 0].min(initial=np.inf) - 1, 1, dofs[k])
        for j in np.flatnonzero((values[-1] - near < options.max_long_tail_drop) & (exponents > 0)):
            # The log of a variance that may be zero has an exponential tail of about this scale.
            scale = (far_distance - near_distance) / (near[j] - far[j])
            scale = follow_ridges * min(scale, options.max_scale)
            tail_factor = factor + (options.widening + scale) * np.outer(steps[j], units[j])
            tails.append((near[j], k, mean + (options.offset + scale) * steps[j], tail_factor))
    weights, means, factors = list(fit.weights), list(fit.means), list(fit.factors)
    for _, k, mean, factor in sorted(tails, key=lambda tail: -tail[0])[: options.max_components]:
        weights.append(options.relative_weight * fit.weights[k])
        means.append(mean)
        factors.append(factor)
        dofs = np.append(dofs, min(dofs[k], options.dof + len(mean)))
    return TMixture(np.array(weights) / sum(weights), np.array(means), np.array(factors), dofs)
