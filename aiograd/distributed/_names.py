"""Hosts that any client can find by name. The scheduler keeps the names, and a named host outlives its client."""

from __future__ import annotations

from typing import Any

from aiograd.distributed._route import Route
from aiograd.distributed._wire import Locator

_TABLE = "aiograd names"  # in the scheduler's metadata


async def find_named(client: Any, name: str) -> Locator | None:
    return await replace_named(client, name, None, None)


async def replace_named(client: Any, name: str, old: Locator | None, new: Locator | None) -> Locator | None:
    """Give the name to `new`, but only if `old` still has it. Returns who has it afterwards.

    So of several processes that race, exactly one succeeds, and there is no lock for one that dies to leave behind.
    """

    async def ask() -> Locator | None:
        return await client.run_on_scheduler(_replace, name, old, new)  # type: ignore[no-any-return]

    holder = await Route(client).on_loop(ask)
    return holder and Locator(*holder)


def _replace(name: str, old: Locator | None, new: Locator | None, dask_scheduler: Any) -> Locator | None:
    holders: dict[str, Locator] = dask_scheduler.task_metadata.setdefault(_TABLE, {})
    if holders.get(name) == old:
        if old is not None:
            dask_scheduler.client_releases_keys([holders.pop(name).key], _TABLE)
        if new is not None:
            dask_scheduler.client_desires_keys([new.key], _TABLE)
            holders[name] = new
    return holders.get(name)
