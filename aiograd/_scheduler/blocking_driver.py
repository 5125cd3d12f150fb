"""Drives work on the thread that called it. A loop is involved only if there is async user code."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import math
import queue
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from time import perf_counter
from types import CoroutineType
from typing import Any, TypeVar

from aiograd._scheduler.async_calls import AsyncCalls
from aiograd._scheduler.cancels import call_on, resolve
from aiograd._scheduler.driver import Driver, Phases
from aiograd._scheduler.work import Work, current_work
from aiograd._values.errors import Cancelled
from aiograd._values.interrupt import BREATH_SECONDS, Watch, this_thread, watching
from aiograd._values.routines import Place, Routine, Strand, UserCall, abandon

T = TypeVar("T")

# Nested work moves to a fresh thread when fewer frames than this are left for it and its user code.
_SPARE_FRAMES = 250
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


class BlockingDriver(Driver):
    """Runs every lane itself, one at a time. Async code goes to the loop of the enclosing work, or to a private one."""

    _private: _PrivateLoop | None = None

    def __init__(self, work: Work) -> None:
        outer = None if work.parent is None else work.parent.driver
        self.loop = outer.loop if outer is not None else None
        self.blocks_a_loop = asyncio._get_running_loop() is not None
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        super().__init__(work)

    def drive(self, phases: Phases) -> Any:
        """The work's result. However this ends, none of the work is running by then."""
        work, outer = self.work, this_thread.watch
        try:
            # Always under a watch, so that large kernels are cut, and therefore rounded, as on a device's thread.
            watch = this_thread.watch = outer or Watch(work, None)
            work.enter()
            for phase in phases:
                if type(phase) is CoroutineType:
                    self._wait_for(phase)
                else:
                    self._run(phase, watch)  # type: ignore[arg-type]
            result = work.result
            self._close(None)
        except BaseException as error:
            try:
                self._unwind(phases, error)
            finally:
                self._close(error)
                work.engine._leave(work, "cancelled")  # in case Ctrl-C has cut the first closing short
            raise
        finally:
            this_thread.watch = outer
        return result

    def _run(self, routine: Routine[object], watch: Watch) -> None:
        work = self.work
        self._begin(routine)
        while not work.stopped:
            awaiting = self._is_awaiting()
            for lane in self.lanes:
                if lane.has_work():
                    lane.run(Place.USER_THREAD, perf_counter() + BREATH_SECONDS if watch.between_breaths else math.inf)
                    watch.breathe()
                    break
            else:
                if not awaiting:
                    return
                self._sleep()
        watch.raised |= work.error is None  # the code that made this call is not to get it a second time
        work.raise_if_stopped(Cancelled)

    def _unwind(self, phases: Phases, reason: BaseException) -> None:
        """Stop the work and wait until none of it runs. A second Ctrl-C cuts the wait short."""
        self.work.stop()
        phases.close()
        while self._is_awaiting():
            self._sleep()
        for _ in self._discard():
            pass
        try:
            if (cleaning := self.work.clean_up()) is not None:
                self._wait_for(cleaning)
        except Exception as error:
            self._note_failed_clean_up(reason, error)

    def _is_awaiting(self) -> bool:
        if self.calls is None or not self.calls.unfinished:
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
        calls = self.calls
        if calls is not None:
            calls.update_soon()
        self._wakeups.put(None)

    def start_async(self, strand: Strand, call: UserCall | Awaitable[Any], context: contextvars.Context) -> None:
        if self.blocks_a_loop:
            abandon(call)
            raise async_code_error(call.function if isinstance(call, UserCall) else call)
        if self.calls is None:
            wakeups = self._wakeups
            self.calls = AsyncCalls(self.work, self._some_loop(), lambda: wakeups.put(None))
        self.calls.submit(strand, call, context)

    def _some_loop(self) -> asyncio.AbstractEventLoop:
        if self.loop is None:
            self._private = _PrivateLoop()
            self.loop = self._private.loop
        return self.loop

    def _wait_for(self, coroutine: Coroutine[Any, Any, None]) -> None:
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

    def _close(self, error: BaseException | None) -> None:
        try:
            if self._private is not None:
                self._private.close(wait=not self._is_awaiting())
        finally:
            super()._close(error)


def async_code_error(code: object) -> RuntimeError:
    return RuntimeError(
        f"this pass has async code ({getattr(code, '__qualname__', code)}), and a blocking call would stop the "
        "running event loop that it needs; use `await loss.backward_async()` or `await grad_async(...)`"
    )


def with_stack_to_spare(function: Callable[[], T]) -> T:
    """Call `function`, on a fresh thread if this is nested work and its stack is nearly full."""
    parent = current_work()
    if parent is None or not _stack_is_nearly_full():
        return function()
    results: list[T] = []
    errors: list[BaseException] = []
    watch, finished = this_thread.watch, threading.Event()

    def call() -> None:
        try:
            with watching(watch):
                results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    threading.Thread(target=contextvars.copy_context().run, args=[call], name="aiograd nested", daemon=True).start()
    try:
        finished.wait()
    except BaseException:  # Ctrl-C
        for child in parent.children.copy():
            child.stop()
        finished.wait()
        raise
    if errors:
        raise errors.pop()
    return results[0]


def _stack_is_nearly_full() -> bool:
    limit = sys.getrecursionlimit()
    try:
        # Halved, as calls made through C count double; capped, as a raised limit adds no C stack.
        sys._getframe(min(max(limit - _SPARE_FRAMES, limit // 2), 750) // 2)
    except ValueError:
        return False
    return True
