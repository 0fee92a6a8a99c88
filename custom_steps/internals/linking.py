"""Deferred code generation: emit machine code only for the functions that are called.

numba optimises and emits every function that it compiles, then links it into each caller and does
both again. That is half of its compile time, and machine code is never unloaded. This module
overrides private methods of numba, and is bypassed if any of them is missing.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen as numba_codegen
from numba.core import runtime
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

_ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"
_RETURN_ARGUMENT_COUNT = 2  # Every function first takes pointers to its result and its exception.
_CODEGEN_NAMES = "_library_class", "_data_layout", "_add_module"
_LIBRARY_NAMES = (
    *("_codegen", "_final_module", "_shared_module", "_finalized", "_ensure_finalized"),
    *("_optimize_functions", "_optimize_final_module", "_finalize_final_module", "_unserialize"),
    *("get_defined_functions", "get_pointer_to_function", "serialize_using_object_code"),
)
_StockLibrary: Any = getattr(numba_codegen, "JITCodeLibrary", object)
_loaded_libraries: dict[bytes, Any] = {}


@cache
def can_defer_emission() -> bool:
    """Return whether numba has every private name that `defer_emission` relies on."""
    codegen = cpu_target.target_context.codegen()
    if _StockLibrary is object or not hasattr(runtime, "rtsys"):
        return False
    if not all(hasattr(codegen, name) for name in _CODEGEN_NAMES):
        return False
    library = codegen.create_library("feature_test")
    return all(hasattr(library, name) for name in _LIBRARY_NAMES)


@contextmanager
def defer_emission() -> Iterator[None]:
    """Within this context, emit a compiled function only when it is called or cached."""
    codegen = cpu_target.target_context.codegen()
    with global_compiler_lock:
        if not can_defer_emission():
            yield
            return
        # numba's runtime cannot be deferred: it is requested while a recursion is being emitted.
        runtime.rtsys.initialize(cpu_target.target_context)
        previous_class = codegen._library_class
        codegen._library_class = _DeferredLibrary
        try:
            yield
        finally:
            codegen._library_class = previous_class


class _DeferredLibrary(_StockLibrary):
    _is_pending = False

    @classmethod
    def _unserialize(cls, codegen: Any, state: Any) -> Any:
        # PyTensor reloads each Op from the disk cache for every graph.
        if (key := _hash_state(state)) not in _loaded_libraries:
            _loaded_libraries[key] = super()._unserialize(codegen, state)
        return _loaded_libraries[key]

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            # LLVM does not inline a long function, and does not vectorise a loop with a call.
            no_inline = any(b"noinline" in attribute for attribute in function.attributes)
            if not (function.is_declaration or no_inline) and _has_scalar_arguments(function):
                function.add_function_attribute("alwaysinline")

    def _optimize_final_module(self) -> None:
        self._is_pending = True

    def _finalize_final_module(self) -> None:
        if not self._is_pending:
            super()._finalize_final_module()
            return
        self._finalized = True
        # numba writes to the environment variable immediately. Callers emitted later share it.
        environments = [
            str(variable)
            for variable in self._final_module.global_variables
            if variable.name.startswith(_ENVIRONMENT_PREFIX)
        ]
        self._codegen._add_module(llvm.parse_assembly("\n".join(environments)))

    def _emit_code(self) -> None:
        with global_compiler_lock:
            if self._is_pending:
                self._is_pending, self._shared_module = False, None
                super()._optimize_final_module()
                super()._finalize_final_module()

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        if self._is_pending and any(f.name == name for f in self.get_defined_functions()):
            self._emit_code()
        return super().get_pointer_to_function(name)

    @property
    def has_dynamic_globals(self) -> bool:
        self._emit_code()  # Optimisation removes the unused globals.
        return super().has_dynamic_globals

    def serialize_using_object_code(self) -> Any:
        self._emit_code()
        state = super().serialize_using_object_code()
        _loaded_libraries[_hash_state(state)] = self
        return state


def _hash_state(state: Any) -> bytes:
    _, _, (machine_code, _) = state
    return hashlib.sha256(machine_code).digest()


def _has_scalar_arguments(function: Any) -> bool:
    arguments = list(function.arguments)[_RETURN_ARGUMENT_COUNT:]
    return bool(arguments) and not any(argument.type.is_pointer for argument in arguments)
