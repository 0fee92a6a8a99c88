"""The record of a window of tuning steps, and the schedule of the windows' lengths."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from custom_steps.spaces.space import Space

MAX_WINDOWS = 7
_MAX_WINDOW_ELEMENTS = 2**19
_MAX_FIRST_WINDOW_LENGTH = 5000
"""A first window may be this long for any row size, within `_MAX_FIRST_WINDOW_BYTES`."""
_MAX_FIRST_WINDOW_BYTES = 2**27
_MIN_WINDOW_LENGTH = 25


class Steps(NamedTuple):
    """A kernel's columns of a batch of random inputs and info, and the rows in which it ran."""

    random_inputs: np.ndarray
    info: np.ndarray
    rows: np.ndarray


@dataclass(frozen=True)
class ChainPath:
    """Some coordinates of a chain, after each step."""

    points: np.ndarray

    @cached_property
    def squared_jumps(self) -> np.ndarray:
        """Each step's squared jump distance, in variances, averaged over the coordinates."""
        variances = self.points.var(axis=0)
        precisions = np.divide(1, variances, out=np.zeros_like(variances), where=variances > 0)
        return (
            np.diff(self.points, axis=0, prepend=self.points[:1]) ** 2 @ precisions / len(variances)
        )

    @cached_property
    def ess(self) -> float:
        """The effective sample size, with the chain treated as a first-order autoregression."""
        squared_jump = min(self.squared_jumps.mean(), 2)
        return float(len(self.points) * squared_jump / (4 - squared_jump))


@dataclass(frozen=True)
class Window:
    """A window of tuning steps, as one kernel sees it."""

    index: int
    positions: np.ndarray
    """The chain's whole position after each step, whichever kernels were used."""
    steps: Steps
    _paths: dict[Space, ChainPath] = field(default_factory=dict)

    def get_path(self, space: Space) -> ChainPath:
        """Return the chain's path in the coordinates of `space`."""
        if space not in self._paths:
            self._paths[space] = ChainPath(space.get_coordinates(self.positions))
        return self._paths[space]

    def create_rng(self) -> np.random.Generator:
        """Create a generator seeded by the chain's last position."""
        return np.random.default_rng(self.positions[-1].view(np.uint32))

    @cached_property
    def random_inputs(self) -> np.ndarray:
        """The kernel's random inputs, in the steps in which it ran."""
        return self.steps.random_inputs[self.steps.rows]

    @cached_property
    def info(self) -> np.ndarray:
        """The kernel's info, in the steps in which it ran."""
        return self.steps.info[self.steps.rows]

    @property
    def acceptance(self) -> float:
        """The kernel's mean acceptance probability."""
        return float(self.info[:, 0].sum() / max(1, len(self.info)))


def get_window_length(
    first_length: int, window_index: int, size: int, tune: int | None, step_count: int
) -> int:
    """Return the length of the next window. Each is twice as long as the previous one.

    Parameters
    ----------
    first_length
        The length that the adaptation requests for the first window.
    window_index
        The number of previous windows.
    size
        The number of coordinates in a position.
    tune
        The total number of tuning steps, if it is fixed.
    step_count
        The number of steps already taken.
    """
    first_limit = min(first_length, _MAX_FIRST_WINDOW_LENGTH, _MAX_FIRST_WINDOW_BYTES // (8 * size))
    max_length = max(first_limit, _MAX_WINDOW_ELEMENTS // size, _MIN_WINDOW_LENGTH)
    if tune is None:
        return min(first_length << window_index, max_length)
    first_length = min(first_length or tune, max(tune // MAX_WINDOWS, _MIN_WINDOW_LENGTH))
    length = min(first_length << min(window_index, 20), max_length)
    return length if step_count + 2 * length <= tune else tune - step_count
