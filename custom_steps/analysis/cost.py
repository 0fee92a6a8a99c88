"""The time of one evaluation, estimated from the graph so that no result depends on a clock."""

from math import prod

import numpy as np
import pytensor.scalar as ps
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.special import LogSumExp

from custom_steps.target import Target
from custom_steps.target.graphs import Graph, find_dependents, get_data, get_scalar_op

_SLOW_OPS = (ps.Exp, ps.Log, ps.Log1p, ps.GammaLn, ps.Sin, ps.Cos, ps.Tanh, ps.Erfc, LogSumExp)
# Seconds for one element of an operation's output, measured to within a factor of about three.
_ARITHMETIC_SECONDS, _SLOW_OP_SECONDS, _MATRIX_SECONDS, _SCAN_SECONDS = 3e-10, 1e-8, 2e-8, 3e-7
_PYTHON_SECONDS = 1e-3  # The user's own code is assumed to be as slow as an ODE solver.
_DEFAULT_SCAN_LENGTH, _MAX_COLUMN_COUNT = 100, 30  # For lengths that the graph leaves open.


class CostModel:
    """The operations of a log density that depend on its continuous variables, with their sizes."""

    def __init__(self, target: Target) -> None:
        self._target = target
        graphs = list(ancestors(target.terms))
        varying = find_dependents(target.terms, target.model.continuous_value_vars)
        outputs = [graph for graph in graphs if graph in varying and graph.owner]
        self._data = [graph for graph in graphs if isinstance(graph, SharedVariable)]
        shapes = [getattr(output.type, "shape", ()) for output in outputs]
        self._element_seconds = np.array([_get_element_seconds(output) for output in outputs])
        self._static_sizes = np.array([prod(filter(None, shape)) for shape in shapes], float)
        self._unknown_axis_counts = np.array([shape.count(None) for shape in shapes])

    def estimate_seconds(self) -> float:
        """Return the time of one evaluation, for the current data."""
        if self._target.calls_python:
            return _PYTHON_SECONDS
        lengths = [max(np.shape(get_data(data)), default=1) for data in self._data]
        longest = float(max([self._target.size, *lengths]))
        unknown_sizes = np.minimum(longest**self._unknown_axis_counts, _MAX_COLUMN_COUNT * longest)
        return float(self._element_seconds @ (self._static_sizes * unknown_sizes))


def _get_element_seconds(output: Graph) -> float:
    op = get_scalar_op(output) or output.owner.op
    if isinstance(op, Scan):
        return _SCAN_SECONDS * (_DEFAULT_SCAN_LENGTH if output.type.shape[:1] == (None,) else 1)
    if isinstance(op, Blockwise):
        return _MATRIX_SECONDS
    return _SLOW_OP_SECONDS if isinstance(op, _SLOW_OPS) else _ARITHMETIC_SECONDS
