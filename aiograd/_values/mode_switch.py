"""The base of every public mode: a context manager that also decorates all four kinds of function."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast

from aiograd._values.mode import change_mode, changed_mode

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Kept per task and not on the switch, so that many tasks can share one `no_grad()` object.
_entered: ContextVar[tuple[tuple[ModeSwitch, dict[str, Any]], ...]] = ContextVar("aiograd.entered", default=())


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Restores by value, because `ContextVar.reset` raises when a generator is resumed in another context."""
    previous = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(previous)


class ModeSwitch:
    """It holds no state of a block, so that any number of tasks can share one."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def clone(self) -> Self:
        """Another switch to the same mode."""
        return copy.copy(self)

    def __enter__(self) -> None:
        _entered.set((*_entered.get(), (self, change_mode(**self._changes))))

    def __exit__(self, *exception: object) -> None:
        entered = _entered.get()
        for position in reversed(range(len(entered))):
            switch, undo = entered[position]
            if switch is self:
                _entered.set(entered[:position] + entered[position + 1 :])
                change_mode(**undo)
                return
        # A generator was finished in a context that never entered the block, so there is nothing to undo.

    def __call__(self, function: F) -> F:
        if inspect.isclass(function) or not callable(function):
            raise TypeError(f"{type(self).__name__} decorates functions, got {function!r}; decorate its methods")
        if inspect.isasyncgenfunction(function):
            wrap = _around_async_generator
        elif inspect.isgeneratorfunction(function):
            wrap = _around_generator
        elif inspect.iscoroutinefunction(function):
            wrap = _around_coroutine
        else:
            wrap = _around_function
        return cast(F, functools.wraps(function)(wrap(function, self._changes)))


class ImmediateSwitch(ModeSwitch):
    """A switch that takes effect when it is made. Using it for a block or a function takes that back first."""

    def __init__(self, **changes: Any) -> None:
        super().__init__(**changes)
        self._undo_of_call = change_mode(**changes)

    def _take_back_call(self) -> None:
        change_mode(**self._undo_of_call)
        self._undo_of_call.clear()

    def __enter__(self) -> None:
        self._take_back_call()
        super().__enter__()

    def __call__(self, function: F) -> F:
        self._take_back_call()
        return super().__call__(function)


def _around_function(function: Callable[..., Any], changes: dict[str, Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with changed_mode(**changes):
            return function(*args, **kwargs)

    return wrapper


def _around_coroutine(function: Callable[..., Any], changes: dict[str, Any]) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with changed_mode(**changes):
            return await function(*args, **kwargs)

    return wrapper


class _Resumptions:
    """Holds a mode only while a generator runs, and keeps what the generator itself set across its yields."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self._other_side = changes

    def __enter__(self) -> None:
        self._other_side = change_mode(**self._other_side)

    def __exit__(self, *exception: object) -> None:
        self.__enter__()


def _around_generator(function: Callable[..., Any], changes: dict[str, Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator, inside = function(*args, **kwargs), _Resumptions(changes)
        resume, value = generator.send, None
        while True:
            try:
                with inside:
                    item = resume(value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = generator.send, (yield item)
            except GeneratorExit:
                with inside:
                    generator.close()
                raise
            except BaseException as error:
                resume, value = generator.throw, error

    return wrapper


def _around_async_generator(function: Callable[..., Any], changes: dict[str, Any]) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, inside = function(*args, **kwargs), _Resumptions(changes)
        resume, value = generator.asend, None
        while True:
            try:
                with inside:
                    item = await resume(value)
            except StopAsyncIteration:
                return
            try:
                resume, value = generator.asend, (yield item)
            except GeneratorExit:
                with inside:
                    await generator.aclose()
                raise
            except BaseException as error:
                resume, value = generator.athrow, error

    return wrapper
