"""Access to private names of PyMC."""

from typing import Any


def get_default_transform(rv: Any) -> Any:
    """Return PyMC's transform onto the support of `rv`, or None if it needs none."""
    from pymc.distributions.transforms import _default_transform

    return _default_transform(rv.owner.op, rv)


def share_coords(source: Any, model: Any) -> None:
    """Make `model` share the coordinates and dimension lengths of `source`."""
    model._coords, model._dim_lengths = source._coords, source._dim_lengths


def get_private_distribution(name: str) -> type:
    """Return the Op class of a distribution that PyMC does not export."""
    from pymc.distributions.mixture import _HurdleRV
    from pymc.distributions.multivariate import _LKJCholeskyCovRV

    return {"hurdle": _HurdleRV, "LKJCholeskyCov": _LKJCholeskyCovRV}[name]
