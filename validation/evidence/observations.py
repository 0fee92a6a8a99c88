"""Identifying the observed data that an evidence refers to."""

from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import pymc as pm
import xarray as xr
from pymc.pytensorf import extract_obs_data
from pytensor.graph.traversal import ancestors

from custom_steps.toolkit import read_variable


@dataclass(frozen=True)
class Observations:
    """A fingerprint of a model's observed values that ignores their names and dtypes."""

    sizes: tuple[int, ...]
    ordered_digests: frozenset[str]
    pooled_digest: str

    @classmethod
    def from_model(cls, model: pm.Model) -> Observations:
        """Compute the fingerprint of the current data of `model`."""
        # Adding 0.0 turns -0.0 into 0.0.
        arrays = [
            np.ravel(values).astype(float) + 0.0 for values in _get_observed_values(model).values()
        ]
        return cls(
            sizes=tuple(sorted(array.size for array in arrays)),
            ordered_digests=frozenset(sha256(array).hexdigest() for array in arrays),
            pooled_digest=sha256(np.sort(np.concatenate([[], *arrays]))).hexdigest(),
        )

    def matches(self, other: Observations) -> bool:
        """Compare the values in order, or pooled if the variables' sizes differ."""
        if self.sizes == other.sizes:
            return self.ordered_digests == other.ordered_digests
        return self.pooled_digest == other.pooled_digest


def _get_observed_values(model: pm.Model) -> dict[str, np.ndarray]:
    return {rv.name: extract_obs_data(model.rvs_to_values[rv]) for rv in model.observed_RVs}


def require_same_data(idata: xr.DataTree, model: pm.Model) -> None:
    """Raise a ValueError if the data recorded in `idata` differ from those of `model`."""
    used = set(ancestors(model.basic_RVs + model.potentials))
    inputs = {data.name: extract_obs_data(data) for data in model.data_vars if data in used}
    for group, current in ("observed_data", _get_observed_values(model)), ("constant_data", inputs):
        for name in current.keys() & (idata[group] if group in idata.children else {}).keys():
            recorded_values, current_values = (
                read_variable(idata[group].dataset[name], model, name).ravel(),
                current[name].ravel(),
            )
            if np.array_equal(recorded_values, current_values):
                continue
            if recorded_values.size != current_values.size or not np.allclose(
                recorded_values, current_values, 1e-7, 0, equal_nan=True
            ):
                raise ValueError(
                    f"The draws do not belong to this model: they were sampled with other values "
                    f"of {name!r}. Restore the data with pm.set_data, or sample again."
                )
