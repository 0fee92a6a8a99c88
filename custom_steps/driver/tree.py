"""Labelling arrays of draws as the groups of the DataTree that `pm.sample` would return."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations

from custom_steps.alignment import SAMPLE_DIMS, get_dims
from custom_steps.bambi_models import transpose_for_bambi
from custom_steps.driver.run import Run
from custom_steps.driver.variables import Arrays, ResultOptions, compute_log_likelihood
from custom_steps.storage import UNCONSTRAINED_GROUP, get_unconstrained_dims
from custom_steps.target import Target

type Groups = dict[str, xr.Dataset]


def build_groups(
    run: Run, posterior: Arrays, log_likelihood: bool, attrs: Mapping[str, Any]
) -> Groups:
    """Label the draws and statistics of `run`, and add the model's data."""
    target = run.job.sampler.target
    statistics = {
        name: run.statistics[..., column].astype(bool if name == "diverging" else float, copy=False)
        for column, name in enumerate(run.job.sampler.get_statistic_names(run.get_active_kernels()))
        if name != "energy" or run.get_hmc_kernels()
    }
    sampled = {
        "posterior": posterior,
        # The backward transform can round a draw onto a bound; the evidence needs the original.
        UNCONSTRAINED_GROUP: {
            v.name: run.get_stored_draws(v).reshape(*run.points.shape[:2], *v.value_shape)
            for v in target.variables
            if v.transformed and v.name in posterior
        },
        "sample_stats": statistics,
    }
    if log_likelihood:
        sampled["log_likelihood"] = compute_log_likelihood(target, run.points)
    indexes = {"chain": run.chain_labels, "draw": np.arange(run.points.shape[1])}
    return _label_groups(target, sampled, indexes, attrs)


def build_example_groups(options: ResultOptions) -> Groups:
    """Build a result of one draw, to raise any error in its names or labels before sampling."""
    target = options.target
    unconstrained = {
        variable.name: np.zeros((1, 1, *variable.value_shape))
        for variable in target.variables
        if variable.transformed and variable.name in options.names
    }
    sampled = {**options.example, UNCONSTRAINED_GROUP: unconstrained}
    try:
        return _label_groups(target, sampled, dict.fromkeys(SAMPLE_DIMS, np.arange(1)), {})
    except ValueError as error:
        raise ValueError(
            f"The model's names or coords cannot label a result: {error}. Nothing was sampled."
        ) from error


def build_tree(groups: Groups) -> xr.DataTree:
    """Return a tree with one child for each of `groups`."""
    return xr.DataTree(children={name: xr.DataTree(group) for name, group in groups.items()})


def _label_groups(
    target: Target,
    sampled: Mapping[str, Arrays],
    sample_coords: Mapping[str, np.ndarray],
    attrs: Mapping[str, Any],
) -> Groups:
    model = target.model
    data = {
        "observed_data": {k: np.atleast_1d(v) for k, v in find_observations(model).items()},
        "constant_data": {k: np.asarray(v) for k, v in find_constants(model).items()},
    }
    coords, _ = coords_and_dims_for_inferencedata(model)
    for dim, values in coords.items():
        if np.ndim(values) > 1:  # Tuples, as from a MultiIndex.
            coords[dim] = np.fromiter(model.coords[dim], object)
    # Creating an index is slow, so the groups share these.
    indexes = xr.Coordinates(sample_coords)
    attrs = {"created_at": datetime.now(UTC).isoformat(), **_get_library_attrs(), **attrs}
    groups = {}
    for group, arrays in {**sampled, **data}.items():
        leading = SAMPLE_DIMS if group in sampled else ()
        variables, labels = {}, {}
        for name, array in arrays.items():
            shape = array.shape[len(leading) :]
            if group == UNCONSTRAINED_GROUP:
                constrained = sampled["posterior"][name].shape[2:]
                dims = get_dims(model, name, len(constrained))
                dims = get_unconstrained_dims(name, shape, dims, constrained)
            else:  # A multivariate log likelihood has fewer axes than its variable.
                dims = get_dims(model, name, len(shape))
            variables[name] = ((*leading, *dims), array)
            for dim, length in zip(dims, shape, strict=True):
                labels[dim] = coords[dim] if dim in coords else np.arange(length)
        _check_names([*variables, *labels, *leading], group)
        if variables:
            dataset = xr.Dataset(variables, indexes if leading else None, attrs)
            groups[group] = dataset.assign_coords(labels) if labels else dataset
    groups["posterior"] = transpose_for_bambi(groups["posterior"], model)
    return groups


def _check_names(names: list[str], group: str) -> None:
    """Reject variable and dimension names that a DataTree or a netCDF file cannot hold."""
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{name!r} names two variables or dimensions of {group}; rename one")
        if name in ("", ".") or "/" in name or "\0" in name:
            raise ValueError(f"{name!r} is not a valid name in xarray or netCDF; rename it")
        seen.add(name)


@cache
def _get_library_attrs() -> dict[str, str]:
    return {
        "inference_library": "pymc-hastings",
        "inference_library_version": version("pymc-hastings"),
    }
