"""Noting a tensor's memory, to tell later whether it has been replaced or written to."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from aiograd._atomic.lock import LOCK
from aiograd._atomic.version import Version
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class Seen(NamedTuple):
    """A tensor's memory at one moment."""

    tensor: Tensor
    array: Array
    writes: Version
    ended: int

    @classmethod
    def now(cls, tensor: Tensor) -> Seen:
        with LOCK:
            writes = tensor._writes
            return cls(tensor, tensor._data, writes, writes.begun and writes.ended)  # inference tensors have no `ended`

    def is_current(self) -> bool:
        return self.tensor._data is self.array and self.tensor._writes is self.writes and self.is_unwritten()

    def is_unwritten(self) -> bool:
        return self.writes.begun == self.ended
