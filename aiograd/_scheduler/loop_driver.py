"""Drives work from an event loop. All bookkeeping happens on the loop's thread, so it needs no lock."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from types import CoroutineType
from typing import Any

from aiograd._atomic import LOCK
from aiograd._scheduler.async_calls import AsyncCalls
from aiograd._scheduler.cancels import call_on, outlast_cancels, raise_as_it_is, resolve, running_loop
from aiograd._scheduler.driver import Driver, Phases
from aiograd._scheduler.executor import Slice, scheduler_of, slice_after
from aiograd._scheduler.lane import Lane
from aiograd._scheduler.threads import Job, ThreadPool
from aiograd._scheduler.work import Work, start_apart
from aiograd._values.interrupt import BREATH_SECONDS, Watch, watching
from aiograd._values.routines import Place, Strand, UserCall

# How long a lane keeps a thread that other work is waiting for.
_THREAD_SHARE_SECONDS = 4e-3
# The same for one long kernel, whose waiting costs a further thread.
_LONG_SHARE_SECONDS = 20e-3
_SLICES_WITHOUT_QUEUE = 2
# Calls that come in one turn would stall the loop together, so beyond this many, their set-up is spread over turns.
_CROWD, _TURNS_TO_SET_UP_A_CROWD = 32, 8
_NO_CAUSE = (asyncio.CancelledError, type(None))


class _Settled(asyncio.Future[None]):
    """What the caller's task waits on. Cancelling that task stops the work at once, not a turn later."""

    work: Work

    def cancel(self, msg: Any = None) -> bool:
        self.work.stop()
        return super().cancel(msg)


