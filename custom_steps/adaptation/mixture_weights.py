"""Adapting the mixture weights of a fitted independence kernel and a random walk."""

from dataclasses import dataclass

import numpy as np

from custom_steps.adaptation.joint import CompositeParameters, JointAdaptation
from custom_steps.adaptation.window import Window
from custom_steps.spaces.space import Space


@dataclass(frozen=True)
class MixtureWeightOptions:
    """The settings of a `MixtureWeightAdaptation`."""

    acceptance_range: tuple[float, float] = (0.1, 0.6)
    min_walk_weights: tuple[float, float] = (0.3, 0.05)
    """Interpolated over `acceptance_range`: the walk moves a chain with many rejections."""
    max_walk_weight: float = 0.7
    """Only the independence kernel crosses between modes, so it always keeps some weight."""
    walk_penalty: float = 0.1
    """The walk's candidates cannot be evaluated in batches, so they cost more."""


_DEFAULT_OPTIONS = MixtureWeightOptions()


class MixtureWeightAdaptation(JointAdaptation):
    """Weights the two kernels by expected squared jump distance (Pasarica and Gelman 2010)."""

    def __init__(
        self, joint: JointAdaptation, space: Space, options: MixtureWeightOptions = _DEFAULT_OPTIONS
    ) -> None:
        super().__init__(joint.children, joint.weights.tolist(), joint.split_steps)
        self._space, self._options = space, options

    def update(self, parameters: CompositeParameters, window: Window) -> CompositeParameters:
        options, (fitted, walk) = self._options, self.split_window(parameters, window).values()
        squared_jumps = window.get_path(self._space).squared_jumps
        mean_jumps = [
            squared_jumps[rows].sum() / max(1, len(rows))
            for rows in (fitted.steps.rows, walk.steps.rows)
        ]
        scores = np.square(mean_jumps) + 1e-300
        walk_weight = np.clip(
            scores[1] / scores.sum() - options.walk_penalty,
            np.interp(fitted.acceptance, options.acceptance_range, options.min_walk_weights),
            options.max_walk_weight,
        )
        return CompositeParameters(
            np.array([1 - walk_weight, walk_weight]), super().update(parameters, window).children
        )

    def get_first_window_length(self, parameters: CompositeParameters) -> int:
        return self.children[0].get_first_window_length(parameters.children[0])

    def is_settled(self, parameters: CompositeParameters, window: Window) -> bool:
        # The walk is only a safeguard, so tuning does not wait for it.
        return self.children[0].is_settled(
            parameters.children[0], self.split_window(parameters, window)[0]
        )
