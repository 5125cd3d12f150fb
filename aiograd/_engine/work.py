"""Cancellable work, and the lanes in which it runs. A backward pass is work; so is an `offload` call."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import traceback
from collections import deque
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from aiograd._device import Device
from aiograd._errors import Cancelled
from aiograd._graph.node import Node, name_of
from aiograd._graph.steps import Place, Steps, UserCall
from aiograd._interrupt import Watch, this_thread
from aiograd._lock import LOCK
from aiograd._memory import finish, gpu
from aiograd._mode import Mode, current_mode, set_mode
from aiograd._quiet import quiet

if TYPE_CHECKING:
    from aiograd._engine.engine import Engine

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
        error = self._as_failure(error)
        with LOCK:
            first = self.error
            self.error = error if first is None else first
        try:
            _annotate(first, error, node)
        finally:
            self.stop()

    def _as_failure(self, error: BaseException) -> BaseException:
        """Replace what would hang a future, or pass for the caller's own cancel."""
        if isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit):
            failure = RuntimeError(f"user code raised {type(error).__name__}; catch it where it is raised")
        elif isinstance(error, Cancelled | asyncio.CancelledError):
            failure = RuntimeError(
                "user code was cancelled by something other than its caller, such as a future that it awaited; "
                "catch the CancelledError there, or cancel the call itself"
            )
        else:
            return error
        failure.__cause__ = error
        return failure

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


def _annotate(first: BaseException | None, error: BaseException, node: Node | None) -> None:
    where = "" if node is None else f" in {name_of(node)}"
    if first is None and node is not None:
        add_note(error, f"raised{where} during a backward pass")
        extras = node._as_output()[0]._extras
        if extras is not None and extras.call_site is not None:
            add_note(error, f"{name_of(node)} was made by this forward call:\n{extras.call_site}")
    elif first is not None and first is not error:
        add_note(first, f"the same pass later failed{where} with {traceback.format_exception_only(error)[0].strip()}")


def add_note(error: BaseException, note: str) -> None:
    """Works on any exception, also a frozen one, and never raises."""
    with suppress(Exception):
        notes = list(getattr(error, "__notes__", ()))
        # Deeply nested passes, or one exception object raised by many, would otherwise repeat it without end.
        if note not in notes:
            vars(error)["__notes__"] = [*notes, note]


class Strand:
    """Steps that have been started, and the point that they have reached."""

    __slots__ = ("lane", "node", "result", "step", "steps")

    def __init__(self, lane: Lane, steps: Steps[object], node: Node | None) -> None:
        self.lane = lane
        self.steps = steps
        self.node = node
        self.step: Place | UserCall = Place.LOOP  # what the steps asked for last
        self.result: Any = None


class Lane:
    """The part of some work that is on one device: a backward task. It runs in one place at a time."""

    def __init__(self, work: Work, device: Device) -> None:
        self.work = work
        self.device = device
        self.priority = work.priority
        self.current: Strand | None = None
        self.resumed: deque[Strand] = deque()  # back from async user code
        self.node: Node | None = None  # the one running now
        self.scheduled = False
        self.needed_thread = False  # whether the last run did anything that the loop could not have

    def begin(self, steps: Steps[object], node: Node | None = None) -> None:
        self.current = Strand(self, steps, node)

    def has_work(self) -> bool:
        return self.current is not None or bool(self.resumed)

    def run(self, place: Place, deadline: float) -> Place | None:
        """Run until the deadline. Returns the place needed to go on, or None if there is nothing to run."""
        least = max(self.work.least_place, Place.KERNEL_THREAD) if self.device.is_cuda else self.work.least_place
        if place < least:
            step = None if self.current is None else self.current.step
            if isinstance(step, UserCall) and not step.is_async:  # a kernel thread would only send it back
                least = Place.USER_THREAD
            return least if self.has_work() and not self.work.halted else None
        self.needed_thread |= least > Place.LOOP
        try:
            if self.device.is_cuda:
                return self._run_on_gpu(place, deadline)
            return self.work.kernel_context().run(self._run, place, deadline)
        except BaseException as error:
            self.work.fail(error, self.node)
            return None
        finally:
            self.node = None

    def _run_on_gpu(self, place: Place, deadline: float) -> Place | None:
        """Waiting after each stretch bounds the launches that a cancel has to outlast."""
        with gpu(self.device):
            try:
                return self.work.kernel_context().run(self._run, place, deadline)
            finally:
                finish(self.device)

    def _run(self, place: Place, deadline: float) -> Place | None:
        while not self.work.halted:
            if self.current is None and self.resumed:
                self.current = self.resumed.popleft()
            if self.current is None:
                needed = self._run_nodes(place, deadline)
                if self.current is None:
                    return needed
            needed = self._advance(self.current, place, deadline)
            if needed is not None:
                return needed
            if perf_counter() > deadline:
                return Place.LOOP if self.has_work() else None
        return None

    def _run_nodes(self, place: Place, deadline: float) -> Place | None:
        """Run whatever needs no steps, and `begin` the first thing that does."""
        return None

    def _advance(self, strand: Strand, place: Place, deadline: float) -> Place | None:
        self.node = strand.node
        while not self.work.halted:
            step = strand.step
            if isinstance(step, UserCall):
                if not step.is_async and place < Place.USER_THREAD:
                    return Place.USER_THREAD
                strand.step = Place.LOOP
                if not self._call(strand, step):
                    self.current = None
                    return None
                continue
            if step > place:
                return step
            self.needed_thread |= step > Place.LOOP
            result, strand.result = strand.result, None
            try:
                strand.step = strand.steps.send(result)
            except StopIteration:
                self.current = None
                return None
            if strand.step is Place.LOOP and perf_counter() > deadline:
                return Place.LOOP
        return None

    def _call(self, strand: Strand, call: UserCall) -> bool:
        """Make a call of user code. False if it goes on as a task, which will resume the strand."""
        context, driver = self.work.user_context(), self.work.driver
        assert driver is not None
        if call.prepare is not None:
            context.run(call.prepare)
        if call.is_async:
            if self.device.is_cuda:
                finish(self.device)  # or reading the gradient would make the loop wait for the GPU
            driver.start_async(strand, call, context)
            return False
        self.needed_thread = True
        outer = this_thread.watch
        if outer is not None:
            this_thread.watch = Watch(self.work, outer.between_breaths)
        try:
            result = context.run(call.function, *call.args)
        finally:
            this_thread.watch = outer
        if inspect.isawaitable(result):
            driver.start_async(strand, result, context)
            return False
        strand.result = result
        return True
