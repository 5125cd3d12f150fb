"""Passes that are called in a crowd are set up a few in each turn of the loop, or together they would stall it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

from aiograd._backward.life import drive, open_pass
from aiograd._backward.request import Request
from aiograd._scheduler.async_calls import call_on
from aiograd._scheduler.cancels import running_loop
from aiograd._scheduler.engine import Engine, current_engine
from aiograd._scheduler.executor import scheduler_of
from aiograd._scheduler.starts import Starts
from aiograd._scheduler.work import Work, current_work

CROWD = 16  # passes and other work in flight


class _Ticket(Work):
    """Takes a pass's place in its engine at once, so that it is admitted, counted and cancelled as if it had begun."""

    is_pass = True
    parent = None
    stopped = halted = False

    def __init__(self, engine: Engine, priority: float) -> None:
        self.engine = engine
        self.priority = priority
        self.children = set()
        self.awaited: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self.awaited is not None:
            call_on(self.awaited.get_loop(), self.awaited.cancel)


def awaited_pass(request: Request) -> Coroutine[Any, Any, Any]:
    """The whole life of a pass, for the caller to await directly."""
    engine = current_engine()
    if len(engine._active) >= CROWD and _may_wait(request, engine):
        loop = running_loop(request.op)
        starts = scheduler_of(loop, engine._drop_work_of_closed_loops).starts
        if not starts.take_one(loop):
            return _after_waiting(request, engine, loop, starts)
    return drive(open_pass(request, engine))


def _may_wait(request: Request, engine: Engine) -> bool:
    """Not if it is urgent, or if instruments or a parent must know the pass itself from its first moment."""
    is_ordinary = isinstance(request.priority, int | float) and request.priority <= 0
    return is_ordinary and not engine._instruments and current_work() is None


async def _after_waiting(request: Request, engine: Engine, loop: asyncio.AbstractEventLoop, starts: Starts) -> Any:
    ticket = _Ticket(engine, request.priority)
    engine._enter(ticket, loop, request.op)
    try:
        ticket.awaited = ticket.admission or starts.queue(loop, ticket.priority)
        if not ticket.stopped:
            await ticket.awaited
        ticket.raise_if_stopped(asyncio.CancelledError)
        driver = open_pass(request, engine, instead_of=ticket)
    except BaseException as error:
        request.roots, request.grads = [], []  # the traceback would keep the graph
        engine._leave(ticket, "failed" if isinstance(error, Exception) else "cancelled")
        raise
    return await drive(driver)
