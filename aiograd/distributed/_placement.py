"""Starting an empty host on a worker."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Iterable
from typing import Any

from distributed import Client

from aiograd.distributed._errors import WorkerLost
from aiograd.distributed._host import Host
from aiograd.distributed._link import Link
from aiograd.distributed._route import CHECK_SECONDS, Route
from aiograd.distributed._wire import Locator


def check_client(op: str, client: Client) -> None:
    if not isinstance(client, Client):
        raise TypeError(f"{op}: client must be a distributed.Client, got {type(client).__name__}; pass Client(cluster)")
    Route(client).check_open(op)


async def find_workers(op: str, client: Client, chosen: Iterable[str] | None) -> list[str]:
    """The chosen addresses, checked against the cluster's; by default all of those."""
    check_client(op, client)
    route = Route(client)
    known = await route.on_loop(route.workers)
    if not known:
        raise RuntimeError(f"{op}: the cluster has no workers; start some, and `await client.wait_for_workers(1)`")
    workers = known if chosen is None else list(chosen)
    if not workers or any(worker not in known for worker in workers):
        raise ValueError(f"{op}: cannot use the workers {workers}; choose among the addresses {known}")
    return workers


async def place(
    client: Client, workers: list[str], name: str, expiry: float, kind: type[Host] = Host, *args: Any
) -> Link:
    """Start `kind(name, expiry, *args)` on whichever of `workers` has the fewest actors."""
    route = Route(client)
    return await route.on_loop(_place, client, route, workers, name, expiry, kind, args)


async def _place(
    client: Any, route: Route, workers: list[str], name: str, expiry: float, kind: type[Host], args: tuple[Any, ...]
) -> Link:
    key = f"{name}-{uuid.uuid4().hex}"
    future = client.submit(kind, name, expiry, *args, actor=True, key=key, workers=workers)
    # Dask would wait for ever for a worker that it was told to use.
    while not future.done() and not set(workers).isdisjoint(await route.workers()):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(future.exception(), CHECK_SECONDS)
    if future.status == "error":
        raise await future.exception()
    holders = (await client.who_has([future])).get(key)
    if not holders:
        raise WorkerLost(f"remote: {', '.join(workers)} left the cluster before {name} had started; retry", workers[0])
    link = Link(Locator(holders[0], key, name, expiry), route)
    link.pinned.add(future)
    return link
