"""Checks of the arguments that hold many tensors, which the layers above share."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

from aiograd._ops.core.arguments import data_of
from aiograd._tensor.tensor import Tensor


def check_awaited(op: str, argument: str, value: object) -> None:
    """Comes before any check for an iterable, which a future is too."""
    if inspect.isawaitable(value):
        raise TypeError(f"{op}: {argument} is a {type(value).__name__}; await it, and pass its result")


def tensor_list(op: str, argument: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """One tensor or an iterable of them, as a list."""
    check_awaited(op, argument, tensors)
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for each in given:
        data_of(each, op, f"each of the {argument}")
    return given
