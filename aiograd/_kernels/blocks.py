"""Large host arrays, in blocks of memory that are used again.

The C allocator hands a step's memory back to the system, and the next step pays a page fault for every 4 KB of it,
which costs more than most kernels. So a bounded number of blocks is kept. Every array and view in a block has that
block as its `base`, so the block's reference count says when it is free, and no code runs when an array dies.
"""

from __future__ import annotations

import math
import os
import threading
from _tracemalloc import is_tracing
from time import monotonic

import numpy as np

from aiograd._atomic import other_holders_of
from aiograd._values.dtypes import Array, DType, Shape
from aiograd._values.memory import is_host

# In bytes. The allocator recycles smaller arrays well enough by itself.
SMALLEST = 1 << 18
MOST_KEPT = 64 << 20
HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
# After this long without use, a block makes room for one of another size.
_STALE_SECONDS = 1.0


class _Block:
    """Memory for one array at a time, which begins at the aligned offset `start`."""

    __slots__ = ("memory", "start", "used_at")

    def __init__(self, capacity: int) -> None:
        # NumPy asks for huge pages for its large arrays, but the system grants them only for whole, aligned stretches.
        boundary = HUGE_PAGE if capacity >= HUGE_PAGE else _CACHE_LINE
        self.memory = np.empty(_with_slack(capacity), np.uint8)
        self.start = -self.memory.__array_interface__["data"][0] % boundary
        self.used_at = monotonic()


def _capacity_for(size: int) -> int:
    """Eight sizes to each doubling, so that batches of nearly equal size share blocks."""
    step = 1 << (size.bit_length() - 4)
    return size if size > MOST_KEPT else -(-size // step) * step


def _with_slack(capacity: int) -> int:
    if capacity < HUGE_PAGE:
        return capacity + _CACHE_LINE
    return (round(capacity / HUGE_PAGE + 0.25) + 1) * HUGE_PAGE + HUGE_PAGE // 4


class _Shelves:
    """The kept blocks, in use or free. One that has been let go never comes back.

    Wherever Ctrl-C or a fork cuts a method short, an id is in `ids` only while its block is on a shelf. Otherwise a
    later array could get that id, and `owns_its_memory` would take one of its views for the shelf.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.ids: set[int] = set()  # of their memory
        self._by_capacity: dict[int, list[_Block]] = {}  # the last used comes last
        self._room = MOST_KEPT
        self._swept_at = 0.0

    def take(self, capacity: int) -> _Block:
        now, shelf = monotonic(), self._by_capacity.get(capacity, [])
        for at in range(len(shelf) - 1, -1, -1):  # the last used is the likeliest to be in the cache
            if not other_holders_of(shelf[at], "memory"):
                block = shelf[at]
                block.used_at = now
                shelf[at:] = [*shelf[at + 1 :], block]
                return block
        if now - self._swept_at > _STALE_SECONDS / 4:
            self._swept_at = now
            self.let_go(now - _STALE_SECONDS)
        block = _Block(capacity)
        if capacity <= self._room:
            self._room -= capacity
            self._by_capacity.setdefault(capacity, []).append(block)
            self.ids.add(id(block.memory))
        return block

    def let_go(self, used_before: float) -> None:
        for capacity, shelf in self._by_capacity.items():
            while shelf and shelf[0].used_at < used_before:
                self.ids.discard(id(shelf[0].memory))
                self._room += capacity
                del shelf[0]


_shelves = _Shelves()


def host_array(shape: Shape, dtype: DType, *, zeroed: bool = False) -> Array:
    """A new row-major array."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST:
        return np.zeros(shape, dtype) if zeroed else np.empty(shape, dtype)
    capacity = _capacity_for(size)
    # Someone who traces memory wants to see what is in use, not what is kept. A finalizer may come here
    # while its own thread has the lock. `acquire(blocking=False)` would do, except that Ctrl-C can skip its release.
    if is_tracing() or _shelves.lock.locked():
        block = _Block(capacity)
        array = np.ndarray(shape, dtype, block.memory, block.start)
    else:
        with _shelves.lock:  # until the array marks the block as in use
            block = _shelves.take(capacity)
            array = np.ndarray(shape, dtype, block.memory, block.start)
    if zeroed:
        block.memory[block.start : block.start + size] = 0
    return array


def new_like(like: Array, shape: tuple[int, ...], *, zeroed: bool = False) -> Array:
    """A new row-major array with the dtype of `like`, in the same kind of memory."""
    if is_host(like):
        return host_array(shape, like.dtype, zeroed=zeroed)
    return (np.zeros_like if zeroed else np.empty_like)(like, shape=shape, order="C")


def let_go_of_unused_blocks(seconds: float | None = None) -> None:
    """Stop keeping the blocks that have not been asked for lately, or for so long."""
    with _shelves.lock:
        _shelves.let_go(monotonic() - (_STALE_SECONDS if seconds is None else seconds))


def owns_its_memory(array: Array) -> bool:
    """Whether the array has its memory to itself: as the owner, or as the only view of a hardly larger block."""
    if array.base is None:
        return True
    # Counted before looking at the shelves: a block that is let go in between then counts as shared.
    others = other_holders_of(array, "base")
    base = array.base
    if others != (id(base) in _shelves.ids) or type(base) is not np.ndarray or base.base is not None:
        return False
    most = array.nbytes if array.nbytes < SMALLEST else _with_slack(_capacity_for(array.nbytes))
    return base.nbytes <= most and array.flags.forc


def _after_fork_in_child() -> None:
    _shelves.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
