"""The optimizer state of parameters that are alike in it, as one step reads and replaces it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from aiograd._atomic import Action, Version
from aiograd._graph.base import new
from aiograd._tensor import Tensor
from aiograd._values.devices import CPU, Device
from aiograd._values.dtypes import Array, DType, float16, float32, float64, get_default_dtype

# The entries that are one number for a whole parameter.
SCALARS = frozenset({"step", "mu_product"})


def scalar_dtype(name: str) -> DType:
    """As PyTorch's state dicts hold it."""
    return float64 if name != "step" and get_default_dtype() == float64 else float32


def working_dtype(parameter: DType) -> DType:
    """Of a rule's arithmetic and its state. In float16 the square of 256 is infinite, and the usual `eps` is 0."""
    return float32 if parameter == float16 else parameter


def state_device(parameter: Tensor, name: str) -> Device:
    """Rules read a scalar as a number, which on a GPU would mean a wait for each parameter."""
    return CPU if name in SCALARS and parameter._device.is_cuda else parameter._device


class NewState:
    """Of parameters on one device, whose entries have the same names and step count. Make it under the lock.

    `old` has a column of tensors for each of the `known` names that they have.
    """

    __slots__ = ("_entries", "_new", "_seen", "_states", "old", "parameters")

    def __init__(self, states: dict[Tensor, dict[str, Any]], parameters: list[Tensor], known: frozenset[str]) -> None:
        self._states, self.parameters = states, parameters
        self._entries: list[Any] = [*map(states.get, parameters)]
        self._seen = self._contents()
        self._new: dict[str, list[Tensor]] = {}
        self.old: dict[str, list[Tensor]] = {}
        for name, entry in (self._entries[0] or {}).items():
            if name in known and isinstance(entry, Tensor):
                self.old[name] = [*map(operator.itemgetter(name), self._entries)]

    def _contents(self) -> list[object]:
        entries = [*filter(None, self._entries)]
        return [*chain.from_iterable(entries), *chain.from_iterable(map(dict.values, entries))]

    def set(self, name: str, arrays: Sequence[Array]) -> None:
        device, column = state_device(self.parameters[0], name), []
        for array in arrays:  # `wrap`, written out
            column.append(tensor := new(Tensor))
            tensor._data, tensor._device, tensor._writes, tensor._edge, tensor._state = (
                array,
                device,
                Version(),
                None,
                None,
            )
        self._new[name] = column

    def set_scalar(self, name: str, value: float) -> None:
        self.set(name, [*map(np.array, repeat(value, len(self.parameters)), repeat(scalar_dtype(name)))])

    def actions(self) -> list[Action] | None:
        """None if the entries are others by now."""
        seen, contents = self._seen, self._contents()
        if len(seen) != len(contents) or not all(map(operator.is_, seen, contents)):
            return None
        if not all(map(operator.is_, map(self._states.get, self.parameters), self._entries)):
            return None
        rows = map(zip, repeat(self._new), zip(*self._new.values()))
        return [
            (operator.setitem, self._states, parameter, dict(row)) if entries is None else (entries.update, row)
            for parameter, entries, row in zip(self.parameters, self._entries, rows)
        ]
