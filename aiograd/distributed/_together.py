"""Awaiting calls to several hosts at once."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def all_or_first_error(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Await all at once. The first error cancels the others, and is raised itself once they have ended."""
    listed = list(calls)
    if len(listed) == 1:
        return [await listed[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks: list[asyncio.Task[T]] = [group.create_task(call) for call in listed]  # type: ignore[arg-type]
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first
