"""Work that can be cancelled, paused and nested: a backward pass, an optimizer's step or an `offload` call."""

from __future__ import annotations

import asyncio
import contextvars
import math
import weakref
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Protocol, TypeVar

from aiograd._atomic import LOCK
from aiograd._scheduler.cancels import outlast_cancels, raise_as_it_is
from aiograd._scheduler.engine import current_engine, running_work
from aiograd._scheduler.failures import as_failure
from aiograd._scheduler.instruments import Instrument, WorkRun, tell
from aiograd._scheduler.line import Line
from aiograd._values.devices import Device
from aiograd._values.errors import Cancelled
from aiograd._values.mode import Mode, current_mode, set_mode
from aiograd._values.quiet import quiet
from aiograd._values.routines import Place, Strand, UserCall

T = TypeVar("T")
_CANCELS = (asyncio.CancelledError, Cancelled, KeyboardInterrupt)
# A line lives as long as some work is in it, and that keeps alive the two objects whose ids are the key.
_lines: weakref.WeakValueDictionary[tuple[int, int], Line] = weakref.WeakValueDictionary()


def current_work() -> Work | None:
    """The work whose user code is running. A task that outlives its pass belongs to none."""
    work: Any = running_work.get()
    return None if work is None or work.finished else work


def context_outside_work() -> contextvars.Context:
    context = contextvars.copy_context()
    context.run(running_work.set, None)
    return context


