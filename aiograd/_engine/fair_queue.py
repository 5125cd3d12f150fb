"""The order in which waiting work is served, on the loop and on threads alike."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Generic, Protocol, TypeVar

# How often the longest-waiting item may be passed over for a higher priority before it is served anyway.
MAX_OVERTAKES = 16


class Prioritised(Protocol):
    @property
    def priority(self) -> float: ...


T = TypeVar("T", bound=Prioritised)


class FairQueue(Generic[T]):
    """Higher priority first, first come first served among equals, and nothing starves."""

    def __init__(self) -> None:
        self._levels: dict[float, deque[tuple[int, T]]] = {}
        self._tickets = itertools.count()
        self._overtakes = 0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def snapshot(self) -> list[T]:
        return [item for level in self._levels.copy().values() for _, item in level.copy()]

    def append(self, item: T) -> None:
        level = self._levels.get(item.priority)
        if level is None:
            level = self._levels[item.priority] = deque()
        level.append((next(self._tickets), item))
        self._length += 1

    def popleft(self) -> T:
        levels = self._levels
        priority = max(levels)
        if len(levels) > 1:
            longest_waiting = min(levels, key=lambda level: levels[level][0][0])
            self._overtakes += 1
            if priority == longest_waiting or self._overtakes > MAX_OVERTAKES:
                priority, self._overtakes = longest_waiting, 0
        else:
            self._overtakes = 0
        _, item = levels[priority].popleft()
        self._removed_from(priority)
        return item

    def remove(self, item: T) -> bool:
        level = self._levels.get(item.priority, deque())
        for position, (_, queued) in enumerate(level):
            if queued is item:
                del level[position]
                self._removed_from(item.priority)
                return True
        return False

    def _removed_from(self, priority: float) -> None:
        self._length -= 1
        if not self._levels[priority]:
            del self._levels[priority]
