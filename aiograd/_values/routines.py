"""How work says where it must run, without knowing who schedules it.

Whatever is more than one cheap call is a routine: a generator that yields a `Place` to be moved there (or just to
offer a break), or a `UserCall` to have the user's code run where its kind belongs and get the result back.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections import deque
from collections.abc import Callable, Generator
from enum import IntEnum
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

# Costs are in elements touched, about a nanosecond each. Above this, work leaves the loop.
HEAVY = 150_000


class Place(IntEnum):
    """Each place may also run what the ones before it may."""

    LOOP = 0
    KERNEL_THREAD = 1
    USER_THREAD = 2


class UserCall:
    """A call of user code: a `def` belongs on a thread for user code, an `async def` on the loop."""

    __slots__ = ("args", "function", "is_async", "prepare")

    def __init__(self, function: Callable[..., Any], *args: Any, prepare: Callable[[], object] | None = None) -> None:
        self.function = function
        self.args = args
        self.prepare = prepare  # runs first in the call's own context, to set context variables
        self.is_async = is_async(function)


Routine: TypeAlias = Generator[Place | UserCall, Any, T]


class Strand:
    """A routine that has been started. It is either a lane's current one, or away in async user code."""

    __slots__ = ("result", "resume_in", "routine", "subject", "wish")

    def __init__(self, routine: Routine[object], subject: Any, resume_in: deque[Strand]) -> None:
        self.routine = routine
        self.subject = subject
        self.resume_in = resume_in
        self.wish: Place | UserCall = Place.LOOP  # what the routine yielded last
        self.result: Any = None


def place_for(cost: float) -> Place:
    return Place.KERNEL_THREAD if cost > HEAVY else Place.LOOP


def is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isroutine(function):
        return inspect.iscoroutinefunction(function)
    return callable(function) and inspect.iscoroutinefunction(type(function).__call__)


def run_here(routine: Routine[T], what: str) -> T:
    """Run a routine to its end on this thread, outside any pass."""
    result = None
    while True:
        try:
            wish = routine.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        result = _call_here(wish, what) if isinstance(wish, UserCall) else None


def _call_here(call: UserCall, what: str) -> Any:
    def run() -> Any:
        if call.prepare is not None:
            call.prepare()
        return call.function(*call.args)

    result = contextvars.copy_context().run(run)
    if inspect.isawaitable(result):
        abandon(result)
        raise RuntimeError(f"{what} needs async code ({call.function!r}), which only a backward pass can await")
    return result


def abandon(awaitable: object) -> None:
    """Dispose of an awaitable that will never be awaited, without Python's warning about it."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()