def start_apart(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task outside this work, or what it starts would be cancelled with that."""
    return asyncio.get_running_loop().create_task(coroutine, context=context_outside_work())


async def run_to_end(coroutine: Coroutine[Any, Any, T], cancel: asyncio.CancelledError | None = None) -> T:
    """Await a coroutine to its end. A cancel, the given one or one that arrives meanwhile, is raised afterwards."""
    task = start_apart(coroutine)
    cancel = await outlast_cancels(task.done, lambda: asyncio.wait([task]), cancel)
    if cancel is not None:
        cancel.__context__ = None if task.cancelled() else task.exception()
        raise_as_it_is(cancel)
    return task.result()


class Driving(Protocol):
    """What work needs of its driver. Each method is callable from any thread."""

    loop: asyncio.AbstractEventLoop | None  # where async user code runs

    def wake(self) -> None:
        """Look again at what can run."""

    def start_async(self, strand: Strand, call: UserCall | Awaitable[Any], context: contextvars.Context) -> None:
        """Await user code on the loop, then resume the strand."""


class Work:
    """Between `enter` and `finish`, its engine counts it and its parent can stop it.

    `stopped` never goes back, and changes under the lock, so a stop falls wholly before or after a publishing. While
    it is `halted` (stopped, paused or waiting in a line) nothing new starts. `error` is the first error.
    """

    # Defaults are on the class, because hundreds of these may be made in one turn of the loop.
    is_pass = False
    is_exempt = False  # from the engine's limits, and from its being closed
    least_place = Place.LOOP  # below which none of it may run
    loop: asyncio.AbstractEventLoop | None = None  # that awaits it
    driver: Driving | None = None
    error: BaseException | None = None
    result: Any = None
    outcome = "running"
    stopped = halted = paused = waiting = finished = False
    queued_on: frozenset[Device] = frozenset()  # the devices whose executors it waits for
    instruments: tuple[Instrument, ...] = ()
    label = ""  # what instruments are told besides `op`
    _line: Line | None = None
    _user_context: contextvars.Context | None = None

    def __init__(self, op: str, device: Device, priority: float) -> None:
        if not isinstance(priority, (int, float)) or math.isnan(priority):
            raise TypeError(f"priority must be a number (higher runs first), got {priority!r}")
        self.op = op
        self.device = device
        self.priority = priority
        self.engine = current_engine()
        self.context = contextvars.copy_context()
        self.mode = current_mode()
        self.parent = current_work()
        self.children: set[Work] = set()

    def enter(self) -> None:
        """Become known to the engine, which may refuse, and to the enclosing work."""
        self.engine._enter(self, self.op, self.is_exempt or self.parent is not None)
        if self.parent is not None:
            with LOCK:
                self.parent.children.add(self)
                if self.parent.stopped:
                    self.stopped = self.halted = True
        if instruments := self.engine._instruments:
            self.report_start(instruments)
            self.instruments = instruments

    def report_start(self, instruments: tuple[Instrument, ...]) -> None:
        self._started_at = perf_counter()

    def report_end(self, error: BaseException | None) -> None:
        name = f"{self.op} {self.label}".rstrip()
        tell(
            self.instruments,
            "work_finished",
            WorkRun(name, self.device, self._started_at, perf_counter(), error is None),
        )

    def stop(self) -> None:
        """Stop this work and all that was started inside it. Callable from any thread."""
        family = [self]
        with LOCK:
            for work in family:
                work.stopped = work.halted = True
                family.extend(child for child in work.children if not child.stopped)
        for work in family:
            work.wake()

    def set_paused(self, paused: bool) -> None:
        with LOCK:
            self.paused = paused
            if paused and self._line is not None:
                self._line.leave(self)
            self.set_waiting(self.waiting)

    def set_waiting(self, waiting: bool) -> None:
        self.waiting, self.halted = waiting, waiting or self.stopped or self.paused
        if not waiting:
            self.wake()

    @contextmanager
    def one_at_a_time(self, owner: object) -> Iterator[None]:
        """Wait behind the work that computes for the same `owner`, or each would keep redoing the others' work.

        It is only to spare that. So nothing waits for paused work, or for another loop, which may be blocked or closed.
        """
        try:
            with LOCK:
                if self.loop is not None and not self.paused:
                    self._line = _lines.setdefault((id(owner), id(self.loop)), Line())
                    self._line.join(self, 1)
            yield
        finally:
            with LOCK:
                line, self._line = self._line, None
                if line is not None:
                    line.leave(self)

    def wake(self) -> None:
        if (driver := self.driver) is not None:
            driver.wake()

    def fail(self, error: BaseException, subject: Any = None) -> None:
        """Keep the first error, and stop. `subject` is what the failed routine was for."""
        if isinstance(error, Cancelled | asyncio.CancelledError) and self.stopped:
            return
        error = as_failure(error)
        with LOCK:
            self.error = error if self.error is None else self.error
        try:
            self.annotate(error, subject)
        finally:
            self.stop()

    def annotate(self, error: BaseException, subject: Any) -> None:
        """Add notes on an error, which may be the first or a later one."""

    def raise_if_stopped(self, cancel: type[BaseException] = asyncio.CancelledError) -> None:
        if self.stopped:
            raise_as_it_is(cancel() if self.error is None else self.error)

    def user_mode(self) -> Mode:
        return self.mode.replace(watched=True)

    def user_context(self) -> contextvars.Context:
        """A context for one call of user code: the caller's, marked as being inside this work."""
        if self._user_context is None:
            context = self.context.copy()
            context.run(running_work.set, self)
            context.run(set_mode, self.user_mode())
            self._user_context = context
        return self._user_context.copy()

    def kernel_context(self) -> contextvars.Context:
        return quiet()

    def discard(self) -> Iterator[None]:
        """Once stopped work is quiet: free what it still holds, yielding between pieces."""
        return iter(())

    def clean_up(self) -> Coroutine[Any, Any, None] | None:
        """After that: what is still to be done on the loop, which no cancel cuts short."""
        return None

    def finish(self, error: BaseException | None) -> None:
        """The last call. A task or a stray context may keep this object for long, so it lets go of everything."""
        self.outcome = "finished" if error is None else "cancelled" if isinstance(error, _CANCELS) else "failed"
        self.engine._leave(self, self.outcome)
        self.finished = True
        self.driver = self.error = self.result = self._user_context = None
        self.context = contextvars.Context()
        parent, self.parent = self.parent, None
        if parent is not None:
            with LOCK:
                parent.children.discard(self)
                for child in self.children:  # still running, so now the parent's to cancel and wait for
                    child.parent = parent
                parent.children |= self.children
            if parent.stopped:
                parent.wake()
        if self.instruments:
            self.report_end(error)
