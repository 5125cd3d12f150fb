"""Ordered, removable lists of hooks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

_keys = itertools.count()


class RemovableHandle:
    """What registering a hook returns. Call `remove()`, or use it in a `with` block."""

    def __init__(self, *entries: tuple[Hooks, int]) -> None:
        # Weak, so that a handle keeps neither the hook nor what the hook refers to alive.
        self._entries = [(weakref.ref(hooks), key) for hooks, key in entries]
        self.id = entries[0][1] if entries else next(_keys)

    def remove(self) -> None:
        """Stop calling the hook. Removing twice is harmless."""
        for reference, key in self._entries:
            hooks = reference()
            if hooks is not None:
                hooks.by_key.pop(key, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @classmethod
    def _joining(cls, handles: list[RemovableHandle]) -> RemovableHandle:
        joined = cls()
        joined._entries = [entry for handle in handles for entry in handle._entries]
        return joined


class Hooks:
    """In the order of registering. Pickles of modules name this class."""

    __slots__ = ("__weakref__", "by_key")

    def __init__(self) -> None:
        self.by_key: dict[int, Callable[..., Any]] = {}

    def add(self, hook: Callable[..., Any], op: str) -> RemovableHandle:
        if not callable(hook):
            raise TypeError(f"{op}: the hook must be a function (def or async def), got {hook!r}")
        key = next(_keys)
        self.by_key[key] = hook
        return RemovableHandle((self, key))

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        """Over a snapshot, since a hook may add or remove hooks."""
        return iter(self.by_key.copy().values())

    def __len__(self) -> int:
        return len(self.by_key)

    # Code written for PyTorch treats a module's hooks as a dict.

    def __getattr__(self, name: str) -> Any:
        if name not in ("clear", "items", "keys", "pop", "values"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.by_key, name)

    def __delitem__(self, key: int) -> None:
        del self.by_key[key]
