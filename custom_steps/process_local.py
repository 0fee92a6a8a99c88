"""A process-local cache of objects that are expensive to build, such as compiled models."""

import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any

import cloudpickle

_MAX_CACHED = 4
"""A worker that serves several calls caches the values of this many."""
_registry: dict[str, ProcessLocal[Any]] = {}


class ProcessLocal[T]:
    """The result of `build()`. Only `build` is pickled, and each process calls it once."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build: Callable[[], T] | None = build
        # The token keeps a worker from reusing what it built for an earlier call.
        self._token, self._pickled = uuid.uuid4().hex, b""

    @cached_property
    def value(self) -> T:
        """The result of `build()`, computed on first use so that a task reports any failure."""
        return (self._build or cloudpickle.loads(self._pickled))()

    def register(self) -> None:
        """Let processes that are forked later reuse `value`, including its compiled code."""
        _registry[self._token] = self
        for token in list(_registry)[:-_MAX_CACHED]:
            _registry.pop(token, None)

    def unregister(self) -> None:
        """Undo `register`."""
        _registry.pop(self._token, None)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._token not in _registry:
            self._pickled = self._pickled or cloudpickle.dumps(self._build)
        return _deserialize, (type(self), self._token, self._pickled)


def _deserialize(cls: type[ProcessLocal[Any]], token: str, pickled: bytes) -> ProcessLocal[Any]:
    if (instance := _registry.get(token)) is None:
        instance = cls.__new__(cls)
        instance._build, instance._token, instance._pickled = None, token, pickled
        instance.register()
    return instance
