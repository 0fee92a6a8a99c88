"""The gradient and Hessian of the log density in the effects, by finite differences of cell sums.

One evaluation gives a difference for every group of a factor, as in Curtis, Powell and Reid (1974).
The first slot has the fewest data, so its conditional may be far from normal. Its mean and variance
come from Gauss-Hermite quadrature, and the other slots' differences are averaged over it by the
identity of Louis (1982).
"""

from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.grouped.layout import GroupLayout, SparsityPattern
from custom_steps.internals import (
    Matrix,
    UnsignedIndices,
    Vector,
    call_bound,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import BoundFunction

SPACING_SQUARED = 3.0
"""The squared step in variances. It is the three-point Gauss-Hermite rule's."""
_BOUNDARY_CURVATURE = 16 * SPACING_SQUARED
_CONVEX_CURVATURE = SPACING_SQUARED / 4
_MIN_CURVATURE = 1e-3
"""Substitutes for second differences that are infinite, negative or nearly zero."""
_SHORT_STEP = 0.3
"""The other slots' step in spacings. Longer differences of an exponential are inconsistent."""
_MIN_RELATIVE_SPACING = 1e-11
"""A smaller step would measure rounding error."""
_MAX_RULE_MEAN, _RULE_VARIANCE_RANGE = 0.9, (0.1, 0.8)
"""In spacings. Outside these the rule misses the mass, and central differences are used."""


class Differences(NamedTuple):
    """The inputs, then the outputs in units of `spacing`, then the buffers."""

    cell_sums: BoundFunction
    pattern: SparsityPattern
    slots: UnsignedIndices
    cell_effects: UnsignedIndices
    cell_pairs: UnsignedIndices
    nodes: Vector
    weights: Vector
    """The quadrature weights, for an integral with no weight function."""
    spacing: Vector
    gradient: Vector
    diagonal: Vector
    off_diagonal: Vector
    """The off-diagonal entries of the precision matrix."""
    node_probabilities: Matrix
    """The conditional probability of each node, for the effects of the first slot."""
    moments: Matrix
    """Rows of their mean, their variance, and 1 where the rule covers the conditional."""
    node_cells: Matrix
    second_differences: Matrix
    """The second differences of each slot at the means."""
    averaged_curvatures: Matrix
    """The contribution of each cell to each slot's diagonal."""
    buffers: Matrix


def bind_differences(
    layout: GroupLayout, cell_sums: BoundFunction, node_count: int
) -> BoundFunction:
    """Return a compiled ``(point, fit)`` that computes the derivatives at the means of `fit`.

    The cell sums at the means must be in the middle row of `node_cells`. The function returns the
    log integral over the first slot, relative to the density at the means, less the part that the
    gradient accounts for.
    """
    size, slot_count = layout.size + 1, int(layout.slots.max()) + 1
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    rule = np.array([nodes, weights * np.exp(nodes**2 / 2)]) / np.sqrt(SPACING_SQUARED)
    inputs = (
        cell_sums,
        layout.pattern,
        layout.slots,
        layout.cell_effects,
        layout.cell_pairs,
        rule[0],
        rule[1],
    )
    outputs = (
        np.zeros(size),
        np.zeros(size),
        np.zeros(size),
        np.zeros(len(layout.pattern.pair_columns) + 1),
    )
    cell_buffers = [
        np.zeros((rows, layout.cell_count)) for rows in (node_count, slot_count, slot_count, 6)
    ]
    buffers = np.zeros((node_count, size)), np.zeros((3, size)), *cell_buffers
    return BoundFunction(_compute_derivatives, Differences(*inputs, *outputs, *buffers))


@jit_internal(borrows=True)
def evaluate_displaced_cells(
    handle: int,
    point: Vector,
    fit: Vector,
    node: float,
    slot_mask: int,
    displacement: float,
    out: Vector,
) -> float:
    """Evaluate the cells with the first slot at `node` and those in `slot_mask` displaced."""
    self = unpack_record(Differences, handle)
    for i in range(len(self.slots)):
        steps = node if self.slots[i] == 0 else displacement * ((slot_mask >> self.slots[i]) & 1)
        point[self.pattern.columns[i]] = fit[i] + (steps * self.spacing[i] if steps else 0.0)
    return call_bound(self.cell_sums, (point, out))


@jit_internal(borrows=True)
def _compute_derivatives(handle: int, point: Vector, fit: Vector) -> float:
    self = unpack_record(Differences, handle)
    (_, _, pair_columns, row_starts), size, spacing = self.pattern, len(self.slots), self.spacing
    for i in range(size):
        spacing[i] = self.gradient[i] = self.diagonal[i] = 0.0
    for i in range(size):  # scale by the sd given all other effects
        precision = np.exp(-2 * fit[size + i])
        for pair in range(row_starts[i], row_starts[i + 1]):
            spacing[pair_columns[pair]] += precision * fit[2 * size + pair] ** 2
        spacing[i] = max(
            np.sqrt(SPACING_SQUARED / (spacing[i] + precision)), _MIN_RELATIVE_SPACING * abs(fit[i])
        )
    for pair in range(len(self.off_diagonal)):
        self.off_diagonal[pair] = 0.0
    log_integral = _integrate_first_slot(handle, point, fit)
    _difference_other_slots(handle, point, fit)
    for pair in range(len(self.off_diagonal)):
        self.off_diagonal[pair] = (
            self.off_diagonal[pair] if abs(self.off_diagonal[pair]) < np.inf else 0.0
        )
    for i in range(size):
        curvature = self.diagonal[i]
        if not abs(curvature) + abs(self.gradient[i]) < np.inf:
            curvature, self.gradient[i] = _BOUNDARY_CURVATURE, 0.0
        self.diagonal[i] = (
            _CONVEX_CURVATURE if curvature < -_MIN_CURVATURE else max(curvature, _MIN_CURVATURE)
        )
    return log_integral


@jit_internal(borrows=True)
def _integrate_first_slot(handle: int, point: Vector, fit: Vector) -> float:
    self = unpack_record(Differences, handle)
    nodes = self.nodes
    node_probabilities = self.node_probabilities
    cells = self.node_cells
    moments = self.moments
    size, middle, log_integral = len(self.slots), len(nodes) // 2, 0.0
    for k in range(len(nodes)):
        for i in range(size + 1):
            node_probabilities[k, i] = 0.0
        if k != middle:
            evaluate_displaced_cells(handle, point, fit, nodes[k], 0 * k, 0.0, cells[k])
            for cell in range(cells.shape[1]):
                node_probabilities[k, self.cell_effects[cell]] += (
                    cells[k, cell] - cells[middle, cell]
                )
    inner_node = nodes[middle + 1]
    for i in range(size + 1):
        if i < size and self.slots[i]:
            continue
        forward, backward = node_probabilities[middle + 1, i], node_probabilities[middle - 1, i]
        gradient = (forward - backward) / (2 * inner_node)
        curvature = -(forward + backward) / inner_node**2
        mass = mean = variance = 0.0
        if middle > 1 and i < size:
            for k in range(len(nodes)):
                probability = node_probabilities[k, i] = (
                    self.weights[k] * np.exp(node_probabilities[k, i])
                    if node_probabilities[k, i] < np.inf
                    else 0.0
                )
                mass = mass + probability
                mean = mean + probability * nodes[k]
                variance = variance + probability * nodes[k] ** 2
            mean, variance = mean / mass, variance / mass - (mean / mass) ** 2
        min_variance, max_variance = _RULE_VARIANCE_RANGE
        moments[2, i] = abs(mean) < _MAX_RULE_MEAN and min_variance < variance < max_variance
        if moments[2, i]:
            gradient, curvature = mean / variance, 1 / variance
            log_integral += np.log(mass * self.spacing[i]) - mean * gradient / 2
        else:
            if abs(mean) < _MAX_RULE_MEAN and variance > max_variance:
                # At a cusp the second difference underestimates the conditional's width.
                curvature = min(curvature, 1 / variance)
            mass, mean, variance = 3.0, 0.0, 2 * inner_node**2 / 3
            for k in range(len(nodes)):
                node_probabilities[k, i] = abs(k - middle) <= 1
            if i < size:
                log_integral += np.log(2 * np.pi * self.spacing[i] ** 2 / curvature) / 2
        for k in range(len(nodes)):
            node_probabilities[k, i] /= mass
        self.gradient[i] = gradient
        self.diagonal[i] = curvature
        moments[0, i] = mean
        moments[1, i] = variance
    return log_integral


@jit_internal(borrows=True, fastmath={"arcp", "contract"})
def _difference_other_slots(handle: int, point: Vector, fit: Vector) -> None:
    self = unpack_record(Differences, handle)
    nodes = self.nodes
    second_differences = self.second_differences
    cell_effects = self.cell_effects
    cell_pairs = self.cell_pairs
    forward, backward, mean_slopes = self.buffers[0], self.buffers[1], self.buffers[2]
    cross_moments = self.buffers[3]
    second_moments = self.buffers[4]
    mean_curvatures = self.buffers[5]
    (slot_count, cell_count), middle = second_differences.shape, len(nodes) // 2
    for slot in range(1, slot_count):
        for cell in range(cell_count):
            mean_slopes[cell] = cross_moments[cell] = second_moments[cell] = mean_curvatures[
                cell
            ] = 0.0
        for k in range(len(nodes)):
            evaluate_displaced_cells(handle, point, fit, nodes[k], 1 << slot, _SHORT_STEP, forward)
            evaluate_displaced_cells(
                handle, point, fit, nodes[k], 1 << slot, -_SHORT_STEP, backward
            )
            for cell in range(cell_count):
                probability = self.node_probabilities[k, cell_effects[cell]]
                cell_slope = (forward[cell] - backward[cell]) / (2 * _SHORT_STEP)
                curvature = (
                    2 * self.node_cells[k, cell] - forward[cell] - backward[cell]
                ) / _SHORT_STEP**2
                if k == middle:
                    second_differences[slot, cell] = curvature
                if probability > 0:
                    mean_slopes[cell] += probability * cell_slope
                    cross_moments[cell] += probability * cell_slope * nodes[k]
                    second_moments[cell] += probability * cell_slope * cell_slope
                    mean_curvatures[cell] += probability * curvature
        for cell in range(cell_count):
            effect, first_effect = cell_effects[slot * cell_count + cell], cell_effects[cell]
            mean, variance = self.moments[0, first_effect], self.moments[1, first_effect]
            # Match the normal that has the same marginal and the same regression.
            cross = (mean_slopes[cell] * mean - cross_moments[cell]) / variance
            self.off_diagonal[cell_pairs[(slot - 1) * cell_count + cell]] += cross
            self.gradient[effect] += mean_slopes[cell] + cross * mean
            residual_variance = second_moments[cell] - mean_slopes[cell] ** 2 - cross**2 * variance
            self.averaged_curvatures[slot, cell] = mean_curvatures[cell] - (
                residual_variance if self.moments[2, first_effect] else 0
            )
            self.diagonal[effect] += self.averaged_curvatures[slot, cell]
    offset = (slot_count - 1) * cell_count
    for slot_a in range(1, slot_count):
        for slot_b in range(slot_a + 1, slot_count):
            evaluate_displaced_cells(
                handle, point, fit, 0.0, 1 << slot_a | 1 << slot_b, _SHORT_STEP, forward
            )
            evaluate_displaced_cells(
                handle, point, fit, 0.0, 1 << slot_a | 1 << slot_b, -_SHORT_STEP, backward
            )
            for cell in range(cell_count):
                joint_curvature = (
                    2 * self.node_cells[middle, cell] - forward[cell] - backward[cell]
                ) / _SHORT_STEP**2
                cross = (
                    joint_curvature
                    - second_differences[slot_a, cell]
                    - second_differences[slot_b, cell]
                ) / 2
                central_product = (
                    second_differences[slot_a, cell] * second_differences[slot_b, cell]
                )
                averaged_product = (
                    self.averaged_curvatures[slot_a, cell] * self.averaged_curvatures[slot_b, cell]
                )
                if central_product > 0 and averaged_product > 0:  # keep the correlation
                    cross = min(max(cross / np.sqrt(central_product), -1.0), 1.0) * np.sqrt(
                        averaged_product
                    )
                self.off_diagonal[cell_pairs[offset + cell]] += cross
            offset += cell_count
