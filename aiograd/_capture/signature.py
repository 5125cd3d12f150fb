"""Arguments and results, taken apart into their tensors and a hashable form of all the rest."""

from __future__ import annotations

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from aiograd._graph.base import TensorBase, new
from aiograd._values.devices import Device

# A tensor's number; `(type, parts)` for a sequence; `(type, parts, keys)` for a mapping or a record;
# `(None, type, value, sign)` for a plain value; or an `Opaque`.
Form: TypeAlias = Any

_PLAIN = frozenset({type(None), type(...), bool, int, float, str, bytes, range, Device})
_ALSO_PLAIN = (np.dtype, np.number, np.bool_, enum.Enum)


class Opaque:
    """Any other object, which is equal only to itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Opaque and other.value is self.value


def _is_record(kind: Any) -> bool:
    """Whether its attributes are all there is to it. A transform is not, since it is compared by identity."""
    is_distribution = hasattr(kind, "batch_shape") and kind.__module__.startswith("aiograd.distributions")
    return kind.__new__ is object.__new__ and (is_distribution or dataclasses.is_dataclass(kind))


class Parts:
    """The tensors and the opaque objects that `form_of` has met."""

    __slots__ = ("numbers", "objects", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.objects: list[object] = []
        self.numbers: dict[int, int] = {}  # by the tensors' ids

    def form_of(self, value: Any) -> Form:
        if isinstance(value, TensorBase):
            number = self.numbers.setdefault(id(value), len(self.tensors))
            if number == len(self.tensors):
                self.tensors.append(value)
            return number
        kind = type(value)
        if kind is tuple or kind is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
            return kind, tuple(map(self.form_of, value))
        if kind in _PLAIN or isinstance(value, _ALSO_PLAIN):
            return None, kind, value, value == 0 and str(value)  # which tells -0.0 from 0.0
        if kind is dict or kind is OrderedDict:
            return kind, tuple(map(self.form_of, value.values())), tuple(value)
        if kind is slice:
            return kind, tuple(map(self.form_of, (value.start, value.stop, value.step)))
        if _is_record(kind) and hasattr(value, "__dict__"):
            return kind, tuple(map(self.form_of, vars(value).values())), tuple(vars(value))
        self.objects.append(value)
        return Opaque(value)


def rebuilt(form: Form, tensors: Sequence[Any]) -> Any:
    """The value that has this form, with these tensors in it."""
    if type(form) is int:
        return tensors[form]
    if type(form) is Opaque:
        return form.value
    if (kind := form[0]) is None:
        return form[2]
    parts = [rebuilt(part, tensors) for part in form[1]]
    if len(form) == 2:
        return kind(*parts) if kind is slice or hasattr(kind, "_make") else kind(parts)
    if issubclass(kind, dict):
        return kind(zip(form[2], parts))
    made = new(kind)
    vars(made).update(zip(form[2], parts))
    return made
