"""Rows of fits of the group conditional, as Python code uses them."""

import numpy as np

from custom_steps.conditionals.gaussian import GaussianFit
from custom_steps.conditionals.grouped.layout import GroupLayout
from custom_steps.conditionals.grouped.whitening import unwhiten_rows, whiten_rows
from custom_steps.internals.routines import BoundFunction, no_op


class GroupFit(GaussianFit):
    """A row of `fits`, in the format of `newton`, for each row of `points`."""

    def __init__(self, layout: GroupLayout, points: np.ndarray, fits: np.ndarray) -> None:
        self.points, self.columns = points, layout.pattern.columns
        self.fits = np.ascontiguousarray(fits)
        self.means, self.log_scales, _ = np.split(fits, [layout.size, 2 * layout.size], axis=1)
        self._scales = np.exp(self.log_scales, order="C")
        self._pattern = BoundFunction(no_op, layout.pattern)

    @property
    def log_jacobians(self) -> np.ndarray:
        return self.log_scales.sum(axis=1)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        whitened, points = np.empty(self.means.shape), np.ascontiguousarray(points)
        whiten_rows(self._pattern.handle, self.fits, self._scales, points, whitened)
        return whitened

    def unwhiten(self, whitened: np.ndarray) -> np.ndarray:
        offsets = np.array(np.broadcast_to(whitened, self.means.shape), float, order="C")
        unwhiten_rows(self._pattern.handle, self.fits, self._scales, offsets)
        points = self.points.copy()
        points[:, self.columns] = self.means + offsets
        return points
