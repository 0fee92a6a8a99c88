"""The random walk and the independence kernel whose proposals are adapted during tuning."""

from typing import Any

import numpy as np

from custom_steps.adaptation.importance_fit import Fitted, ImportanceFit
from custom_steps.adaptation.walk_covariance import ShapeAdaptation, WalkShape
from custom_steps.approximations.transport_mixture import TransportMixture
from custom_steps.internals.routines import Routine
from custom_steps.kernels.independence import Independence
from custom_steps.kernels.walk import Walk
from custom_steps.spaces.space import Space


class FittedIndependence(Independence):
    """Candidates from a heavy-tailed approximation of the posterior."""

    name = "fitted independence"

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.adaptation = ImportanceFit(space)

    def draw(self, parameters: Fitted, rng: np.random.Generator, count: int) -> np.ndarray:
        return parameters.proposal.draw(rng, count)

    def log_density(self, parameters: Fitted, values: np.ndarray) -> np.ndarray:
        return parameters.proposal.log_density(values)

    def get_routine(self, parameters: Fitted) -> Routine:
        return parameters.proposal.get_routine()

    def restore(self, saved: Any) -> Fitted:
        return Fitted(TransportMixture.from_arrays(*saved[0]), *saved[1:])


class TunedWalk(Walk):
    """A random walk with the posterior's covariance."""

    name = "tuned random walk"

    def __init__(self, space: Space, step: str = "normal") -> None:
        super().__init__(space)
        self._step, self.adaptation = step, ShapeAdaptation(space)

    def draw(self, parameters: WalkShape, rng: np.random.Generator, count: int) -> np.ndarray:
        factor, scale = parameters
        return draw_unit_steps(self._step, rng, (count, self.space.size)) @ (scale * factor.T)


def draw_unit_steps(step: str, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Draw "normal" or "uniform" numbers of unit variance."""
    if step == "uniform":
        return rng.uniform(-np.sqrt(3), np.sqrt(3), shape)
    return rng.standard_normal(shape)
