"""Tells the scheduler that actors are in use. By itself it counts only tasks, and closes after its `idle-timeout`."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from collections.abc import Awaitable, Callable
from typing import Any

from aiograd.distributed._background import Alarm, spawn

_REPORTS_PER_TIMEOUT = 4
_LONGEST_PAUSE_SECONDS = 60.0


class Activity:
    """Entered for each use. It reports the first at once, and then at intervals for as long as there are more."""

    def __init__(self, ask_scheduler: Callable[..., Awaitable[Any]]) -> None:
        self._ask_scheduler = ask_scheduler
        self._uses = 0  # going on now
        self._has_news = self._is_reporting = False
        self._pause = _LONGEST_PAUSE_SECONDS

    def __enter__(self) -> None:
        self._uses += 1
        if not self._is_reporting:
            self._go_on()

    def __exit__(self, *exception: object) -> None:
        self._uses -= 1
        self._has_news = True

    def _go_on(self) -> None:
        self._is_reporting, self._has_news = self._has_news or self._uses > 0, False
        if self._is_reporting:
            spawn(self._report())

    async def _report(self) -> None:
        # The scheduler may have gone, or be set to refuse functions. Neither is a reason to fail a call.
        with contextlib.suppress(Exception):
            answer = await self._ask_scheduler("run_function", function=pickle.dumps(_restart_idle_time))
            if timeout := answer["result"]:
                self._pause = min(timeout / _REPORTS_PER_TIMEOUT, _LONGEST_PAUSE_SECONDS)
        self._alarm = Alarm(self._go_on, self._pause)
        self._alarm.set(asyncio.get_running_loop())


def _restart_idle_time(dask_scheduler: Any) -> float | None:
    dask_scheduler.idle_since = None
    return dask_scheduler.idle_timeout  # type: ignore[no-any-return]
