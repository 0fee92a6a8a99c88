"""The compiled log density of a batch of points."""

from typing import NamedTuple

import numpy as np

from custom_steps.internals import Indices, Vector, call_address, jit_entry_point


class Density(NamedTuple):
    """A model's compiled graph and GLM kernel, bound to its data."""

    graph: int
    graph_floats: Vector
    graph_ints: Indices
    kernel: int
    """Zero if the graph computes the whole density."""
    kernel_floats: Vector
    kernel_ints: Indices
    lower: Vector
    period: Vector
    """Where positive, the coordinate is confined to [lower, lower + period)."""
    saturation_limits: Vector
    """The magnitude beyond which a coordinate's transform may round it onto a bound."""


@jit_entry_point
def evaluate_log_densities(density: Density, points: np.ndarray, results: np.ndarray) -> None:
    """Write the log density of each row of `points` to `results`."""
    stride = density.kernel_ints[0] if density.kernel else 1
    outputs = np.empty(len(points) * stride) if density.kernel else results
    for row in range(len(points)):
        # Out-of-range points are not evaluated, since the graph may use a category as an index.
        results[row] = 0.0
        for column in range(points.shape[1]):
            value = points[row, column]
            is_in_range = 0 <= value - density.lower[column] < density.period[column]
            if not abs(value) < np.inf or (density.period[column] > 0 and not is_in_range):
                results[row] = -np.inf
        if results[row] != 0:
            for column in range(stride if density.kernel else 0):
                outputs[row * stride + column] = 0.0
        else:
            values = call_address(
                density.graph, (points[row], density.graph_floats, density.graph_ints)
            )
            if len(values) != stride:
                raise ValueError("A linear predictor's shape differs between points")
            results[row] = values[0]
            if not values[0] < np.inf:  # Beyond the saturation limits, this is due to rounding.
                for column in range(points.shape[1]):
                    if abs(points[row, column]) > density.saturation_limits[column]:
                        results[row] = -np.inf
            for column in range(stride if density.kernel else 0):
                outputs[row * stride + column] = values[column]
    if density.kernel:
        values = call_address(density.kernel, (outputs, density.kernel_floats, density.kernel_ints))
        for row in range(len(points)):
            if results[row] != -np.inf:
                results[row] = values[row]
