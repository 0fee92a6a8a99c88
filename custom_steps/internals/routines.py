"""Callables for compiled code: routines, which map a vector to a vector, and bound functions."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from custom_steps.internals.calling import (
    Indices,
    Vector,
    call_address,
    get_function_address,
    get_method_address,
    pack_record,
)
from custom_steps.internals.jitting import jit_entry_point, jit_internal

_python_functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count()


class Routine(NamedTuple):
    """A compiled `function(vector, floats, ints)`, with its constant arguments."""

    address: int
    floats: Vector = np.empty(0)
    ints: Indices = np.empty(0, np.int64)
    owner: object = None
    """The object whose lifetime keeps `address` valid."""

    @classmethod
    def from_python(cls, function: Callable[[np.ndarray], np.ndarray]) -> Routine:
        """Wrap a plain Python function of a vector."""
        handle = next(_handles)
        _python_functions[handle] = function
        return cls(get_function_address(_call_python), ints=np.array([handle]), owner=function)

    def map(self, points: np.ndarray, width: int) -> np.ndarray:
        """Apply the routine, whose result has `width` elements, to each row of `points`."""
        results = np.empty((len(points), width))
        _map_rows(self.address, self.floats, self.ints, np.array(points, float, order="C"), results)
        return results


class BoundFunction:
    """A jitted `function(handle, ...) -> float`, bound to the NamedTuple that it unpacks.

    Compiled code receives the handle, and calls it with `call_bound`. Functions with the same
    remaining arguments are interchangeable, whatever their records.
    """

    def __init__(self, function: Any, record: tuple[Any, ...]) -> None:
        self.record: Any = record
        self._words = pack_record(get_method_address(function), record)
        self.handle: int = self._words.ctypes.data

    def __index__(self) -> int:
        return self.handle

    def __reduce__(self) -> Any:
        raise TypeError("A BoundFunction holds memory addresses and cannot be copied or pickled")


@jit_internal(borrows=True)
def no_op(handle: int, random_inputs: Vector, info: Vector) -> float:
    """Do nothing: the identity transition, or a placeholder for a record that is only read."""
    return 0.0


@jit_internal()
def call_routine_into(routine: Routine, vector: Vector, out: Vector) -> float:
    """Copy the leading elements of the result into `out`, and return the first element."""
    values = call_address(routine.address, (vector, routine.floats, routine.ints))
    for index in range(min(len(values), len(out))):
        out[index] = values[index]
    return values[0]


@jit_entry_point
def _map_rows(
    address: int, floats: np.ndarray, ints: np.ndarray, points: np.ndarray, results: np.ndarray
) -> None:
    for row in range(len(points)):
        values = call_address(address, (points[row], floats, ints))
        if len(values) != results.shape[1]:
            raise ValueError("An expression's shape differs between draws")
        for column in range(len(values)):
            results[row, column] = values[column]


def _run_python(handle: int, vector: np.ndarray) -> np.ndarray:
    return np.array(_python_functions[handle](vector), float, ndmin=1)


@jit_internal()
def _call_python(vector: np.ndarray, floats: np.ndarray, ints: np.ndarray) -> tuple[np.ndarray]:
    handle, copy = ints[0], vector.copy()
    with numba.objmode(result="float64[::1]"):
        result = _run_python(handle, copy)
    return (result,)
