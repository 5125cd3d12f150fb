"""The future of a pass that was started without being awaited."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterator, Generator
from typing import Any, NamedTuple, TypeVar

from aiograd._backward.backward_pass import Pass
from aiograd._backward.life import phases_of
from aiograd._backward.request import Request
from aiograd._graph.node import name_of
from aiograd._scheduler import LoopDriver, call_on, outlast_cancels, raise_as_it_is, resolve

T = TypeVar("T")
_NODES_IN_REPR = 5


class Progress(NamedTuple):
    """Nodes run, and nodes to run. `total` is 0 until the pass has been planned."""

    done: int
    total: int


class GraphTask(asyncio.Task[T]):
    """A running backward pass, from `start_backward` or `start_grad`. It is done only once it has unwound."""

    def __init__(self, driver: LoopDriver) -> None:
        if not (isinstance(driver, LoopDriver) and isinstance(driver.work, Pass)):
            raise TypeError("a GraphTask cannot be constructed; call start_backward() or start_grad()")
        self._driver, self._pass = driver, driver.work
        self._cancel_messages: list[Any] = []
        self._watchers: set[asyncio.Future[None]] = set()
        self._coroutine = driver.drive(phases_of(self._pass, driver, plans_first=True))  # for the total of its progress
        super().__init__(self._coroutine, loop=driver.loop, name=f"aiograd pass {self._pass.id}")
        self.add_done_callback(GraphTask._tell_watchers)

    @property
    def progress(self) -> Progress:
        """How far the pass has come."""
        state = self._pass.state
        if state is None or not state.is_planned:
            return Progress(0, 0)
        return Progress(sum(each.done for each in state.devices.values()), state.total)

    @property
    def committed(self) -> bool:
        """Whether the pass has written its gradients. If not, it has changed no `.grad`."""
        return self._pass.committed

    def cancel(self, msg: Any = None) -> bool:
        """Stop the pass. Callable from any thread; the first message is the one that is kept."""
        if self.done():
            return False
        self._cancel_messages.append(msg)
        self._pass.stop()
        # Never before its first step, which would skip the code that unwinds it.
        started = inspect.getcoroutinestate(self._coroutine) != inspect.CORO_CREATED
        if started and asyncio._get_running_loop() is self.get_loop():
            return self._deliver_cancel()
        return call_on(self.get_loop(), self._deliver_cancel)

    def _deliver_cancel(self) -> bool:
        return super().cancel(self._cancel_messages[0])

    def pause(self) -> None:
        """Start no further node, and do not commit, until `resume()`. Nodes that are running finish."""
        self._pass.set_paused(True)

    def resume(self) -> None:
        """Go on after `pause()`."""
        self._pass.set_paused(False)

    async def watch(self) -> AsyncIterator[Progress]:
        """Yield the progress each time it has changed, until the pass ends. Await the task for its outcome."""
        last = Progress(0, 0)
        while True:
            ended, progress = self.done(), self.progress
            if progress != last:
                last = progress
                yield progress
            elif ended:
                return
            else:
                await self._next_change(progress=True)

    async def _next_change(self, progress: bool = False) -> None:
        change: asyncio.Future[None] = self.get_loop().create_future()
        self._watchers.add(change)
        if progress:
            self._driver.on_progress = self._tell_watchers
        try:
            await change
        finally:
            self._watchers.discard(change)

    def _tell_watchers(self) -> None:
        self._driver.on_progress = None
        for watcher in self._watchers:
            resolve(watcher)

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    __iter__ = __await__

    async def _wait(self) -> T:
        try:
            try:
                while not self.done():
                    await self._next_change()
            except asyncio.CancelledError as arrived:
                cancel, error = arrived, self._pass.error
            else:
                return self.result()
            self.cancel(*cancel.args[:1])
            cancel = await outlast_cancels(self.done, self._next_change, cancel) or cancel
            cancel.__context__ = error if self.cancelled() else self.exception()
            raise_as_it_is(cancel)
        finally:
            self = cancel = error = None  # type: ignore[assignment]  # or the traceback would hold a cycle

    def __repr__(self) -> str:
        backward, (done, total) = self._pass, self.progress
        if self.done():
            return f"<GraphTask {backward.outcome} {done}/{total} nodes committed={backward.committed}>"
        states = {"stopping": backward.stopped, "paused": backward.paused, "queued": backward.waiting, "running": True}
        status, calls = next(filter(states.get, states)), self._driver.calls
        nodes = [strand.subject for strand in (calls.unfinished.copy() if calls else ())]
        for lane in self._driver.lanes:
            current, here = lane.current, backward.state and backward.state.devices[lane.device]
            ready = here.ready[:1] if here else []
            nodes.append(lane.subject or (current and current.subject) or (ready[0][1] if ready else None))
        names = sorted(name_of(node) for node in nodes if node is not None)
        more = f" and {len(names) - _NODES_IN_REPR} more" if len(names) > _NODES_IN_REPR else ""
        waiting = f" waiting on {', '.join(names[:_NODES_IN_REPR])}{more}" if names else ""
        return f"<GraphTask {status} {done}/{total} nodes{waiting}>"


def start_pass(request: Request) -> GraphTask[Any]:
    return GraphTask(LoopDriver(Pass(request)))
