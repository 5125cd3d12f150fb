"""Waiting that a cancel cannot cut short, for the time in which cancelled work unwinds."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import anyio

E = TypeVar("E", bound=BaseException)


class Waiter(NamedTuple):
    """A place in a line."""

    priority: float
    granted: asyncio.Future[None]


def running_loop(op: str) -> asyncio.AbstractEventLoop:
    loop = asyncio._get_running_loop()
    if loop is None:
        found = "Trio is not supported" if "trio" in sys.modules else "none is running in this thread"
        raise RuntimeError(f"{op} needs a running asyncio event loop ({found}); use asyncio.run, or the blocking call")
    return loop


def resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)


def prevailing(earlier: E, cancel: asyncio.CancelledError | None) -> E | asyncio.CancelledError:
    """Which to raise. A cancel beats an error, and any other cancel beats anyio's, which its scope would swallow."""
    if cancel is None:
        return earlier
    if not isinstance(earlier, asyncio.CancelledError) or (_is_from_anyio(earlier) and not _is_from_anyio(cancel)):
        return cancel
    return earlier


def _is_from_anyio(cancel: asyncio.CancelledError) -> bool:
    return str(cancel).startswith(("Cancelled via cancel scope", "Cancelled by cancel scope"))


async def outlast_cancels(
    is_over: Callable[[], bool], wait: Callable[[], Awaitable[object]]
) -> asyncio.CancelledError | None:
    """Await `wait()` until `is_over()`. Returns the cancel that arrived, if any, which the caller must raise."""
    cancel: asyncio.CancelledError | None = None
    shielded = False
    while not is_over():
        # A cancelled anyio scope cancels again on every turn, which would spin a core. The shield is put up only
        # against such a cancel, because anyio's first use imports its backend and stalls the loop.
        with anyio.CancelScope(shield=True) if shielded else contextlib.nullcontext():
            try:
                await wait()
            except asyncio.CancelledError as arrived:
                shielded |= _is_from_anyio(arrived)
                cancel = arrived if cancel is None else prevailing(cancel, arrived)
    return cancel
