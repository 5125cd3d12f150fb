"""How this process reaches actors: over the connections of its Dask client or worker."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from distributed import Client, get_worker
from distributed.core import Status
from distributed.protocol.serialize import to_serialize

from aiograd.distributed._activity import Activity
from aiograd.distributed._connections import exchange
from aiograd.distributed._wire import Locator, Reply, Request, from_message, to_message

T = TypeVar("T")

# How long a wait lasts before the scheduler is asked whether the worker is still there.
CHECK_SECONDS = 0.2
# Of Dask's serialisers, the quickest for bytes, and the one for all else.
_SERIALIZERS = ("msgpack", "pickle")
# These go on while nobody uses a host, so they do not keep the scheduler from its idle timeout.
_UPKEEP = ("renew", "release")


class Route:
    """A client or worker whose connections are used, always from its own loop."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self.loop: asyncio.AbstractEventLoop = node.loop.asyncio_loop
        self.most_calls: int = node.rpc.limit
        self.sent: set[str] = set()  # the ids of calls that have got a connection, until their callers take them out
        self._is_client = isinstance(node, Client)
        self._activity = Activity(partial(_ask_scheduler, node))

    @classmethod
    def current(cls, locator: Locator) -> Route:
        for find in (get_worker, Client.current):
            try:
                return cls(find())
            except ValueError:
                pass
        raise RuntimeError(f"{locator}: this copy of a handle has no Dask client; open a Client to the same cluster")

    def check_open(self, op: object) -> None:
        if self._node.rpc.status is not Status.running or not self.loop.is_running():
            raise RuntimeError(f"{op}: the Dask client is not running; work inside `async with Client(...) as client`")

    async def on_loop(self, function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """Connections belong to one loop, and a blocking pass or a synchronous client's user is on another."""
        if asyncio.get_running_loop() is self.loop:
            return await function(*args)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(*args), self.loop))

    async def execute(self, locator: Locator, request: Request) -> Reply:
        """Call the actor. Raises OSError if its worker cannot be reached, and KeyError if the actor is not there.

        This is the message that `distributed.Actor` sends. That class is not used because it binds to the default
        client, cannot be cancelled, and never answers if the actor has gone from a live worker.
        """
        self.check_open(locator)  # it may have waited for its turn
        content = to_message(request)
        args = [content if isinstance(content, bytes) else to_serialize(content)]  # type: ignore[no-untyped-call]
        message = {"op": "actor_execute", "function": "serve", "actor": locator.key, "args": args}
        on_send = None if request.call_id is None else partial(self.sent.add, request.call_id)
        # A worker's calls would hold up its heartbeats, and the calls that they make in turn.
        may_queue = self._is_client and request.call_id is not None
        # What a worker asks is part of a client's call, or of a task.
        with self._activity if self._is_client and request.method not in _UPKEEP else nullcontext():
            answer = await self._deliver(locator.worker, message, may_queue, on_send)
        if answer["status"] != "OK":
            raise answer["exception"]
        return Reply(*from_message(answer["result"]))

    async def _deliver(
        self, worker: str, message: dict[str, Any], may_queue: bool, on_send: Callable[[], None] | None
    ) -> Any:
        node = self._node
        if getattr(node, "direct_to_workers", None) is not False:
            return await exchange(node.rpc, worker, message | {"serializers": _SERIALIZERS}, may_queue, on_send)
        proxied = {"op": "proxy", "worker": worker, "msg": message}
        try:
            return await exchange(node.rpc, node.scheduler.address, proxied, may_queue, on_send)
        except Exception as error:
            # The scheduler does not unpickle a worker's error, and passes on only its repr.
            if type(error) is Exception and str(error).startswith("KeyError("):
                raise KeyError(message["actor"]) from error
            raise

    async def workers(self) -> list[str]:
        """The addresses that the scheduler knows."""
        return sorted(await _ask_scheduler(self._node, "ncores"))


async def _ask_scheduler(node: Any, op: str, **arguments: Any) -> Any:
    if node.scheduler is None or node.rpc.status is not Status.running:
        raise RuntimeError("the Dask client is not running; work inside `async with Client(...) as client`")
    return await exchange(node.rpc, node.scheduler.address, {"op": op, **arguments})
