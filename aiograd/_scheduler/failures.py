"""What the caller of failed work gets: the first error itself, with notes on where it arose and what followed."""

from __future__ import annotations

import asyncio
import traceback
from contextlib import suppress

from aiograd._graph.node import Node, name_of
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


def annotate(first: BaseException | None, error: BaseException, node: Node | None) -> None:
    """Say where `error` arose: on itself, or on the `first` error if there has been one."""
    where = "" if node is None else f" in {name_of(node)}"
    if first is None and node is not None:
        add_note(error, f"raised{where} during a backward pass")
        extras = node._as_output()[0]._extras
        if extras is not None and extras.call_site is not None:
            add_note(error, f"{name_of(node)} was made by this forward call:\n{extras.call_site}")
    elif first is not None and first is not error:
        add_note(first, f"the same pass later failed{where} with {traceback.format_exception_only(error)[0].strip()}")


def add_note(error: BaseException, note: str) -> None:
    """Works on any exception, also a frozen one, and never raises."""
    with suppress(Exception):
        notes = list(getattr(error, "__notes__", ()))
        # Deeply nested passes, or one exception object raised by many, would otherwise repeat it without end.
        if note not in notes:
            vars(error)["__notes__"] = [*notes, note]
