"""Other parties to a pass's commit, such as remote workers that have staged gradients of their own."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Protocol

from aiograd._engine.waiting import outlast_cancels
from aiograd._engine.work import context_outside_work


class Participant(Protocol):
    """Joins a pass with `autograd.join_pass`. The pass ends with exactly one of `commit` and `abort`."""

    async def prepare(self) -> None:
        """Every node has run. Raise if a commit could not succeed; the pass then fails with nothing committed."""

    async def commit(self) -> None:
        """The local gradients have been committed. A cancel does not interrupt this."""

    async def abort(self) -> None:
        """The pass failed or was cancelled, and none of its nodes is running. A cancel does not interrupt this."""


async def tell_all(participants: Iterable[Participant], step: str) -> None:
    """Take one step with every participant at once. The first error is raised once all have answered."""
    calls = [getattr(participant, step)() for participant in participants]
    results = await asyncio.gather(*calls, return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException)]
    for later in errors[1:]:
        errors[0].add_note(f"another participant's {step} failed with {later!r}")
    if errors:
        raise errors[0]


async def settle(participants: Iterable[Participant], step: str) -> None:
    """`tell_all`, to its end whatever cancels arrive meanwhile. A cancel is raised afterwards."""
    # A context outside the pass, or what the participants start would be cancelled with it.
    task = asyncio.get_running_loop().create_task(tell_all(participants, step), context=context_outside_work())
    cancel = await outlast_cancels(task.done, lambda: asyncio.wait([task]))
    if cancel is not None:
        cancel.__context__ = None if task.cancelled() else task.exception()
        raise cancel
    task.result()
