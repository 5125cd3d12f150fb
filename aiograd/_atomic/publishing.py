"""Compute aside, publish if nothing has moved, else compute again.

Nothing is locked during the computing, so nobody waits for another thread or loop, which may be blocked or closed.
"""

from __future__ import annotations

import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from aiograd._atomic.lock import LOCK

# A function written in C, and its arguments.
Action: TypeAlias = tuple[Any, ...]
_RACES_TO_LOSE = 4
# The writes that are under way outside the lock: the counts that each has begun, and its thread.
open_writes: dict[object, tuple[dict[Any, int], int]] = {}


def publish(actions: Iterable[Action]) -> None:
    """Perform all actions in one C-level call. Python handles Ctrl-C only between bytecodes, so not in here."""
    deque(itertools.starmap(operator.call, actions), maxlen=0)


def attempts(try_publish: Callable[[], bool], compute: Callable[[], object]) -> Iterator[None]:
    """Yields whenever the caller is to compute, wherever it likes, and ends once `try_publish` has succeeded.

    Whoever keeps losing the race gets to `compute` under the lock, unless a write has to be waited for anyway.
    """
    for lost in itertools.count(1):
        yield
        if try_publish():
            return
        if lost >= _RACES_TO_LOSE:
            with LOCK:
                if not open_writes:
                    compute()
                    if try_publish():
                        return
            time.sleep(0)


def keep_trying(try_publish: Callable[[], bool], compute: Callable[[], object] = tuple) -> None:
    """`attempts`, computing on this thread."""
    for _ in attempts(try_publish, compute):
        compute()
