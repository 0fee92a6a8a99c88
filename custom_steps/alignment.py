"""Reading a result's arrays in the model's layout, by dimension name and coordinate label."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

SAMPLE_DIMS = ("chain", "draw")


def get_dims(model: Any, name: str, ndim: int) -> list[str]:
    """Return the names of the first `ndim` axes of the model variable `name` in a result."""
    declared = [*model.named_vars_to_dims.get(name, ()), *[None] * ndim]
    return [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(declared[:ndim])]


def align_array(
    array: xr.DataArray, dims: Sequence[Hashable], coords: Mapping[Any, Any]
) -> np.ndarray:
    """Return the values of `array` with its axes ordered as `dims` and its labels as `coords`.

    The sample dimensions come first, if `array` has them. If its other dimensions are not named
    `dims`, they keep their order. So does an axis whose labels are no permutation of the expected
    ones, which are 0, 1, ... for a dimension that has none in `coords`.
    """
    if len(set(array.dims)) < array.ndim:  # xarray cannot index a repeated dimension.
        return array.to_numpy()
    sample_dims = [dim for dim in SAMPLE_DIMS if dim in array.dims]
    actual_dims = [dim for dim in array.dims if dim not in sample_dims]
    same_dims = len(dims) == len(actual_dims) and set(dims) == set(actual_dims)
    array = array.transpose(*sample_dims, *(dims if same_dims else actual_dims))
    for dim in set(dims) & set(array.indexes):
        labels = coords.get(dim)
        expected = _format_labels(range(array.sizes[dim]) if labels is None else labels)
        actual = _format_labels(array.indexes[dim])
        if actual != expected and sorted(set(actual)) == sorted(expected) == sorted(actual):
            array = array.isel({dim: pd.Index(actual).get_indexer(pd.Index(expected))})
    return array.to_numpy()


def read_variable(array: xr.DataArray, model: Any, name: str) -> np.ndarray:
    """Return the values of `array` in the layout of the model variable `name`."""
    ndim = sum(dim not in SAMPLE_DIMS for dim in array.dims)
    return align_array(array, get_dims(model, name, ndim), model.coords)


def _format_labels(labels: Any) -> list[str]:
    """Convert labels to text, as saving does to those for which netCDF has no type."""
    return [str(label) for label in pd.Index(list(labels), tupleize_cols=False)]
