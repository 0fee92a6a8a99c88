"""The linear constraints on discrete variables that a model's graph shows.

A term that is -inf unless some comparison holds makes that comparison a constraint. Its
coefficients are finite differences, checked at test points. That is no proof of linearity, so
constraints only shape proposals and start points.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.math import All, Any, Sum
from scipy import sparse

from custom_steps.analysis.couplings import find_colour_classes
from custom_steps.analysis.dependencies import NO_COLUMN
from custom_steps.analysis.tracing import Tracer
from custom_steps.target import Target, Variable
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import Graph, get_scalar_op
from custom_steps.target.operations import get_core_op, get_op_properties

_CONDITIONS: OwnerCache[list[tuple[Graph, Graph, str]]] = OwnerCache()
_MAX_EXCLUDED_LOG_DENSITY = -1e6  # A Potential often has such a constant in place of -inf.
_TEST_OFFSETS = (1, 2, 3, 10, 30)
_BATCH_ELEMENTS = 2**20
_TOLERANCE = 1e-9

# The relation of `left - right` to zero, if the comparison is true and if it is false.
_RELATIONS = {
    ps.EQ: ("==", None),
    ps.NEQ: (None, "=="),
    ps.GE: (">=", "<"),
    ps.GT: (">", "<="),
    ps.LE: ("<=", ">"),
    ps.LT: ("<", ">="),
}


@dataclass(frozen=True)
class Constraints:
    """Rows that require `matrix @ point` to equal `bounds`, or to be at least `bounds`."""

    matrix: sparse.csr_array
    """With a column for each of the target's."""
    bounds: np.ndarray
    is_equality: np.ndarray
    is_linear: np.ndarray
    """Where False, the row only marks the columns that the constraint depends on."""

    def select(self, rows: np.ndarray) -> Constraints:
        """Return the `rows`, given as a mask or as indices."""
        arrays = self.matrix, self.bounds, self.is_equality, self.is_linear
        return Constraints(*(array[rows] for array in arrays))

    def count_columns(self, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return how many of `columns` each row depends on."""
        return np.diff(self.matrix[:, columns].indptr)

    def select_equalities(self) -> Constraints:
        """Return the linear equalities."""
        return self.select(self.is_equality & self.is_linear)

    def find_violations(self, point: np.ndarray) -> np.ndarray:
        """Return a mask of the linear rows that `point` violates."""
        slack = self.matrix @ point - self.bounds
        return self.is_linear & (np.where(self.is_equality, abs(slack), -slack) > _TOLERANCE)


def find_constraints(target: Target, min_inequality_width: float = 1) -> Constraints:
    """Return the constraints that depend on discrete columns alone, for the current data.

    Inequalities on fewer than `min_inequality_width` columns may be left out.
    """
    parts = [(sparse.csr_array((0, target.size)), np.empty(0), *np.empty((2, 0), bool))]
    tracer = Tracer(target.vector, target.variables)
    for difference, traced, relation in _CONDITIONS.get_or_build(
        target, None, lambda: _list_conditions(target)
    ):
        shape, dependencies = tracer.trace(traced)
        widths = [
            variable.size if indices is None else indices.shape[-1]
            for variable, indices in dependencies.items()
        ]
        if not all(shape) or sum(widths) < (1 if relation == "==" else min_inequality_width):
            continue
        try:
            matrix, offsets, is_linear = _linearise(target, difference, shape, dependencies)
        except IndexError:  # A count is an index, and a test point is beyond its array.
            continue
        if relation in ("<", "<="):
            matrix, offsets = -matrix, -offsets
        # A strict inequality between integers has a margin of one.
        bounds = np.floor(-offsets) + 1 if relation in ("<", ">") else -offsets
        parts.append((matrix, bounds, np.full(len(bounds), relation == "=="), is_linear))
    matrices, *arrays = zip(*parts, strict=True)
    constraints = Constraints(sparse.vstack(matrices, "csr"), *map(np.concatenate, arrays))
    return constraints.select(constraints.count_columns() > 0)


def _list_conditions(target: Target) -> list[tuple[Graph, Graph, str]]:
    """Return each required comparison of discrete variables as a difference and its relation.

    The difference is given twice: as a graph of the value variables, and of the flat vector.
    """
    discrete = {variable.value for variable in target.variables if variable.discrete}
    continuous = {variable.value for variable in target.variables} - discrete
    found = []
    for comparison, relation in dict.fromkeys(_iter_required_comparisons(target.terms)):
        inputs = set(ancestors([comparison]))
        if inputs & discrete and not inputs & continuous:
            left, right = (side.astype("float64") for side in comparison.owner.inputs)
            found.append((left - right, relation))
    traced = target.substitute_vector([difference for difference, _ in found], target.vector)
    return [
        (difference, graph, relation)
        for (difference, relation), graph in zip(found, traced, strict=True)
    ]


def _iter_required_comparisons(terms: Sequence[Graph]) -> Iterator[tuple[Graph, str]]:
    """Yield comparisons whose two sides must have some relation for `terms` to be finite."""
    # Each entry is a graph and what is required of it: True, False or to be finite (None).
    stack: list[tuple[Graph, bool | None]] = [(term, None) for term in terms]
    visited, get_constant = set(), cache(_get_uniform_value)

    def is_excluded(branch: Graph) -> bool:
        return get_constant(branch) <= _MAX_EXCLUDED_LOG_DENSITY

    while stack:
        graph, required = entry = stack.pop()
        if graph.owner is None or entry in visited:
            continue
        visited.add(entry)
        op, inputs = get_scalar_op(graph) or graph.owner.op, graph.owner.inputs
        if isinstance(op, CheckAndRaise):
            stack += [(inputs[0], required), *((test, True) for test in inputs[1:])]
        elif _copies_first_input(graph):
            stack.append((inputs[0], required))
        elif isinstance(op, ps.Switch):
            test, if_true, if_false = inputs
            for outcome, taken, other in ((True, if_true, if_false), (False, if_false, if_true)):
                is_forced = is_excluded(other) if required is None else False
                is_forced |= required is True and get_constant(other) == 0
                if is_forced or get_constant(test) == outcome:
                    stack += [(test, outcome), (taken, required)]
        elif required is None:
            if isinstance(op, Sum | ps.Add):
                stack += [(addend, None) for addend in inputs]
            elif isinstance(op, ps.Sub | ps.Log):
                stack.append((inputs[0], True if isinstance(op, ps.Log) else None))
        elif isinstance(op, MakeVector | (All | ps.AND if required else Any | ps.OR)):
            stack += [(operand, required) for operand in inputs]
        elif isinstance(op, ps.Invert):
            stack.append((inputs[0], not required))
        elif relation := _RELATIONS.get(type(op), (None, None))[not required]:
            yield graph, relation


def _copies_first_input(graph: Graph) -> bool:
    """Return whether `graph` has the values of its first input, in any shape or type."""
    properties = get_op_properties(graph)
    is_copy = properties.is_selection and properties.is_exhaustive
    is_conversion = isinstance(get_core_op(graph), ScalarFromTensor | ps.Cast)
    return is_conversion or (is_copy and properties.operands == slice(1))


def _get_uniform_value(graph: Graph) -> float:
    """Return the one value of all the elements of a constant `graph`, or else NaN."""
    while _copies_first_input(graph):
        graph = graph.owner.inputs[0]
    values = np.unique(getattr(graph, "data", np.nan))
    return float(values[0]) if len(values) == 1 else np.nan


@np.errstate(all="ignore")
def _linearise(
    target: Target,
    graph: Graph,
    shape: Sequence[int],
    dependencies: dict[Variable, np.ndarray | None],
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """Return `matrix`, `offsets` and a mask of where `graph` is `matrix @ point + offsets`.

    Columns that share no element of `graph` are perturbed together (Curtis, Powell and Reid, 1974).
    """
    row_count = int(np.prod(shape))

    def evaluate(points: np.ndarray) -> np.ndarray:
        return target.evaluate([graph], points)[0].reshape(len(points), row_count)

    pattern = sparse.csr_array((row_count, target.size), dtype=bool)
    dense_columns: list[int] = []
    for variable, indices in dependencies.items():
        if indices is None:
            dense_columns += range(variable.columns.start, variable.columns.stop)
            continue
        indices = np.broadcast_to(indices, (*shape, indices.shape[-1])).reshape(row_count, -1)
        entries = np.nonzero(indices != NO_COLUMN)[0], indices[indices != NO_COLUMN]
        pattern += sparse.csr_array((np.ones(len(entries[0]), bool), entries), pattern.shape)
    colours = [np.intersect1d(colour, pattern.indices) for colour in find_colour_classes(pattern)]
    colours += list(np.array(dense_columns, dtype=np.int64)[:, None])
    is_read = np.isin(np.arange(target.size), [*pattern.indices, *dense_columns])

    origin = clip_to_range(target, target.origin)
    steps = np.where(clip_to_range(target, origin + 1) > origin, 1, -1) * is_read
    steps[target.period == 1] = 0
    base, blocks = evaluate(origin[None])[0], []
    batch_size = 1 + _BATCH_ELEMENTS // max(target.size, row_count)
    local_count = len(colours) - len(dense_columns)
    for start in range(0, len(colours), batch_size):
        batch = colours[start : start + batch_size]
        points = np.tile(origin, (len(batch), 1))
        for point, columns in zip(points, batch, strict=True):
            point[columns] += steps[columns]
        changes = np.nan_to_num(evaluate(points) - base, posinf=0, neginf=0)
        for colour, (change, columns) in enumerate(zip(changes, batch, strict=True), start):
            if colour < local_count:
                rows, indices = pattern[:, columns].nonzero()
            else:
                rows = np.flatnonzero(change)
                indices = np.zeros_like(rows)
            blocks.append((change[rows] * steps[columns[indices]], rows, columns[indices]))
    values, rows, columns = map(np.concatenate, zip(*blocks, strict=True))
    matrix = sparse.csr_array((values, (rows, columns)), pattern.shape)
    offsets = base - matrix @ origin

    limits = np.array(_TEST_OFFSETS)[:, None]
    jitter = np.random.default_rng(0).integers(-limits, limits + 1, (len(limits), target.size))
    points = clip_to_range(target, origin + jitter * is_read)
    is_linear = np.isclose(evaluate(points), points @ matrix.T + offsets, 0, _TOLERANCE).all(axis=0)
    is_linear[rows[values % 1 != 0]] = False
    # A difference at one point can miss a dependency of a nonlinear row.
    nonlinear = sparse.csr_array(~is_linear[:, None])
    support = pattern + nonlinear @ sparse.csr_array(
        np.isin(range(target.size), dense_columns)[None]
    )
    matrix = sparse.csr_array(matrix * is_linear[:, None] + support * ~is_linear[:, None])
    matrix.eliminate_zeros()
    return matrix, offsets, is_linear


def clip_to_range(target: Target, points: np.ndarray) -> np.ndarray:
    """Clip `points` to the known ranges, outside which a category could be an invalid index."""
    upper = target.lower + np.where(target.discrete, target.period - 1, 0.999 * target.period)
    return np.where(target.period > 0, np.clip(points, target.lower, upper), points)
