"""Keeps a fork and a call of BLAS or LAPACK apart.

OpenBLAS stops its threads before a fork, even under a call that is using them, and the process then hangs for good.

Each thread has a lock of its own that it holds during such a call. A call takes that lock and then looks for a fork;
a fork announces itself and then waits until it has seen each lock free. It takes `LOCK` only after that, and
whoever it might be waiting for is let through, so calls and `LOCK` may nest either way round.
"""

from __future__ import annotations

import _thread
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from aiograd._atomic import LOCK

T = TypeVar("T")

_forks: list[None] = []  # an entry for each fork under way
_call_locks: set[weakref.ref[Any]] = set()


class _ThisThread(threading.local):
    """A thread's call lock, which a fork can find for as long as the thread lives."""

    is_forking = False

    def __init__(self) -> None:
        self.call_lock: Any = threading.RLock()
        _call_locks.add(weakref.ref(self.call_lock, _call_locks.discard))


_this_thread = _ThisThread()


def between_forks(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, during which no other thread forks."""
    call_lock = _this_thread.call_lock
    while True:
        with call_lock:
            if not _forks:
                return function(*args)
        # A fork waits for the call that this one interrupts, and for `LOCK`, so it waits for this one too.
        if call_lock._is_owned() or LOCK._is_owned() or _this_thread.is_forking:  # type: ignore[attr-defined]
            return function(*args)
        time.sleep(0.001)


def _wait_for_calls() -> None:
    """Python ignores what a hook raises and forks anyway, so a signal must not cut this short."""
    raised = None
    while True:
        try:
            for reference in _call_locks.copy():
                if (call_lock := reference()) is not None:
                    with call_lock:
                        pass
            break
        except BaseException as error:
            raised = error
    if isinstance(raised, KeyboardInterrupt):
        threading.Thread(target=_interrupt_after_forks, daemon=True).start()
    elif raised is not None:
        raise raised


def _interrupt_after_forks() -> None:
    while _forks:
        time.sleep(0.001)
    time.sleep(0.01)  # for the hooks that come after ours, which would lose it again
    _thread.interrupt_main()


def _forget_other_threads() -> None:
    _call_locks.intersection_update([weakref.ref(_this_thread.call_lock)])


if hasattr(os, "register_at_fork"):
    # Hooks for `before` run last to first, so these run before the one that takes `LOCK`.
    # Those that change state run no Python code, in which a Ctrl-C could land.
    os.register_at_fork(before=_wait_for_calls, after_in_child=_forget_other_threads)
    os.register_at_fork(before=partial(_forks.append, None), after_in_parent=_forks.pop, after_in_child=_forks.clear)
    _forking, _forked = (partial(setattr, _this_thread, "is_forking", value) for value in (True, False))
    os.register_at_fork(before=_forking, after_in_parent=_forked, after_in_child=_forked)
