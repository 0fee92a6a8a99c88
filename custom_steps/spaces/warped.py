"""The unconstrained scale, with some coordinates compressed by an inverse hyperbolic sine."""

from typing import NamedTuple

import numpy as np

from custom_steps.internals import Indices, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.runtime.state import UNEVALUATED
from custom_steps.spaces.space import Space, View, Workspace
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block

MAX_FINITE_OFFSET = 200.0
"""Where exp(x) overflows, a gradient may be NaN although the density is finite. It is then taken
this near the centre, where an exponential tail has the same slope. HMC is exact with any field."""


class Warped(Space):
    """Coordinates u with x = centre + sinh(u) (Johnson 1949), wherever `centres` is not NaN.

    They are linear near the centre and logarithmic far from it.
    """

    def __init__(self, block: Block, centres: np.ndarray) -> None:
        super().__init__(block, block.size)
        self._inner, self.whole = Unconstrained(block), block.covers_target
        self._indices = np.flatnonzero(~np.isnan(centres))
        self._centres = centres[self._indices]

    def get_coordinates(self, positions: np.ndarray) -> np.ndarray:
        values = super().get_coordinates(positions)
        values[:, self._indices] = np.arcsinh(values[:, self._indices] - self._centres)
        return values

    def view(self, workspace: Workspace) -> View:
        inner, (current, candidate) = workspace.view(self._inner), np.empty((2, self.size))
        record = _WarpRecord(inner, self._indices, self._centres, current, candidate)
        functions = BoundFunction(_enter, record), BoundFunction(_evaluate, record), inner.commit
        return View(*functions, current, candidate, inner.step_stats)

    def explain_missing_gradient(self) -> str | None:
        return self._inner.explain_missing_gradient()

    def gradients(self, positions: np.ndarray) -> np.ndarray:
        gradients = self._inner.gradients(positions)
        if (is_undefined := ~np.isfinite(gradients).all(axis=1)).any():
            clipped, columns = positions[is_undefined], self.block.columns[self._indices]
            offsets = (clipped[:, columns] - self._centres).clip(
                -MAX_FINITE_OFFSET, MAX_FINITE_OFFSET
            )
            clipped[:, columns] = self._centres + offsets
            gradients[is_undefined] = self._inner.gradients(clipped)
        warped = self.get_coordinates(positions)[:, self._indices]
        gradients[:, self._indices] *= np.cosh(warped)
        gradients[:, self._indices] += np.tanh(warped)
        return gradients

    def bind_gradient(self, workspace: Workspace) -> BoundFunction:
        warp = workspace.view(self).evaluate.record
        record = _GradientRecord(warp, self._inner.bind_gradient(workspace))
        return BoundFunction(_compute_gradient, record)


class _WarpRecord(NamedTuple):
    inner: View
    indices: Indices
    centres: Vector
    current: Vector
    candidate: Vector


@jit_internal(borrows=True)
def _enter(handle: int) -> float:
    inner, indices, centres, current, _ = unpack_record(_WarpRecord, handle)
    log_density = call_bound(inner.enter, ())
    for index in range(len(current)):
        current[index] = inner.current[index]
    for k in range(len(indices)):
        current[indices[k]] = np.arcsinh(current[indices[k]] - centres[k])
        log_density += np.log(np.cosh(current[indices[k]]))
    return log_density


@jit_internal(borrows=True, forceinline=True)
def _unwarp_candidate(warp: _WarpRecord, max_offset: float) -> None:
    inner, indices, centres, _, candidate = warp
    for index in range(len(candidate)):
        inner.candidate[index] = candidate[index]
    for k in range(len(indices)):
        offset = np.sinh(candidate[indices[k]])
        inner.candidate[indices[k]] = centres[k] + min(max(offset, -max_offset), max_offset)


@jit_internal(borrows=True)
def _evaluate(handle: int, known_log_density: float) -> float:
    warp = unpack_record(_WarpRecord, handle)
    _unwarp_candidate(warp, np.inf)
    log_density = call_bound(warp.inner.evaluate, (UNEVALUATED,))
    if log_density > -np.inf:
        for k in range(len(warp.indices)):
            log_density += np.log(np.cosh(warp.candidate[warp.indices[k]]))
    return log_density


class _GradientRecord(NamedTuple):
    warp: _WarpRecord
    inner_gradient: BoundFunction


@jit_internal(borrows=True)
def _compute_gradient(handle: int, out: Vector) -> float:
    warp, inner_gradient = unpack_record(_GradientRecord, handle)
    for max_offset in (np.inf, MAX_FINITE_OFFSET):
        _unwarp_candidate(warp, max_offset)
        call_bound(inner_gradient, (out,))
        total = 0.0
        for index in range(len(out)):
            total += out[index]
        if abs(total) < np.inf:
            break
    for k in range(len(warp.indices)):
        value = warp.candidate[warp.indices[k]]
        out[warp.indices[k]] = out[warp.indices[k]] * np.cosh(value) + np.tanh(value)
    return 0.0
