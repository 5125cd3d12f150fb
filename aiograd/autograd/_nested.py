"""Tensors, or values of other kinds, anywhere in nested lists, tuples and dicts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from aiograd._tensor import Tensor


def replace_leaves(value: Any, change: Callable[[Any], Any], kinds: type | tuple[type, ...] = Tensor) -> Any:
    """`value` with `change` applied to each leaf of the given kinds.

    A container in which nothing changes is not copied, so that it keeps its class and its owner sees writes to it.
    """
    if isinstance(value, kinds):
        return change(value)
    is_dict = isinstance(value, dict)
    if not (is_dict or type(value) in (list, tuple) or hasattr(value, "_make")):
        return value
    old = value.values() if is_dict else value
    new = [replace_leaves(each, change, kinds) for each in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new)) if is_dict else getattr(value, "_make", type(value))(new)


def leaves_of(value: Any, kinds: type | tuple[type, ...] = Tensor) -> list[Any]:
    found: list[Any] = []
    replace_leaves(value, found.append, kinds)
    return found


def refill(structure: Any, values: Iterator[Any], kinds: type = Tensor) -> Any:
    """`structure` with its leaves replaced by `values`, in the order of `leaves_of`."""
    return replace_leaves(structure, lambda _: next(values), kinds)
