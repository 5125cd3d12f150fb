"""Grad and inference mode. Each belongs to the task or thread that set it."""

from __future__ import annotations

from typing import Any, Self, overload

from aiograd._values.mode import current_mode
from aiograd._values.mode_switch import F, ImmediateSwitch, ModeSwitch
from aiograd.autograd._arguments import checked_flag

__all__ = [
    "enable_grad",
    "inference_mode",
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "no_grad",
    "set_grad_enabled",
]


def is_grad_enabled() -> bool:
    """Whether ops in this task record their history."""
    return current_mode().grad


def is_inference_mode_enabled() -> bool:
    """Whether this task is inside `inference_mode`."""
    return current_mode().inference


class _BareDecorator(ModeSwitch):
    """Lets `@no_grad` stand for `@no_grad()`."""

    @overload
    def __new__(cls, mode: bool = ...) -> Self: ...
    @overload
    def __new__(cls, mode: F) -> F: ...  # type: ignore[misc]
    def __new__(cls, mode: Any = True) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)


class no_grad(_BareDecorator):
    """Ops record no history inside this block or function."""

    def __init__(self) -> None:
        super().__init__(grad=False)


class enable_grad(_BareDecorator):
    """Ops record their history inside this block or function, also within `no_grad`."""

    def __init__(self) -> None:
        super().__init__(grad=True)


class inference_mode(_BareDecorator):
    """Like `no_grad`, and the tensors made inside can never be saved for a backward pass."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(inference=checked_flag(mode, "inference_mode", "mode"), grad=not mode)
        self.mode = mode


class eval_mode(_BareDecorator):
    """Every module's `training` reads False inside this block or function, for this task only."""

    def __init__(self) -> None:
        super().__init__(evaluating=True)


class set_grad_enabled(ImmediateSwitch):
    """Turn recording on or off: at once when called, or for a block or a function."""

    def __init__(self, mode: bool) -> None:
        super().__init__(grad=checked_flag(mode, "set_grad_enabled", "mode"))
        self.mode = mode
