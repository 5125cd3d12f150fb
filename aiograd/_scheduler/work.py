"""Work that can be cancelled, paused and nested. A backward pass is work; so is an `offload` call."""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from aiograd._atomic import LOCK
from aiograd._graph.node import Node
from aiograd._scheduler.failures import annotate, as_failure
from aiograd._scheduler.lane import Lane, Strand
from aiograd._values.devices import Device
from aiograd._values.errors import Cancelled
from aiograd._values.mode import Mode, current_mode, set_mode
from aiograd._values.quiet import quiet
from aiograd._values.steps import Place, UserCall

if TYPE_CHECKING:
    from aiograd._scheduler.engine import Engine

_current: contextvars.ContextVar[Work | None] = contextvars.ContextVar("aiograd.work", default=None)


def current_work() -> Work | None:
    """The work whose user code is running. A task that outlives its pass belongs to none."""
    work = _current.get()
    return None if work is None or work.finished else work


def context_outside_work() -> contextvars.Context:
    context = contextvars.copy_context()
    context.run(_current.set, None)
    return context


class Driver(Protocol):
    """Moves work forward: from an event loop, or from the thread that called it."""

    loop: asyncio.AbstractEventLoop | None  # where async user code runs

    def wake(self) -> None:
        """Look again at what can run. Callable from any thread."""

    def start_async(self, strand: Strand, call: UserCall | Awaitable[Any], context: contextvars.Context) -> None:
        """Await user code on the loop, then resume the strand. Callable from any thread."""


class Work:
    is_pass = False
    least_place = Place.LOOP  # below which none of it may run
    # Defaults are on the class, here and in `Pass`, because hundreds of passes may be made in one turn of the loop.
    error: BaseException | None = None
    admission: asyncio.Future[None] | None = None  # set while it has to wait for a slot
    paused = committed = finished = _pause_deferred = False
    _user_context: contextvars.Context | None = None

    def __init__(self, engine: Engine, device: Device, priority: float) -> None:
        if not isinstance(priority, (int, float)) or math.isnan(priority):
            raise TypeError(f"priority must be a number (higher runs first), got {priority!r}")
        self.engine = engine
        self.priority = priority
        self.context = contextvars.copy_context()
        self.mode = current_mode()
        self.parent = current_work()
        self.children: set[Work] = set()
        self.driver: Driver | None = None
        self.lanes = [self._make_lane(device)]
        self.stopped = False  # failed or cancelled: nothing new may start
        self.halted = False  # stopped or paused

    def _make_lane(self, device: Device) -> Lane:
        return Lane(self, device)

    def join_parent(self) -> None:
        if self.parent is not None:
            with LOCK:
                self.parent.children.add(self)
                if self.parent.stopped:
                    self.stopped = self.halted = True

    def stop(self) -> None:
        """Stop this work and all that was started inside it. Callable from any thread."""
        family = [self]
        with LOCK:  # a commit holds it, so a stop falls wholly before or after one
            for work in family:
                work.stopped = work.halted = True
                family.extend(child for child in work.children if not child.stopped)
        for work in family:
            work.wake()

    def set_paused(self, paused: bool) -> None:
        with LOCK:
            self.paused = paused
            self.halted = self.stopped or (paused and not self._pause_deferred)
        self.wake()

    @contextmanager
    def deferring_pause(self) -> Iterator[None]:
        """For a stretch in which other work waits for this one."""
        try:
            with LOCK:
                self._pause_deferred, self.halted = True, self.stopped
            yield
        finally:
            with LOCK:
                self._pause_deferred, self.halted = False, self.stopped or self.paused

    def wake(self) -> None:
        driver = self.driver
        if driver is not None:
            driver.wake()

    def fail(self, error: BaseException, node: Node | None = None) -> None:
        """Keep the first error, make notes of later ones, and stop."""
        if isinstance(error, Cancelled | asyncio.CancelledError) and self.stopped:
            return
        error = as_failure(error)
        with LOCK:
            first = self.error
            self.error = error if first is None else first
        try:
            annotate(first, error, node)
        finally:
            self.stop()

    def raise_if_stopped(self, cancel: type[BaseException]) -> None:
        if self.stopped:
            raise cancel() if self.error is None else self.error

    def user_mode(self) -> Mode:
        return self.mode.replace(watched=True)

    def user_context(self) -> contextvars.Context:
        """A context for one call of user code: the caller's, marked as being inside this work."""
        if self._user_context is None:
            context = self.context.copy()
            context.run(_current.set, self)
            context.run(set_mode, self.user_mode())
            self._user_context = context
        return self._user_context.copy()

    def kernel_context(self) -> contextvars.Context:
        return quiet()

    def discard(self) -> Iterator[None]:
        """Free what stopped work still holds, yielding between pieces."""
        for lane in self.lanes:
            lane.current = None
            lane.resumed.clear()
            yield

    def finish(self) -> None:
        """The last call. It also breaks the cycles between work, lanes and driver."""
        self.finished = True
        self.lanes, self.driver, self.error, self._user_context = [], None, None, None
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
