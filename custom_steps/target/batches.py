"""Evaluation of PyTensor expressions at many points: vectorised where valid, else looped."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile import ViewOp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import ancestors, clone_replace, node_rewriter, rewrite_graph, vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scalar import Cast, Exp, Identity, Log, Log1p, Second, TrueDiv
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import AbstractRandomGeneratorType
from pytensor.tensor.rewriting.ofg import inline_ofg_node

from custom_steps.target.batchability import Batchability
from custom_steps.target.graphs import (
    CompiledGraph,
    Graph,
    NumpyFunction,
    get_data,
    get_scalar_op,
    replace_variables,
    stabilise_graphs,
)
from custom_steps.target.interception import CALL_HANDLER, intercept_calls

# Intermediate arrays may have a column for each data row, so points are evaluated in chunks.
_CHUNK_ELEMENTS = 2**20
# Below this many iterations, a Python loop costs less than compiling.
_MIN_COMPILED_ITERATIONS = 200_000
_MAX_EXACT_INTEGER = 2**53  # Compiled graphs return float64.

type SeedFunction = Callable[[int], int | Sequence[int] | np.random.SeedSequence]
"""Maps a row index to the seed of the random numbers that are drawn at that row."""


class RandomFunction:
    """Random graphs as a function of a generator. Their own generators are not advanced."""

    def __init__(self, inputs: Sequence[Graph], outputs: Sequence[Graph]) -> None:
        if any(isinstance(node.op, Scan) for node in toposort(outputs)):
            # Otherwise a rejection sampler allocates memory for all 10,000 possible iterations.
            stages = ("ShapeOpt", "canonicalize", "scan")
            outputs = rewrite_graph(clone_replace(outputs), stages, exclude=("inplace",))
        generators = filter(is_generator, ancestors(outputs))
        streams = {rng: rng.type() for rng in generators if rng.owner is None}
        self._stream_count = len(streams)
        self._function = NumpyFunction(
            [*streams.values(), *inputs], replace_variables(outputs, streams)
        )

    def __call__(self, rng: np.random.Generator, *arguments: object) -> list[np.ndarray]:
        streams = map(np.random.default_rng, rng.integers(2**63, size=self._stream_count))
        return self._function(*streams, *arguments)


def is_generator(graph: Graph) -> bool:
    """Return whether `graph` is a symbolic random generator."""
    return isinstance(graph.type, AbstractRandomGeneratorType)


class BatchFunction:
    """Expressions of `inputs`, which are flattened and concatenated in each row of a matrix.

    The result equals that of evaluating the expressions at one row at a time.
    """

    def __init__(
        self,
        inputs: Sequence[Graph],
        shapes: Sequence[tuple[int, ...]],
        outputs: Sequence[Graph],
    ) -> None:
        vector = pt.vector("point", dtype="float64", shape=(sum(map(prod, shapes)),))
        outputs = replace_variables(outputs, self.split(vector, inputs, shapes))
        if any(map(_needs_stabilising, ancestors(outputs))):
            outputs = stabilise_graphs(outputs)
        analysis = Batchability([vector], outputs)
        indices: dict[tuple[bool, bool, bool], list[int]] = {}
        for index, output in enumerate(outputs):
            is_random = output in analysis.random
            # All random outputs form one group, because they may share random numbers.
            vectorisable = not is_random and output not in analysis.unvectorisable
            compilable = not is_random and output not in analysis.ragged
            indices.setdefault((is_random, vectorisable, compilable), []).append(index)
        self._groups = [
            (members, _OutputGroup(vector, [outputs[index] for index in members], *properties))
            for properties, members in indices.items()
        ]

    @staticmethod
    def split(
        vector: Graph, inputs: Sequence[Graph], shapes: Sequence[tuple[int, ...]]
    ) -> dict[Graph, Graph]:
        """Map each of `inputs` to its consecutive slice of `vector`."""
        slices, end = {}, 0
        for variable, shape in zip(inputs, shapes, strict=True):
            start, end = end, end + prod(shape)
            value = vector[start:end].reshape(shape) if shape else vector[start]
            slices[variable] = value.astype(variable.dtype)
        return slices

    def __call__(self, points: np.ndarray, get_seed: SeedFunction = int) -> list[np.ndarray]:
        """Return each output at every row of `points`. Random outputs are seeded by `get_seed`."""
        results: dict[int, np.ndarray] = {}
        for members, group in self._groups:
            results.update(zip(members, group.evaluate(points, get_seed), strict=True))
        return [results[index] for index in range(len(results))]


class _OutputGroup:
    """Outputs that admit the same evaluation strategies: vectorised, compiled or looped."""

    def __init__(
        self,
        vector: Graph,
        outputs: list[Graph],
        is_random: bool,
        vectorisable: bool,
        compilable: bool,
    ) -> None:
        self._vector, self._outputs, self._is_random = vector, outputs, is_random
        self._compilable = compilable and not any("complex" in out.dtype for out in outputs)
        self._vectorised: NumpyFunction | None = None
        self._loops_over_elements, self._row_loop_count = True, 0
        """The Python loops of an evaluation: over every element, or only over the points."""
        if vectorisable:
            self._vectorise()

    def _vectorise(self) -> None:
        matrix = pt.matrix("points", dtype="float64", shape=(None, *self._vector.type.shape))
        # A vectorised parameter check would fail every row if one row fails.
        checked = rewrite_graph(
            clone_replace(self._outputs), (), in2out(local_check_parameter_to_ninf_switch)
        )
        try:
            batched = vectorize_graph(intercept_calls(checked), {self._vector: matrix})
        except NotImplementedError, TypeError, ValueError:  # An Op rejects the batch axis.
            return
        rewrites = _inline_inner_graph, _expand_softplus, _remove_batched_identity
        batched = rewrite_graph(batched, (), in2out(*rewrites, ignore_newtrees=False))
        loops = [node for node in toposort(batched) if _loops_in_python(node.op)]
        self._row_loop_count = sum(
            isinstance(node.op, Blockwise) and node.op.batch_ndim(node) == 1 for node in loops
        )
        self._loops_over_elements = self._row_loop_count < len(loops)
        self._vectorised = NumpyFunction([matrix], batched)

    @cached_property
    def _compiled(self) -> CompiledGraph:
        return CompiledGraph(self._vector, self._outputs)

    @cached_property
    def _row_function(self) -> Callable[..., list[np.ndarray]]:
        return (RandomFunction if self._is_random else NumpyFunction)([self._vector], self._outputs)

    @cached_property
    def _data(self) -> list[Graph]:
        return [leaf for leaf in graph_inputs(self._outputs) if leaf is not self._vector]

    def evaluate(self, points: np.ndarray, get_seed: SeedFunction) -> list[np.ndarray]:
        """Return each output at every row of `points`."""
        row_count = len(points)
        first = [np.array(value) for value in self._evaluate_chunk(points[:1], 0, get_seed)]
        if row_count <= 1:
            return first
        width = self._estimate_width(points, first)
        iterations = row_count * (self._row_loop_count + self._loops_over_elements * width)
        slow = iterations >= _MIN_COMPILED_ITERATIONS
        slow &= CALL_HANDLER.get() is None  # Compiled code may round cached inputs differently.
        if slow and self._compilable and (compiled := self._evaluate_compiled(points, first)):
            return compiled
        results = [np.empty((row_count, *value.shape[1:]), value.dtype) for value in first]
        chunk_size = max(1, _CHUNK_ELEMENTS // width)
        for start in range(0, row_count, chunk_size):
            chunk = self._evaluate_chunk(points[start : start + chunk_size], start, get_seed)
            for result, value in zip(results, chunk, strict=True):
                _check_shape(value.shape[1:], result.shape[1:])
                result[start : start + chunk_size] = value
        return results

    def _estimate_width(self, points: np.ndarray, first: list[np.ndarray]) -> int:
        """Estimate the elements per point of the largest intermediate array, from the data."""
        lengths = (max(np.shape(get_data(leaf)), default=1) for leaf in self._data)
        data_length = 1 if self._is_random else max(lengths, default=1)
        return max(1, data_length, points.shape[1], *(value.size for value in first))

    def _evaluate_compiled(
        self, points: np.ndarray, first: list[np.ndarray]
    ) -> list[np.ndarray] | None:
        """Evaluate with numba. Return None if an integer output is not exact in float64."""
        ends = np.cumsum([value.size for value in first])
        blocks = np.split(self._compiled.routine().map(points, ends[-1]), ends[:-1], axis=1)
        results = []
        for block, value in zip(blocks, first, strict=True):
            if value.dtype.kind in "iu" and (np.abs(block) >= _MAX_EXACT_INTEGER).any():
                return None
            shape = len(points), *value.shape[1:]
            results.append(block.reshape(shape).astype(value.dtype, copy=False))
        return results

    def _evaluate_chunk(
        self, points: np.ndarray, offset: int, get_seed: SeedFunction
    ) -> list[np.ndarray]:
        if self._vectorised is not None:
            try:
                values = self._vectorised(points)
            except NotImplementedError, TypeError, ValueError, IndexError, AssertionError:
                if not len(points):
                    raise
                # Unless the batch axis caused the error, the loop below raises it again.
            else:
                # A constant output has no batch axis.
                return [
                    np.broadcast_to(value, (len(points), *value.shape[value.ndim - output.ndim :]))
                    for value, output in zip(values, self._outputs, strict=True)
                ]
        results: list[np.ndarray] = []
        for row, point in enumerate(np.array(points, float)):
            rng = [np.random.default_rng(get_seed(offset + row))] if self._is_random else []
            values = self._row_function(*rng, point)
            results = results or [np.empty((len(points), *v.shape), v.dtype) for v in values]
            for result, value in zip(results, values, strict=True):
                _check_shape(value.shape, result.shape[1:])
                result[row] = value
        return results


def _check_shape(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(
            f"An expression has shape {expected} at one draw and {shape} at another. "
            "Its shape must be the same at every draw."
        )


@node_rewriter([OpFromGraph])
def _inline_inner_graph(_: object, node: Graph) -> list[Graph]:
    """Inline an OpFromGraph, whose inner graph may contain an Op that loops in Python."""
    return inline_ofg_node(node)


@node_rewriter([Blockwise])
def _remove_batched_identity(_: object, node: Graph) -> list[Graph] | None:
    """Remove the copy that marks a Deterministic, which would be made row by row."""
    return node.inputs if isinstance(node.op.core_op, ViewOp | SpecifyAssumptions) else None


@node_rewriter([pt.softplus])
def _expand_softplus(_: object, node: Graph) -> list[Graph]:
    """Express softplus by NumPy ufuncs, since PyTensor would evaluate it element by element."""
    (x,) = node.inputs
    return [pt.maximum(x, 0) + pt.log1p(pt.exp(-abs(x)))]


def _needs_stabilising(variable: Graph) -> bool:
    """Return whether `variable` is a logarithm or a ratio such as exp(x) / (1 + exp(x))."""
    op = get_scalar_op(variable)
    is_ratio = isinstance(op, TrueDiv) and isinstance(get_scalar_op(variable.owner.inputs[0]), Exp)
    return is_ratio or isinstance(op, Log | Log1p)


def _loops_in_python(op: object) -> bool:
    if isinstance(op, Blockwise):
        return (op.gufunc_spec or getattr(op.core_op, "gufunc_spec", None)) is None
    if isinstance(op, Elemwise) and not isinstance(op.scalar_op, Cast | Identity | Second):
        return getattr(op.scalar_op, "nfunc_spec", None) is None
    return False
