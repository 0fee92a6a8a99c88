"""Detection of the Ops in a graph that numba runs in object mode, by calling back into Python."""

import warnings
from collections.abc import Iterable, Iterator
from inspect import isfunction
from typing import Any


def uses_object_mode(nodes: Iterable[Any]) -> bool:
    """Return whether any of the Apply `nodes`, or a node of an inner graph, calls Python."""
    from pytensor.link.numba.dispatch import numba_funcify

    # This builds each Op's Python implementation, and compiles nothing.
    implementations = (numba_funcify(node.op, node=node) for node in _iter_core_nodes(nodes))
    with warnings.catch_warnings(action="ignore"):  # PyTensor warns about some of these Ops.
        return any(map(_has_objmode_block, implementations))


def _iter_core_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yield one node for each Op and input types, with wrappers replaced by their contents."""
    from pytensor.compile.builders import OpFromGraph
    from pytensor.scalar import Composite, ScalarLoop, get_scalar_type
    from pytensor.scan.op import Scan
    from pytensor.tensor.blockwise import Blockwise
    from pytensor.tensor.elemwise import Elemwise

    stack, visited = list(nodes), set()
    while stack:
        node = stack.pop()
        op = node.op
        if (key := (op, *(variable.type for variable in node.inputs))) in visited:
            continue
        visited.add(key)
        if isinstance(op, Elemwise):
            scalars = (get_scalar_type(variable.dtype)() for variable in node.inputs)
            stack.append(op.scalar_op.make_node(*scalars))
        elif isinstance(op, Blockwise):
            stack.append(op._create_dummy_core_node(node.inputs))
        elif not isinstance(op, OpFromGraph | Scan | Composite | ScalarLoop):
            yield node
        if hasattr(op, "fgraph"):
            stack += op.fgraph.apply_nodes


def _has_objmode_block(implementation: Any) -> bool:
    """Return whether a function, or a jitted function that it calls, has a `numba.objmode`."""
    stack, visited = [implementation], set()
    while stack:
        function = stack.pop()
        function = getattr(function, "py_func", function)
        if not isfunction(function) or function in visited:
            continue
        visited.add(function)
        names = function.__code__.co_names
        # PyTensor looks up the address of a SciPy or LAPACK function in object mode, only once.
        if "objmode" in names and "ptr" not in function.__code__.co_varnames:
            return True
        references = [cell.cell_contents for cell in function.__closure__ or ()]
        references += [function.__globals__.get(name) for name in names]
        stack += [reference for reference in references if hasattr(reference, "py_func")]
    return False
