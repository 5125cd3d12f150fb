"""Where each buffer lives during a call.

What Python sees has an array of its own. What the backward program needs lies in one arena, which the node keeps. All
else shares a second arena, in which a buffer takes the place of those that are no longer needed.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from aiograd._capture.native.statements import Buffer
from aiograd._values.interrupt import check_cancelled

ALIGNMENT = 64


class Step(Protocol):
    def reads(self) -> list[Buffer]: ...

    def writes(self) -> list[Buffer]: ...


class Plan(NamedTuple):
    lifetimes: dict[Buffer, tuple[int, int]]  # the first and the last step that uses each
    saved_bytes: int
    scratch_bytes: int


class _Arena:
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
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for at, buffers in enumerate([*([*step.reads(), *step.writes()] for step in steps), results]):
        check_cancelled()
        for buffer in buffers:
            lifetimes[buffer] = lifetimes.get(buffer, (at,))[0], at
    changes = sorted(
        (when[is_end], is_end, number, buffer)
        for number, (buffer, when) in enumerate(lifetimes.items())
        if buffer.given is None and not buffer.is_own
        for is_end in (False, True)
    )
    saved, scratch = _Arena(), _Arena()
    for _, is_end, _, buffer in changes:
        check_cancelled()
        if not is_end:
            buffer.offset = (saved if buffer.is_saved else scratch).take(_bytes_of(buffer))
        elif not buffer.is_saved:
            scratch.give_back(buffer.offset or 0, _bytes_of(buffer))
    return Plan(lifetimes, saved.size, scratch.size)
