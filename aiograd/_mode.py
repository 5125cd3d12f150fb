"""Everything that changes how ops record, as one immutable value in one context variable.

One value, so that an op pays for a single lookup and a single `plain` test however many features exist.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

SavedHooks: TypeAlias = tuple[Callable[[Any], Any], Callable[[Any], Any]]


class Mode:
    __slots__ = (
        "anomaly",
        "check_nan",
        "draws",
        "dual_level",
        "grad",
        "inference",
        "own_writes",
        "plain",
        "records",
        "saved_hooks",
        "substitute",
        "watched",
    )

    def __init__(
        self,
        grad: bool = True,
        inference: bool = False,
        anomaly: bool = False,
        check_nan: bool = True,
        saved_hooks: SavedHooks | None = None,
        dual_level: Any = None,
        watched: bool = False,
        substitute: Callable[[Any], Any] | None = None,
        draws: Any = None,
        own_writes: list[Any] | None = None,
    ) -> None:
        self.grad = grad
        self.inference = inference
        self.anomaly = anomaly
        self.check_nan = check_nan
        self.saved_hooks = saved_hooks
        self.dual_level = dual_level  # the open forward-mode level
        self.watched = watched  # ops check for a cancel
        self.substitute = substitute  # sees, and may replace, each operand; for checkpoints
        self.draws = draws  # records or replays random draws; for checkpoints
        self.own_writes = own_writes  # collects the versions that a Function's backward writes to
        self.records = grad and not inference
        self.plain = not (inference or anomaly or saved_hooks or dual_level or substitute)

    def replace(self, **changes: Any) -> Mode:
        fields = {
            "grad": self.grad,
            "inference": self.inference,
            "anomaly": self.anomaly,
            "check_nan": self.check_nan,
            "saved_hooks": self.saved_hooks,
            "dual_level": self.dual_level,
            "watched": self.watched,
            "substitute": self.substitute,
            "draws": self.draws,
            "own_writes": self.own_writes,
        }
        return Mode(**(fields | changes))


_DEFAULT = Mode()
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


@contextmanager
def changed_mode(**changes: Any) -> Iterator[None]:
    undo = change_mode(**changes)
    try:
        yield
    finally:
        change_mode(**undo)
