"""Adaptation of the integer random walks' step scales."""

import numpy as np

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Window

_FIRST_WINDOW_LENGTH = 200
_LATTICE_WINDOW_COUNT = 4
_POWER_ITERATION_COUNT = 10


class IntegerScaleAdaptation(Adaptation):
    """Estimates the standard deviation of each of `columns`, over `window_count` windows."""

    learns = True

    def __init__(self, columns: np.ndarray, window_count: int) -> None:
        self._columns, self._window_count = columns, window_count

    def init(self, context: WarmupContext) -> np.ndarray:
        # The standard deviation of a Poisson count is the square root of its mean.
        return np.sqrt(1 + np.abs(context.positions[0, self._columns]))

    def get_first_window_length(self, parameters: np.ndarray) -> int:
        return _FIRST_WINDOW_LENGTH

    def update(self, parameters: np.ndarray, window: Window) -> np.ndarray:
        return self._get_late_points(window).std(axis=0)

    def _get_late_points(self, window: Window) -> np.ndarray:
        return window.positions[len(window.positions) // 2 :].take(self._columns, axis=1)

    def is_settled(self, parameters: np.ndarray, window: Window) -> bool:
        return window.index + 1 >= self._window_count


class LatticeAdaptation(IntegerScaleAdaptation):
    """Also estimates the first principal axis of each lattice, scaled by its standard deviation.

    Lattice `i` has the coordinates `columns[edges[i] : edges[i + 1]]`. The parameters are a row of
    standard deviations and a row of axes.
    """

    def __init__(self, columns: np.ndarray, edges: np.ndarray) -> None:
        super().__init__(columns, _LATTICE_WINDOW_COUNT)
        self._edges = edges

    def _sum_by_lattice(self, values: np.ndarray) -> np.ndarray:
        sums = np.add.reduceat(values, self._edges[:-1], axis=-1)
        return np.repeat(sums, np.diff(self._edges), axis=-1)

    def init(self, context: WarmupContext) -> np.ndarray:
        scales = super().init(context)
        # Poisson counts, in proportion to their current values.
        return np.array([scales, scales**2 / np.sqrt(self._sum_by_lattice(scales**2))])

    def update(self, parameters: np.ndarray, window: Window) -> np.ndarray:
        points = self._get_late_points(window)
        deviations, axes = points - points.mean(axis=0), parameters[1]
        for _ in range(_POWER_ITERATION_COUNT):
            scores = self._sum_by_lattice(deviations * axes)
            score_sds = scores.std(axis=0)
            covariances = (deviations * scores).mean(axis=0)
            axes = np.divide(covariances, score_sds, out=axes.copy(), where=score_sds > 0)
        return np.array([points.std(axis=0), axes])
