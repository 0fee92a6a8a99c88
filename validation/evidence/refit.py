"""Sampling an auxiliary model and integrating its density by bridge sampling."""

import warnings
from typing import Any

import numpy as np
import pymc as pm

import custom_steps as cs
from custom_steps.toolkit import Target

from .averages import Estimate
from .estimators import bridge
from .given_draws import read_unconstrained_draws
from .integral import Integral
from .progress import PROGRESS_ENABLED

CHAIN_COUNT = 4


def sample_and_integrate(
    model: pm.Model, starts: np.ndarray, rng: np.random.Generator, **sample_options: Any
) -> tuple[np.ndarray, Estimate]:
    """Sample `model` from some rows of `starts`; return its draws and its log integral.

    Points are unconstrained, and the draws have shape (chains, draws, size). Raises a ValueError if
    sampling fails or its draws are invalid.
    """
    target = Target.from_model(model)
    names = [variable.name for variable in target.variables]
    constrained = target.constrain(rng.choice(starts, CHAIN_COUNT), names)
    initvals = [{name: constrained[name][chain] for name in names} for chain in range(CHAIN_COUNT)]
    # The sampler's warnings are recorded in its result, and so become those of the estimate.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        idata = cs.sample(
            chains=CHAIN_COUNT,
            model=model,
            initvals=initvals,
            var_names=names,
            random_seed=int(rng.integers(2**32)),
            quiet=not (target.calls_python and PROGRESS_ENABLED.get()),
            **sample_options,
        )
        points = read_unconstrained_draws(idata, target, rng)
        return points, Integral(idata, target, points, rng).estimate(bridge.estimate)
