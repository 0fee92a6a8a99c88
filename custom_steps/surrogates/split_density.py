"""A log density in three parts: the simulators' inputs, the simulators, and the exact remainder."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, ancestors
from pytensor.graph.traversal import toposort

from custom_steps.adaptation.base import UnsuitedError
from custom_steps.deadline import NO_DEADLINE, Deadline
from custom_steps.surrogates.call_log import Arrays
from custom_steps.surrogates.evaluator import Evaluator
from custom_steps.surrogates.tasks import Call
from custom_steps.target import Target
from custom_steps.target.batches import BatchFunction
from custom_steps.target.block import Block
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import (
    CompiledGraph,
    NumpyFunction,
    find_dependents,
    replace_variables,
)
from custom_steps.target.interception import is_python_call

_GRAPHS: OwnerCache[SimulatorGraph] = OwnerCache()
_CHUNK_ELEMENTS = 2**18  # Fits in the CPU cache, and amortises the interpreter's overhead.


def find_simulator_nodes(target: Target) -> list[Apply]:
    """Return the Python calls in the log density that depend on a free variable."""
    varying = find_dependents(target.terms, [variable.value for variable in target.variables])
    nodes = toposort(target.terms)
    return [node for node in nodes if node.outputs[0] in varying and is_python_call(node)]


class SimulatorGraph:
    """The functions on both sides of a target's simulators, vectorised over points.

    Attributes
    ----------
    read_columns
        The columns of the flat vector on which the simulators depend.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.nodes = target, find_simulator_nodes(target)
        if not self.nodes:
            raise UnsuitedError("the density calls no Python Op outside a scan or a vectorised Op")
        values = [variable.value for variable in target.variables]
        inputs = list(dict.fromkeys(x for node in self.nodes for x in node.inputs))
        self._outputs = [output for node in self.nodes for output in node.outputs]
        upstream, varying = set(ancestors(inputs)), find_dependents(inputs, values)
        if not upstream.isdisjoint(self._outputs):
            raise UnsuitedError("one Python Op reads the output of another")
        read = [variable for variable in target.variables if variable.value in upstream]
        self.read_columns = Block(target, read).columns
        self._varying = [x for x in inputs if x in varying]
        self._fixed = [x for x in inputs if x not in varying]
        self._evaluate_fixed = NumpyFunction([], self._fixed) if self._fixed else list
        downstream = find_dependents(target.terms, self._outputs)
        self._other_terms = [term.sum() for term in target.terms if term not in downstream]
        self._shapes: list[tuple[int, ...]] = []
        self._remainder: CompiledGraph | None = None
        self._measured_density: object = None

    @staticmethod
    def from_target(target: Target) -> SimulatorGraph:
        """Return the graph of `target`, or raise `UnsuitedError` with the reason."""
        return _GRAPHS.get_or_build(target, target.rewrites, lambda: SimulatorGraph(target))

    def compute_inputs(self, points: np.ndarray) -> np.ndarray:
        """Return the simulators' varying inputs, flattened into one row for each point."""
        arrays = self.target.evaluate(self._varying, points)
        return np.hstack([array.reshape(len(points), -1) for array in arrays], dtype=float)

    def build_calls(self, points: np.ndarray, evaluator: Evaluator) -> list[list[Call]]:
        """Return the calls that each point needs: none where the other terms exclude it."""
        target = self.target
        varying = target.evaluate(self._varying, points)
        terms = target.evaluate(self._other_terms, points) if self._other_terms else []
        is_finite = np.isfinite([np.zeros(len(points)), *terms]).all(axis=0)
        offsets = points - target.lower
        is_in_range = ((offsets >= 0) & (offsets < target.period)) | (target.period == 0)
        fixed = dict(zip(self._fixed, self._evaluate_fixed(), strict=True))
        indices = [evaluator.get_index(node) for node in self.nodes]
        calls: list[list[Call]] = [[] for _ in points]
        for row in np.flatnonzero(is_finite & is_in_range.all(axis=1)):
            values = fixed | {
                x: np.array(array[row]) for x, array in zip(self._varying, varying, strict=True)
            }
            for index, node in zip(indices, self.nodes, strict=True):
                if index is None:
                    raise UnsuitedError(f"{node.op} is created anew for each graph")
                calls[row].append(Call(index, [values[x] for x in node.inputs]))
        return calls

    def count_outputs(self, point: np.ndarray, evaluator: Evaluator) -> int:
        """Return the outputs' total size, from a call at `point` if the data are new."""
        if self._measured_density is not self.target.density:
            (calls,) = self.build_calls(point[None], evaluator)
            results = evaluator.evaluate(calls)
            self._compile_remainder([x.shape for outputs in results for x in outputs or ()])
            self._measured_density = self.target.density
        return sum(map(prod, self._shapes))

    def _compile_remainder(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes != self._shapes:
            target, placeholders = self.target, {x: x.type() for x in self._outputs}
            vector = pt.vector(dtype="float64", shape=(target.size + sum(map(prod, shapes)),))
            slices = BatchFunction.split(
                vector,
                [*(variable.value for variable in target.variables), *placeholders.values()],
                [*(variable.value_shape for variable in target.variables), *shapes],
            )
            terms = replace_variables(replace_variables(target.terms, placeholders), slices)
            total = sum(term.sum() for term in terms)
            self._remainder = CompiledGraph(vector, [total], target.rewrites)
            self._shapes = shapes

    def compute_log_density(self, points: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Return the log density at `points`, if the simulators' flat outputs are `outputs`."""
        assert self._remainder is not None
        return self._remainder.routine().map(np.hstack([points, outputs]), 1)[:, 0]


class Evaluations(NamedTuple):
    """Rows of a block's coordinates, with the simulators' outputs and the true log density."""

    points: np.ndarray
    outputs: np.ndarray
    log_densities: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Evaluations:
        """Return the given `rows`."""
        return Evaluations(*(array[rows] for array in self))

    def concatenate(self, other: Evaluations) -> Evaluations:
        """Return these rows followed by those of `other`."""
        return Evaluations(*map(np.concatenate, zip(self, other, strict=True)))


@dataclass(frozen=True)
class SplitDensity:
    """The density of `block`, with the other variables fixed as in `position`."""

    graph: SimulatorGraph
    block: Block
    position: np.ndarray
    evaluator: Evaluator
    output_count: int

    @classmethod
    def from_block(cls, block: Block, position: np.ndarray) -> SplitDensity:
        """Split the density, given a `position` at which it is positive."""
        graph = SimulatorGraph.from_target(block.target)
        evaluator = Evaluator.get_active() or Evaluator(graph.nodes)
        return cls(graph, block, position, evaluator, graph.count_outputs(position, evaluator))

    @property
    def is_read(self) -> np.ndarray:
        """A mask of the block's coordinates on which the simulators depend."""
        return np.isin(self.block.columns, self.graph.read_columns)

    @property
    def chunk_size(self) -> int:
        """The number of rows to process at a time."""
        return max(16, _CHUNK_ELEMENTS // self.output_count)

    def compute_inputs(self, points: np.ndarray) -> np.ndarray:
        """Return the simulators' varying inputs at each row of `points`."""
        return self.graph.compute_inputs(self.block.embed(points, self.position))

    def compute_log_density(self, points: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Return the log density given `outputs`, with -inf where it is undefined."""
        values = self.graph.compute_log_density(self.block.embed(points, self.position), outputs)
        return np.where(values < np.inf, values, -np.inf)

    def evaluate(self, points: np.ndarray, deadline: Deadline = NO_DEADLINE) -> Evaluations:
        """Call the simulators at exploratory `points`, with a density of zero where they fail."""
        calls = self.build_calls(points)
        flat = [call for row in calls for call in row]
        results = iter(self.evaluator.evaluate(flat, deadline, allow_failures=True))
        _, outputs, values = self.assemble(points, [[next(results) for _ in row] for row in calls])
        if np.isposinf(values).any():
            raise UnsuitedError("the log density is +inf at some point")
        return Evaluations(points, outputs, np.where(values < np.inf, values, -np.inf))

    def build_calls(self, points: np.ndarray) -> list[list[Call]]:
        """Return the calls that each row of `points` needs."""
        return self.graph.build_calls(self.block.embed(points, self.position), self.evaluator)

    def assemble(self, points: np.ndarray, results: list[list[Arrays | None]]) -> Evaluations:
        """Compute the log density, which may be NaN, from each row's `results` of its calls."""
        outputs, values = np.full((len(points), self.output_count), np.nan), np.empty(len(points))
        values[:], rows = -np.inf, []
        for row, result in enumerate(results):
            if result and all(result):
                flat = np.concatenate([x for arrays in result for x in arrays or ()], axis=None)
                if flat.size == self.output_count:
                    outputs[row] = flat
                    rows.append(row)
                else:  # As from a solver that stopped early.
                    values[row] = np.nan
        if rows:
            full_points = self.block.embed(points[rows], self.position)
            values[rows] = self.graph.compute_log_density(full_points, outputs[rows])
        return Evaluations(points, outputs, values)
