"""Steps of one optimizer on one loop take turns, or they would keep redoing each other's work."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import AsyncIterator

from aiograd._atomic import LOCK
from aiograd._scheduler.cancels import Waiter, resolve
from aiograd._scheduler.fair_queue import FairQueue
from aiograd._scheduler.loop_driver import LoopDriver


class _Line:
    def __init__(self) -> None:
        self.waiting: FairQueue[Waiter] = FairQueue()
        self.first: Waiter | None = None

    def advance(self) -> None:
        self.first = self.waiting.popleft() if self.waiting else None
        if self.first is not None and not self.first.granted.get_loop().is_closed():
            resolve(self.first.granted)


# A line lives as long as a step is in it, and that step keeps alive the two objects whose ids are the key.
_lines: weakref.WeakValueDictionary[tuple[int, int], _Line] = weakref.WeakValueDictionary()


@contextlib.asynccontextmanager
async def turn(owner: object, driver: LoopDriver) -> AsyncIterator[None]:
    """Wait for the steps of `owner` that come first. The wait ends early if the driver's work is stopped."""
    with LOCK:
        line = _lines.setdefault((id(owner), id(driver.loop)), _Line())
    waiter = Waiter(driver.work.priority, driver.loop.create_future())
    try:
        if line.first is None:
            line.first = waiter
        else:
            line.waiting.append(waiter)
            await driver.wait_for(waiter.granted)
        yield
    finally:
        if line.first is waiter:
            line.advance()
        else:
            line.waiting.remove(waiter)
