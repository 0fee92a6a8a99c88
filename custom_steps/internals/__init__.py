"""Calls by address, the disk cache, linking, and private names of PyMC, PyTensor and numba."""

from custom_steps.internals.backend import (
    get_stored_value,
    get_wrapped_function,
    jit_graph,
    make_array_reader,
    register_implementation,
)
from custom_steps.internals.calling import (
    GENERATOR,
    VECTOR,
    Indices,
    Matrix,
    UnsignedIndices,
    Vector,
    call_address,
    call_bound,
    get_function_address,
    get_method_address,
    pack_record,
    unpack_record,
)
from custom_steps.internals.jitting import is_jitted, jit_entry_point, jit_internal
from custom_steps.internals.models import (
    get_default_transform,
    get_private_distribution,
    share_coords,
)

__all__ = [
    "GENERATOR",
    "VECTOR",
    "Indices",
    "Matrix",
    "UnsignedIndices",
    "Vector",
    "call_address",
    "call_bound",
    "get_default_transform",
    "get_function_address",
    "get_method_address",
    "get_private_distribution",
    "get_stored_value",
    "get_wrapped_function",
    "is_jitted",
    "jit_entry_point",
    "jit_graph",
    "jit_internal",
    "make_array_reader",
    "pack_record",
    "register_implementation",
    "share_coords",
    "unpack_record",
]
