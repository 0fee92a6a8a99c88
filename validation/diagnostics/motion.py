"""Distinguish a stuck sampler from a quantity that is constant by construction."""

import json
from typing import Any

import numpy as np
import xarray as xr

from custom_steps.toolkit import get_statistic
from validation.diagnostics.draws import Quantity, is_constant, is_nuts


def classify_constants(
    idata: Any, dataset: xr.Dataset, scalars: list[Quantity], model: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mark the scalars that are stuck, those rightly constant, and those that could be either."""
    if model is not None:
        derived = [variable.name for variable in getattr(model, "deterministics", ())]
    else:
        derived = json.loads(dataset.attrs.get("deterministics", "null"))
    # A Hamiltonian step moves all its variables or none.
    hamiltonian, accepted = is_nuts(idata), get_statistic(idata, "accepted")
    never_accepted = accepted is not None and bool((accepted.max(axis=1) == 0).any())

    constant = np.array([scalar.constant for scalar in scalars])
    may_be_constant: list[bool] = []
    for name, array in dataset.items():
        draw = np.asarray(array[0, 0])
        partly = not constant[len(may_be_constant) : len(may_be_constant) + draw.size].all()
        if name in (derived or ()) or (hamiltonian and draw.dtype.kind == "f"):
            may_be_constant += [True] * draw.size
        elif draw.dtype.kind != "f":
            # Among many indicators or labels, the data determine some exactly.
            may_be_constant += [partly] * draw.size
        elif partly and draw.ndim >= 2 and draw.shape[-1] == draw.shape[-2]:
            # The unit diagonal of a correlation matrix, and the zeros of a triangular one.
            may_be_constant += list(np.isclose(draw, np.eye(draw.shape[-1]), atol=0).ravel())
        else:
            may_be_constant += [False] * draw.size

    fixed = constant & may_be_constant & ~(constant.all() | never_accepted)
    ambiguous = constant & ~fixed & ~(constant.all() | never_accepted | (derived is not None))
    constant_chains = np.array([_has_constant_chain(scalar) for scalar in scalars])
    return constant_chains & ~fixed & ~ambiguous, fixed, ambiguous


def _has_constant_chain(scalar: Quantity) -> bool:
    constant_chains = is_constant(scalar.values)
    # One chain may well never see the rare value of a discrete quantity.
    return bool(constant_chains.all() if scalar.is_integer else constant_chains.any())
