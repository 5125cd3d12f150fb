"""Checks of values, as ops, so that whoever records the ops of a call and replays them gets its errors too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from aiograd._ops.core.declare import Op
from aiograd._ops.core.view_link import DetachOp
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class CheckingOp(Op):
    """An op whose kernel raises errors that are already worded for the user."""

    def kernel_error(self, error: Exception, values: Sequence[Any]) -> Exception:
        return error


class _Check(CheckingOp, DetachOp):
    """An op that only checks, and gives its argument's memory on."""


def _passed(x: Array, check: Callable[..., None], arguments: tuple[Any, ...]) -> Array:
    check(x, *arguments)
    return x


_check = _Check("check", _passed)


def checked(input: Tensor, check: Callable[..., None], *arguments: Any) -> Tensor:
    """`input` without its history, once `check(array, *arguments)` has raised nothing."""
    return _check(input, check, arguments)
