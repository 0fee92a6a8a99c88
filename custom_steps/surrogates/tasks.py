"""Simulator calls as tasks, for this process or for an executor's workers."""

import time
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Apply

from custom_steps.internals import get_wrapped_function
from custom_steps.process_local import ProcessLocal
from custom_steps.surrogates.call_log import Arrays
from custom_steps.target.interception import perform_node


class Call(NamedTuple):
    """The index of an Op, and the values of its inputs."""

    operation: int
    inputs: Arrays


class Outcome(NamedTuple):
    """The outputs of a call and its wall time, or else the traceback of its exception."""

    outputs: Arrays | None
    seconds: float = 0.0
    failure: str = ""


class NodeTable:
    """The nodes that calls refer to. Calling it returns them, as `ProcessLocal` requires."""

    def __init__(self, nodes: Sequence[Apply]) -> None:
        self._nodes = nodes

    def __call__(self) -> Sequence[Apply]:
        return self._nodes

    def __reduce__(self) -> tuple[Any, ...]:
        # `wrap_py` pickles by name, which fails for a local function or the main script's.
        rows = [
            (
                get_wrapped_function(node.op) if type(node.op) is FromFunctionOp else node.op,
                type(node.op) is FromFunctionOp,
                [variable.type for variable in node.inputs],
                [variable.type for variable in node.outputs],
            )
            for node in self._nodes
        ]
        return _rebuild_table, (rows,)


def _rebuild_table(rows: Sequence[tuple[Any, bool, list[Any], list[Any]]]) -> NodeTable:
    nodes = []
    for source, is_function, input_types, output_types in rows:
        op = FromFunctionOp(source, input_types, output_types, None) if is_function else source
        nodes.append(Apply(op, [make() for make in input_types], [make() for make in output_types]))
    return NodeTable(nodes)


def run_call(nodes: Sequence[Apply], call: Call) -> Outcome:
    """Make `call`. The arrays are copied, since the Op may overwrite or reuse them."""
    node, inputs = nodes[call.operation], [np.array(value) for value in call.inputs]
    start_time = time.perf_counter()
    values = perform_node(node, inputs)
    seconds = time.perf_counter() - start_time
    outputs = [np.array(value, x.dtype) for value, x in zip(values, node.outputs, strict=True)]
    for output, variable in zip(outputs, node.outputs, strict=True):
        if output.ndim != variable.ndim:
            raise TypeError(f"{node.op} returned {output.ndim} axes, not {variable.ndim}")
    return Outcome(outputs, seconds)


def run_calls(table: ProcessLocal[Sequence[Apply]], calls: Sequence[Call]) -> list[Outcome]:
    """Make `calls`, and report the simulator's exceptions instead of raising them."""
    nodes, outcomes = table.value, []
    for call in calls:
        try:
            outcomes.append(run_call(nodes, call))
        except Exception:  # The user's own code can raise anything outside its domain.
            outcomes.append(Outcome(None, failure=traceback.format_exc()))
    return outcomes
