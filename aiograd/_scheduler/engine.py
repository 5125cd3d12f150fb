"""The `Engine`: settings, threads, admission and counts, shared by every loop that uses it."""

from __future__ import annotations

import asyncio
import os
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple, Protocol, Self

from aiograd._atomic import LOCK
from aiograd._scheduler.cancels import call_on, outlast_cancels, raise_as_it_is, resolve, running_loop
from aiograd._scheduler.instruments import Instrument
from aiograd._scheduler.line import Line, Waiter
from aiograd._scheduler.threads import Job, ThreadPool
from aiograd._values.devices import Device
from aiograd._values.errors import Overloaded
from aiograd._values.routines import Place

_CLOSED_LOOP_CHECK_SECONDS = 0.1


class DeviceStatistics(NamedTuple):
    """Backward tasks queued for a device now, and the seconds that it has worked so far."""

    queue_depth: int
    busy_seconds: float


class _Load(NamedTuple):
    """The part of `Statistics` that unpacks as a tuple."""

    running: int
    waiting: int
    finished: int
    failed: int
    cancelled: int
    devices: dict[str, DeviceStatistics]


class Statistics(_Load):
    """Passes running and waiting now, how the earlier ones ended, and each device by name.

    `steps`, the transactions and awaited steps in flight, is an attribute and not one of the tuple's six items.
    """

    steps = 0

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, steps={self.steps})"


