"""What some state is at one moment between two steps. Taking it is all that a save does on the caller's thread."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiograd._atomic import LOCK, Seen, keep_trying
from aiograd._graph.base import alias, values_of, wrap
from aiograd._ops.core.conversion import is_column
from aiograd._ops.factories import as_tensor
from aiograd._tensor import Tensor
from aiograd._values.memory import address, current
from aiograd._values.routines import HEAVY
from aiograd.serialization._library import too_deep

_SCALARS = frozenset({type(None), bool, int, float, str, *np.sctypeDict.values()})


class Held:
    """A tensor of the state. `memory` is equal for tied ones."""

    def __init__(self, tensor: Tensor) -> None:
        self.seen = Seen.now(alias(tensor))
        array = values_of(self.seen.tensor)
        self.memory = (tensor.device, address(array), array.shape, array.strides, array.dtype)


@dataclass
class HeldRows:
    """A sparse tensor of the state."""

    shape: tuple[int, ...]
    indices: Held
    values: Held


@dataclass
class Unfit:
    """An array or a column of the state that no tensor can hold. It is refused once its path is known."""

    error: Exception


def _holds_numbers(value: Any) -> bool:
    """Whether it is an array or a column that is to be saved as a tensor."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return type(value) not in _SCALARS and is_column(value)


class FrozenState:
    """`state` has copies of the containers, with a `Held` for each tensor. Only small tensors are copied."""

    def __init__(self, op: str, state: Any) -> None:
        self.op = op
        try:
            keep_trying(lambda: self._try_take(state))
        except RecursionError:
            raise self.too_deep() from None

    def too_deep(self) -> ValueError:
        return ValueError(f"{self.op}: the state contains itself, or is {too_deep()}; flatten it")

    def _try_take(self, state: Any) -> bool:
        """False if another thread is in the middle of a write to a small tensor."""
        self._held: list[Held] = []
        with LOCK:
            self.state, budget = self._frozen(state), 4 * HEAVY
            # Running statistics change in place with every forward pass, which must not spoil a save.
            for held in sorted(self._held, key=lambda held: held.seen.array.size):
                tensor, array, *_ = held.seen
                budget -= array.size
                if budget < 0:
                    break
                if not held.seen.is_unwritten():
                    return False
                with current(tensor.device):
                    held.seen = Seen.now(wrap(array.copy(), tensor.device))
        return True

    def _frozen(self, value: Any) -> Any:
        """What cannot be saved stays as it is, to be refused later. Scalars are copied without a Python loop."""
        kind = type(value)
        if kind is dict or (kind is not list and kind is not tuple and isinstance(value, Mapping)):
            if _SCALARS.issuperset(map(type, value.values())):
                return dict(value)
            return {key: self._frozen(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            items = value if _SCALARS.issuperset(map(type, value)) else map(self._frozen, value)
            return list(items) if isinstance(value, list) else tuple(items)
        if isinstance(value, Tensor) and value.is_sparse:
            rows = value.coalesce()
            return HeldRows(tuple(rows.shape), self._frozen(rows.indices()), self._frozen(rows.values()))
        if _holds_numbers(value):
            try:
                value = as_tensor(value)
            except (TypeError, ValueError) as error:
                return Unfit(error)
        if isinstance(value, Tensor):
            self._held.append(held := Held(value))
            return held
        return value
