"""JIT compilation of the project's own functions, with a disk cache."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

from custom_steps.internals.calling import get_numba_type
from custom_steps.internals.linking import defer_emission


def jit_internal(borrows: bool = False, **options: Any) -> Any:
    """Return a decorator that jits a function which only compiled code calls, without wrappers.

    With `borrows`, reference counting is disabled, so the function compiles and runs faster. It
    then cannot allocate an array, or receive a new one from `call_address`.
    """
    return lambda function: _jit_cached(
        function, no_cpython_wrapper=True, _nrt=not borrows, **options
    )


def jit_entry_point(function: Any, borrows: bool = False, **options: Any) -> Any:
    """Jit a function that Python calls, and that releases the GIL.

    With `borrows` (see `jit_internal`), no view of an argument may outlive the call.
    """
    return _jit_cached(function, nogil=True, _nrt=not borrows, **options)


def _jit_cached(function: Any, **options: Any) -> Any:
    jitted = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    with suppress(RuntimeError):  # No directory is writable, so nothing is cached.
        jitted._cache = _DiskCache(function)
    compile_signature = jitted.compile

    def compile_outermost(signature: Any) -> Any:
        # A function that is compiled for a caller is cached as part of that caller.
        jitted._cache._enabled = not global_compiler_lock.is_locked()
        with defer_emission():
            return compile_signature(signature)

    jitted.compile = compile_outermost
    return jitted


def is_jitted(function: object) -> bool:
    """Return whether `function` is a numba dispatcher."""
    return numba.extending.is_jitted(function)


class _DiskCache(FunctionCache):
    """numba's disk cache, also invalidated by changes to dependencies in other files."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return *super()._index_key(sig, codegen), hash_sources(self._py_func)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except ImportError, AttributeError:  # The entry refers to a name that no longer exists.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # If the disk is full, the next run compiles again.
            super().save_overload(sig, data)


def hash_sources(function: Any, cache_key: object = None) -> str:
    """Return a hash of all source code on which the machine code of `function` depends."""
    internal_sources = [
        _read_source(str(path)) for path in sorted(Path(__file__).parent.glob("*.py"))
    ]
    sources = [*internal_sources, repr(cache_key), *_iter_sources(function, set())]
    return hashlib.sha256("".join(sources).encode()).hexdigest()


@cache
def _read_source(path: str) -> str:
    return Path(path).read_text("utf-8")


def _iter_sources(dependency: Any, visited: set[int]) -> Iterator[str]:
    """Yield the source of a function and of its callees, and the constants that they read."""
    dependency = getattr(dependency, "py_func", dependency)
    if id(dependency) in visited:
        return
    visited.add(id(dependency))
    if isinstance(dependency, FunctionType):
        yield _read_source(dependency.__code__.co_filename)
        for name in _iter_global_names(dependency.__code__):
            yield from _iter_sources(dependency.__globals__.get(name), visited)
    elif isinstance(dependency, type) and hasattr(dependency, "_fields"):
        yield repr(
            [
                (name, str(get_numba_type(annotation)))
                for name, annotation in dependency.__annotations__.items()
            ]
        )
        for annotation in dependency.__annotations__.values():
            yield from _iter_sources(annotation, visited)
    elif isinstance(dependency, int | float | tuple | np.ndarray):
        yield repr(dependency.tolist() if isinstance(dependency, np.ndarray) else dependency)


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)
