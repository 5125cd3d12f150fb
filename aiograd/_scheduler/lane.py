"""Lanes, which run the steps of some work on one device, each step in a place that is allowed to run it."""

from __future__ import annotations

import inspect
from collections import deque
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiograd._graph.node import Node
from aiograd._values.devices import Device
from aiograd._values.interrupt import Watch, this_thread
from aiograd._values.memory import finish, gpu
from aiograd._values.steps import Place, Steps, UserCall

if TYPE_CHECKING:
    from aiograd._scheduler.work import Work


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
