"""Conversion of PyTensor graphs to functions: interpreted by NumPy, or compiled by numba."""

import gc
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode, SharedVariable, get_mode
from pytensor.conditional.op import IfElse
from pytensor.graph import ancestors, clone_replace, graph_replace, rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise

from custom_steps.clock import CLOCK_PAUSE
from custom_steps.internals import get_function_address, get_stored_value, jit_graph
from custom_steps.internals.routines import Routine
from custom_steps.target.interception import INTERCEPTION_REWRITE, intercept_calls
from custom_steps.target.operations import Graph
from custom_steps.target.rewrites.columns import split_columns
from custom_steps.target.rewrites.copying import COPY_REWRITE
from custom_steps.target.rewrites.options import ALL_REWRITES, RewriteOptions
from custom_steps.target.rewrites.packing import Packing
from custom_steps.target.rewrites.singular import SINGULAR_MATRIX_REWRITE
from custom_steps.target.rewrites.small_arrays import SMALL_ARRAY_REWRITE
from custom_steps.target.rewrites.vectorising import SIMD_REWRITE

PYTENSOR_LOCK = threading.RLock()
"""PyTensor's compiler and functions are not thread-safe."""

_SAMPLE_SIZE = 256  # This many array elements can be compared in about a microsecond.
_RECURSION_LIMIT = 200_000  # PyTensor's gradient takes several frames for each level of a graph.
# Fusion and in-place rewrites are left out: NumPy would interpret them element by element.
_NUMPY_REWRITES = get_mode("FAST_COMPILE").provided_optimizer.including(
    "local_check_parameter_to_ninf_switch"
)


