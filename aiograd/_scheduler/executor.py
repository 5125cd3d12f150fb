"""One executor per loop and device: an asyncio queue of lanes, and a coroutine that runs them in slices."""

from __future__ import annotations

import asyncio
import contextvars
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from aiograd._atomic import LOCK
from aiograd._scheduler.fair_queue import FairQueue
from aiograd._scheduler.work import Work
from aiograd._values.devices import Device

_SHARE_OF_A_TURN = 0.05
_LONGEST_SLICE_SECONDS = 0.02


def slice_after(waited: float, least: float) -> float:
    """Where the loop's turns are long, fixed slices would starve the work, and others hardly notice longer ones."""
    return max(least, min(waited * _SHARE_OF_A_TURN, _LONGEST_SLICE_SECONDS))


class Slice(NamedTuple):
    """A lane's claim to some of the loop's time. `run` takes the deadline."""

    priority: float
    work: Work
    run: Callable[[float], None]


class _SliceQueue(asyncio.Queue[Slice]):
    """Like `asyncio.PriorityQueue`, except that low priorities do not starve."""

    def _init(self, maxsize: int) -> None:
        self._queue: FairQueue[Slice] = FairQueue()


class Executor:
    """It has a task exactly while its queue is not empty, and no work waits for a task that has died."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.queue = _SliceQueue()
        self._scheduler = scheduler
        self._task: asyncio.Task[None] | None = None

    def put(self, claim: Slice, loop: asyncio.AbstractEventLoop) -> None:
        if self._task is not None and (self._task.done() or self._task.cancelling()):
            self._ended(self._task)  # clean-up code may start new work while `asyncio.run` cancels the old
        self.queue.put_nowait(claim)
        if self._task is None:
            # An empty context, so that nothing of this caller's is seen by other callers' passes. Not
            # `create_task`, since an eager factory would run the first slice inside the caller's turn.
            context = contextvars.Context()
            self._task = asyncio.Task(self._drain(), loop=loop, context=context, name="aiograd executor")
            self._task.add_done_callback(self._ended, context=context)
            self._scheduler.draining += 1
            self._left_at = time.perf_counter()

    async def _drain(self) -> None:
        while True:
            self._run_slice()
            if self.queue.empty():
                assert self._task is not None
                self._task.remove_done_callback(self._ended)
                self._retire()
                return
            self._left_at = time.perf_counter()
            await asyncio.sleep(0)

    def _run_slice(self) -> None:
        queue, start = self.queue, time.perf_counter()
        while not queue.empty():
            _, work, run = queue.get_nowait()
            if work.finished:
                continue
            engine = work.engine
            deadline = start + slice_after(start - self._left_at, engine.slice_seconds) / self._scheduler.draining
            try:
                run(deadline)
            except BaseException:  # Ctrl-C, with this lane neither queued nor running
                work.stop()
                raise
            if time.perf_counter() > deadline:
                if engine._threads_have_work():
                    time.sleep(0)  # or they wait 5 ms for the GIL after every NumPy call
                return

    def _retire(self) -> None:
        self._task = None
        self._scheduler.draining -= 1

    def _ended(self, task: asyncio.Task[None]) -> None:
        """If the executor was cancelled or interrupted, its passes must not wait for it."""
        if task is not self._task:
            return
        self._retire()
        if task.done() and not task.cancelled():
            task.exception()  # Ctrl-C, which the loop has already raised
        while not self.queue.empty():
            self.queue.get_nowait().work.stop()


class Scheduler:
    """What one loop's passes share. While idle it has no task and no reference to the loop."""

    def __init__(self) -> None:
        self.executors: dict[Device, Executor] = {}
        self.drivers = 0  # passes and other work in flight
        self.draining = 0  # executors with a task; they split the slice between them
        self.freeing = 0  # stopped passes that are letting go of their graphs; so do they

    def executor(self, device: Device) -> Executor:
        if device not in self.executors:
            self.executors[device] = Executor(self)
        return self.executors[device]


_schedulers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Scheduler] = weakref.WeakKeyDictionary()


def scheduler_of(loop: asyncio.AbstractEventLoop, on_new_loop: Callable[[], None]) -> Scheduler:
    scheduler = _schedulers.get(loop)
    if scheduler is None:
        on_new_loop()
        with LOCK:
            # A loop that was closed under a pass is kept alive by its own executor.
            for closed in [known for known in _schedulers if known.is_closed()]:
                del _schedulers[closed]
            scheduler = _schedulers[loop] = Scheduler()
    return scheduler
