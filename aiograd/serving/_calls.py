"""Calls that wait to be served in a batch."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Coroutine, Hashable, Iterable
from typing import Any

from aiograd._scheduler import as_failure, context_outside_work, is_own_cancel
from aiograd._values.errors import Overloaded
from aiograd._values.mode import DEFAULT_MODE, set_mode


class Call:
    """One example or question, with a future for each caller that waits for it. It is served only while one does."""

    __slots__ = ("futures", "inputs", "key", "target")

    def __init__(self, inputs: Any, target: Any = None, key: Hashable = None) -> None:
        self.inputs, self.target, self.key = inputs, target, key
        self.futures: list[asyncio.Future[Any]] = []

    def is_wanted(self) -> bool:
        """Cancelling a task cancels its future at once, so this never lags behind."""
        futures = self.futures
        return not (futures[0].done() if len(futures) == 1 else all(map(asyncio.Future.done, futures)))

    def answer(self, result: Any) -> None:
        for future in self.futures:
            if not future.done():
                future.set_result(result)

    def fail(self, error: BaseException) -> None:
        for future in self.futures:
            if not isinstance(error, Exception):
                future.cancel()
            elif not future.done():
                future.set_exception(error)


class Waiting:
    """The calls that have not been taken into a batch, oldest first. One whose callers have left frees its place."""

    def __init__(self, op: str, most: int) -> None:
        self._op, self._most = op, most
        self._calls: OrderedDict[Call, None] = OrderedDict()
        self._repeats = 0  # callers that wait for a call which somebody else has made
        self.changed = asyncio.Event()
        self.is_closing = False

    def __len__(self) -> int:
        return len(self._calls)

    async def wait_for(self, call: Call) -> Any:
        """Queue the call, or join those who already wait for it."""
        if len(self._calls) + self._repeats >= self._most:
            raise Overloaded(f"{self._op}: {self._most} calls are waiting; try again later, or raise max_waiting")
        future, is_repeat = asyncio.get_running_loop().create_future(), bool(call.futures)
        call.futures.append(future)
        self._repeats += is_repeat
        if not is_repeat:
            self._calls[call] = None
            self.changed.set()
        try:
            return await future
        finally:
            self._repeats -= is_repeat
            if future.cancelled() and not call.is_wanted():
                self._calls.pop(call, None)
            elif future.cancelled():
                call.futures.remove(future)
            del future, call  # or an error's traceback would hold a cycle, and with it the batch

    def take(self, most: int) -> list[Call]:
        batch: list[Call] = []
        while self._calls and len(batch) < most:
            if (call := self._calls.popitem(last=False)[0]).is_wanted():
                batch.append(call)
        return batch

    def fail_all(self, error: BaseException, also: Iterable[Call] = ()) -> None:
        for call in (*also, *self.take(len(self))):
            call.fail(error)

    def put_back(self, calls: Iterable[Call]) -> None:
        for call in reversed([call for call in calls if call.is_wanted()]):
            self._calls[call] = None
            self._calls.move_to_end(call, last=False)

    async def next_change(self) -> None:
        self.changed.clear()
        await self.changed.wait()

    def close(self) -> None:
        self.is_closing = True
        self.changed.set()


def as_users_error(error: BaseException) -> Exception:
    """What user code has raised. A cancel of the server itself, or Ctrl-C, is raised again."""
    if isinstance(error, asyncio.CancelledError) and not is_own_cancel(error):
        error = as_failure(error)
    if isinstance(error, Exception):
        return as_failure(error)  # type: ignore[return-value]
    raise error


def start_server(coroutine: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    """A task that has the caller's engine and context variables, but none of its modes."""
    context = context_outside_work()
    context.run(set_mode, DEFAULT_MODE)
    return asyncio.Task(coroutine, context=context, name=name)
