"""What the caller of failed work gets: the first error itself, with notes."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from aiograd._values.errors import Cancelled


def as_failure(error: BaseException) -> BaseException:
    """Replace what would hang a future, or pass for the caller's own cancel."""
    if isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit):
        failure = RuntimeError(f"user code raised {type(error).__name__}; catch it where it is raised")
    elif isinstance(error, Cancelled | asyncio.CancelledError):
        failure = RuntimeError(
            "user code was cancelled by something other than its caller, such as a future that it awaited; "
            "catch the CancelledError there, or cancel the call itself"
        )
    else:
        return error
    failure.__cause__ = error
    return failure


def add_note(error: BaseException, note: str) -> None:
    """Works on any exception, also a frozen one, and never raises."""
    with suppress(Exception):
        notes = list(getattr(error, "__notes__", ()))
        # Deeply nested passes, or one exception object raised by many, would otherwise repeat it without end.
        if note not in notes:
            vars(error)["__notes__"] = [*notes, note]
