"""Dealing with the loop: reaching it from any thread, and waiting that a cancel cannot cut short."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import importlib
import math
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn


def running_loop(op: str) -> asyncio.AbstractEventLoop:
    loop = asyncio._get_running_loop()
    if loop is None:
        found = "Trio is not supported" if "trio" in sys.modules else "none is running in this thread"
        raise RuntimeError(f"{op} needs a running asyncio event loop ({found}); use asyncio.run, or the blocking call")
    return loop


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> bool:
    """Schedule a callback from any thread, outside the caller's context. False if the loop has been closed."""
    schedule = loop.call_soon if asyncio._get_running_loop() is loop else loop.call_soon_threadsafe
    try:
        schedule(callback, *args, context=contextvars.Context())
    except RuntimeError:
        return False
    return True


def resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)


def is_own_cancel(error: BaseException) -> bool:
    """Whether this task has been cancelled, as opposed to something that it awaited."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


def _anyio() -> Any:
    """Needed only inside its scopes, so a program that does not use it need not load it."""
    return importlib.import_module("anyio")


def _is_in_cancelled_scope() -> bool:
    # There is no scope before anyio has loaded its backend, and asking would load it, which stalls the loop.
    return "anyio._backends._asyncio" in sys.modules and _anyio().current_effective_deadline() == -math.inf


async def outlast_cancels(
    is_over: Callable[[], bool], wait: Callable[[], Awaitable[object]], cancel: asyncio.CancelledError | None = None
) -> asyncio.CancelledError | None:
    """Await `wait()` until `is_over()`. Returns the cancel to raise: the first, which may be the one given.

    But a cancelled anyio scope swallows its own cancel, and repeats it on every turn. So in one the wait is shielded,
    and a cancel that gets through the shield, and therefore is somebody else's, takes the first one's place.
    """
    is_final = False
    while not is_over():
        shielded = cancel is not None and _is_in_cancelled_scope()
        is_final |= cancel is not None and not shielded
        with _anyio().CancelScope(shield=True) if shielded else contextlib.nullcontext():
            try:
                await wait()
            except asyncio.CancelledError as arrived:
                if not is_final:
                    cancel, is_final = arrived, shielded
    return cancel


def raise_as_it_is(error: BaseException) -> NoReturn:
    """Keep its `__context__`, even inside a caller's `except`: anyio swallows a cancel whose context is its own."""
    context = error.__context__
    try:
        raise error
    finally:
        BaseException.__setattr__(error, "__context__", context)  # also on a frozen one
        del error, context  # or the traceback would hold a cycle, and with it the caller's tensors
