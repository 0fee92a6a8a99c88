"""Typed caches whose entries live as long as an owner, such as a target or its terms."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, cast

from custom_steps.target.graphs import compilation_lock


class OwnerCache[V]:
    """Values of one type, private to the module that defines the cache.

    The entries are stored on their owner. A weak dictionary would never release a value that
    refers to its owner, as most of them do.
    """

    def get_entries(self, owner: object) -> dict[Hashable, V]:
        """Return this cache's mutable entries for `owner`."""
        return vars(owner).setdefault("_owner_caches", {}).setdefault(self, {})

    def get_or_build(self, owner: object, key: Hashable, build: Callable[[], V]) -> V:
        """Return the value for `key`, calling `build` under `compilation_lock` if it is missing."""
        entries = self.get_entries(owner)
        if key not in entries:
            with compilation_lock():
                if key not in entries:
                    entries[key] = build()
        return entries[key]


def cache_on_owner[F: Callable[..., Any]](function: F) -> F:
    """Memoise ``function(owner, *arguments)`` in an `OwnerCache`. Arguments must be hashable."""
    cache = OwnerCache[Any]()

    @wraps(function)
    def get_result(owner: object, *arguments: Hashable) -> Any:
        return cache.get_or_build(owner, arguments, lambda: function(owner, *arguments))

    return cast(F, get_result)
