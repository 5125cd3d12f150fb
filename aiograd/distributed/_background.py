"""Upkeep that nobody awaits. It runs in an empty context, so that it keeps no caller's modes or pass alive."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

# A lease is renewed, and its age is counted, this often in each expiry time.
TICKS_PER_EXPIRY = 4

_tasks: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly


def spawn(coroutine: Coroutine[Any, Any, None]) -> None:
    task = asyncio.get_running_loop().create_task(coroutine, context=Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard, context=Context())


class Alarm:
    """Calls a method a fixed time after `set`. Only with `keeps_alive` does it hold the method's object meanwhile."""

    def __init__(self, method: Callable[[], None], seconds: float, keeps_alive: bool = False) -> None:
        self._keeps_alive = keeps_alive
        self._method = weakref.WeakMethod(method)
        self._seconds = seconds
        self._is_set = False

    def set(self, loop: asyncio.AbstractEventLoop) -> None:
        """From any thread, and from finalizers. Setting it again before it has rung changes nothing."""
        if not self._is_set:
            self._is_set = True
            kept = self._method() if self._keeps_alive else None
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(loop.call_later, self._seconds, self._ring, kept, context=Context())

    def _ring(self, _kept: object) -> None:
        self._is_set = False
        method = self._method()
        if method is not None:
            method()
