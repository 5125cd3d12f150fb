"""Sync code on a device thread, cancellable at its next op."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from aiograd._scheduler.cancels import running_loop
from aiograd._scheduler.engine import current_engine
from aiograd._scheduler.loop_driver import LoopDriver
from aiograd._scheduler.work import Work
from aiograd._values.devices import Device, DeviceLike, as_device
from aiograd._values.memory import check_available
from aiograd._values.steps import Steps, UserCall, abandon, is_async

T = TypeVar("T")


@asynccontextmanager
async def open_work(op: str, device: Device, priority: float) -> AsyncIterator[LoopDriver]:
    """Work that is not a pass. However the block ends, none of the work is running by then."""
    loop = running_loop(op)
    check_available(device)
    work = Work(current_engine(), device, priority)
    driver = LoopDriver(work, loop)
    try:
        work.engine._enter(work, loop, op)
        work.join_parent()
        yield driver
    except GeneratorExit:
        work.stop()
        raise
    except BaseException as reason:
        outcome = await driver.unwind(reason)
        try:
            if outcome is reason:
                raise
            raise outcome
        finally:
            del outcome
    finally:
        work.engine._leave(work, "finished")
        driver.close()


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

    def steps() -> Steps[None]:
        # The result travels in a list, or the lane would await a future or task that is meant for the caller.
        yield UserCall(partial(_call_into, results, function, args, kwargs))

    try:
        async with open_work("offload", as_device(device), priority) as driver:
            await driver.run(steps())
    except BaseException:
        while results:
            abandon(results.pop())
        raise
    result = results.pop()
    return await result if inspect.iscoroutine(result) else result


def _call_into(results: list[T], function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    results.append(function(*args, **kwargs))
