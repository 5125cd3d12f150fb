"""How code on a device thread notices a cancel and shares the GIL with the loop."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from aiograd._values.errors import Cancelled

# Tiny NumPy calls never drop the GIL, so without a pause every socket call on the loop would wait 5 ms for it.
BREATH_SECONDS = 250e-6


class Stoppable(Protocol):
    """Work, as far as a watch knows it."""

    stopped: bool


class Watch:
    """Ties a stretch of code on one thread to the work that it is part of.

    `between_breaths` is the scheduler's chance to act in the middle of a long call. With None the code never pauses,
    as befits the thread of a blocking call.
    """

    __slots__ = ("between_breaths", "next_breath", "raised", "work")

    def __init__(self, work: Stoppable, between_breaths: Callable[[], None] | None) -> None:
        self.work = work
        self.between_breaths = between_breaths
        self.raised = False
        self.next_breath = time.perf_counter() + BREATH_SECONDS

    def for_other(self, work: Stoppable) -> Watch:
        return Watch(work, self.between_breaths)

    def check(self, holds_gil: bool = True) -> None:
        if self.work.stopped and not self.raised:
            self.raised = True  # once only, so that `finally` blocks can run ops
            raise Cancelled
        self.breathe(holds_gil)

    def breathe(self, holds_gil: bool = True) -> None:
        if self.between_breaths is not None and time.perf_counter() > self.next_breath:
            if holds_gil:
                time.sleep(0)
            self.between_breaths()
            self.next_breath = time.perf_counter() + BREATH_SECONDS


class _ThisThread(threading.local):
    """The watch of the code that runs on this thread, if any."""

    watch: Watch | None = None


this_thread = _ThisThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(this_thread).clear())


def check_cancelled() -> None:
    """Raise `aiograd.Cancelled` if the `offload` call or pass that runs this code has been cancelled.

    Every op makes this check. Call it yourself in long stretches without ops. Anywhere else it does nothing.
    """
    watch = this_thread.watch
    if watch is not None:
        watch.check()


def check_between_tiles() -> None:
    """`check_cancelled` without its pause, which a large NumPy call makes needless by dropping the GIL itself."""
    watch = this_thread.watch
    if watch is not None:
        watch.check(holds_gil=False)


@contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    previous, this_thread.watch = this_thread.watch, watch
    try:
        yield
    finally:
        this_thread.watch = previous


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A cancel lands before this block or after it, never inside."""
    check_cancelled()
    with watching(None):
        yield
