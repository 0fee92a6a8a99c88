"""Coordinates whose density is nearly flat on one side of a steep edge.

The log of a rate with a Gamma(0.01, 0.01) prior and no events is an example. It extends over
hundreds of units below the edge, and over one above it, so no step size suits both.
"""

from dataclasses import dataclass

import numpy as np

from custom_steps.analysis.structure import ModelStructure
from custom_steps.target import Target
from custom_steps.target.block import Block


@dataclass(frozen=True)
class PlateauOptions:
    """The test of one coordinate, with the others at the model's initial point."""

    offsets: tuple[float, ...] = (40, 80, 160)
    """The distances at which a plateau is measured. The edge must be within the first."""
    slope_range: tuple[float, float] = (1e-9, 0.25)
    """The log density falls at such a rate on a plateau. An improper density does not fall."""
    min_edge_slope: float = 1.0
    min_column_count: int = 64
    max_seconds: float = 0.1
    """A variable is tested in that many columns, or in as many as take this estimated time. If
    one has a plateau, all are tested."""
    overhead_seconds: float = 3e-5


_DEFAULT_OPTIONS = PlateauOptions()


def find_plateau_edges(block: Block, options: PlateauOptions = _DEFAULT_OPTIONS) -> np.ndarray:
    """Return the location of the edge for each column of `block`, or NaN if it has no plateau."""
    target = block.target
    edges = np.full(target.size, np.nan)
    seconds = ModelStructure.from_target(target).cost.estimate_seconds()
    column_seconds = 2 * len(options.offsets) * seconds + options.overhead_seconds
    max_count = max(options.min_column_count, int(options.max_seconds / column_seconds))
    for variable in () if target.calls_python else block.variables:
        columns = range(variable.columns.start, variable.columns.stop)
        tested = columns[:: 1 + len(columns) // (max_count + 1)]
        if any(np.isfinite(_find_edge(target, column, options)) for column in tested):
            edges[variable.columns] = [_find_edge(target, column, options) for column in columns]
    return edges[block.columns]


@np.errstate(invalid="ignore")
def _find_edge(target: Target, column: int, options: PlateauOptions) -> float:
    def evaluate_offsets(offsets: np.ndarray) -> np.ndarray:
        points = np.tile(target.origin, (offsets.size, 1))
        points[:, column] += offsets.ravel()
        try:
            return target.evaluate_or_neg_inf(points).reshape(offsets.shape)
        except IndexError, ValueError, AssertionError:  # The model rejects such extreme values.
            return np.full(offsets.shape, -np.inf)

    signs, (min_slope, max_slope) = np.array([-1, 1]), options.slope_range
    slopes = -np.diff(evaluate_offsets(np.outer(signs, options.offsets))) / np.diff(options.offsets)
    is_plateau = ((min_slope < slopes) & (slopes < max_slope)).all(axis=1)
    if is_plateau.sum() != 1 or (slopes[~is_plateau] < options.min_edge_slope).any():
        return np.nan
    offsets = signs[~is_plateau] * np.arange(-options.offsets[0], options.offsets[0])
    decreases = -np.diff(evaluate_offsets(offsets))
    # A boundary of the support, where the decrease is infinite, is no edge that a warp can smooth.
    steep = np.flatnonzero(np.isfinite(decreases) & (decreases > options.min_edge_slope))
    return target.origin[column] + offsets[steep[0]] if len(steep) else np.nan
