"""Checks of the arguments that hold many tensors, which the layers above share."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from aiograd._ops.core.arguments import data_of
from aiograd._tensor.tensor import Tensor

Tensors: TypeAlias = Tensor | Iterable[Tensor] | Mapping[Any, Tensor | None]


def check_awaited(op: str, argument: str, value: object) -> None:
    """Comes before any check for an iterable, which a future is too."""
    if inspect.isawaitable(value):
        raise TypeError(f"{op}: {argument} is a {type(value).__name__}; await it, and pass its result")


def tensor_list(op: str, argument: str, tensors: Tensors) -> list[Tensor]:
    """One tensor, an iterable of them, or a dict's values that are not None, as a list."""
    check_awaited(op, argument, tensors)
    if isinstance(tensors, Mapping):
        tensors = [each for each in tensors.values() if each is not None]
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for each in given:
        data_of(each, op, f"each of the {argument}")
    return given
