"""Everything that changes how ops record, as one immutable value in one context variable.

One value, so that an op pays for a single lookup and a single `plain` test however many features exist.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias, TypeVar

from aiograd._values.interpreters import Interpreter

T = TypeVar("T")
SavedHooks: TypeAlias = tuple[Callable[[Any], Any], Callable[[Any], Any]]


class Mode:
    """Never changed once it is current. The defaults are on the class, so a copy carries only what differs."""

    grad = True
    inference = False
    anomaly = False
    check_nan = True
    evaluating = False  # every module's `training` reads False
    default_device: Any = None  # of factories; None means cpu
    saved_hooks: SavedHooks | None = None
    # By a module's id and the name of its table of parameters or buffers: what this task has in place of that.
    module_tables: dict[tuple[int, str], dict[str, Any]] | None = None
    caches: tuple[Any, ...] = ()  # of parametrized tensors: one for each `parametrize.cached` block around this task
    interpreters: tuple[Interpreter, ...] = ()  # the newest last

    # What every op reads is in slots, which are quicker.
    __slots__ = ("__dict__", "plain", "records", "replaced", "watched")

    def __init__(self, fields: dict[str, Any], watched: bool) -> None:
        self.__dict__ = fields
        self.watched = watched  # ops check for a cancel
        self.records = self.grad and not self.inference
        self.plain = not (self.inference or self.anomaly or self.saved_hooks)
        self.replaced = None
        if stack := self.interpreters:
            self.plain &= not any([each.sees_ops for each in stack])
            self.replaced = stack[0].replaced

    def replace(self, **changes: Any) -> Mode:
        watched = changes.pop("watched", self.watched)
        return Mode(self.__dict__ | changes, watched)

    def interpret(self, event: str, carry_out: Callable[..., T], *args: Any) -> T:
        """Send an event through the interpreters, and then to `carry_out`."""
        for interpreter in self.interpreters:
            carry_out = partial(getattr(interpreter, event), carry_out)
        return carry_out(*args)

    @property
    def transforms(self) -> bool:
        """See `Interpreter.transforms`."""
        return bool(self.interpreters) and any([each.transforms for each in self.interpreters])

    def hider_of(self, value: object) -> Interpreter | None:
        """The newest interpreter for which the value is a stand-in."""
        return next((each for each in reversed(self.interpreters) if each.hides(value)), None)

    def differentiates(self, tensor: Any, *, in_reverse: bool) -> bool:
        """See `Interpreter.differentiates`."""
        stack = self.interpreters
        return bool(stack) and any([each.differentiates(tensor, in_reverse=in_reverse) for each in stack])

    def interpreters_without(self, interpreter: Interpreter) -> tuple[Interpreter, ...]:
        return tuple([each for each in self.interpreters if each is not interpreter])


DEFAULT_MODE = Mode({}, watched=False)
_mode: ContextVar[Mode] = ContextVar("aiograd.mode", default=DEFAULT_MODE)
current_mode = _mode.get
set_mode = _mode.set


def change_mode(**changes: Any) -> dict[str, Any]:
    """Change some fields, and return the changes that undo it.

    Undoing by value, because `ContextVar.reset` raises when a generator is resumed in another context.
    """
    mode = current_mode()
    set_mode(mode.replace(**changes))
    return {name: getattr(mode, name) for name in changes}


STARTS_BACKWARD = "runs a backward pass"


def announce(effect: str) -> None:
    """See `Interpreter.effect`."""
    for interpreter in current_mode().interpreters:
        interpreter.effect(effect)


class changed_mode:
    """`change_mode` for one block."""

    __slots__ = ("_changes",)

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._changes = change_mode(**self._changes)

    def __exit__(self, *exception: object) -> None:
        set_mode(current_mode().replace(**self._changes))


def interpreting(*interpreters: Interpreter, **changes: Any) -> changed_mode:
    """`changed_mode` with further interpreters on top."""
    return changed_mode(interpreters=(*current_mode().interpreters, *interpreters), **changes)
