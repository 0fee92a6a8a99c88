"""The gradient of a density from which discrete elements are summed out.

By Fisher's identity it is the conditional expectation of the joint density's gradient. Each term
depends on few elements, so one weighted gradient for each assignment of the elimination plan gives
that expectation. The weights come from the backward pass of sum-product.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply

from custom_steps.analysis.sum_product import (
    ConditionalTables,
    SummationRecord,
    fill_marginals,
    fill_tables,
)
from custom_steps.analysis.summation import BoundSummation, Summation
from custom_steps.analysis.terms import Terms
from custom_steps.internals import (
    Indices,
    Matrix,
    UnsignedIndices,
    Vector,
    call_address,
    call_bound,
    jit_entry_point,
    jit_internal,
    unpack_record,
)
from custom_steps.internals.routines import BoundFunction, Routine
from custom_steps.target.batches import BatchFunction
from custom_steps.target.caching import cache_on_owner
from custom_steps.target.gradient import NoGradientError, differentiate, prepare_graph
from custom_steps.target.graphs import (
    CompiledGraph,
    Graph,
    compilation_lock,
    get_scalar_op,
    replace_variables,
)
from custom_steps.target.rewrites.glm_kernel import POISSON
from custom_steps.target.traversal import rebuild_graphs

_LOG_OFFSET = 1e-300
"""Added inside logarithms, so that a forbidden assignment contributes 0 and not 0 / 0."""
_MIN_WEIGHT = 1e-8
"""Assignments of less weight are skipped. HMC is exact with any vector field."""


class _WeightedGradient:
    """The gradient of a weighted sum of `terms`, with respect to the whole flat vector.

    Its input is that vector, a weight for each term, and the counts and trials of the regressions.
    """

    def __init__(self, terms: Terms) -> None:
        target, regressions = terms.target, terms.target.regressions
        sizes = [block.terms.stop - block.terms.start for block in terms.blocks]
        row_count = sum(
            n for n, b in zip(sizes, terms.blocks, strict=True) if b.source in regressions
        )
        weights, counts, trials = inputs = [
            pt.dvector(shape=(size,)) for size in (terms.count, row_count, row_count)
        ]
        addends, end = [], 0
        for block, size, output in zip(terms.blocks, sizes, terms.outputs, strict=True):
            values = output.ravel()
            if regression := regressions.get(block.source):
                rows = slice(end, end := end + size)
                cumulant = pt.exp if regression.family == POISSON else pt.softplus
                values = counts[rows] * values - trials[rows] * cumulant(values)
            addends.append((weights[block.terms] * values).sum())
        total = prepare_graph(pt.add(0.0, *addends), target.rewrites)
        self.unavailable_reason: str | None = None
        try:
            (gradient,) = differentiate(rebuild_graphs([total], _guard_node)[0], [target.vector])
        except NoGradientError as error:
            self.unavailable_reason = str(error)
            return
        inputs.insert(0, target.vector)
        shapes = [graph.type.shape for graph in inputs]
        self._vector = pt.dvector(shape=(sum(length for (length,) in shapes),))
        self._rewrites = target.rewrites
        parts = BatchFunction.split(self._vector, inputs, shapes)
        self._outputs = replace_variables([gradient], parts)

    @cached_property
    def graph(self) -> CompiledGraph:
        return CompiledGraph(self._vector, self._outputs, self._rewrites)


def _guard_node(node: Apply, copy: Apply) -> Sequence[Graph] | None:
    """Offset a logarithm, and stop the gradient at a discrete value, where it may be undefined."""
    op, output = get_scalar_op(copy.outputs[0]), copy.outputs[0]
    if isinstance(op, ps.Log) and output.dtype == "float64":
        return [pt.log(copy.inputs[0] + _LOG_OFFSET)]
    if isinstance(op, ps.Cast) and not output.dtype.startswith("float"):
        return [disconnected_grad(output)]
    return None


@cache_on_owner
def _get_weighted_gradient(terms: Terms) -> _WeightedGradient:
    with compilation_lock():
        return _WeightedGradient(terms)


def explain_missing_gradient(summation: Summation) -> str | None:
    """Return why the marginal density has no gradient, or None. Nothing is compiled."""
    return _get_weighted_gradient(Terms.from_target(summation.target)).unavailable_reason


def bind_marginal_gradient(summation: Summation, columns: np.ndarray) -> BoundFunction:
    """Return a compiled ``f(point, out)`` that writes the gradient in `columns`, for one thread."""
    terms, summer = Terms.from_target(summation.target), summation.bind()
    with compilation_lock():
        routine = _get_weighted_gradient(terms).graph.routine()
    sums, tables = summer.work.sums.record, summer.allocate_tables()
    inputs = np.concatenate([np.zeros(terms.target.size + terms.count), sums.counts, sums.trials])
    marginals = np.zeros_like(tables.probabilities)
    record = _GradientRecord(summer, tables, marginals, sums.cells, routine, inputs, columns)
    return BoundFunction(_compute_gradient, record)


class _GradientRecord(NamedTuple):
    summer: BoundSummation
    tables: ConditionalTables
    marginals: Matrix
    cells: UnsignedIndices
    weighted_gradient: Routine
    inputs: Vector
    columns: Indices


@jit_internal()
def _compute_gradient(handle: int, point: Vector, out: Vector) -> float:
    summer, tables, marginals, cells, routine, inputs, columns = unpack_record(
        _GradientRecord, handle
    )
    summation = unpack_record(SummationRecord, summer)
    for index in range(len(out)):
        out[index] = 0.0
    if not fill_tables(summer, point, tables) > -np.inf:
        return 0.0
    fill_marginals(summation.plan, tables.probabilities, marginals)
    for column in summation.held:
        inputs[column] = point[column]
    weights = inputs[len(point) :]
    for assignment in range(len(marginals)):
        total = 0.0
        for term in range(len(cells)):
            weights[term] = marginals[assignment, cells[term]]
            total += weights[term]
        if total > _MIN_WEIGHT:
            for index in range(len(summation.columns)):
                inputs[summation.columns[index]] = summation.values[assignment, index]
            gradient = call_address(routine.address, (inputs, routine.floats, routine.ints))
            for index in range(len(out)):
                out[index] += gradient[columns[index]]
    return 0.0


@jit_entry_point
def evaluate_marginal_gradients(handle: int, points: Matrix, out: Matrix) -> None:
    """Fill a row of `out` for each row of `points`, given a handle of `bind_marginal_gradient`."""
    for row in range(len(points)):
        call_bound(handle, (points[row], out[row]))