class LoopDriver(Driver):
    """Making one enters the work with its engine, which may refuse it; `drive` must follow.

    A lane is in one of four states: idle, queued for its executor, queued for a thread, or running. `poll` queues the
    idle ones that have work, and settles the caller's wait once nothing is left, or nothing runs after a stop.
    """

    loop: asyncio.AbstractEventLoop
    on_progress: Callable[[], None] | None = None
    _settled: asyncio.Future[None] | None = None
    _polling = False

    def __init__(self, work: Work) -> None:
        self.loop = work.loop = running_loop(work.op)
        self._scheduler = scheduler_of(self.loop, work.engine._drop_work_of_closed_loops)
        self._on_threads: dict[Lane, tuple[ThreadPool, Job]] = {}
        super().__init__(work)
        self._scheduler.drivers += 1
        try:
            work.enter()
        except BaseException as error:
            self._close(error)
            raise

    async def drive(self, phases: Phases, *, may_skip_queue: bool = False) -> Any:
        """The work's result. However this ends, none of the work is running by then."""
        try:
            if self._scheduler.drivers > _CROWD and self.work.priority <= 0:
                for _ in range(1 + self._scheduler.drivers % _TURNS_TO_SET_UP_A_CROWD):
                    await asyncio.sleep(0)
            for phase in phases:
                if type(phase) is CoroutineType:
                    await phase
                    continue
                self._begin(phase)  # type: ignore[arg-type]
                if not (may_skip_queue and self._scheduler.drivers == 1 and await self._run_in_this_task()):
                    await self._run_in_executors()
                    self.work.raise_if_stopped()
                may_skip_queue = False
        except GeneratorExit:  # the loop was closed under the work
            self.work.stop()
            phases.close()
            self._close(asyncio.CancelledError())
            raise
        except BaseException as error:
            outcome = error  # dealt with outside this handler, which would become the context of a later cancel
        else:
            result = self.work.result
            self._close(None)
            return result
        try:
            try:
                self.work.stop()
                phases.close()
                outcome = await self._unwind(outcome)
            finally:
                self._close(outcome)
            raise_as_it_is(outcome)
        finally:
            outcome = phase = None  # type: ignore[assignment]  # or the traceback would hold a cycle, and the tensors

    async def _run_in_this_task(self) -> bool:
        """The first slices of work that is alone on its loop, since starting an executor costs as much as a small pass.

        True if nothing is left.
        """
        work, (lane, *_) = self.work, self.lanes
        await asyncio.sleep(0)  # a deadline that has already passed fires only behind this task's first turn
        for _ in range(_SLICES_WITHOUT_QUEUE):
            left_at = perf_counter()
            await asyncio.sleep(0)
            if self._scheduler.drivers > 1 or lane.scheduled or len(self.lanes) > 1:
                break
            now = perf_counter()
            needed = self._run_on_loop(lane, now + slice_after(now - left_at, work.engine.slice_seconds))
            if needed is not Place.LOOP:
                return not (needed or self.calls or len(self.lanes) > 1 or work.halted or lane.has_work())
        return False

    def _run_in_executors(self) -> asyncio.Future[None]:
        settled = self._settled = _Settled(loop=self.loop)
        settled.work = self.work
        if self.work.stopped:
            self.wake()  # resolving it now would skip the yield that every awaited call makes
        else:
            self.poll()
        return settled

    async def _unwind(self, reason: BaseException) -> BaseException:
        """Wait until none of the stopped work runs, and free it. Returns what the caller must raise."""
        work, scheduler, pieces = self.work, self._scheduler, self._discard()
        cancel = reason if isinstance(reason, asyncio.CancelledError) else None
        cancel = await outlast_cancels(self._has_unwound, self._next_settled, cancel)

        def all_freed() -> bool:
            deadline = perf_counter() + work.engine.slice_seconds / scheduler.freeing
            return all(perf_counter() < deadline for _ in pieces)

        scheduler.freeing += 1
        try:
            cancel = await outlast_cancels(all_freed, partial(asyncio.sleep, 0), cancel)
        finally:
            scheduler.freeing -= 1
        if (cleaning := work.clean_up()) is not None:
            task = start_apart(cleaning)
            cancel = await outlast_cancels(task.done, lambda: asyncio.wait([task]), cancel)
            if not task.cancelled() and (error := task.exception()) is not None:
                self._note_failed_clean_up(cancel or reason, error)
        if cancel is None:
            return reason
        # Never another cancel, which anyio could take for its own.
        causes = (work.error, reason, reason.__context__)
        cancel.__context__ = next((each for each in causes if not isinstance(each, _NO_CAUSE)), None)
        return cancel

    def _next_settled(self) -> asyncio.Future[None]:
        self._settled = self.loop.create_future()
        return self._settled

    def _has_unwound(self) -> bool:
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
        for lane in self.lanes:
            if not lane.scheduled and lane.has_work():
                lane.scheduled, work.queued_on = True, work.queued_on | {lane.device}
                claim = Slice(work.priority, work, partial(self._run_slice, lane))
                self._scheduler.executor(lane.device).put(claim, self.loop)
            busy |= lane.scheduled
        if not busy:
            resolve(self._settled)

    def _run_on_loop(self, lane: Lane, deadline: float) -> Place | None:
        start = perf_counter()
        needed = lane.run(Place.LOOP, deadline)
        # No lock: the loop must not wait for another thread's commit just to keep a statistic.
        self.work.engine._loop_seconds[lane.device] += perf_counter() - start
        return needed

    def _run_slice(self, lane: Lane, deadline: float) -> None:
        self.work.queued_on -= {lane.device}
        needed = self._run_on_loop(lane, deadline)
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
        start = last_needed = share_began = perf_counter()

        def between_breaths() -> None:
            nonlocal share_began
            if self.loop.is_closed():
                self.work.stop()
            # A kernel in tiles cannot go back to the queue, so it waits where it is. User code keeps its thread.
            if place is Place.KERNEL_THREAD and pool.queue and perf_counter() - share_began > _LONG_SHARE_SECONDS:
                pool.give_way(self._on_threads[lane][1], lambda: self.work.stopped)
                share_began = perf_counter()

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
                if now - last_needed > _THREAD_SHARE_SECONDS or (pool.queue and now - start > _THREAD_SHARE_SECONDS):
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

    def _close(self, error: BaseException | None) -> None:
        self.on_progress = self._settled = None
        self._scheduler.drivers -= 1
        super()._close(error)
