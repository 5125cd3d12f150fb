"""Drives work from an event loop. All bookkeeping happens on the loop's thread, so it needs no lock."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any

from aiograd._atomic import LOCK
from aiograd._scheduler.async_calls import AsyncCalls, call_on
from aiograd._scheduler.cancels import outlast_cancels, prevailing, resolve
from aiograd._scheduler.executor import scheduler_of
from aiograd._scheduler.lane import Lane, Strand
from aiograd._scheduler.threads import Job, ThreadPool
from aiograd._scheduler.work import Work
from aiograd._values.interrupt import BREATH_SECONDS, Watch, watching
from aiograd._values.steps import Place, Steps, UserCall

# How long a lane keeps a thread that other work is waiting for.
THREAD_TURN_SECONDS = 4e-3
# The same for one long kernel, whose waiting costs a further thread.
LONG_TURN_SECONDS = 20e-3
_SLICES_WITHOUT_QUEUE = 2


class _Settled(asyncio.Future[None]):
    """What the caller's task waits on. Cancelling that task stops the work at once, not a turn later."""

    work: Work

    def cancel(self, msg: Any = None) -> bool:
        self.work.stop()
        return super().cancel(msg)


class LoopDriver:
    def __init__(self, work: Work, loop: asyncio.AbstractEventLoop) -> None:
        self.work = work
        self.loop: asyncio.AbstractEventLoop = loop
        self.scheduler = scheduler_of(loop, work.engine._drop_work_of_closed_loops)
        self.calls: AsyncCalls | None = None
        self.on_progress: Callable[[], None] | None = None
        self._on_threads: dict[Lane, tuple[ThreadPool, Job]] = {}
        self._settled: asyncio.Future[None] | None = None
        self._interruptible: asyncio.Future[Any] | None = None
        self._polling = False
        self.scheduler.drivers += 1
        work.driver = self  # type: ignore[assignment]

    async def run(self, steps: Steps[object], *, may_skip_queue: bool = False) -> None:
        """Run steps, and all that they set going, until nothing is left. Raises if the work has stopped."""
        work = self.work
        lane = work.lanes[0]
        lane.current = Strand(lane, steps, None)
        # Starting an executor costs as much as a small pass. While nothing else on this loop needs ordering or a
        # share of the turn, the first slices run in the caller's own task, each after a turn of the loop.
        slices = _SLICES_WITHOUT_QUEUE if may_skip_queue else 0
        while slices and self.scheduler.drivers == 1:
            lane.scheduled = True
            await asyncio.sleep(0)
            if slices == _SLICES_WITHOUT_QUEUE:
                await asyncio.sleep(0)  # a deadline that has already passed fires only behind this task's first turn
            lane.scheduled = False
            if self.scheduler.drivers > 1:
                break
            start = perf_counter()
            needed = lane.run(Place.LOOP, start + work.engine.slice_seconds)
            work.engine._count_loop_time(lane.device, perf_counter() - start)
            if needed is None and self.calls is None and len(work.lanes) == 1 and not (work.halted or lane.has_work()):
                return
            slices = slices - 1 if needed is Place.LOOP and len(work.lanes) == 1 else 0
        settled = self._settled = _Settled(loop=self.loop)
        settled.work = work
        if work.stopped:
            self.wake()  # resolving it now would skip the yield that every awaited call makes
        else:
            self.poll()
        await settled
        self.raise_if_stopped()

    async def wait_for(self, future: asyncio.Future[Any]) -> None:
        """Wait for something outside the work, giving up if the work is stopped."""
        self._interruptible = future
        try:
            if self.work.stopped:
                future.cancel()
            await future
        finally:
            self._interruptible = None

    def raise_if_stopped(self) -> None:
        self.work.raise_if_stopped(asyncio.CancelledError)

    async def unwind(self, reason: BaseException) -> BaseException:
        """Stop the work and wait until none of it runs. Returns what the caller must raise."""
        work = self.work
        work.stop()
        cancel = await outlast_cancels(self._has_unwound, self._next_settled)
        pieces = work.discard()

        def all_freed() -> bool:
            deadline = perf_counter() + work.engine.slice_seconds / self.scheduler.freeing
            return all(perf_counter() < deadline for _ in pieces)

        self.scheduler.freeing += 1
        try:
            later = await outlast_cancels(all_freed, partial(asyncio.sleep, 0))
        finally:
            self.scheduler.freeing -= 1
        outcome = prevailing(prevailing(reason, cancel), later)
        if work.error is not None and outcome is not work.error:
            outcome.__context__ = work.error
        return outcome

    def _next_settled(self) -> asyncio.Future[None]:
        self._settled = self.loop.create_future()
        return self._settled

    def _has_unwound(self) -> bool:
        if self._interruptible is not None:
            self._interruptible.cancel()
        for lane, (pool, job) in list(self._on_threads.items()):
            if pool.withdraw(job):
                del self._on_threads[lane]
        if self._on_threads or (self.calls is not None and self.calls.unfinished):
            return False
        # Children on other loops are stopped but not waited for: those loops may never turn again.
        return not any(getattr(child.driver, "loop", None) is self.loop for child in self.work.children.copy())

    def wake(self) -> None:
        if self.calls is not None:
            self.calls.update_soon()
        if not self._polling:
            self._polling = True
            call_on(self.loop, self._woken)

    def _woken(self) -> None:
        self._polling = False
        self.poll()

    def start_async(self, strand: Strand, call: UserCall | Awaitable[Any], context: contextvars.Context) -> None:
        with LOCK:  # two devices may get here together
            self.calls = self.calls or AsyncCalls(self.work, self.loop, self.poll)
        self.calls.submit(strand, call, context)

    def poll(self) -> None:
        """Queue every lane that has something to run, or tell the caller that none ever will."""
        work = self.work
        if work.stopped:
            if self._has_unwound():
                resolve(self._settled)
            return
        if self.on_progress is not None:
            self.on_progress()
        if work.halted:
            return
        busy = self.calls is not None and bool(self.calls.unfinished)
        for lane in work.lanes:
            if not lane.scheduled and lane.has_work():
                lane.scheduled = True
                self.scheduler.executor(lane.device).put(lane, self.loop)
            busy |= lane.scheduled
        if not busy:
            resolve(self._settled)

    def run_on_loop(self, lane: Lane, deadline: float) -> None:
        """One slice of a lane, called by its executor."""
        start = perf_counter()
        needed = lane.run(Place.LOOP, deadline)
        self.work.engine._count_loop_time(lane.device, perf_counter() - start)
        if needed is None or needed is Place.LOOP:
            lane.scheduled = False
        else:
            self._send_to_thread(lane, needed)
        self.poll()

    def _send_to_thread(self, lane: Lane, place: Place) -> None:
        work = self.work
        pool = work.engine._pool(lane.device, place)
        job = Job(partial(self._run_on_thread, lane, place, pool), partial(self._send_back, lane), work.priority)
        self._on_threads[lane] = pool, job
        try:
            pool.submit(job, beyond_limit=place is Place.USER_THREAD and work.parent is not None)
        except RuntimeError as no_more_threads:
            del self._on_threads[lane]
            work.fail(no_more_threads)

    def _run_on_thread(self, lane: Lane, place: Place, pool: ThreadPool) -> None:
        """Keep the lane for as long as that is useful, since each trip through the loop costs a thread switch."""
        start = last_needed = turn_began = perf_counter()

        def between_breaths() -> None:
            nonlocal turn_began
            if self.loop.is_closed():
                self.work.stop()
            # A kernel in tiles cannot go back to the queue, so it waits where it is. User code keeps its thread.
            if place is Place.KERNEL_THREAD and pool.queue and perf_counter() - turn_began > LONG_TURN_SECONDS:
                pool.give_way(self._on_threads[lane][1], lambda: self.work.stopped)
                turn_began = perf_counter()

        watch = Watch(self.work, between_breaths)
        with watching(watch):
            while True:
                lane.needed_thread = False
                needed = lane.run(place, perf_counter() + BREATH_SECONDS)
                if needed is None or needed > place:
                    return
                now = perf_counter()
                if self.loop.is_closed():
                    return
                if lane.needed_thread:
                    last_needed = now
                if now - last_needed > THREAD_TURN_SECONDS or (pool.queue and now - start > THREAD_TURN_SECONDS):
                    return
                if self.on_progress is not None:
                    self.wake()
                if not lane.needed_thread or place is Place.USER_THREAD:  # a large kernel drops the GIL itself
                    watch.breathe()

    def _send_back(self, lane: Lane) -> None:
        if not call_on(self.loop, self._back_on_loop, lane):
            self.work.stop()

    def _back_on_loop(self, lane: Lane) -> None:
        del self._on_threads[lane]
        lane.scheduled = False
        self.poll()

    def close(self) -> None:
        self.calls = self.on_progress = self._settled = None
        self.scheduler.drivers -= 1
        self.work.finish()
