"""The calls of one process to a remote Learner, which cross in batches."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any

from aiograd._scheduler import outlast_cancels, raise_as_it_is
from aiograd.distributed._learner_host import Sent
from aiograd.distributed._link import Lease, Link
from aiograd.distributed._wire import Reply
from aiograd.serving._calls import start_server


class Session:
    """One message travels at a time, so what is called meanwhile makes the next, and no cancel overtakes its call.

    Replies come back by a request of their own, since one call may have to wait for later ones. Once a message has
    failed, so have all calls, and the session is over.
    """

    def __init__(self, link: Link) -> None:
        self._link, self._lease = link, Lease(link)
        self.id = self._lease.id
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Reply]] = {}  # of all calls that are not over
        self._unsent: dict[int, Sent] = {}
        self._cancelled: list[int] = []
        self._awaited: set[int] = set()  # those that the host is known to have
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._is_first = True
        self.error: Exception | None = None

    async def call(self, method: str, arguments: bytes) -> Any:
        """A cancel is raised once the Learner has let go of the call."""
        number, reply = next(self._numbers), asyncio.get_running_loop().create_future()
        self._replies[number], self._unsent[number] = reply, (number, method, arguments)
        self._keep_running(self._send)
        try:
            await asyncio.shield(reply)
        except asyncio.CancelledError as arrived:
            cancel = arrived
        else:
            value, failure = reply.result()
            if isinstance(failure, Exception):
                raise failure.with_traceback(None)  # the session's, which all its callers raise
            if failure is not None:
                raise failure.exception(self._link.locator)
            return value
        if self._unsent.pop(number, None) is not None:
            del self._replies[number]
        elif not reply.done():
            self._cancelled.append(number)
            self._keep_running(self._send)
            cancel = await outlast_cancels(reply.done, lambda: asyncio.shield(reply), cancel) or cancel
        raise_as_it_is(cancel)

    def _keep_running(self, method: Any) -> None:
        if (task := self._tasks.get(method.__name__)) is None or task.done():
            self._tasks[method.__name__] = task = start_server(method(), "aiograd remote learner")
            task.add_done_callback(self._ended)

    async def _send(self) -> None:
        while self._unsent or self._cancelled:
            calls, cancelled, self._unsent, self._cancelled = [*self._unsent.values()], self._cancelled, {}, []
            await self._link.ask("send", self._lease.id, self._is_first, calls, cancelled)
            self._is_first = False
            self._awaited.update(number for number, _, _ in calls if number in self._replies)
            self._keep_running(self._receive)

    async def _receive(self) -> None:
        while self._awaited:
            for number, reply in await self._link.ask("receive", self._lease.id):
                self._awaited.discard(number)
                self._replies.pop(number).set_result(reply)

    def _ended(self, task: asyncio.Task[None]) -> None:
        error = RuntimeError(f"{self._link.locator}: the calls were cut off") if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self.close(error)

    def close(self, error: Exception) -> None:
        """The host cancels what it still has."""
        self.error = self.error or error
        self._unsent, self._cancelled, self._awaited = {}, [], set()
        for task in self._tasks.values():
            task.cancel()
        while self._replies:
            self._replies.popitem()[1].set_result(Reply(None, self.error))  # type: ignore[arg-type]
        self._lease.release()
