"""Sync code on a device thread, cancellable at its next op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from aiograd._scheduler.driver import Phases
from aiograd._scheduler.loop_driver import LoopDriver
from aiograd._scheduler.work import Work
from aiograd._values.devices import Device, DeviceLike, as_device
from aiograd._values.memory import check_available
from aiograd._values.routines import Routine, UserCall, abandon, is_async

T = TypeVar("T")


async def run_awaited(op: str, device: Device, priority: float, routine: Routine[object], label: str = "") -> None:
    """Work that is just one routine."""

    def phases() -> Phases:
        yield routine

    check_available(device)
    work = Work(op, device, priority)
    work.label = label
    await LoopDriver(work).drive(phases())


async def offload(
    function: Callable[..., T], /, *args: Any, device: DeviceLike | None = None, priority: float = 0, **kwargs: Any
) -> T:
    """Call `function(*args, **kwargs)` on one of a device's threads, with this task's modes and context variables.

    A cancel raises `aiograd.Cancelled` in the function at its next op or `check_cancelled()`. The await raises only
    once the function has ended. If the call returns a coroutine, as that of a module with an `async def forward`
    does, the coroutine is awaited on this loop.
    """
    if not callable(function):
        abandon(function)
        raise TypeError(
            f"offload takes a function and its arguments, got a {type(function).__name__}; "
            "write offload(model, x), not offload(model(x)), and await an async def directly"
        )
    if is_async(function):
        raise TypeError(f"offload runs sync code, got {function!r}; pass a plain def, and await an async def directly")
    results: list[T] = []

    def calling() -> Routine[None]:
        # The result travels in a list, or the lane would await a future or task that is meant for the caller.
        yield UserCall(lambda: results.append(function(*args, **kwargs)))

    try:
        await run_awaited(
            "offload", as_device(device), priority, calling(), getattr(function, "__name__", type(function).__name__)
        )
    except BaseException:
        while results:
            abandon(results.pop())
        raise
    result = results.pop()
    return await result if inspect.iscoroutine(result) else result
