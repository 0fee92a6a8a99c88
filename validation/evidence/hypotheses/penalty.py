"""A smooth penalty on margins that violate a hypothesis, and the model that it restricts."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from custom_steps.toolkit import Graph

_MAX_MARGIN = 1e100
"""Margins are clipped here, so that a zero weight times an overflow is zero."""


def evaluate_penalty(margins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Evaluate `Penalty.graph` with `weights` at each row of `margins`."""
    margins = margins.clip(-_MAX_MARGIN, _MAX_MARGIN)
    return -np.square(margins * np.where(margins < 0, *weights)).sum(axis=-1) / 2


class Penalty:
    """The log weight -sum((w * margin) ** 2) / 2, where w depends on the sign of the margin.

    The weights are data, so that one compiled model serves every region and every scale.
    """

    def __init__(self, margins: Graph, margin_count: int) -> None:
        self._weights = pytensor.shared(np.zeros((2, margin_count)), shape=(2, margin_count))
        margins = margins.clip(-_MAX_MARGIN, _MAX_MARGIN)
        weights = pt.where(margins < 0, self._weights[0], self._weights[1])
        self.graph = -pt.square(margins * weights).sum() / 2

    @contextmanager
    def apply(self, weights: np.ndarray) -> Iterator[None]:
        """Set the weights of negative and positive margins. Outside this context they are zero."""
        self._weights.set_value(weights)
        try:
            yield
        finally:
            self._weights.set_value(np.zeros_like(weights))


def build_penalised_model(model: pm.Model, penalty: Penalty) -> pm.Model:
    """Return a model with the variables and data of `model`, and `penalty` as a Potential."""
    # Model.copy would copy the data, and refuses a model that has initial values.
    penalised = pm.Model(model=None, check_bounds=model.check_bounds)
    for attribute in ("free_RVs", "observed_RVs", "potentials"):
        variables = getattr(model, attribute)
        getattr(penalised, attribute).extend(variables)
        penalised.named_vars.update({variable.name: variable for variable in variables})
    for attribute in (
        "rvs_to_values",
        "values_to_rvs",
        "rvs_to_transforms",
        "rvs_to_initial_values",
    ):
        getattr(penalised, attribute).update(getattr(model, attribute))
    pm.Potential("hypothesis penalty", penalty.graph, model=penalised)
    return penalised
