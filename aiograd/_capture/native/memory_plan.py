"""Where each buffer lives during a call.

What Python sees has an array of its own. What the backward program needs lies in one arena, which the node keeps. All
else shares a second arena, in which a buffer takes the place of those that are no longer needed.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from aiograd._capture.native.statements import Buffer
from aiograd._values.interrupt import check_cancelled

ALIGNMENT = 64


class Step(Protocol):
    """A launch or a call."""

    def buffers(self) -> list[Buffer]: ...


class Plan(NamedTuple):
    """The first and the last step that uses each buffer, and the sizes of the arenas."""

    first: dict[Buffer, int]
    last: dict[Buffer, int]
    saved_bytes: int
    scratch_bytes: int


class _Arena:
    """Hands out the lowest place that fits, so that the same memory comes round again while it is in the cache."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # their starts and ends, ascending

    def take(self, size: int) -> int:
        for at, (start, end) in enumerate(self._gaps):
            if end - start >= size or end == self.size:
                self._gaps[at : at + 1] = [(start + size, end)] if start + size < end else []
                break
        else:
            start = self.size
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int, size: int) -> None:
        gaps, end = self._gaps, start + size
        at = bisect.bisect(gaps, (start, end))
        if at < len(gaps) and gaps[at][0] == end:
            end = gaps.pop(at)[1]
        if at and gaps[at - 1][1] == start:
            start = gaps.pop(at := at - 1)[0]
        gaps.insert(at, (start, end))


def _bytes_of(buffer: Buffer) -> int:
    return -(-max(buffer.size, 1) * buffer.itemsize // ALIGNMENT) * ALIGNMENT


def planned(steps: Sequence[Step], results: Sequence[Buffer]) -> Plan:
    """Sets the `offset` of each buffer that goes into an arena. `results` live to the end."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for at, buffers in enumerate(itertools.chain((step.buffers() for step in steps), [results])):
        for buffer in buffers:
            check_cancelled()
            first.setdefault(buffer, at)
            last[buffer] = at
    saved, scratch = _Arena(), _Arena()
    for at, step in enumerate(steps):
        check_cancelled()
        buffers = [each for each in dict.fromkeys(step.buffers()) if each.given is None and not each.is_own]
        for buffer in buffers:
            if first[buffer] == at:
                buffer.offset = (saved if buffer.is_saved else scratch).take(_bytes_of(buffer))
        for buffer in buffers:
            if last[buffer] == at and not buffer.is_saved:
                scratch.give_back(buffer.offset or 0, _bytes_of(buffer))
    return Plan(first, last, saved.size, scratch.size)
