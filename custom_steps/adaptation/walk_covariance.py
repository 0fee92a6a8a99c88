"""Adapting a random walk's covariance and scale (adaptive Metropolis; Haario et al. 2001)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Window
from custom_steps.approximations.importance_sampling import get_min_fit_size
from custom_steps.approximations.shrinkage import shrink_moments
from custom_steps.spaces.space import Space


@dataclass(frozen=True)
class WalkOptions:
    """The settings of a `ShapeAdaptation`."""

    initial_scale: float = 2.38
    target_accepts: tuple[float, float] = (0.44, 0.234)
    """The optimal scale times the root of the dimension, and its acceptance rates in one dimension
    and in many (Gelman, Roberts and Gilks 1996)."""
    prior_steps: float = 3
    """Pseudo-observations at the target rate, which stabilise the scale in a short window."""
    low_acceptance: float = 0.05
    """Below this rate, the formula for a normal target shrinks the step too slowly."""
    acceptance_tolerance: float = 0.08
    settled_ess: float = 50
    settled_ess_per_coordinate: float = 10


_DEFAULT_OPTIONS = WalkOptions()


class WalkShape(NamedTuple):
    """A step is `scale * factor @ z`, for z of unit variance."""

    factor: np.ndarray
    scale: np.ndarray


class ShapeAdaptation(Adaptation):
    """Fits the step's covariance to the draws, and its scale to a target acceptance rate."""

    learns = True

    def __init__(self, space: Space, options: WalkOptions = _DEFAULT_OPTIONS) -> None:
        self._space, self._size, self._options = space, space.size, options
        scalar_rate, limiting_rate = options.target_accepts
        self._target_accept = limiting_rate + (scalar_rate - limiting_rate) / space.size

    def init(self, context: WarmupContext) -> WalkShape:
        modes = context.initialize_at_modes(self._space).modes
        factor = modes.factors[modes.weights.argmax()]
        return WalkShape(factor, np.array(self._options.initial_scale / np.sqrt(self._size)))

    def get_first_window_length(self, parameters: WalkShape) -> int:
        return get_min_fit_size(self._size)

    def update(self, parameters: WalkShape, window: Window) -> WalkShape:
        factor, scale = parameters
        path, size, options = window.get_path(self._space), self._size, self._options
        accepted = window.info[:, 0].sum() + options.prior_steps * self._target_accept
        rate = accepted / (len(window.info) + options.prior_steps)
        # For a normal target the rate is 2 Phi(-c scale).
        scale_factor = (
            ndtri(self._target_accept / 2)
            / ndtri(rate / 2)
            * np.sqrt(min(1, rate / options.low_acceptance))
        )
        if size > 1 and path.ess > 2 * size:
            whitened = np.linalg.solve(factor, (path.points - path.points.mean(axis=0)).T)
            covariance = whitened @ whitened.T / np.mean(whitened**2) / whitened.shape[1]
            _, shape = shrink_moments(np.zeros(size), covariance, path.ess)
            # The acceptance rate depends on the step's length in units of the posterior.
            factor = factor @ shape * np.sqrt(np.sum(np.linalg.inv(shape) ** 2) / size)
        return WalkShape(factor, np.array(scale * scale_factor))

    def is_settled(self, parameters: WalkShape, window: Window) -> bool:
        ess, options = window.get_path(self._space).ess, self._options
        on_target = abs(window.acceptance - self._target_accept) < options.acceptance_tolerance
        return (
            on_target
            and ess > options.settled_ess + options.settled_ess_per_coordinate * self._size
        )
