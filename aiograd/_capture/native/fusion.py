"""Maps of one size become one loop, in which results pass from one to the next without going through memory.

Two maps may share a loop if each element that one writes and the other touches is touched in the same iteration, which
holds if their accesses are equal. A loop's dimensions are cut wherever any of its accesses has a break.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from aiograd._capture.native.arithmetic import weight_of
from aiograd._capture.native.statements import INDEXED_WRITES, Access, Buffer, Call, Dims, Map, Product, Statement
from aiograd._values.interrupt import check_cancelled

# Compiling a loop takes time in proportion to its weight, and each operand takes a register.
_MOST_WEIGHT = 96
_MOST_BUFFERS = 40
_SHORT = 16  # iterations of an inner loop that do not fill a vector


@lru_cache(4096)
def _cuts_of(dims: Dims) -> frozenset[int]:
    """After how many iterations the access jumps."""
    return frozenset(itertools.accumulate([size for size, _ in dims[:0:-1]], lambda a, b: a * b))


class Loop:
    """Its maps run in turn in each iteration. `stored` says, once all loops are known, which of them write."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.maps: list[Map] = []
        self.stored: list[bool] = []
        self.cuts: frozenset[int] = frozenset()
        self.row = 0
        self.weight = 0
        self.is_scalar = False  # two lanes of a vector could add to one element
        self._touched: dict[Buffer, Access | None] = {}  # None where iterations may meet each other's elements
        self._written: set[Buffer] = set()

    def sizes(self) -> list[int]:
        """Of its dimensions, outermost first."""
        ends = sorted({*self.cuts, self.size}, reverse=True)
        return [outer // inner for outer, inner in zip(ends, [*ends[1:], 1])]

    def try_add(self, map: Map) -> bool:
        op, out = map.op, map.out
        touches: list[tuple[Buffer, Access | None]] = []
        cuts = frozenset([map.row]) - {0, map.size} if map.row else frozenset()
        for at, access in enumerate((out, *map.args)):
            if type(access) is Access:
                is_irregular = (at == 2 and op == "take") or (at == 0 and (map.row or op in INDEXED_WRITES))
                touches.append((access.buffer, None if is_irregular else access))
                if len(access.dims) > 1:
                    cuts |= _cuts_of(access.dims)
        is_scalar = op == "add_at" and map.size > 1 and bool(map.args[0].dims[-1][1])  # type: ignore[union-attr]
        weight = self.weight + weight_of(op)
        if self.maps:
            if weight > _MOST_WEIGHT or len(self._touched) > _MOST_BUFFERS or is_scalar or self.is_scalar:
                return False
            for buffer, access in touches:
                is_written = buffer in self._written or (out is not None and buffer is out.buffer)
                if is_written and buffer in self._touched and (access is None or self._touched[buffer] != access):
                    return False
            if (cuts != self.cuts or map.row) and not self._can_cut(cuts, map.row):
                return False
        for buffer, access in touches:
            self._touched[buffer] = access if self._touched.get(buffer, access) == access else None
        if out is not None:
            self._written.add(out.buffer)
        self.maps.append(map)
        self.cuts, self.row, self.weight, self.is_scalar = self.cuts | cuts, self.row or map.row, weight, is_scalar
        return True

    def _can_cut(self, cuts: frozenset[int], row: int) -> bool:
        ends = sorted({*self.cuts, *cuts, self.size})
        if any([outer % inner for inner, outer in itertools.pairwise(ends)]) or {row, self.row} - {0, ends[0]}:
            return False
        longest = max(min(each, default=self.size) for each in (cuts, self.cuts))
        return ends[0] >= _SHORT or longest < 4 * _SHORT or self.size < 1024

    def settle(self, needed: set[Buffer]) -> None:
        """Drop what is not needed after it, and update `needed` to what is before it."""
        wanted: set[Access] = set()  # by later maps of the loop, which no map in between has given
        overwritten: set[Access] = set()
        kept: list[tuple[Map, bool]] = []
        for map in reversed(self.maps):
            out = map.out
            is_stored = out is not None and out.buffer in needed and out not in overwritten
            if out is None or is_stored or out in wanted:
                kept.append((map, is_stored))
                if out is not None and map.op in INDEXED_WRITES:
                    wanted.add(out)
                elif out is not None:
                    overwritten.add(out)
                    wanted.discard(out)
                wanted.update([arg for arg in map.args if type(arg) is Access])
        self.maps, self.stored = [map for map, _ in kept[::-1]], [is_stored for _, is_stored in kept[::-1]]
        needed.difference_update([map.out.buffer for map in self.maps if map.out and map.fills()])
        needed.update([access.buffer for access in wanted])


def fused(statements: Iterable[Statement], results: Collection[Buffer]) -> list[Loop | Product | Call]:
    """A map joins the last loop that it depends on, or else the last one of all, if it can."""
    steps: list[Any] = []
    last_written: dict[Buffer, int] = {}
    last_touched: dict[Buffer, int] = {}
    for statement in statements:
        check_cancelled()
        reads, writes, at = statement.reads(), statement.writes(), len(steps)
        if type(statement) is Map:
            earliest = max([*[last_written.get(x, -1) for x in reads], *[last_touched.get(x, -1) for x in writes], -1])
            for place in dict.fromkeys([earliest, at - 1]):
                loop = steps[place] if place >= 0 else None
                if type(loop) is Loop and loop.size == statement.size and loop.try_add(statement):
                    at = place
                    break
            else:
                steps.append(loop := Loop(statement.size))
                loop.try_add(statement)
        else:
            steps.append(statement)
        for buffer in writes:
            last_written[buffer] = last_touched[buffer] = at
        for buffer in reads:
            if last_touched.get(buffer, -1) < at:
                last_touched[buffer] = at

    needed = set(results)
    for step in reversed(steps):
        check_cancelled()
        if type(step) is Loop:
            step.settle(needed)
        else:
            needed.difference_update(step.writes())
            needed.update(step.reads())
    return [step for step in steps if type(step) is not Loop or step.maps]
