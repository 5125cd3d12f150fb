"""Other parties to a pass's commit, such as remote workers that have staged gradients of their own."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Protocol

from aiograd._scheduler import is_own_cancel, run_to_end


class Participant(Protocol):
    """Joins a pass with `autograd.join_pass`. The pass ends with exactly one of `commit` and `abort`."""

    async def prepare(self) -> None:
        """Every node has run. Raise if a commit could not succeed; the pass then fails with nothing committed."""

    async def commit(self) -> None:
        """The local gradients have been committed. A cancel does not interrupt this."""

    async def abort(self) -> None:
        """The pass failed or was cancelled, and none of its nodes is running. A cancel does not interrupt this."""


async def tell_all(participants: Iterable[Participant], message: str) -> None:
    """Give every participant the message at once. The first error is raised once all have answered."""
    calls = [_tell(participant, message) for participant in participants]
    if len(calls) == 1:  # the usual case, which needs no further task
        return await calls[0]
    errors = [error for error in await asyncio.gather(*calls, return_exceptions=True) if error is not None]
    for later in errors[1:]:
        errors[0].add_note(f"another participant's {message} failed with {later!r}")
    if errors:
        raise errors[0]


async def _tell(participant: Participant, message: str) -> None:
    try:
        await getattr(participant, message)()
    except asyncio.CancelledError as cancel:
        if is_own_cancel(cancel):
            raise
        raise RuntimeError(
            f"a participant's {message} was cancelled by something other than its pass, such as a future that it "
            "awaited; catch the CancelledError there"
        ) from cancel


async def settle(participants: Iterable[Participant], message: str) -> None:
    """Tell every participant the outcome, which no cancel may keep from any of them."""
    await run_to_end(tell_all(participants, message))
