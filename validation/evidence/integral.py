"""The log integral of a target's density, from draws of it."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from custom_steps.toolkit import Target

from .averages import Estimate
from .given_draws import check_draws
from .integrands.reduction import build_integrand
from .posterior import Posterior
from .symmetric_modes import check_sign_flips


class Integral:
    """The integral of a target's density, with validated draws for an estimator.

    Attributes
    ----------
    posterior : Posterior or None
        None if summation and quadrature removed every coordinate.
    """

    def __init__(
        self,
        idata: xr.DataTree,
        target: Target,
        points: np.ndarray,
        rng: np.random.Generator,
        has_large_data: bool = False,
    ) -> None:
        self._integrand = integrand = build_integrand(target, points, rng)
        self.posterior = (
            Posterior(target, integrand, rng, has_large_data) if integrand.columns.size else None
        )
        self._warnings = check_draws(idata, self.posterior) if self.posterior else []
        if self.posterior and not target.discrete.any():
            self._warnings += check_sign_flips(integrand, self.posterior.names)

    def estimate(self, estimator: Callable[[Posterior], Estimate]) -> Estimate:
        """Return the log integral, by `estimator` if any coordinate remains."""
        if self.posterior:
            result = estimator(self.posterior)
        else:
            result = Estimate(float(self._integrand.log_density(np.empty((1, 0)))[0]))
            if not np.isfinite(result.value):
                raise ValueError(
                    "The draws do not belong to this model: its log density is nowhere finite."
                )
        return (result + self._integrand.correction).with_warnings(*self._warnings)
