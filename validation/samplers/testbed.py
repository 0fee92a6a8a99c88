"""What a kernel is tested on: a distribution with exact draws, and its density."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Values = dict[str, np.ndarray]


class Testbed(Protocol):
    """A distribution of rows, each holding the parameters and then any data."""

    size: int
    dimension: int
    """How many columns the parameters take."""
    coordinates: list[str]
    """Their names."""
    real: list[int]
    """The columns of the continuous parameters."""

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw independent rows."""

    def log_density(self, rows: np.ndarray) -> np.ndarray:
        """Evaluate the log density of each row."""

    def log_density_at(self, row: np.ndarray) -> float:
        """Evaluate it at one row, quickly."""

    def gradient_at(self, row: np.ndarray) -> np.ndarray:
        """Evaluate its gradient in the parameters at one row."""

    def traced_log_density(self) -> Callable[[Any], Any]:
        """Return the log density as a JAX function of one row."""

    def constrain(self, points: np.ndarray) -> Values:
        """Name the parts of rows, on the constrained scale."""

    def quantities(self, rows: np.ndarray) -> Values:
        """Return the parameters and the log densities that are tested."""


def label_elements(name: str, shape: tuple[int, ...]) -> list[str]:
    """Name each element of an array."""
    return [f"{name}{list(index)}" if index else name for index in np.ndindex(shape)]
