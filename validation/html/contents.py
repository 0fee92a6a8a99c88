"""Choosing what a report shows, so that it leads with the parameters."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_models.linear_predictor import get_group_effects
from validation import regression
from validation.diagnostics import draws
from validation.diagnostics.draws import Names, Quantity

# A variable with more elements than this holds a value for each row or group.
MAX_SHORT_SIZE = 50
# So many of the long variables' worst elements are always drawn.
LONG_PANELS = 3
# The usual endings of a variable that is sampled in place of the one that users read.
AUXILIARY_SUFFIXES = ("_offset", "_centered", "_raw", "_z")
MIN_FOREST = 5
MAX_FORESTS = 6


def choose_variables(idata: Any, var_names: Names, model: Any) -> tuple[list[str], list[str]]:
    """Return the variables to report on, short ones first, and those that are left out.

    A long Deterministic is left out unless it has the shape of a sampled variable, as groups'
    effects have. It follows from the parameters, so it has converged if they have.
    """
    if var_names is None and regression.is_regression(idata):
        return regression.get_parameters(idata), []
    dataset = draws.get_posterior(idata, var_names)
    names = list(map(str, dataset))
    if var_names is not None:
        return names, []
    derived = json.loads(dataset.attrs.get("deterministics", "[]"))
    derived += [variable.name for variable in getattr(model, "deterministics", ())]
    sampled = {dataset[name].shape for name in names if name not in derived}
    left_out = [
        n for n in names if _is_long(dataset[n]) and sampled and dataset[n].shape not in sampled
    ]
    kept = [name for name in names if name not in left_out]
    return sorted(kept, key=lambda name: _get_sort_key(dataset, name)), left_out


def sort_by_priority(
    dataset: xr.Dataset, scalars: list[Quantity], table: pd.DataFrame
) -> np.ndarray:
    """Order the scalars for a limited space, from `Convergence.table`.

    The short variables take turns, each with its worst mixed element first. The long ones follow,
    but for their few worst. Constants come last.
    """
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1).fillna(0).to_numpy()
    constant = np.array([scalar.constant for scalar in scalars])
    late = {name: any(_get_sort_key(dataset, str(name))) for name in dataset}
    pools = pd.Series(["" if late[s.variable] else s.variable for s in scalars])
    turn = pd.Series(np.where(constant, np.inf, ess)).groupby(pools).rank(method="first") - 1
    deferred = (pools == "") & (turn >= LONG_PANELS)
    return np.lexsort([ess, turn.where(pools != "", turn * deferred), deferred, constant])


def choose_forests(idata: Any, dataset: xr.Dataset) -> list[str]:
    """List the vectors that get a forest plot: a regression's effects, or any that is not short."""
    if regression.is_regression(idata):
        return [name for name in get_group_effects(idata["posterior"]) if name in dataset]
    vectors = [str(n) for n, a in dataset.items() if a.ndim == 3 and a.shape[2] >= MIN_FOREST]
    usable = [n for n in vectors if not _is_auxiliary(dataset, n) and np.isfinite(dataset[n]).all()]
    return usable[:MAX_FORESTS]


def choose_main_scalars(dataset: xr.Dataset, scalars: list[Quantity]) -> list[Quantity]:
    """Return the first scalars that vary, but for groups' effects and auxiliary variables."""
    varying = [scalar for scalar in scalars if scalar.finite and not scalar.constant]
    is_main = {name: not any(_get_sort_key(dataset, str(name))) for name in dataset}
    return ([scalar for scalar in varying if is_main[scalar.variable]] or varying)[:MAX_SHORT_SIZE]


def _is_long(variable: xr.DataArray) -> bool:
    return bool(np.prod(variable.shape[2:]) > MAX_SHORT_SIZE)


def _is_auxiliary(dataset: xr.Dataset, name: str) -> bool:
    return any(
        name.endswith(end) and name.removesuffix(end) in dataset for end in AUXILIARY_SUFFIXES
    )


def _get_sort_key(dataset: xr.Dataset, name: str) -> tuple[bool, bool]:
    # Bambi and ppl_models both put a bar in the name of the groups' effects.
    by_group = "|" in name and dataset[name].ndim > 2
    return _is_auxiliary(dataset, name), by_group or _is_long(dataset[name])
