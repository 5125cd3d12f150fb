"""Connections for one message each. Dask's pool has only so many, and a running call holds one until it ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from distributed.comm.core import connect
from distributed.core import send_recv

_borrowed: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # how many of each pool's connections we hold or await


async def exchange(
    pool: Any, address: str, message: dict[str, Any], may_queue: bool = False, on_send: Callable[[], None] | None = None
) -> Any:
    """Send a message and get the answer. Unless it `may_queue`, it gets its own connection if the pool is busy."""

    async def over(comm: Any) -> Any:
        if on_send is not None:
            on_send()
        return await send_recv(comm, **{"serializers": pool.serializers, "deserializers": pool.deserializers} | message)

    if not (may_queue or _has_room(pool, address)):
        own = await connect(address, pool.timeout, pool.deserialize, **pool.connection_args)  # type: ignore[no-untyped-call]
        try:
            return await over(own)
        finally:
            own.abort()
    _borrowed[pool] = _borrowed.get(pool, 0) + 1
    try:
        comm = await pool.connect(address)
        try:
            return await over(comm)
        finally:
            pool.reuse(address, comm)
    finally:
        _borrowed[pool] -= 1


def _has_room(pool: Any, address: str) -> bool:
    """Half is left to Dask, since a worker's heartbeats need the same pool."""
    if _borrowed.get(pool, 0) >= pool.limit // 2:
        return False
    return not pool.semaphore.locked() or any(not comm.closed() for comm in pool.available.get(address, ()))
