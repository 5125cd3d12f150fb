"""The async user code of one piece of work, each call a task on the loop."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from aiograd._scheduler.cancels import call_on
from aiograd._scheduler.work import Work
from aiograd._values.routines import Strand, UserCall, abandon

_CALLS_PER_TURN = 32


class AsyncCalls:
    """A strand is `unfinished` from `submit`, on any thread, until its call has ended or is known never to start.

    All else happens on the loop, a few calls in each turn.
    """

    def __init__(self, work: Work, loop: asyncio.AbstractEventLoop, on_progress: Callable[[], None]) -> None:
        self.unfinished: set[Strand] = set()
        self._work = work
        self._loop = loop
        self._on_progress = on_progress
        self._queued: deque[tuple[Strand, UserCall | Awaitable[Any], contextvars.Context]] = deque()
        self._running: dict[asyncio.Task[None], tuple[Strand, object]] = {}
        self._to_cancel: list[asyncio.Task[None]] | None = None
        self._update_is_due = False

    def submit(self, strand: Strand, call: UserCall | Awaitable[Any], context: contextvars.Context) -> None:
        self.unfinished.add(strand)
        self._queued.append((strand, call, context))
        self.update_soon()

    def update_soon(self) -> None:
        if not self._update_is_due:
            self._update_is_due = True
            if not call_on(self._loop, self._update):
                self._work.stop()

    def _update(self) -> None:
        """On the loop: start what may start or, once the work has stopped, cancel what has."""
        self._update_is_due = False
        if self._work.stopped:
            self._cancel()
            return
        limit = self._work.engine.max_async_nodes
        for _ in range(_CALLS_PER_TURN):
            if not self._queued or self._work.halted or (limit is not None and len(self._running) >= limit):
                return
            strand, call, context = self._queued.popleft()
            # Not `create_task`: an eager task factory would run user code in the middle of this bookkeeping.
            task = asyncio.Task(self._await(strand, call), loop=self._loop, context=context)
            self._running[task] = strand, call
            task.add_done_callback(self._finished, context=contextvars.Context())
        self.update_soon()

    def _cancel(self) -> None:
        if self._to_cancel is None:  # once each, so that a node's own clean-up can await
            self._to_cancel = list(self._running)
        for _ in range(min(_CALLS_PER_TURN, len(self._to_cancel))):
            self._to_cancel.pop().cancel()
        if self._queued:
            for _ in range(min(_CALLS_PER_TURN * 32, len(self._queued))):
                strand, call, _context = self._queued.popleft()
                _drop(call)
                self.unfinished.discard(strand)
            self._on_progress()
        if self._to_cancel or self._queued:
            self.update_soon()

    async def _await(self, strand: Strand, call: UserCall | Awaitable[Any]) -> None:
        if self._work.stopped:
            _drop(call)
            return
        try:
            strand.result = await (call.function(*call.args) if isinstance(call, UserCall) else call)
        except BaseException as error:
            if isinstance(error, GeneratorExit) and not self._loop.is_running():
                raise  # the loop is gone and the collector is closing this coroutine
            self._work.fail(error, strand.subject)

    def _finished(self, task: asyncio.Task[None]) -> None:
        strand, call = self._running.pop(task)
        if task.cancelled():  # before its first step
            _drop(call)
            self._work.fail(asyncio.CancelledError(), strand.subject)
        # In this order, so that another thread never sees the strand in neither place.
        strand.resume_in.append(strand)
        self.unfinished.discard(strand)
        if self._queued:
            self.update_soon()
        self._on_progress()


def _drop(call: object) -> None:
    if asyncio.isfuture(call):
        call.cancel()
    abandon(call)