class OnLoop(Protocol):
    """It is in flight until it leaves, or its loop is closed."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None: ...


class InFlight(Waiter, Protocol):
    """Work, as far as its engine knows it."""

    engine: Engine
    is_pass: bool
    finished: bool
    queued_on: frozenset[Device]

    def stop(self) -> None: ...


class Engine:
    """Runs passes and `offload` calls. With no set-up, a default one serves.

    Args:
        threads_per_device: threads for large built-in kernels.
        user_threads_per_device: threads for `def` user code, apart so that code that blocks stalls no kernel.
        slice_seconds: how long the engine holds the loop in one turn; on a busy loop, a twentieth of the last turn.
        max_async_nodes: how many async nodes of one pass may be in flight.
        max_passes: how many awaited passes may run at once. Nested and blocking passes are exempt.
        max_waiting: how many more may wait, beyond which a call raises `Overloaded`.
        max_steps: how many transactions and awaited steps may be in flight, beyond which one raises `Overloaded`.
        deterministic: add a pass's gradients in a fixed order, so that timing cannot change a bit of them.
    """

    def __init__(
        self,
        *,
        threads_per_device: int = 2,
        user_threads_per_device: int = 32,
        slice_seconds: float = 250e-6,
        max_async_nodes: int | None = None,
        max_passes: int | None = None,
        max_waiting: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = False,
    ) -> None:
        _check_count("threads_per_device", threads_per_device, 1)
        _check_count("user_threads_per_device", user_threads_per_device, 1)
        for name, limit in (("max_async_nodes", max_async_nodes), ("max_passes", max_passes), ("max_steps", max_steps)):
            _check_count(name, 1 if limit is None else limit, 1)
        _check_count("max_waiting", max_waiting or 0, 0)
        if max_waiting is not None and max_passes is None:
            raise ValueError(f"Engine: max_waiting={max_waiting} has no effect alone; set max_passes too")
        if not isinstance(slice_seconds, int | float) or not 0 < slice_seconds <= 1:
            raise ValueError(f"Engine: slice_seconds must be above 0 and at most 1, got {slice_seconds!r}")
        self.threads_per_device = threads_per_device
        self.user_threads_per_device = user_threads_per_device
        self.slice_seconds = slice_seconds
        self.max_async_nodes = max_async_nodes
        self.max_passes = max_passes
        self.max_waiting = max_waiting
        self.max_steps = max_steps
        self.deterministic = deterministic
        self._instruments: tuple[Instrument, ...] = ()
        self._outcomes: Counter[str] = Counter()
        self._loop_seconds: defaultdict[Device, float] = defaultdict(float)
        self._closed = False
        self._forget_work()
        _engines.add(self)

    def _forget_work(self) -> None:
        self._pools: dict[tuple[Device, Place], ThreadPool] = {}
        self._active: set[InFlight] = set()
        self._passes = Line()
        self._steps: set[OnLoop] = set()
        self._closers: set[asyncio.Future[None]] = set()

    def install(self) -> None:
        """Serve every task and thread of the process that has not chosen an engine with `use()`, until closed."""
        global _installed
        self._refuse_if_closed("Engine.install")
        _installed = self

    @contextmanager
    def use(self) -> Iterator[Self]:
        """Serve this block, and the tasks started inside it."""
        previous = _chosen.get()
        _chosen.set(self)
        try:
            yield self
        finally:
            _chosen.set(previous)

    async def __aenter__(self) -> Self:
        """Install the engine, as in an application's lifespan."""
        self.install()
        return self

    async def __aexit__(self, error_type: object, *details: object) -> None:
        await self.aclose(cancel=error_type is not None)

    async def aclose(self, *, cancel: bool = False) -> None:
        """Take no new work, and wait for what is in flight; or cancel that, as cancelling this call also does."""
        global _installed, _default
        loop = running_loop("Engine.aclose")
        if running_work.get() in self._active:
            raise RuntimeError("Engine.aclose: called from one of this engine's own passes, it would wait for itself")
        self._closed = True

        async def next_change() -> None:
            change: asyncio.Future[None] = loop.create_future()
            self._closers.add(change)
            try:
                await asyncio.wait([change], timeout=_CLOSED_LOOP_CHECK_SECONDS)
            finally:
                self._closers.discard(change)

        interruption = None
        try:
            while not cancel and not self._is_idle():
                await next_change()
        except asyncio.CancelledError as arrived:
            interruption = arrived
        finally:
            for work in list(self._active):
                work.stop()
            interruption = await outlast_cancels(self._is_idle, next_change, interruption)
            for pool in list(self._pools.values()):
                pool.close()
            if _default is self:
                _default = Engine()
            if _installed is self:
                _installed = _default
        if interruption is not None:
            raise_as_it_is(interruption)

    def add_instrument(self, instrument: Instrument) -> None:
        """Report the passes that start from now on to `instrument`."""
        if not isinstance(instrument, Instrument):
            raise TypeError(f"add_instrument: expected an Instrument, got {instrument!r}; subclass Instrument")
        with LOCK:
            self._instruments = (*self._instruments, instrument)

    def remove_instrument(self, instrument: Instrument) -> None:
        """Report no new pass to `instrument`."""
        with LOCK:
            self._instruments = tuple(each for each in self._instruments if each is not instrument)

    def statistics(self) -> Statistics:
        """A snapshot of the engine's load."""
        self._drop_work_of_closed_loops()
        with LOCK:
            seconds, depths = defaultdict(float, self._loop_seconds), Counter[Device]()
            for (device, _), pool in self._pools.items():
                seconds[device] += pool.busy_seconds
                depths[device] += len(pool.queue)
            for work in self._active:
                depths.update(work.queued_on)
            waiting = len(self._passes.waiting)
            running = sum(work.is_pass for work in self._active) - waiting
            used = [device for device in {*seconds, *depths} if seconds[device] or depths[device]]
            devices = {str(device): DeviceStatistics(depths[device], seconds[device]) for device in used}
            ended = [self._outcomes[outcome] for outcome in ("finished", "failed", "cancelled")]
            statistics = Statistics(running, waiting, ended[0], ended[1], ended[2], devices)
            statistics.steps = len(self._steps)
        return statistics

    def _refuse_if_closed(self, op: str) -> None:
        if self._closed:
            raise RuntimeError(f"{op}: this Engine has been closed; make a new one")

    def _enter(self, work: InFlight, op: str, exempt: bool) -> None:
        """Count work as in flight, in the line for a slot if it needs one."""
        slots = self.max_passes if work.is_pass and work.loop is not None and not exempt else None
        if slots is not None and len(self._passes.admitted) >= slots:
            self._drop_work_of_closed_loops()
        with LOCK:
            if self._closed and not exempt:
                self._refuse_if_closed(op)
            if slots is not None:
                line, most = self._passes, self.max_waiting
                if most is not None and len(line.admitted) >= slots and len(line.waiting) >= most:
                    raise Overloaded(
                        f"{op}: {slots} passes are running and {most} waiting; "
                        "try again later, or raise the Engine's max_passes or max_waiting"
                    )
                line.join(work, slots)
            self._active.add(work)

    def _leave(self, work: InFlight, outcome: str) -> None:
        with LOCK:
            if work not in self._active:
                return
            self._active.remove(work)
            if work.is_pass:
                self._outcomes[outcome] += 1
            if self._passes.admitted:
                self._passes.leave(work)
        for closer in self._closers.copy():
            call_on(closer.get_loop(), resolve, closer)

    def _enter_step(self, step: OnLoop, op: str) -> None:
        if self.max_steps is not None and len(self._steps) >= self.max_steps:
            self._drop_work_of_closed_loops()
        with LOCK:
            if running_work.get() not in self._active:
                self._refuse_if_closed(op)
            if self.max_steps is not None and len(self._steps) >= self.max_steps:
                raise Overloaded(
                    f"{op}: {self.max_steps} steps are in flight; try again later, or raise the Engine's max_steps"
                )
            self._steps.add(step)

    def _leave_step(self, step: OnLoop) -> None:
        self._steps.discard(step)

    def _drop_work_of_closed_loops(self) -> None:
        self._steps -= {step for step in self._steps.copy() if step.loop is not None and step.loop.is_closed()}
        for work in self._active.copy():
            if work.loop is not None and work.loop.is_closed():
                work.stop()
                self._leave(work, "cancelled")

    def _is_idle(self) -> bool:
        self._drop_work_of_closed_loops()
        return not self._active

    def _pool(self, device: Device, place: Place) -> ThreadPool:
        with LOCK:
            if (device, place) not in self._pools:
                for_kernels = place is Place.KERNEL_THREAD
                limit = self.threads_per_device if for_kernels else self.user_threads_per_device
                pool = ThreadPool(f"aiograd {device} {'kernels' if for_kernels else 'user code'}", limit)
                self._pools = {**self._pools, (device, place): pool}  # a new dict, so that readers need no lock
            return self._pools[device, place]

    def _run_aside(self, device: Device, job: Callable[[], None], priority: float = 0) -> bool:
        """Run a job that belongs to no work. False if no thread is to be had."""
        try:
            self._pool(device, Place.KERNEL_THREAD).submit(Job(job, None, priority))
        except RuntimeError:
            return False
        return True

    def _help_out(self, device: Device, job: Callable[[], None]) -> bool:
        """Run a job that only speeds up somebody else's, if the device has a thread to spare. It holds up no work."""
        pool = self._pool(device, Place.KERNEL_THREAD)
        if pool.has_room() and pool.busy <= self.threads_per_device:  # the last such job may still be leaving
            with suppress(RuntimeError):
                pool.submit(Job(job), beyond_limit=True)
                return True
        return False

    def _free_aside(self, device: Device, pieces: Iterable[object]) -> None:
        """Go through `pieces`, which frees large arrays, off the loop."""

        def free() -> None:
            for _ in pieces:
                time.sleep(0)

        self._run_aside(device, free)

    def _threads_have_work(self) -> bool:
        return any(pool.busy or pool.queue for pool in self._pools.values())


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"Engine: {name} must be an integer of at least {least}, got {value!r}")


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_chosen: ContextVar[Engine | None] = ContextVar("aiograd.engine", default=None)
running_work: ContextVar[InFlight | None] = ContextVar("aiograd.work", default=None)
_installed = _default = Engine()


def current_engine() -> Engine:
    """The engine that a pass started here would use."""
    inside = running_work.get()
    return _chosen.get() or (_installed if inside is None or inside.finished else inside.engine)


def _after_fork_in_child() -> None:
    for engine in _engines:
        for work in engine._active:
            work.finished |= work.loop is not None  # so that code which was inside it no longer is
        engine._forget_work()  # its threads and loops stayed in the parent


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
