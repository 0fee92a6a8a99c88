"""Any ArviZ result as a list of scalar quantities, and what its sampler recorded."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from custom_steps.toolkit import get_statistic

type Names = str | Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Quantity:
    """One scalar, labelled like ``beta[age]``, with its draws as floats (chains by draws)."""

    label: str
    variable: str
    values: np.ndarray

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    @property
    def is_integer(self) -> bool:
        """Whether every draw is an integer."""
        return bool((self.values == np.round(self.values)).all())

    @property
    def constant(self) -> bool:
        return bool(is_constant(self.values.ravel()))


def get_posterior(idata: Any, var_names: Names = None) -> xr.Dataset:
    """Return the numeric posterior variables, each with chain and draw as its first dimensions."""
    if isinstance(idata, xr.DataTree) and "posterior" not in {idata.name, *idata.children}:
        raise ValueError(f"The result has no posterior group, only {list(idata.children)}")
    if isinstance(idata, xr.DataTree):
        dataset = idata.children.get("posterior", idata).to_dataset()
    else:
        from arviz_base import convert_to_dataset  # slow to import

        dataset = convert_to_dataset(idata)
    available = [
        name
        for name, array in dataset.items()
        if array.dtype.kind in "biuf" and {"chain", "draw"} <= set(array.dims) and array.size
    ]
    if not available:
        raise ValueError("The posterior holds no numeric draws with dimensions chain and draw")
    names = [var_names] if isinstance(var_names, str) else list(var_names or available)
    if unknown := [name for name in names if name not in available]:
        raise ValueError(f"The posterior has no draws of {unknown}, only of {available}")
    return dataset[names].transpose("chain", "draw", ...)


def transpose_like(dataset: xr.Dataset, template: xr.Dataset) -> xr.Dataset:
    """Order each variable's dimensions as in `template`, where their names are the same."""
    return dataset.assign(
        {
            name: array.transpose(*template[name].dims)
            for name, array in dataset.items()
            if name in template
            and array.dims != template[name].dims
            and set(array.dims) == set(template[name].dims)
        }
    )


def split_quantities(dataset: xr.Dataset) -> list[Quantity]:
    """Split the variables that `get_posterior` gave into their scalars, in row-major order."""
    scalars = []
    for name, array in dataset.items():
        values = np.asarray(array, dtype=float).reshape(*array.shape[:2], -1)
        coordinates = itertools.product(
            *(map(str, array[dim].to_index()) for dim in array.dims[2:])
        )
        for index, coordinate in enumerate(coordinates):
            label = f"{name}[{', '.join(coordinate)}]" if coordinate else str(name)
            scalars.append(Quantity(label, str(name), values[..., index]))
    return scalars


def select_quantities(scalars: list[Quantity], name: str) -> list[Quantity]:
    """Pick all scalars of a variable, or the one with that label."""
    if chosen := [scalar for scalar in scalars if name in (scalar.variable, scalar.label)]:
        return chosen
    variables = list(dict.fromkeys(scalar.variable for scalar in scalars))
    raise ValueError(f"The posterior has no draws of {name!r}, only of {variables}")


def is_constant(values: np.ndarray) -> np.ndarray:
    """Return, along the last axis, whether finite values differ by no more than rounding."""
    low, high = values.min(axis=-1), values.max(axis=-1)
    with np.errstate(invalid="ignore"):
        return np.isfinite(high) & (high - low <= 16 * np.finfo(float).eps * np.abs(high))


def get_acceptance_probabilities(idata: Any) -> np.ndarray | None:
    """Return each draw's acceptance probability, or else its accept flag, averaged over steps."""
    rates = get_statistic(idata, "acceptance_rate", "mean_tree_accept")
    rates = get_statistic(idata, "accepted") if rates is None else rates
    return None if rates is None else rates.mean(axis=-1)


def compute_acceptance_rate(idata: Any) -> float | None:
    """Return the fraction of proposals accepted, or else the mean acceptance probability."""
    rates = get_statistic(idata, "accepted")
    rates = get_acceptance_probabilities(idata) if rates is None else rates
    return None if rates is None else float(rates.mean())


def is_nuts(idata: Any) -> bool:
    """Return whether the sampler was Hamiltonian, with no step that accepts or rejects."""
    return (
        get_statistic(idata, "diverging") is not None and get_statistic(idata, "accepted") is None
    )


def get_mixing_advice(idata: Any) -> str:
    """Return the remedy for a low ESS, based on the acceptance rate."""
    rate = compute_acceptance_rate(idata)
    if rate is not None and rate < 0.1:
        return (
            f"Only {100 * rate:.2g}% of proposals were accepted: run longer, or tune the proposal."
        )
    if rate is not None and rate > 0.9 and not is_nuts(idata):
        return f"{rate:.0%} of proposals were accepted: run longer, or increase the step size."
    return "Run longer."


def format_labels(labels: Iterable[str]) -> str:
    """Join the first three `labels`, and count the rest."""
    names = list(labels)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
