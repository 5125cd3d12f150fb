"""Drives work on the thread that called it. A loop is involved only if there is async user code."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import math
import queue
import threading
from collections.abc import Awaitable, Coroutine
from time import perf_counter
from typing import Any

from aiograd._scheduler.async_calls import AsyncCalls, call_on
from aiograd._scheduler.cancels import resolve
from aiograd._scheduler.lane import Strand
from aiograd._scheduler.work import Work
from aiograd._values.errors import Cancelled
from aiograd._values.interrupt import BREATH_SECONDS, this_thread
from aiograd._values.steps import Place, Steps, UserCall, abandon

_CLOSED_LOOP_CHECK_SECONDS = 0.1


class _PrivateLoop:
    """A loop on a thread of its own, for a blocking pass that has async nodes and no loop to borrow."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._closing: asyncio.Future[None] = self.loop.create_future()
        self._thread = threading.Thread(target=self._serve, name="aiograd private loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(asyncio.wait([self._closing]))

    def close(self, wait: bool) -> None:
        call_on(self.loop, resolve, self._closing)
        if wait:
            self._thread.join()


class BlockingDriver:
    def __init__(self, work: Work) -> None:
        self.work = work
        outer = None if work.parent is None else work.parent.driver
        self.loop = outer.loop if outer is not None else None
        self.blocks_a_loop = asyncio._get_running_loop() is not None
        self._private: _PrivateLoop | None = None
        self._calls: AsyncCalls | None = None
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        work.driver = self

    def run(self, steps: Steps[object]) -> None:
        """Run steps, and all that they set going, until nothing is left. Raises if the work has stopped."""
        work, watch = self.work, this_thread.watch
        work.lanes[0].begin(steps)
        while not work.stopped:
            awaiting = self._is_awaiting()
            for lane in work.lanes:
                if lane.has_work():
                    lane.run(Place.USER_THREAD, math.inf if watch is None else perf_counter() + BREATH_SECONDS)
                    if watch is not None:
                        watch.breathe()
                    break
            else:
                if not awaiting:
                    return
                self._sleep()
        self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self.work.stopped and self.work.error is None and this_thread.watch is not None:
            this_thread.watch.raised = True
        self.work.raise_if_stopped(Cancelled)

    def unwind(self) -> None:
        """Stop the work and wait until none of it runs. A second Ctrl-C cuts the wait short."""
        self.work.stop()
        while self._is_awaiting():
            self._sleep()
        for _ in self.work.discard():
            pass

    def _is_awaiting(self) -> bool:
        if self._calls is None or not self._calls.unfinished:
            return False
        if self.loop is not None and self.loop.is_closed():
            self.work.stop()
            return False
        return True

    def _sleep(self) -> None:
        try:
            self._wakeups.get(timeout=_CLOSED_LOOP_CHECK_SECONDS)
        except queue.Empty:
            pass

    def wake(self) -> None:
        calls = self._calls
        if calls is not None:
            calls.update_soon()
        self._wakeups.put(None)

    def start_async(self, strand: Strand, call: UserCall | Awaitable[Any], context: contextvars.Context) -> None:
        if self.blocks_a_loop:
            abandon(call)
            raise async_code_error(call.function if isinstance(call, UserCall) else call)
        if self._calls is None:
            wakeups = self._wakeups
            self._calls = AsyncCalls(self.work, self._some_loop(), lambda: wakeups.put(None))
        self._calls.submit(strand, call, context)

    def _some_loop(self) -> asyncio.AbstractEventLoop:
        if self.loop is None:
            self._private = _PrivateLoop()
            self.loop = self._private.loop
        return self.loop

    def wait_for(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine on the loop to its end, even if the work has stopped."""
        loop = self._some_loop()
        if self.blocks_a_loop or loop.is_closed():
            coroutine.close()
            raise async_code_error(coroutine)
        future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        while not concurrent.futures.wait([future], _CLOSED_LOOP_CHECK_SECONDS).done:
            if loop.is_closed():
                raise RuntimeError("the event loop was closed before the pass's participants had answered")
        future.result()

    def close(self) -> None:
        try:
            if self._private is not None:
                self._private.close(wait=not self._is_awaiting())
        finally:
            self._calls = None
            self.work.finish()


def async_code_error(code: object) -> RuntimeError:
    return RuntimeError(
        f"this pass has async code ({getattr(code, '__qualname__', code)}), and a blocking call would stop the "
        "running event loop that it needs; use `await loss.backward_async()` or `await grad_async(...)`"
    )
