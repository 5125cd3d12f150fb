"""Lanes, which run the routines of some work on one device, each part in a place that is allowed to run it."""

from __future__ import annotations

import inspect
from collections import deque
from time import perf_counter
from typing import Any, Protocol

from aiograd._scheduler.work import Work
from aiograd._values.devices import Device
from aiograd._values.interrupt import this_thread
from aiograd._values.memory import finish, gpu
from aiograd._values.routines import Place, Routine, Strand, UserCall


class Backlog(Protocol):
    """Further things for a lane to do, such as the nodes of a pass that are ready on its device."""

    def has_work(self) -> bool: ...

    def run(self, lane: Lane, place: Place, deadline: float) -> Place | None:
        """As `Lane.run`, for whatever needs no routine. It ends early by calling `lane.begin`."""


class Lane:
    """The part of some work that is on one device: a backward task.

    It runs in one place at a time, so what it owns needs no lock. Only `resumed` is added to from elsewhere.
    """

    current: Strand | None = None
    backlog: Backlog | None = None
    subject: Any = None  # of what is running now, for errors
    scheduled = False  # queued or running
    needed_thread = False  # whether the last run did anything that the loop could not have

    def __init__(self, work: Work, device: Device) -> None:
        self.work = work
        self.device = device
        self.resumed: deque[Strand] = deque()  # back from async user code

    def begin(self, routine: Routine[object], subject: Any = None) -> None:
        self.current = Strand(routine, subject, self.resumed)

    def has_work(self) -> bool:
        return bool(self.current or self.resumed or (self.backlog and self.backlog.has_work()))

    def run(self, place: Place, deadline: float) -> Place | None:
        """Run until the deadline. Returns the place needed to go on, or None if there is nothing to run."""
        least = max(self.work.least_place, Place.KERNEL_THREAD) if self.device.is_cuda else self.work.least_place
        if place < least:
            wish = None if self.current is None else self.current.wish
            if isinstance(wish, UserCall) and not wish.is_async:  # a kernel thread would only send it back
                least = Place.USER_THREAD
            return least if self.has_work() and not self.work.halted else None
        self.needed_thread |= least > Place.LOOP
        try:
            if self.device.is_cuda:
                return self._run_on_gpu(place, deadline)
            return self.work.kernel_context().run(self._run, place, deadline)
        except BaseException as error:
            self.work.fail(error, self.subject)
            return None
        finally:
            self.subject = None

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
                needed = None if self.backlog is None else self.backlog.run(self, place, deadline)
                if self.current is None:
                    return needed
            needed = self._advance(self.current, place, deadline)
            if needed is not None:
                return needed
            if perf_counter() > deadline:
                return Place.LOOP if self.has_work() else None
        return None

    def _advance(self, strand: Strand, place: Place, deadline: float) -> Place | None:
        self.subject = strand.subject
        while not self.work.halted:
            wish = strand.wish
            if isinstance(wish, UserCall):
                if not wish.is_async and place < Place.USER_THREAD:
                    return Place.USER_THREAD
                strand.wish = Place.LOOP
                if not self._call(strand, wish):
                    self.current = None
                    return None
                continue
            if wish > place:
                return wish
            self.needed_thread |= wish > Place.LOOP
            result, strand.result = strand.result, None
            try:
                strand.wish = strand.routine.send(result)
            except StopIteration:
                self.current = None
                return None
            if strand.wish is Place.LOOP and perf_counter() > deadline:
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
            this_thread.watch = outer.for_other(self.work)
        try:
            result = context.run(call.function, *call.args)
        finally:
            this_thread.watch = outer
        if inspect.isawaitable(result):
            driver.start_async(strand, result, context)
            return False
        strand.result = result
        return True
