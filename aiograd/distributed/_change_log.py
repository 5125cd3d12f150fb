"""What has changed in a model since a copy of it was last brought up to date."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from aiograd import Tensor, from_numpy, nn, no_grad, offload, snapshot
from aiograd._atomic import LOCK, Before, witnesses
from aiograd._graph.base import wrap
from aiograd._graph.snapshot import current_snapshot
from aiograd._kernels.row_sparse import RowSparse
from aiograd._values.dtypes import Array
from aiograd.distributed._pickling import dumps
from aiograd.distributed._wire import Packed, pack
from aiograd.nn._extending import EXTRA_STATE

# By key of the state dict: a tensor or some of its rows, or the pickle of a module's extra state.
Changes: TypeAlias = dict[str, Packed | bytes]


class _History:
    """When a tensor last changed, as a whole and row by row. Its methods are called under the lock.

    Only steps announce their rows. Any other change shows afterwards, in the tensor's array or its count of writes.
    """

    def __init__(self, tensor: Tensor, now: int) -> None:
        self.tensor = tensor
        self.changed_at = self.whole_at = now
        self.rows_at: Array | None = None
        self._remember()

    def _remember(self) -> None:
        # Weakly, since a step copies a table whose array somebody holds.
        self._array, self._writes = weakref.ref(self.tensor._data), self.tensor._writes.settled()
        self._expects_rows = self._expects_copy = False

    def catch_up(self, now: int) -> None:
        writes, has_moved = self.tensor._writes.settled() - self._writes, self._array() is not self.tensor._data
        is_as_announced = self._expects_rows and writes == 1 and has_moved == self._expects_copy
        if (writes or has_moved) and not is_as_announced:
            self.changed_at = self.whole_at = now
        self._remember()

    def announce(self, before: Before, now: int) -> None:
        self.catch_up(now)
        self.changed_at = now
        if before.rows is None or before.array.ndim != 2:
            self.whole_at = now
            return
        if self.rows_at is None or len(self.rows_at) != len(before.array):
            self.rows_at = np.zeros(len(before.array), np.int64)
        self.rows_at[before.rows] = now
        self._expects_rows, self._expects_copy = True, before.version is not None


class ChangeLog:
    """It watches from the first request until `close`. Its clock counts requests, and it keeps nothing for a copy."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._now = 1
        self._tensors: dict[str, Tensor] = {}
        self._histories: dict[int, _History] = {}  # by the tensors' ids
        self._extra_states: dict[str, tuple[bytes, int]] = {}  # each pickled, and when it last differed

    def close(self) -> None:
        witnesses.discard(self)

    def note(self, changes: Mapping[int, Before]) -> None:
        for key in changes.keys() & self._histories.keys():
            self._histories[key].announce(changes[key], self._now)

    def needs_whole(self, tensor: Tensor) -> bool:
        return False

    async def changes_since(self, then: int) -> tuple[int, Changes]:
        """The time to ask with next (at first it is 0), and what differs, all of one step."""
        moment = snapshot()
        with LOCK:
            witnesses.add(self)
            self._catch_up()
            histories = {name: self._histories[id(tensor)] for name, tensor in self._tensors.items()}
            wanted = {
                name: (each.tensor, None if each.whole_at > then else each.rows_at)
                for name, each in histories.items()
                if each.changed_at > then
            }
            extra_states = {name: data for name, (data, changed_at) in self._extra_states.items() if changed_at > then}
            now, self._now = self._now, self._now + 1
            moment.__enter__()
        try:
            tensors = await offload(_read_all, wanted, then) if wanted else {}
            return now, {**tensors, **extra_states}
        finally:
            moment.__exit__()

    def _catch_up(self) -> None:
        tensors = self._model.state_dict(keep_vars=True)
        for name in [key for key in tensors if key.rpartition(".")[2] == EXTRA_STATE]:
            data = dumps(tensors.pop(name), f"follow: {name!r}").data  # it has no version, so only its bytes can tell
            if name not in self._extra_states or self._extra_states[name][0] != data:
                self._extra_states[name] = data, self._now
        kept = {id(each): self._histories.get(id(each)) for each in tensors.values()}
        kept |= {id(each): None for name, each in tensors.items() if self._tensors.get(name) is not each}
        self._histories = {id(each): kept[id(each)] or _History(each, self._now) for each in tensors.values()}
        self._tensors = tensors
        for history in self._histories.values():
            history.catch_up(self._now)


@no_grad()
def _read_all(wanted: Mapping[str, tuple[Tensor, Array | None]], then: int) -> dict[str, Packed]:
    return {name: pack(_read(tensor, rows_at, then)) for name, (tensor, rows_at) in wanted.items()}


def _read(tensor: Tensor, rows_at: Array | None, then: int) -> Tensor:
    """Without an alias of the tensor, which would make the next step copy it."""
    if rows_at is None:
        moment = current_snapshot()
        assert moment is not None
        return moment.copy_of(tensor)
    rows = np.flatnonzero(rows_at > then)  # also those of steps since the snapshot, which does no harm
    values = nn.functional.embedding(from_numpy(rows).to(tensor.device), tensor)._data
    return wrap(RowSparse(tuple(tensor.shape), rows, values, True), tensor.device)
