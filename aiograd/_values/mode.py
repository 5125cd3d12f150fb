"""Everything that changes how ops record, as one immutable value in one context variable.

One value, so that an op pays for a single lookup and a single `plain` test however many features exist.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

SavedHooks: TypeAlias = tuple[Callable[[Any], Any], Callable[[Any], Any]]


class Mode:
    """Never changed once it is current. The defaults are on the class, so a copy carries only what differs."""

    grad = True
    inference = False
    anomaly = False
    check_nan = True
    saved_hooks: SavedHooks | None = None
    dual_level: Any = None  # the open forward-mode level
    substitute: Callable[[Any], Any] | None = None  # sees, and may replace, each operand; for checkpoints
    draws: Any = None  # records or replays random draws; for checkpoints
    own_writes: list[Any] | None = None  # collects the versions that a Function's own code writes to

    # What every op reads is in slots, which are quicker.
    __slots__ = ("__dict__", "plain", "records", "watched")

    def __init__(self, fields: dict[str, Any], watched: bool) -> None:
        self.__dict__ = fields
        self.watched = watched  # ops check for a cancel
        self.records = self.grad and not self.inference
        self.plain = not (self.inference or self.anomaly or self.saved_hooks or self.dual_level or self.substitute)

    def replace(self, **changes: Any) -> Mode:
        watched = changes.pop("watched", self.watched)
        return Mode(self.__dict__ | changes, watched)


_DEFAULT = Mode({}, watched=False)
_mode: ContextVar[Mode] = ContextVar("aiograd.mode", default=_DEFAULT)
current_mode = _mode.get
set_mode = _mode.set


def change_mode(**changes: Any) -> dict[str, Any]:
    """Change some fields, and return the changes that undo it.

    Undoing by value, because `ContextVar.reset` raises when a generator is resumed in another context.
    """
    mode = current_mode()
    set_mode(mode.replace(**changes))
    return {name: getattr(mode, name) for name in changes}


class changed_mode:
    """`change_mode` for one block."""

    __slots__ = ("_changes",)

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._changes = change_mode(**self._changes)

    def __exit__(self, *exception: object) -> None:
        set_mode(current_mode().replace(**self._changes))
