"""Run a kernel that is a plain function of NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .runner import Runner, seed_global_rngs
from .testbed import Testbed

KernelFunction = Callable[[Any, Any, Any], Any]
"""``step(log_density, x, rng)``, which returns the next ``x``."""


class LogDensity:
    """One replicate's log posterior, up to a constant, as a function of a flat array."""

    def __init__(self, testbed: Testbed, row: np.ndarray) -> None:
        self._testbed, self._row, self._dimension = testbed, row.copy(), testbed.dimension
        # A kernel asks again for the point that it is at, which is one that it asked for before.
        self._values: dict[bytes, float] = {}
        self._gradients: dict[bytes, np.ndarray] = {}

    def __call__(self, x: np.ndarray) -> float:
        """Evaluate the log density, which is -inf outside the support."""
        if (key := self._move_to(x)) not in self._values:
            self._values[key] = self._testbed.log_density_at(self._row)
        return self._values[key]

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Evaluate its gradient, which is zero along discrete variables."""
        if (key := self._move_to(x)) not in self._gradients:
            self._gradients[key] = self._testbed.gradient_at(self._row)
        return self._gradients[key].copy()

    @property
    def evaluations(self) -> int:
        """How many values and gradients have been computed."""
        return len(self._values) + len(self._gradients)

    def _move_to(self, x: np.ndarray) -> bytes:
        if (x := np.asarray(x)).size != self._dimension:
            raise ValueError(
                f"log_density takes one point, of shape ({self._dimension},), not {x.shape}."
            )
        self._row[: self._dimension] = x.ravel()
        return self._row[: self._dimension].tobytes()


class FunctionRunner(Runner):
    """A function that takes one step."""

    def __init__(self, step: KernelFunction, testbed: Testbed) -> None:
        # numba cannot be handed a Python object, so a jitted kernel runs from its source.
        self._step, self._testbed = getattr(step, "py_func", step), testbed
        self.dimension = self._testbed.dimension

    def initialise(self, rng: np.random.Generator, rewind: bool = True) -> None:
        seed_global_rngs(rng)
        self._rng = rng

    def run_chain(self, start: np.ndarray, states: np.ndarray) -> int:
        log_density, x = LogDensity(self._testbed, start), start[: self.dimension]
        for state in states:
            moved = self._step(log_density, x.copy(), self._rng)
            if not (isinstance(moved, np.ndarray) and moved.shape == x.shape):
                moved = validate_next_state(moved, self.dimension, np)
            state[:] = moved
            x = state
        return log_density.evaluations


def validate_next_state(returned: Any, dimension: int, numpy: Any) -> Any:
    """Convert `returned` to a vector of the `numpy` module; raise TypeError on a wrong shape."""
    if (
        returned is None
        or isinstance(returned, tuple | dict)
        or numpy.size(numpy.asarray(returned)) != dimension
    ):
        found = getattr(returned, "shape", type(returned).__name__)
        raise TypeError(
            f"The kernel must return the next x alone, of shape ({dimension},), not {found}."
        )
    return numpy.asarray(returned, float).reshape(dimension)
