"""Atomic saving of results, and loading of every format version."""

import io
import json
import os
import re
import stat
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from custom_steps.alignment import SAMPLE_DIMS

type Attributes = dict[Hashable, Any]

FORMAT_VERSION = 3
VERSION_ATTRIBUTE = "hastings_format_version"
UNCONSTRAINED_GROUP = "unconstrained_posterior"
_JSON_KEYS_ATTRIBUTE = "hastings_json_attributes"
"""Lists, as JSON, the sibling attributes whose values are stored as JSON."""


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    The new file inherits an existing file's permissions, and is private until then.
    """
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: the directory {destination.parent} does not exist"
        )
    temporary = destination.with_name(f".{uuid.uuid4().hex}{destination.suffix}")
    try:
        previous_stat = destination.stat() if destination.exists() else None
        temporary.touch(0o600 if previous_stat else 0o666)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if previous_stat:
            _copy_permissions(temporary, previous_stat)
        temporary.replace(destination)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(path: Path, previous_stat: os.stat_result) -> None:
    """Copy the mode of `previous_stat` to `path`, and its group and owner if permitted."""
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(path, -1, previous_stat.st_gid)
            os.chown(path, previous_stat.st_uid, -1)
    path.chmod(stat.S_IMODE(previous_stat.st_mode))


def save(idata: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a result to a netCDF file atomically.

    Parameters
    ----------
    idata
        The result. One from `sample` carries what `resume` needs.
    path
        The file to write. An existing file is replaced only when the new one is complete,
        and keeps its permissions.

    Raises
    ------
    OSError
        If the file cannot be written, as on a full disk. The result in memory is unchanged.
    TypeError
        If an attribute is neither a netCDF value nor representable in JSON.
    """
    versioned = upgrade_format(idata).map_over_datasets(_convert_labels_to_text)
    _convert_attributes(versioned, _encode_attributes)
    versioned.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
    with replace_atomically(path) as temporary, io.BytesIO() as content:
        # HDF5 crashes the process after a failed write, so it writes only to memory.
        versioned.to_netcdf(content, engine="h5netcdf")
        temporary.write_bytes(content.getvalue())


def _convert_labels_to_text(group: xr.Dataset) -> xr.Dataset:
    """Convert to text the labels for which netCDF has no type, such as periods and intervals."""
    converted = {
        name: (labels.dims, [str(label) for label in group.indexes[name]])
        for name, labels in group.coords.items()
        if name in group.dims and (not isinstance(labels.dtype, np.dtype) or labels.dtype == object)
    }
    return group.assign_coords(converted)


def load(path: str | os.PathLike[str]) -> xr.DataTree:
    """Read a saved result into memory and close the file."""
    idata = xr.load_datatree(path, engine="h5netcdf")
    check_format(idata)
    _convert_attributes(idata, _decode_attributes)
    return upgrade_format(idata)


def _convert_attributes(idata: xr.DataTree, convert: Callable[[Attributes], Attributes]) -> None:
    for node in idata.subtree:
        dataset = node.to_dataset(inherit=False).copy()
        dataset.attrs = convert(dataset.attrs)
        for variable in dataset.variables.values():
            variable.attrs = convert(variable.attrs)
        node.dataset = dataset


def _encode_attributes(attrs: Attributes) -> Attributes:
    """Encode as JSON the values that netCDF would reject or alter, such as booleans and None."""
    encoded = {}
    for key, value in attrs.items():
        if not _is_netcdf_value(value):
            try:
                encoded[key] = json.dumps(value, default=_convert_numpy_value)
            except TypeError as error:
                raise TypeError(f"Cannot save the attribute {key!r}: {error}") from error
    return {**attrs, **encoded, _JSON_KEYS_ATTRIBUTE: json.dumps([*encoded])} if encoded else attrs


def _decode_attributes(attrs: Attributes) -> Attributes:
    keys = json.loads(attrs.pop(_JSON_KEYS_ATTRIBUTE, "[]"))
    return {key: json.loads(value) if key in keys else value for key, value in attrs.items()}


def _is_netcdf_value(value: Any) -> bool:
    if isinstance(value, list):  # netCDF reads a list of one string back as the string.
        return len(value) > 1 and all(isinstance(item, str) for item in value)
    if isinstance(value, int | float | np.number | np.ndarray):
        return np.asarray(value).dtype.kind in "iufc" and np.ndim(value) < 2
    return isinstance(value, str | bytes)


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no JSON form; convert it to text")


def upgrade_format(idata: xr.DataTree) -> xr.DataTree:
    """Return `idata` with its unconstrained variables named as in format version 3.

    Versions 1 and 2 used the names of PyMC's value variables, such as ``sigma_log__``, but ArviZ
    looks them up by their names in the posterior.
    """
    nodes = idata, *idata.children.values()
    is_old = any(node.attrs.get(VERSION_ATTRIBUTE, FORMAT_VERSION) < 3 for node in nodes)
    if not (is_old and {"posterior", UNCONSTRAINED_GROUP} <= set(idata.children)):
        return idata
    posterior, group = idata["posterior"].to_dataset(), idata[UNCONSTRAINED_GROUP].to_dataset()
    deterministics = json.loads(posterior.attrs.get("deterministics", "[]"))
    free_names = [str(name) for name in posterior if name not in deterministics]
    for key in [str(key) for key in group if key not in free_names]:
        matches = [name for name in free_names if re.fullmatch(rf"{re.escape(name)}_.+__", key)]
        if not matches:
            continue
        name = max(matches, key=len)
        old_dims = [dim for dim in group[key].dims if dim not in SAMPLE_DIMS]
        sizes = {k: size for k, size in posterior[name].sizes.items() if k not in SAMPLE_DIMS}
        shape = [group.sizes[dim] for dim in old_dims]
        dims = get_unconstrained_dims(name, shape, list(sizes), list(sizes.values()))
        renamed = dict(zip(old_dims, dims, strict=True))
        array = group[key].variable
        labels = {dim: posterior[dim].variable for dim in dims if dim in posterior.coords}
        group = group.drop_vars([key, *old_dims], errors="ignore")
        group[name] = [renamed.get(dim, dim) for dim in array.dims], array.data, array.attrs
        group = group.assign_coords(labels)
    upgraded = idata.copy()
    upgraded[UNCONSTRAINED_GROUP].dataset = group
    return upgraded


def get_unconstrained_dims(
    name: str, shape: Sequence[int], dims: Sequence[Any], constrained_shape: Sequence[int]
) -> list[str]:
    """Name the axes of a variable's unconstrained value: as in `dims` where the lengths agree."""
    same_ndim = len(shape) == len(constrained_shape)
    return [
        dims[axis]
        if same_ndim and length == constrained_shape[axis]
        else f"{name}_unconstrained_dim_{axis}"
        for axis, length in enumerate(shape)
    ]


def check_format(idata: xr.DataTree) -> None:
    """Raise if `idata` has a format version later than `FORMAT_VERSION`."""
    version = idata.attrs.get(VERSION_ATTRIBUTE, FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This result has format version {version}, and this release of pymc-hastings reads "
            f"up to version {FORMAT_VERSION}. Upgrade pymc-hastings."
        )
