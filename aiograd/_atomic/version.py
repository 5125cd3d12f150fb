"""Version counters, which let a node tell that memory it saved has been written to."""

from __future__ import annotations

import os
from collections.abc import Callable
from threading import get_ident
from typing import NoReturn

from aiograd._atomic.lock import LOCK


class Version:
    """Shared by all tensors on one piece of memory.

    A node notes `ended` before its forward kernel and compares it with `begun` after its backward one. They are
    equal only if no write overlapped that whole span, whichever thread made it.
    """

    # Class-level defaults, because every op makes one of these and few are ever written to.
    begun = 0
    ended = 0
    aliased = False  # something besides the first tensor may refer to the memory

    def write(self, action: Callable[[], object], expected: int | None = None) -> bool:
        """Run `action` as one write. False, and nothing done, if `begun` is no longer as `expected`.

        Not a context manager, whose exit Ctrl-C can skip: a write that never ended would fail every later pass.
        """
        key, entry = object(), (self, get_ident())
        try:
            with LOCK:  # Ctrl-C lands only at a call, so here and in `_end` it cannot part the count from the entry
                if expected is not None and expected != self.begun:
                    return False
                self.begun += 1
                _open_writes[key] = entry
            action()
        finally:
            try:
                _end(key)
            except BaseException:
                _end(key)
                raise
        return True


class _InferenceVersion(Version):
    """Inference tensors count no writes, so the read that saving needs is what refuses them."""

    @property
    def ended(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "an inference tensor has no version counter, so it cannot be saved for backward; "
            "use its .clone(), made outside inference_mode"
        )

    def write(self, action: Callable[[], object], expected: int | None = None) -> bool:
        action()
        return True


INFERENCE: Version = _InferenceVersion()
_open_writes: dict[object, tuple[Version, int]] = {}  # each with its thread


def _end(key: object) -> None:
    with LOCK:
        if key in _open_writes:
            _open_writes[key][0].ended += 1
            del _open_writes[key]


def _end_writes_of_lost_threads() -> None:
    """They would never end in a forked child, and a commit waits for them."""
    for key, (_, thread) in _open_writes.copy().items():
        if thread != get_ident():
            _end(key)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_writes_of_lost_threads)
