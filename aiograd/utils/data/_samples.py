"""Getting samples from a dataset, any of which may still have to be awaited.

To index an async dataset only makes a coroutine, which any thread may do. So all datasets are indexed in one way, off
the loop, and whoever holds the results either awaits or discards them.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import Any

from aiograd._values.interrupt import check_cancelled
from aiograd._values.routines import abandon

END: Any = object()


async def awaited(value: Any) -> Any:
    while inspect.isawaitable(value):
        value = await value
    return value


class _Combination:
    """Awaitable. A coroutine would not do: closed before its start, it could not close its parts."""

    def __init__(self, combine: Callable[[list[Any]], Any], parts: list[Any]) -> None:
        self.combine, self.parts = combine, parts

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def _result(self) -> Any:
        try:
            for position, part in enumerate(self.parts):
                self.parts[position] = await awaited(part)
            return self.combine(self.parts)
        except BaseException:
            discard(self.parts)
            raise


def combined(combine: Callable[[list[Any]], Any], parts: list[Any]) -> Any:
    """`combine(parts)`, or an awaitable of that if any part is one."""
    if any(map(inspect.isawaitable, parts)):
        return _Combination(combine, parts)
    try:
        return combine(parts)
    except BaseException:
        discard(parts)
        raise


def discard(value: object) -> None:
    """Close the coroutines in a sample or in lists of them, so that none is reported as never awaited."""
    if isinstance(value, _Combination):
        discard(value.parts)
    elif type(value) is list:
        for each in value:
            discard(each)
    else:
        abandon(value)


def collected(samples: Iterable[Any]) -> list[Any]:
    """`list(samples)`, which a cancel stops between two of them."""
    found = []
    try:
        for sample in samples:
            found.append(sample)
            check_cancelled()
    except BaseException:
        discard(found)
        raise
    return found


def one_by_one(dataset: Any, indices: Iterable[Any]) -> list[Any]:
    # Not `map`, with which a StopIteration of the dataset would pass for the end of the batch.
    return collected(dataset[index] for index in indices)


def samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    """A list of samples, or what the dataset's `__getitems__` makes of the indices."""
    at_once = getattr(dataset, "__getitems__", None)
    return one_by_one(dataset, indices) if at_once is None else at_once(indices)


def opened(stream: AsyncIterable[Any]) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
    """Its iterator. A generator is closed at the end of the block, and so in the task that has run it."""
    if inspect.isasyncgen(iterator := aiter(stream)):
        return aclosing(iterator)
    return nullcontext(iterator)
