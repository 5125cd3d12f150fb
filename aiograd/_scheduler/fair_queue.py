"""The order in which waiting work is served, on the loop and on threads alike."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from typing import Generic, Protocol, TypeVar

# How often the longest-waiting item may be passed over for a higher priority before it is served anyway.
MAX_OVERTAKES = 16


class Prioritised(Protocol):
    """Its priority does not change while it is queued."""

    @property
    def priority(self) -> float: ...


T = TypeVar("T", bound=Prioritised)


class FairQueue(Generic[T]):
    """Higher priority first, first come first served among equals, and nothing starves."""

    def __init__(self) -> None:
        self._by_age: OrderedDict[int, tuple[int, T]] = OrderedDict()  # ticket and item, by the item's id
        self._by_priority: list[tuple[float, int, int]] = []  # a heap; entries that have left are skipped when met
        self._tickets = itertools.count()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def append(self, item: T) -> None:
        ticket = next(self._tickets)
        self._by_age[id(item)] = ticket, item
        heapq.heappush(self._by_priority, (-item.priority, ticket, id(item)))

    def popleft(self) -> T:
        key = oldest = next(iter(self._by_age))
        if self._overtakes < MAX_OVERTAKES:
            while not self._is_queued(entry := heapq.heappop(self._by_priority)):
                pass
            key = entry[2]
        self._overtakes = 0 if key == oldest else self._overtakes + 1
        return self._take(key)

    def remove(self, item: T) -> bool:
        return id(item) in self._by_age and self._take(id(item)) is item

    def _is_queued(self, entry: tuple[float, int, int]) -> bool:
        return entry[2] in self._by_age and self._by_age[entry[2]][0] == entry[1]

    def _take(self, key: int) -> T:
        _, item = self._by_age.pop(key)
        if len(self._by_priority) > 2 * len(self._by_age) + MAX_OVERTAKES:
            self._by_priority = sorted(filter(self._is_queued, self._by_priority))
        return item