@contextmanager
def compilation_lock() -> Iterator[None]:
    """Hold `PYTENSOR_LOCK`, with a high recursion limit and without garbage collection.

    The garbage collector's scans would slow the compilers by a sixth.
    """
    with PYTENSOR_LOCK, CLOCK_PAUSE:
        gc_was_enabled, recursion_limit = gc.isenabled(), sys.getrecursionlimit()
        gc.disable()
        sys.setrecursionlimit(max(recursion_limit, _RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(recursion_limit)
            if gc_was_enabled:
                gc.enable()


@contextmanager
def _disable_c_backend() -> Iterator[None]:
    """Hold `PYTENSOR_LOCK`, and prevent PyTensor from compiling inner graphs to C."""
    with PYTENSOR_LOCK, pytensor.config.change_flags(cxx=""):
        yield


class NumpyFunction:
    """A graph interpreted by NumPy, which needs no compiler and is fast on large arrays.

    Unless `optimise` is false, the graph is simplified and a failed parameter check gives -inf.
    """

    def __init__(
        self, inputs: Sequence[Graph], outputs: Sequence[Graph], optimise: bool = True
    ) -> None:
        outputs = intercept_calls(outputs)
        # Borrowed outputs avoid a copy of data that are passed through unchanged.
        borrowed = [pytensor.Out(output, borrow=True) for output in outputs]
        # Only the slower virtual machine skips the branch of an IfElse that is not taken.
        lazy = any(isinstance(node.op, IfElse) for node in toposort(outputs))
        mode = Mode("vm" if lazy else "py", _NUMPY_REWRITES if optimise else None)
        with _disable_c_backend():
            self._function = pytensor.function(
                list(inputs), borrowed, mode=mode, on_unused_input="ignore"
            )

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        with PYTENSOR_LOCK, np.errstate(all="ignore"):
            return [np.asarray(result) for result in self._function(*arguments)]


class CompiledGraph:
    """A graph from one vector to another, compiled by numba, that follows `pm.set_data`.

    Subexpressions that depend only on data are precomputed.
    """

    def __init__(
        self, vector: Graph, outputs: Sequence[Graph], options: RewriteOptions = ALL_REWRITES
    ) -> None:
        # Stabilise first: PyTensor lifts the reshape below into the graph, where it would hide
        # patterns such as log(sigmoid(x)) from the stabilising rewrites.
        outputs = stabilise_graphs(outputs)
        outputs = split_columns(outputs) if options.fast_paths else outputs
        output = pt.concatenate([graph.astype("float64").ravel() for graph in outputs])
        data, self._packing = _find_data_inputs(output, vector), Packing()
        placeholders = {graph: self._packing.add_array(graph) for graph in data}
        (output,) = replace_variables([output], placeholders)
        self._evaluate_data = NumpyFunction([], data) if data else list
        self._monitor = DataMonitor(data)
        self._routine: Routine | None = None
        rewrites = [SINGULAR_MATRIX_REWRITE, COPY_REWRITE, INTERCEPTION_REWRITE]
        if options.fast_paths:
            rewrites += SIMD_REWRITE, SMALL_ARRAY_REWRITE, *self._packing.get_rewrites()
        with compilation_lock():
            self._function, self.calls_python = jit_graph(
                [vector, *self._packing.inputs], output, *rewrites
            )

    def routine(self) -> Routine:
        """Return the compiled function, bound to the current data."""
        with PYTENSOR_LOCK:
            if self._monitor.poll_changes() or self._routine is None:
                floats, ints = self._packing.pack_arrays(self._evaluate_data())
                address = get_function_address(self._function)
                self._routine = Routine(address, floats, ints, self._function)
            return self._routine


class DataMonitor:
    """Detects when the leaves of `graphs` of `leaf_class` are replaced or edited in place."""

    def __init__(self, graphs: Iterable[Graph], leaf_class: type = SharedVariable) -> None:
        leaves = (leaf for leaf in ancestors(graphs) if isinstance(leaf, leaf_class))
        self._leaves = [leaf for leaf in leaves if isinstance(get_data(leaf), np.ndarray)]
        self._arrays: list[np.ndarray] = []
        self._samples: list[tuple[np.ndarray, bytes]] = []
        self._checksums: list[tuple[object, int]] = []
        self.poll_changes()

    def poll_changes(self, subsample: bool = False) -> bool:
        """Return whether any value has changed since the last call.

        With `subsample`, for use between steps, only a sample of each large array is compared.
        """
        if not self._leaves:
            return False
        arrays = list(map(get_data, self._leaves))
        same_objects = subsample and all(map(is_, arrays, self._arrays, strict=True))
        if same_objects and all(view.tobytes() == previous for view, previous in self._samples):
            return False
        checksums = [(array.shape, zlib.crc32(array.ravel(order="C"))) for array in arrays]
        views = [array.ravel(order="K")[:: 1 + array.size // _SAMPLE_SIZE] for array in arrays]
        self._arrays, self._samples = arrays, [(view, view.tobytes()) for view in views]
        changed, self._checksums = checksums != self._checksums, checksums
        return changed


def get_scalar_op(graph: Graph) -> object:
    """Return the scalar Op of the Elemwise that computes `graph`, or None for any other Op."""
    is_elementwise = graph.owner and isinstance(graph.owner.op, Elemwise)
    return graph.owner.op.scalar_op if is_elementwise else None


def get_data(leaf: Graph) -> Any:
    """Return the value of a constant or a shared variable."""
    return get_stored_value(leaf) if isinstance(leaf, SharedVariable) else leaf.data


def stabilise_graphs(graphs: Sequence[Graph]) -> list[Graph]:
    """Return copies in PyTensor's stable forms, such as a softplus for log(1 - sigmoid(x))."""
    stages = ("canonicalize", "stabilize", "specialize")
    with _disable_c_backend():
        return rewrite_graph(clone_replace(list(graphs)), stages, exclude=("BlasOpt", "cxx_only"))


def replace_variables(graphs: Sequence[Graph], replacements: Mapping[Graph, Graph]) -> list[Graph]:
    """Return copies of `graphs` with `replacements` applied."""
    typed = {old: old.type.filter_variable(new) for old, new in replacements.items()}
    return graph_replace(list(graphs), typed, strict=False) if typed else list(graphs)


def find_dependents(graphs: Sequence[Graph], inputs: Iterable[Graph]) -> set[Graph]:
    """Return `inputs` and the variables in `graphs` that depend on any of them."""
    dependents = set(inputs)
    for node in toposort(graphs):
        if dependents.intersection(node.inputs):
            dependents.update(node.outputs)
    return dependents


def _find_data_inputs(output: Graph, vector: Graph) -> list[Graph]:
    """Return the shared variables, or the largest float64 expressions of them alone."""
    shared = {leaf for leaf in ancestors([output]) if isinstance(leaf, SharedVariable)}
    if any(isinstance(get_stored_value(leaf), np.random.Generator) for leaf in shared):
        raise ValueError(
            "The model's density is random (a Minibatch or a Simulator). "
            "Metropolis-Hastings needs the exact density: use the whole data set."
        )
    candidates = {
        graph
        for graph in find_dependents([output], shared) - find_dependents([output], [vector])
        if isinstance(graph.type, pt.TensorType) and (graph in shared or graph.dtype == "float64")
    }
    reachable = list(ancestors([output], blockers=candidates))
    for graph in reachable:
        if graph in shared and graph not in candidates:
            raise ValueError(
                f"The shared variable {graph} is not a dense array. Pass it as a constant instead."
            )
    return [graph for graph in reachable if graph in candidates]
