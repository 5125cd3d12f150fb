"""Where a batch's forward pass runs."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from aiograd._capture import capture
from aiograd._scheduler import offload
from aiograd._values.devices import Device
from aiograd.serving._rows import Arguments


class BatchCaller:
    """Calls a function on batches, off the loop; or captured, and then on the loop where that is quicker than a thread.

    Args:
        label: what the profiler calls it.
        sizes: how many sizes of batch it keeps programs for; 0 for no capture.
    """

    def __init__(self, label: str, function: Callable[..., Any], sizes: int, has_users_collate: bool) -> None:
        self.captured = capture(function) if sizes else None
        if self.captured is not None:
            self.captured._most_programs += sizes
        self._function, self._may_be_quick = self.captured or function, not has_users_collate
        self._label, self._was_quick = label, False

    async def __call__(self, gather: Callable[[], Arguments], finish: Callable[[Any], Any], device: Device) -> Any:
        """`finish(function(...))`, on what `gather` gives. Whatever the function returns to be awaited is."""
        captured, arguments = self.captured, None
        if captured is not None and self._was_quick and (quick := captured._if_quick(*(arguments := gather()))):
            return finish(quick())

        def call() -> Any:
            args, kwargs = arguments or gather()
            self._was_quick = self._may_be_quick and captured is not None and bool(captured._if_quick(args, kwargs))
            result = self._function(*args, **kwargs)
            return _once_awaited(result, finish) if inspect.isawaitable(result) else finish(result)

        call.__name__ = self._label
        return await offload(call, device=device)


async def _once_awaited(result: Awaitable[Any], finish: Callable[[Any], Any]) -> Any:
    return finish(await result)
