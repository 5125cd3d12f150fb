"""Those who must be told what a joint write is about to change, such as snapshots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from aiograd._atomic.version import Version
from aiograd._values.dtypes import Array
from aiograd._values.memory import compute

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class Before(NamedTuple):
    """What a tensor holds until a write."""

    tensor: Tensor
    array: Array
    version: Version | None  # None if the write goes into `array`; then `overwritten` has what is lost
    rows: Array | None = None  # the only ones that change
    overwritten: Array | None = None

    @classmethod
    def overwriting(cls, tensor: Tensor) -> Before:
        return cls(tensor, tensor._data, None, None, compute(lambda array: array.copy(order="K"), tensor._data))


class Witness(Protocol):
    """It is in `witnesses` for as long as it cares. Its methods are called under the lock, so they must be quick."""

    def note(self, changes: Mapping[int, Before]) -> None:
        """Just before the write; by the tensors' ids."""

    def needs_whole(self, tensor: Tensor) -> bool:
        """Whether it would rather have the tensor's array to itself than be told of further rows."""


witnesses: set[Witness] = set()


def tell_witnesses(changes: Mapping[int, Before]) -> None:
    for witness in witnesses.copy():
        witness.note(changes)
