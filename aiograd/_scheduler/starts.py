"""The ration of passes that may be set up in one turn of a loop, and the line for it."""

from __future__ import annotations

import asyncio
from time import monotonic

from aiograd._scheduler.async_calls import call_on
from aiograd._scheduler.cancels import Waiter
from aiograd._scheduler.fair_queue import FairQueue

STARTS_PER_TURN = 8  # together about as long as a slice
_LOST_TURN_SECONDS = 1.0


class Starts:
    def __init__(self) -> None:
        self._taken = 0  # in this turn; while it is not 0, `_next_turn` is scheduled
        self._scheduled_at = 0.0
        self._line: FairQueue[Waiter] = FairQueue()

    def take_one(self, loop: asyncio.AbstractEventLoop) -> bool:
        """False if this turn has none left; `queue` then gives one in a later turn."""
        now = monotonic()
        # Ctrl-C can cut the callback short, and the loop may be run again afterwards. A spare one does no harm.
        if not self._taken or now - self._scheduled_at > _LOST_TURN_SECONDS:
            call_on(loop, self._next_turn, loop)
            self._scheduled_at = now
        self._taken += 1
        return self._taken <= STARTS_PER_TURN

    def queue(self, loop: asyncio.AbstractEventLoop, priority: float) -> asyncio.Future[None]:
        waiter = Waiter(priority, loop.create_future())
        self._line.append(waiter)
        return waiter.granted

    def _next_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._taken = 0
        while self._line and self._taken < STARTS_PER_TURN:
            granted = self._line.popleft().granted
            if not granted.done():
                self.take_one(loop)
                granted.set_result(None)
