"""PyTensor's numba backend: compiling a graph, and registering implementations of Ops."""

import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from custom_steps.internals.calling import get_function_address
from custom_steps.internals.jitting import hash_sources
from custom_steps.internals.linking import defer_emission
from custom_steps.internals.object_mode import uses_object_mode


def jit_graph(inputs: list[Any], output: Any, *rewrites: Any) -> tuple[Any, bool]:
    """Compile a graph. Return its numba function, and whether that calls into Python."""
    import pytensor

    # Invalid parameters give a log density of -inf, whatever the model's `check_bounds`.
    mode = pytensor.compile.get_mode("NUMBA").including("local_check_parameter_to_ninf_switch")
    with warnings.catch_warnings(action="ignore"):  # PyTensor warns about object mode.
        function = pytensor.function(
            inputs, [output], mode=mode.register(*rewrites), on_unused_input="ignore"
        )
        calls_python = uses_object_mode(function.maker.fgraph.apply_nodes)
        with defer_emission():
            get_function_address(function.vm.jit_fn)
    return function.vm.jit_fn, calls_python


def register_implementation(op_class: type) -> Callable[[Callable[[Any], tuple[Any, object]]], Any]:
    """Return a decorator that registers the numba implementation of `op_class`.

    The decorated function takes an Op. It returns a Python function to jit, and a cache key that
    distinguishes it from other functions with the same source.
    """
    from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

    def register(get_implementation: Callable[[Any], tuple[Any, object]]) -> Any:
        @register_funcify_and_cache_key(op_class)
        def funcify_op(op: Any, **_: Any) -> tuple[Any, str]:
            function, cache_key = get_implementation(op)
            jitted = numba_njit(
                function, fastmath={"contract"}, error_model="numpy", forceinline=True
            )
            return jitted, hash_sources(function, (function.__name__, cache_key))

        return get_implementation

    return register


def make_array_reader(dtype: str, ndim: int | None, order: str) -> Callable[..., Any]:
    """Return a function that views the array whose start and shape are in `ints[offset:]`.

    If `ndim` is None, it returns the first element as a scalar.
    """
    element_type, axis_count = numba.from_dtype(np.dtype(dtype)), ndim or 0
    array_type = types.Array(element_type, axis_count, order)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats, ints, offset = (
            context.make_array(argument_type)(context, builder, value).data
            for argument_type, value in zip(signature.args, values, strict=True)
        )
        first = builder.gep(ints, [builder.load(offset)])
        start, *shape = (
            builder.load(cgutils.gep(builder, first, k)) for k in range(1 + axis_count)
        )
        strides = [start.type(np.dtype(dtype).itemsize)]
        for length in shape[:0:-1] if order == "C" else shape[:-1]:
            strides.append(builder.mul(strides[-1], length))
        array = context.make_array(array_type)(context, builder)
        data = builder.bitcast(builder.gep(floats, [start]), array.data.type)
        if ndim is None:
            return context.unpack_value(builder, element_type, data)
        populate_array(
            array, data, shape, strides[:axis_count][:: -1 if order == "C" else 1], strides[0], None
        )
        return array._getvalue()

    result = element_type if ndim is None else array_type
    view = intrinsic(lambda _, floats, ints, offset: (result(floats, ints, offset), generate_code))

    def read_array(floats: np.ndarray, ints: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return view(floats, ints, offset)

    return read_array


def get_wrapped_function(op: Any) -> Callable[..., Any]:
    """Return the function from which `pytensor.wrap_py` created `op`."""
    return op._FromFunctionOp__fn


def get_stored_value(shared: Any) -> Any:
    """Return the object in a shared variable's storage, which `set_value` replaces."""
    return shared.container.storage[0]
