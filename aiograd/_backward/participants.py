"""Other parties to a pass's commit, such as remote workers that have staged gradients of their own."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, Protocol, TypeVar

from aiograd._scheduler.cancels import outlast_cancels
from aiograd._scheduler.work import context_outside_work

T = TypeVar("T")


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
    calls = [_tell(participant, step) for participant in participants]
    if len(calls) == 1:  # the usual case, which needs no further task
        return await calls[0]
    errors = [error for error in await asyncio.gather(*calls, return_exceptions=True) if error is not None]
    for later in errors[1:]:
        errors[0].add_note(f"another participant's {step} failed with {later!r}")
    if errors:
        raise errors[0]


async def _tell(participant: Participant, step: str) -> None:
    try:
        await getattr(participant, step)()
    except asyncio.CancelledError as cancel:
        if is_own_cancel(cancel):
            raise
        raise RuntimeError(
            f"a participant's {step} was cancelled by something other than its pass, such as a future that it "
            "awaited; catch the CancelledError there"
        ) from cancel


def is_own_cancel(error: BaseException) -> bool:
    """Whether this task has been cancelled, as opposed to something that it awaited."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


async def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine to its end whatever cancels arrive meanwhile. A cancel is raised afterwards."""
    # A context outside the pass, or what the coroutine starts would be cancelled with it.
    task = asyncio.get_running_loop().create_task(coroutine, context=context_outside_work())
    cancel = await outlast_cancels(task.done, lambda: asyncio.wait([task]))
    if cancel is not None:
        cancel.__context__ = None if task.cancelled() else task.exception()
        raise cancel
    return task.result()


async def settle(participants: Iterable[Participant], step: str) -> None:
    """Tell every participant the outcome, which no cancel may keep from any of them."""
    await run_to_end(tell_all(participants, step))
