"""Version counters, which let a node tell that memory it saved has been written to."""

from __future__ import annotations

import os
from threading import get_ident
from typing import NoReturn

from aiograd._lock import LOCK


class Version:
    """Shared by all tensors on one piece of memory.

    A node notes `ended` before its forward kernel and compares it with `begun` after its backward one. They are
    equal only if no write overlapped that whole span, whichever thread made it.
    """

    # Class-level defaults, because every op makes one of these and few are ever written to.
    begun = 0
    ended = 0
    aliased = False  # something besides the first tensor may refer to the memory

    def begin_write(self) -> None:
        write = self, get_ident()
        with LOCK:  # Ctrl-C lands only after a call, so here and below it cannot part the count from the list
            self.begun += 1
            _open_writes.append(write)

    def end_write(self) -> None:
        self._end_write_of(get_ident())

    def _end_write_of(self, thread: int) -> None:
        with LOCK:
            if (self, thread) in _open_writes:
                self.ended += 1
                _open_writes.remove((self, thread))


class _InferenceVersion(Version):
    """Inference tensors count no writes, so the read that saving needs is what refuses them."""

    @property
    def ended(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "an inference tensor has no version counter, so it cannot be saved for backward; "
            "use its .clone(), made outside inference_mode"
        )

    def begin_write(self) -> None:
        pass

    def end_write(self) -> None:
        pass


INFERENCE: Version = _InferenceVersion()
_open_writes: list[tuple[Version, int]] = []  # each with its thread


def end_interrupted_writes() -> None:
    """End this thread's open writes, which Ctrl-C has left so. For code that would otherwise wait for them for ever."""
    for version, thread in _open_writes.copy():
        if thread == get_ident():
            version._end_write_of(thread)


def _end_writes_of_lost_threads() -> None:
    """They would never end in a forked child, and a commit waits for them."""
    for version, thread in _open_writes.copy():
        if thread != get_ident():
            version._end_write_of(thread)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_writes_of_lost_threads)
