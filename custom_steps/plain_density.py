"""Sampling a log density function, by wrapping it in a PyMC model."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.graph import Apply, Op

from custom_steps.driver.entry import sample

LogP = Callable[[np.ndarray], Any]


class UserDensity(Op):
    """The user's function as a PyTensor Op."""

    def __init__(self, log_p: LogP) -> None:
        self.log_p = log_p

    def make_node(self, x: Any) -> Apply:
        return Apply(self, [pt.as_tensor(x)], [pt.dscalar()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        # The copy protects the chain from a function that modifies its argument.
        result = self.log_p(inputs[0].copy()[()])
        if result is None or np.size(result) != 1:
            name = getattr(self.log_p, "__name__", "log_p")
            raise ValueError(f"The log density {name} must return one number, not {result!r}")
        outputs[0][0] = np.array(result, float).reshape(())


def density_model(log_p: LogP, start: ArrayLike) -> pm.Model:
    """Return the model that `sample_density` samples: a flat `x`, with `log_p` as a Potential.

    Only the shape of `start` matters. The model is cached, so that it is compiled only once.
    """
    if not callable(log_p):
        raise TypeError(f"log_p must be a function, not {log_p!r}")
    return _build_model(_IdentityKey(log_p), np.shape(start))


class _IdentityKey:
    """A cache key for any callable, hashable or not."""

    def __init__(self, function: LogP) -> None:
        self.function = function

    def __hash__(self) -> int:
        return hash(type(self.function))

    def __eq__(self, other: Any) -> bool:
        # A bound method is a new object each time that it is looked up.
        bound = hasattr(self.function, "__self__")
        return self.function == other.function if bound else self.function is other.function


@lru_cache(maxsize=16)
def _build_model(key: _IdentityKey, shape: tuple[int, ...]) -> pm.Model:
    with pm.Model(model=None) as model:
        pm.Potential("log_p", UserDensity(key.function)(pm.Flat("x", shape=shape)))
    return model


def is_density_model(model: pm.Model) -> bool:
    """Return whether `density_model` created `model`."""
    operations = [getattr(potential.owner, "op", None) for potential in model.potentials]
    return len(operations) == 1 and isinstance(operations[0], UserDensity)


def sample_density(
    log_p: LogP, start: ArrayLike, draws: int | None = None, **options: Any
) -> xr.DataTree:
    """Sample an unnormalised density that is given as a plain function.

    Parameters
    ----------
    log_p
        ``log_p(x)`` is the log density up to a constant, and -inf outside the support.
    start
        A point of positive density: a number or an array. `x` has its shape.
    draws, **options
        As for `sample`.

    Returns
    -------
    xarray.DataTree
        As from `sample`, with the one variable ``x``.
    """
    start = np.asarray(start, float)
    if not (start.size and np.isfinite(start).all()):
        raise ValueError(f"start must hold finite numbers, not {start}")
    return sample(draws, model=density_model(log_p, start), initvals={"x": start}, **options)
