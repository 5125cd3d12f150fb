"""How this process reaches actors: over the connections of its Dask client or worker."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from distributed import Client, get_worker
from distributed.core import Status
from distributed.protocol.serialize import to_serialize

from aiograd.distributed._wire import Locator, Reply, Request, unwrap, wrap

T = TypeVar("T")

# How long a wait lasts before the scheduler is asked whether the worker is still there.
CHECK_SECONDS = 0.2
# Of Dask's serialisers, the quickest for bytes, and the one for all else.
_SERIALIZERS = ("msgpack", "pickle")


class Route:
    """A client or worker whose connections are used, always from its own loop."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self.loop: asyncio.AbstractEventLoop = node.loop.asyncio_loop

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
        content = wrap(request)
        args = [content if isinstance(content, bytes) else to_serialize(content)]  # type: ignore[no-untyped-call]
        message = {"function": "serve", "actor": locator.key, "args": args}
        if getattr(self._node, "direct_to_workers", None) is False:
            answer = await self._node.scheduler.proxy(worker=locator.worker, msg={"op": "actor_execute", **message})
        else:
            answer = await self._node.rpc(locator.worker).actor_execute(**message, serializers=_SERIALIZERS)
        if answer["status"] != "OK":
            raise answer["exception"]
        return Reply(*unwrap(answer["result"]))

    async def workers(self) -> list[str]:
        """The addresses that the scheduler knows."""
        return sorted(await self._node.scheduler.ncores())
