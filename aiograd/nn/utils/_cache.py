"""Keeping the values of parametrized tensors for the length of a block."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from aiograd._tensor import Tensor
from aiograd._values.mode import Mode, change_mode, current_mode
from aiograd.nn._module import Module

F = TypeVar("F", bound=Callable[..., Any])


class _Entry(NamedTuple):
    """A value, and the mode in which it was computed."""

    value: Tensor
    mode: Mode

    def serves(self, mode: Mode) -> bool:
        """Not if it lacks a graph that is wanted, nor if the originals stand for other tensors now."""
        then = self.mode
        return (
            (then.records or not mode.records)
            and then.evaluating == mode.evaluating
            and then.module_tables is mode.module_tables
            and then.interpreters == mode.interpreters
        )


class _Cache(dict[Module, list[_Entry]]):
    """That of one block. A task that was started in the block may outlive it, and then finds it closed."""

    is_open = True


class cached:
    """Inside, this task computes each parametrized tensor once. Other tasks go on computing theirs.

    Tasks and offloaded calls that start inside share the values until the block ends. A checkpoint that starts inside
    does not. It also decorates functions.
    """

    def __enter__(self) -> None:
        change_mode(caches=(*current_mode().caches, _Cache()))

    def __exit__(self, *exception: object) -> None:
        if caches := current_mode().caches:  # else a generator is being finished in a context that never entered
            caches[-1].is_open = False
            caches[-1].clear()
            change_mode(caches=caches[:-1])

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"cached cannot decorate the generator {function!r}; use a with block between its yields")

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        return cast(F, functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call))


def value_of(chain: Module) -> Tensor:
    """The result of a `ParametrizationList`."""
    mode = current_mode()
    if not mode.caches:
        return chain()  # type: ignore[no-any-return]
    kept = (entry for cache in mode.caches for entry in cache.get(chain, ()) if entry.serves(mode))
    entry = next(kept, None) or _Entry(chain(), mode)
    for cache in mode.caches:
        if cache.is_open and not any(each is entry for each in cache.get(chain, ())):
            cache.setdefault(chain, []).insert(0, entry)
    return entry.value


def forget(chain: Module) -> None:
    for cache in current_mode().caches:
        cache.pop(chain, None)
