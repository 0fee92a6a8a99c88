"""The conditional of coupled latent variables, as Python code uses it."""

from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.coupled.gaussian import (
    CoupledFit,
    CoupledFitter,
    Expansion,
    compute_coupled_fit,
    unwhiten_latent,
    whiten_latent,
)
from custom_steps.conditionals.gaussian import Conditional, GaussianFit
from custom_steps.internals import Matrix, Vector, jit_entry_point, unpack_record
from custom_steps.internals.routines import BoundFunction, no_op
from custom_steps.target.block import Block


class CoupledConditional(Conditional):
    """The approximation that `expansion` defines, for one thread and the current data."""

    def __init__(self, latent: Block, hyper: Block, expansion: Expansion) -> None:
        target = latent.target
        gradient = target.get_gradient(target.variables).routine(target.density)
        fitter = CoupledFitter.create(expansion, gradient, latent.columns, hyper.columns)
        self.fitter, self._expansion = BoundFunction(no_op, fitter), expansion

    def fit(self, points: np.ndarray) -> GaussianFit:
        record = _RowsRecord(self.fitter, CoupledFit.allocate(self._expansion))
        return _CoupledRows(BoundFunction(no_op, record), points)


class _RowsRecord(NamedTuple):
    fitter: BoundFunction
    fit: CoupledFit


class _CoupledRows(GaussianFit):
    """A dense factor for each row would take too much memory, so each call recomputes them."""

    def __init__(self, bound: BoundFunction, points: np.ndarray) -> None:
        self._bound, self.points, self.columns = bound, points, bound.record.fitter.record.latent
        self._log_jacobians: np.ndarray | None = None

    @property
    def log_jacobians(self) -> np.ndarray:
        if self._log_jacobians is None:
            self.unwhiten(np.zeros(len(self.columns)))
        return np.asarray(self._log_jacobians)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        whitened = np.empty((len(points), len(self.columns)))
        _whiten_rows(self._bound.handle, self.points.copy(), points.copy(), whitened)
        return whitened

    def unwhiten(self, whitened: np.ndarray) -> np.ndarray:
        points, self._log_jacobians = self.points.copy(), np.empty(len(self.points))
        whitened = np.broadcast_to(whitened, (len(points), len(self.columns))).copy()
        _unwhiten_rows(self._bound.handle, whitened, points, self._log_jacobians)
        return points


@jit_entry_point
def _whiten_rows(handle: int, fitted_points: Matrix, points: Matrix, out: Matrix) -> None:
    fitter, fit = unpack_record(_RowsRecord, handle)
    for row in range(len(points)):
        compute_coupled_fit(fitter, fitted_points[row], fit)
        whiten_latent(fitter, fit, points[row], out[row])


@jit_entry_point
def _unwhiten_rows(handle: int, whitened: Matrix, points: Matrix, log_jacobians: Vector) -> None:
    fitter, fit = unpack_record(_RowsRecord, handle)
    for row in range(len(points)):
        compute_coupled_fit(fitter, points[row], fit)
        unwhiten_latent(fitter, fit, whitened[row], points[row])
        log_jacobians[row] = fit.log_volume[0]
