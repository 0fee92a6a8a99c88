"""A model with validated posterior draws: the input of evidences and hypothesis tests."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.model.core import BaseModel

from custom_steps.toolkit import (
    Target,
    density_model,
    find_missed_modes,
    get_plain_model,
    get_pymc_model,
    is_density_model,
    restore_free_variables,
)

from .averages import Estimate
from .estimators import bridge
from .given_draws import read_unconstrained_draws
from .integral import Integral
from .integrands.reduction import find_summation
from .observations import Observations, require_same_data
from .prior.improper import ImproperPrior, find_flat_rvs, get_named_improper_rvs
from .prior.mass import estimate_log_prior_mass
from .prior.refusals import get_prior_potentials, require_evidence
from .recorded_weights import estimate_from_recorded_weights
from .symmetric_modes import check_label_switching

LARGE_DATA_ROW_COUNT = 50_000
"""From this many observations, evaluating the density dominates the cost."""
_LARGE_DATA_SEARCH_FRACTION = 0.1
"""The mode search's budget is then based on this fraction of the draws."""

type PotentialRoles = str | Mapping[str, str] | None


class FittedModel:
    """A model and its draws, checked against each other. The arguments are `log_evidence`'s.

    With `allow_flat`, Flat variables count as improper without being named in `shared_improper`.

    Attributes
    ----------
    points : ndarray of shape (chains, draws, size)
        The draws on the unconstrained scale.
    """

    def __init__(
        self,
        idata: xr.DataTree,
        model: Any,
        rng: np.random.Generator,
        potentials: PotentialRoles = None,
        shared_improper: str | Collection[str] = (),
        *,
        allow_flat: bool = False,
    ) -> None:
        self.rng, self._idata = rng, restore_free_variables(idata, model)
        self.model = model = _resolve_model(get_pymc_model(model), self._idata)
        self.has_prior = not is_density_model(model)
        self.prior_potentials = get_prior_potentials(model, potentials)
        self.improper_rvs = get_named_improper_rvs(model, shared_improper)
        if allow_flat:
            self.improper_rvs |= find_flat_rvs(model, self.prior_potentials)
        if self.has_prior:
            require_evidence(model, self.prior_potentials, self.improper_rvs)
        require_same_data(self._idata, model)
        self.observations = Observations.from_model(model)
        self.points = read_unconstrained_draws(self._idata, self.target, rng)
        self.flat_points = self.points.reshape(-1, self.points.shape[-1])

    @property
    def target(self) -> Target:
        """The compiled model, with its current data."""
        return Target.from_model(self.model)

    @property
    def improper_prior(self) -> ImproperPrior:
        """The fingerprint of the improper variables' prior."""
        return ImproperPrior.from_target(self.target, self.improper_rvs, self.prior_potentials)

    def build_integral(self, search_effort: float = 1) -> tuple[Integral, list[str]]:
        """Return the posterior's integral, and warnings about modes that the draws miss."""
        target, points = self.target, self.flat_points
        has_large_data = sum(self.observations.sizes) >= LARGE_DATA_ROW_COUNT
        integral = Integral(self._idata, target, self.points, self.rng, has_large_data)
        warnings = check_label_switching(find_summation(target), points)
        evaluation_count = len(points) * (_LARGE_DATA_SEARCH_FRACTION if has_large_data else 1)
        search_arguments = self.rng.spawn(1)[0], search_effort, evaluation_count
        if not warnings and (
            missed_mode := find_missed_modes(self._idata, target, points, *search_arguments)
        ):
            warnings.append(missed_mode[0].lower() + missed_mode[1:].rstrip("."))
        return integral, warnings

    def read_log_integral(self) -> Estimate | None:
        """Return the log integral from the run's own importance weights, if it recorded any."""
        return estimate_from_recorded_weights(self._idata, self.target, self.points)

    def estimate_log_integral(self) -> Estimate:
        """Estimate the log integral of the unnormalised posterior, with every check."""
        if recorded := self.read_log_integral():
            return recorded
        integral, warnings = self.build_integral()
        return integral.estimate(bridge.estimate).with_warnings(*warnings)

    def estimate_log_prior_mass(self, points: np.ndarray | None = None) -> Estimate:
        """Estimate the proper prior's log mass, given posterior `points` for the current data."""
        if not self.has_prior:
            return Estimate(0.0)
        points = self.flat_points if points is None else points
        return estimate_log_prior_mass(
            self.target, self.prior_potentials, points, self.rng, self.improper_rvs
        )


def _resolve_model(model: Any, idata: xr.DataTree) -> pm.Model:
    if model is None and (model := pm.Model.get_context(error_if_none=False)) is None:
        raise ValueError("Pass the model that was sampled, as model=model.")
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("idata must be a sampler's result: a DataTree with a posterior group.")
    if isinstance(model, BaseModel):
        return get_plain_model(model)
    if not callable(model):
        raise TypeError(f"model must be a pm.Model or a log density, not {type(model).__name__}.")
    if "x" not in idata["posterior"]:
        raise ValueError("The draws are not from sample_density: they have no variable 'x'.")
    return density_model(model, idata["posterior"]["x"].isel(chain=0, draw=0).to_numpy())
