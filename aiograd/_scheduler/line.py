"""Waiting for admission, to an engine or to something that work uses one at a time."""

from __future__ import annotations

import asyncio
from typing import Protocol

from aiograd._scheduler.fair_queue import FairQueue


class Waiter(Protocol):
    """Work that is halted while it waits, as if paused. So waiting needs no future, and stops as all else does."""

    priority: float
    loop: asyncio.AbstractEventLoop | None

    def set_waiting(self, waiting: bool) -> None: ...


class Line:
    """Whoever has joined is either admitted or waiting, until it leaves. Use it under the lock."""

    def __init__(self) -> None:
        self.admitted: set[Waiter] = set()
        self.waiting: FairQueue[Waiter] = FairQueue()

    def join(self, waiter: Waiter, slots: int) -> None:
        if len(self.admitted) < slots:
            self.admitted.add(waiter)
        else:
            self.waiting.append(waiter)
            waiter.set_waiting(True)

    def leave(self, waiter: Waiter) -> None:
        """Harmless for one that is not in the line."""
        if waiter in self.admitted:
            self.admitted.remove(waiter)
            while self.waiting:
                first = self.waiting.popleft()
                if first.loop is not None and not first.loop.is_closed():
                    self.admitted.add(first)
                    return first.set_waiting(False)
        elif self.waiting.remove(waiter):
            waiter.set_waiting(False)
