"""What has changed in a model since a copy of it was last brought up to date."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping

import numpy as np

from aiograd import Tensor, from_numpy, nn, no_grad, offload, snapshot
from aiograd._atomic import LOCK, Before, witnesses
from aiograd._graph.base import wrap
from aiograd._graph.snapshot import current_snapshot
from aiograd._kernels.row_sparse import RowSparse
from aiograd._values.dtypes import Array
from aiograd.distributed._wire import Packed, pack


class _Recent:
    """The rows of a table's last writes, by the table's count of writes before each. At most half the table's rows."""

    def __init__(self) -> None:
        self._by_count: OrderedDict[int, Array] = OrderedDict()
        self._size = 0

    def add(self, count: int, rows: Array, most: int) -> None:
        self._size += len(rows) + 1 - (len(self._by_count[count]) + 1 if count in self._by_count else 0)
        self._by_count[count] = rows
        while self._size > most:
            self._size -= len(self._by_count.popitem(last=False)[1]) + 1

    def between(self, first: int, end: int) -> list[Array] | None:
        """None if some write in between is not known to have kept to its rows."""
        is_known = 0 < end - first <= len(self._by_count) and all(
            count in self._by_count for count in range(first, end)
        )
        return [self._by_count[count] for count in range(first, end)] if is_known else None


class RowLog:
    """A copy knows each tensor by its count of writes. From the first request until `close`, this notes their rows."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tables: dict[Tensor, _Recent] = {}

    def close(self) -> None:
        witnesses.discard(self)

    def note(self, changes: Mapping[int, Before]) -> None:
        for tensor, array, _, rows, _ in changes.values():
            if tensor in self._tables and rows is None:
                self._tables[tensor] = _Recent()
            elif tensor in self._tables:
                self._tables[tensor].add(tensor._writes.begun, rows, len(array) // 2)

    def needs_whole(self, tensor: Tensor) -> bool:
        return False

    async def changes_since(self, known: Mapping[str, int]) -> dict[str, tuple[int, Packed]]:
        """Each tensor that differs, with its count: all of one step, and where possible only the rows that differ."""
        tensors, entered = self._model.state_dict(keep_vars=True), snapshot()
        with LOCK:
            witnesses.add(self)
            self._tables = {each: self._tables.get(each) or _Recent() for each in tensors.values() if each.ndim == 2}
            counts = {name: each._writes.settled() for name, each in tensors.items()}
            wanted = {
                name: self._rows(tensors[name], known.get(name), counts[name])
                for name in tensors
                if counts[name] != known.get(name)
            }
            entered.__enter__()
        try:
            return await offload(lambda: {name: (counts[name], _read(tensors[name], wanted[name])) for name in wanted})
        finally:
            entered.__exit__()

    def _rows(self, tensor: Tensor, known: int | None, count: int) -> list[Array] | None:
        return None if known is None or tensor not in self._tables else self._tables[tensor].between(known, count)


@no_grad()
def _read(tensor: Tensor, pieces: list[Array] | None) -> Packed:
    """Without an alias of the tensor, which would make the next step copy it."""
    if pieces is None:
        moment = current_snapshot()
        assert moment is not None
        return pack(moment.copy_of(tensor))
    rows = np.unique(np.concatenate(pieces))
    values = nn.functional.embedding(from_numpy(rows).to(tensor.device), tensor)._data
    return pack(wrap(RowSparse(tuple(tensor.shape), rows, values, True), tensor.device))
