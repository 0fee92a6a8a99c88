"""Compiled sum-product over the buckets of an `EliminationPlan`, and backward sampling.

On a chain this is forward filtering, backward sampling (Chib 1996).
"""

from typing import NamedTuple

import numpy as np

from custom_steps.analysis.elimination import EliminationPlan
from custom_steps.internals import (
    Indices,
    Matrix,
    Vector,
    call_bound,
    jit_entry_point,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import BoundFunction
from custom_steps.target.density import Density
from custom_steps.target.rewrites.simd import simd_exp

MIN_PRODUCT, _MAX_PRODUCT = 1e-150, 1e150
"""A running product is moved into a sum of logs once it leaves this range."""


class ConditionalTables(NamedTuple):
    """The conditional distribution of the summed elements, given one point's other coordinates."""

    probabilities: Matrix
    """By assignment and bucket: the probability of the element's value, given later elements."""
    point: Vector
    outcome: Vector
    """The log marginal density, then whether any entry was NaN."""


class SummationRecord(NamedTuple):
    """An elimination plan bound to the data, with its scratch arrays."""

    sums: BoundFunction
    plan: EliminationPlan
    columns: Indices
    column_edges: Indices
    """The bounds in `columns` of each bucket's columns of the flat vector."""
    values: Matrix
    """Those columns' values in each assignment, padded by repeating an element's last value."""
    padding: Indices
    """The flat indices of that padding in the tables."""
    held: Indices
    density: Density
    maxima: Vector
    totals: Vector
    chosen: Indices


@jit_internal(borrows=True, forceinline=True)
def copy_if_valid(density: Density, columns: Indices, point: Vector, copy: Vector) -> bool:
    """Copy `columns` of `point`, and return whether they are finite and within their ranges."""
    is_valid = True
    for column in columns:
        copy[column] = value = point[column]
        is_in_range = 0 <= value - density.lower[column] < density.period[column]
        is_valid &= abs(value) < np.inf and (is_in_range or density.period[column] <= 0)
    return is_valid


@jit_internal(borrows=True)
def fill_tables(handle: int, point: Vector, tables: ConditionalTables) -> float:
    """Fill `tables` at `point`, and return the log density with the elements summed out."""
    record = unpack_record(SummationRecord, handle)
    probabilities, working_point, outcome = tables
    columns, size = record.columns, len(record.plan.elements)
    outcome[0], outcome[1] = np.nan, 0.0
    if not copy_if_valid(record.density, record.held, point, working_point):
        outcome[0] = -np.inf
        return -np.inf
    for assignment in range(record.plan.assignment_count):
        for index in range(np.uint64(len(columns))):
            working_point[np.uint64(columns[index])] = record.values[assignment, index]
        if not call_bound(record.sums, (working_point, probabilities[assignment])) < np.inf:
            for bucket in range(size + 1):
                if probabilities[assignment, bucket] == np.inf:
                    raise ValueError("The model's log density is +inf, so it has no posterior")
                if np.isnan(probabilities[assignment, bucket]):
                    probabilities[assignment, bucket], outcome[1] = -np.inf, 1.0
    for index in record.padding:
        probabilities[index // probabilities.shape[1], index % probabilities.shape[1]] = -np.inf
    outcome[0] = probabilities[0, size] + _eliminate(
        record.plan, probabilities, record.maxima, record.totals
    )
    return outcome[0]


@jit_internal(borrows=True, fastmath={"contract"})
def _eliminate(plan: EliminationPlan, table: Matrix, maxima: Vector, totals: Vector) -> float:
    """Convert log factors to conditional probabilities, in place. Return the log normaliser."""
    waves, parents = plan.waves, plan.parents
    log_sum, product = 0.0, 1.0
    for wave in range(0, len(waves), 4):
        start, stop = np.uint64(waves[wave]), np.uint64(waves[wave + 1])
        stride, radix = waves[wave + 2], waves[wave + 3]
        is_root = parents[start] == len(parents)
        # A root's table is the same along every other colour's axis.
        for block_start in range(0, 1 if is_root else plan.assignment_count, stride * radix):
            for first in range(block_start, block_start + (1 if is_root else stride)):
                _normalise(table, first, stride, radix, start, stop, maxima, totals)
                for bucket in range(start, stop):
                    if is_root:
                        log_sum += maxima[bucket]
                        product *= totals[bucket]
                        if product > _MAX_PRODUCT:
                            log_sum, product = log_sum + np.log(product), 1.0
                    else:
                        message = maxima[bucket] + np.log(totals[bucket])
                        for value in range(radix):
                            table[first + value * stride, parents[bucket]] += message
    return log_sum + np.log(product)


@jit_internal(borrows=True, fastmath={"contract"}, forceinline=True)
def _normalise(
    table: Matrix,
    first: int,
    stride: int,
    radix: int,
    start: np.uint64,
    stop: np.uint64,
    maxima: Vector,
    totals: Vector,
) -> None:
    """Apply softmax along one colour's axis. The log normaliser is maxima + log(totals)."""
    for bucket in range(start, stop):
        maxima[bucket], totals[bucket] = -np.inf, 0.0
    for value in range(radix):
        row = np.uint64(first + value * stride)
        for bucket in range(start, stop):
            maxima[bucket] = (
                table[row, bucket] if table[row, bucket] > maxima[bucket] else maxima[bucket]
            )
    for value in range(radix):
        row = np.uint64(first + value * stride)
        for bucket in range(start, stop):
            entry = table[row, bucket]
            table[row, bucket] = weight = (
                simd_exp(entry - maxima[bucket]) if entry > -np.inf else 0.0
            )
            totals[bucket] += weight
    for value in range(radix):
        row = np.uint64(first + value * stride)
        for bucket in range(start, stop):
            table[row, bucket] /= totals[bucket]


@jit_internal()
def draw_into(
    handle: int, tables: ConditionalTables, rng: np.random.Generator, point: Vector
) -> float:
    """Draw the elements from `tables` into `point`, and return the joint log density there."""
    record = unpack_record(SummationRecord, handle)
    waves, parents, chosen, probabilities = (
        record.plan.waves,
        record.plan.parents,
        record.chosen,
        tables.probabilities,
    )
    log_density, product, edges = tables.outcome[0], 1.0, record.column_edges
    for wave in range(len(waves) - 4, -1, -4):
        stride, radix = waves[wave + 2], waves[wave + 3]
        for bucket in range(np.uint64(waves[wave]), np.uint64(waves[wave + 1])):
            # The parent's assignment has the values of all elements on which this one depends.
            assignment = chosen[np.uint64(parents[bucket])]
            if assignment:
                assignment -= assignment // stride % radix * stride
            first, probability = assignment, 0.0
            while probability == 0:  # Rounding can select a last value of probability zero.
                remainder, assignment = rng.random(), first
                for value in range(radix - 1):
                    remainder -= probabilities[np.uint64(first + value * stride), bucket]
                    assignment += stride * (remainder >= 0)
                probability = probabilities[np.uint64(assignment), bucket]
            chosen[bucket] = assignment
            for index in range(np.uint64(edges[bucket]), np.uint64(edges[bucket + np.uint64(1)])):
                point[np.uint64(record.columns[index])] = record.values[
                    np.uint64(assignment), index
                ]
            product *= probability
            if product < MIN_PRODUCT:
                log_density, product = log_density + np.log(product), 1.0
    return log_density + np.log(product)


@jit_internal(borrows=True)
def fill_marginals(plan: EliminationPlan, probabilities: Matrix, marginals: Matrix) -> None:
    """Write, by assignment and bucket, the probability that `draw_into` chooses the assignment."""
    waves, parents = plan.waves, plan.parents
    for assignment in range(len(marginals)):
        marginals[assignment, len(parents)] = assignment == 0
    for wave in range(len(waves) - 4, -1, -4):
        stride, radix = waves[wave + 2], waves[wave + 3]
        for block_start in range(0, plan.assignment_count, stride * radix):
            for first in range(block_start, block_start + stride):
                for bucket in range(waves[wave], waves[wave + 1]):
                    mass = 0.0
                    for row in range(first, first + radix * stride, stride):
                        mass += marginals[row, parents[bucket]]
                    for row in range(first, first + radix * stride, stride):
                        marginals[row, bucket] = mass * probabilities[row, bucket] if mass else 0.0


@jit_entry_point
def evaluate_log_marginals(
    handle: int, tables: ConditionalTables, points: Matrix, results: Vector
) -> None:
    """Write the log marginal density of each row of `points` to `results`."""
    for row in range(len(points)):
        results[row] = fill_tables(handle, points[row], tables)


@jit_entry_point
def redraw_elements(
    handle: int, tables: ConditionalTables, rng: np.random.Generator, points: Matrix
) -> None:
    """Redraw the summed elements of each row of `points` that has positive density."""
    for row in range(len(points)):
        if fill_tables(handle, points[row], tables) > -np.inf:
            draw_into(handle, tables, rng, points[row])
