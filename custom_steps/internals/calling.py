"""Calling compiled functions by address, with records of arrays as their arguments.

A caller's machine code is therefore the same for every model, and is compiled only once.
"""

import ctypes
import inspect
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR = types.float64[::1]
_ROUTINE_ARGUMENTS = (VECTOR, VECTOR, types.int64[::1])
"""A routine's arguments: its input, then its constants as floats and as integers."""
GENERATOR = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
# Any vector of floats converts to this type, and PyTensor returns its outputs as a tuple.
_RESULT_TYPE = types.UniTuple(types.Array(types.float64, 1, "A", readonly=True), 1)


Vector = Annotated[np.ndarray, VECTOR]
Matrix = Annotated[np.ndarray, types.float64[:, ::1]]
Indices = Annotated[np.ndarray, types.int64[::1]]
UnsignedIndices = Annotated[np.ndarray, types.uint32[::1]]
"""Indices that numba need not check for negative values, in half the memory."""


@cache
def get_numba_type(annotation: Any) -> Any:
    """Return the numba type of `annotation`. Other Python objects are passed as integers."""
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    if hasattr(annotation, "_fields"):
        fields = [get_numba_type(field) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    return {float: types.float64, np.random.Generator: GENERATOR}.get(annotation, types.int64)


def pack_record(address: int, record: Any) -> np.ndarray:
    """Serialise `address` and `record` for `unpack_record`. The caller keeps `record` alive."""
    words = [address]
    _get_writer(get_numba_type(record.__class__))(record, words)
    return np.array(words, np.int64)


@cache
def _get_writer(get_numba_type: Any) -> Callable[[Any, list[int]], None]:
    """Return the function that appends a value of `get_numba_type` to a list of machine words."""
    if isinstance(get_numba_type, types.Array):
        return partial(_write_array, np.dtype(get_numba_type.dtype.name), get_numba_type.ndim)
    if isinstance(get_numba_type, types.BaseTuple):
        return partial(_write_tuple, [_get_writer(field_type) for field_type in get_numba_type])
    return {types.float64: _write_float, GENERATOR: _write_generator}.get(
        get_numba_type, _write_integer
    )


def _write_array(dtype: np.dtype, ndim: int, array: np.ndarray, words: list[int]) -> None:
    if array.dtype != dtype or array.ndim != ndim or not array.flags.c_contiguous:
        raise TypeError(f"Expected a contiguous {ndim}-d {dtype} array, got {numba.typeof(array)}")
    # A null meminfo pointer disables reference counting for the array.
    words += 0, 0, array.size, array.itemsize, array.ctypes.data, *array.shape, *array.strides


def _write_tuple(writers: list[Any], fields: Any, words: list[int]) -> None:
    for field, write in zip(fields, writers, strict=True):
        write(field, words)


def _write_float(value: float, words: list[int]) -> None:
    words += struct.unpack("q", struct.pack("d", value))


def _write_generator(rng: Any, words: list[int]) -> None:
    interface = rng.bit_generator.ctypes
    functions = interface.next_uint64, interface.next_uint32, interface.next_double
    pointers = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    words += id(rng.bit_generator), interface.state_address, interface.state.value, *pointers
    words += interface.bit_generator.value, 0, id(rng)


def _write_integer(value: Any, words: list[int]) -> None:
    words.append(value.__index__() if hasattr(value, "__index__") else 0)


@intrinsic
def unpack_record(typing_context: Any, record_class: Any, handle: Any) -> Any:
    """Return the `record_class` instance that `pack_record` serialised at `handle`."""
    record_type = get_numba_type(record_class.instance_class)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.add(values[1], values[1].type(8))
        return builder.load(
            builder.inttoptr(start, context.get_value_type(record_type).as_pointer())
        )

    return record_type(record_class, types.int64), generate_code


@cache
def get_method_address(function: Any) -> int:
    """Compile `function` for its annotated types, and return the address for `call_bound`."""
    if not function.overloads:
        *arguments, _ = map(get_numba_type, function.py_func.__annotations__.values())
        function.compile(types.float64(*arguments))
    return _get_compiled_address(next(iter(function.overloads.values())))


def _get_compiled_address(compiled: Any) -> int:
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def get_function_address(function: Any, arguments: tuple[Any, ...] = _ROUTINE_ARGUMENTS) -> int:
    """Compile `function`, which returns `(vector,)`, and return the address for `call_address`.

    The address is valid for the lifetime of `function`, in this process and in its forks.
    """
    if function.py_func.__code__.co_flags & inspect.CO_VARARGS:
        # PyTensor's functions take *args, which numba passes exactly as it does separate ones.
        arguments = (types.StarArgTuple(arguments),)
    if arguments not in function.overloads:
        function.compile(_RESULT_TYPE(*arguments))
    return _get_compiled_address(function.overloads[arguments])


@intrinsic
def call_address(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the function at `address` with the tuple `arguments`, and propagate its exceptions.

    Arrays are passed without their reference counts, for which threads would contend. A result
    that is a view of an argument therefore does not keep that argument alive.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        argument_values = cgutils.unpack_tuple(builder, values[1])
        for index, argument_type in enumerate(arguments):
            if isinstance(argument_type, types.Array):
                array = context.make_array(argument_type)(context, builder, argument_values[index])
                array.meminfo = array.meminfo.type(None)
                argument_values[index] = array._getvalue()
        result = _emit_call(
            context, builder, values[0], _RESULT_TYPE, tuple(arguments), argument_values
        )
        return builder.extract_value(result, 0)

    return _RESULT_TYPE[0](types.int64, arguments), generate_code


@intrinsic
def call_bound(typing_context: Any, handle: Any, arguments: Any) -> Any:
    """Call the function whose address is stored at `handle`, with `handle` and `arguments`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.load(builder.inttoptr(values[0], values[0].type.as_pointer()))
        argument_values = [values[0], *cgutils.unpack_tuple(builder, values[1])]
        return _emit_call(
            context, builder, address, types.float64, (types.int64, *arguments), argument_values
        )

    return types.float64(types.int64, arguments), generate_code


def _emit_call(
    context: Any,
    builder: Any,
    address: Any,
    return_type: Any,
    argument_types: Any,
    argument_values: Any,
) -> Any:
    pointer = ir.PointerType(context.call_conv.get_function_type(return_type, argument_types))
    function = builder.inttoptr(address, pointer)
    status, result = context.call_conv.call_function(
        builder, function, return_type, argument_types, argument_values
    )
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return result
