"""The hooks around an optimizer's step, whichever method makes it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar, cast

from aiograd._graph.hooks import Hooks
from aiograd._values.routines import abandon, is_async

F = TypeVar("F", bound=Callable[..., Any])
Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

# For each step that this task is inside, its hooks; emptied at its end, since tasks that it starts inherit the list.
_under_way: ContextVar[tuple[list[StepHooks], ...]] = ContextVar("aiograd.steps", default=())


class StepHooks:
    """Those of one optimizer."""

    def __init__(self) -> None:
        self.before, self.after = Hooks(), Hooks()

    def are_due(self) -> bool:
        """Not for a step that is part of another, as through `super().step()`."""
        return bool(self.before or self.after) and not any(self in each for each in _under_way.get())

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        outer, own = _under_way.get(), [self]
        _under_way.set((*outer, own))
        try:
            yield
        finally:
            own.clear()
            _under_way.set(outer)

    def around(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer = args[0]
        for hook in filter(is_async, (*self.before, *self.after)):
            raise _needs_awaiting(optimizer, hook)
        with self._stepping():
            for hook in self.before:
                args, kwargs = _chosen(hook, _call_here(hook, optimizer, args, kwargs), args, kwargs)
            result = step(*args, **kwargs)
            with _after_the_step():
                for hook in self.after:
                    _call_here(hook, optimizer, args, kwargs)
        return result

    async def around_async(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer = args[0]
        with self._stepping():
            for hook in self.before:
                args, kwargs = _chosen(hook, await _call(hook, optimizer, args, kwargs), args, kwargs)
            result = await step(*args, **kwargs)
            await self.call_after(optimizer, args, kwargs)
        return result

    async def call_before_transaction(self, optimizer: object) -> None:
        for hook in self.before:
            args, kwargs = _chosen(hook, await _call(hook, optimizer, (optimizer,), {}), (optimizer,), {})
            if len(args) > 1 or kwargs:
                raise RuntimeError(
                    f"transaction: the step pre-hook {hook!r} returned arguments, and this step takes none; "
                    "return None, and change each .grad instead"
                )

    async def call_after(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with _after_the_step():
            for hook in self.after:
                await _call(hook, optimizer, args, kwargs)


@contextmanager
def _after_the_step() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note("raised in a step post-hook, so the step has been applied")
        raise


def _needs_awaiting(optimizer: object, hook: object) -> TypeError:
    return TypeError(f"{type(optimizer).__name__}.step: the hook {hook!r} is async; use step_async, or a plain def")


def _call_here(hook: Callable[..., Any], optimizer: object, *arguments: object) -> Any:
    if inspect.iscoroutine(result := hook(optimizer, *arguments)):
        abandon(result)
        raise _needs_awaiting(optimizer, hook)
    return result


async def _call(hook: Callable[..., Any], *arguments: object) -> Any:
    result = hook(*arguments)
    return await result if inspect.isawaitable(result) else result


def _chosen(hook: object, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    match result:
        case None:
            return args, kwargs
        case (tuple() | list() as new_args, dict() as new_kwargs):
            return tuple(new_args), new_kwargs
    raise RuntimeError(f"step: the pre-hook {hook!r} returned a {type(result).__name__}; return None or (args, kwargs)")


def calling_hooks(method: F) -> F:
    """An optimizer's `step` or `step_async`, between its hooks."""
    if getattr(method, "_calls_hooks", None) is method:  # a user's decorator copies the attribute, so a flag won't do
        return method

    def step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (hooks := self._step_hooks) is None or not hooks.are_due():
            return method(self, *args, **kwargs)
        return hooks.around(method, (self, *args), kwargs)

    async def step_async(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (hooks := self._step_hooks) is None or not hooks.are_due():
            return await method(self, *args, **kwargs)
        return await hooks.around_async(method, (self, *args), kwargs)

    hooked = functools.wraps(method)(step_async if inspect.iscoroutinefunction(method) else step)
    vars(hooked)["_calls_hooks"] = hooked
    return cast(F, hooked)
