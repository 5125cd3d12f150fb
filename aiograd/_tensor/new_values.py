"""New values for many tensors, or for some of their rows: gathered aside, and published whole or not at all."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from aiograd._atomic import (
    INFERENCE,
    LOCK,
    Action,
    AllSeen,
    Before,
    Seen,
    Version,
    attempts,
    counting_writes,
    other_holders_of,
    overwriting,
    publish,
    replacing,
    tell_witnesses,
    version_of,
    witnesses,
)
from aiograd._graph.base import submit
from aiograd._kernels.blocks import owns_its_memory
from aiograd._kernels.copying import copy_into
from aiograd._kernels.row_sparse import RowSparse
from aiograd._scheduler import LoopDriver, Phases, Work
from aiograd._tensor.tensor import Tensor
from aiograd._tensor.ties import copied_together, tied_sets, version_for
from aiograd._values.devices import CPU
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Write
from aiograd._values.memory import as_array, current
from aiograd._values.quiet import quiet
from aiograd._values.routines import Place, Routine, place_for, run_here


class _Rows(NamedTuple):
    """A write of some rows. It holds neither the array nor its counter, which would make them look shared."""

    rows: Array
    old: Array
    version: weakref.ref[Version]
    settled: int


def _is_shared(tensor: Tensor) -> bool:
    """Whether somebody must go on seeing the array as it is: a view, a state dict, a save, a graph that saved it."""
    if other_holders_of(tensor, "_writes") or any([witness.needs_whole(tensor) for witness in witnesses.copy()]):
        return True
    if not tensor._writes.aliased:  # then the array's other holders are kernels, which are about to let go
        return False
    return bool(other_holders_of(tensor, "_data")) or not (
        owns_its_memory(tensor._data) and getattr(tensor._data.flags, "writeable", True)  # CuPy has no such flag
    )


class NewValues:
    """Each tensor is `read` and then `set`. They can be published only while nothing that was read has moved.

    Tensors get new memory, so that whoever has the old goes on undisturbed; with `in_place`, all but those given here.
    Rows are the exception: they are written in place if nobody else can see that, and else into a copy. Tied Parameters
    are changed in one copy of their memory, so each `read` sees the earlier `set`s, and they stay tied.
    """

    def __init__(self, tensors: Collection[Tensor], *, in_place: bool = False) -> None:
        self._new: dict[Tensor, Array] = {}
        self._rows: dict[Tensor, _Rows] = {}
        self._puts: dict[Tensor, Array] = {}  # the new values of those rows
        self._rows_in_copies: dict[Tensor, Array] = {}
        self._read = AllSeen()
        self._copies: dict[Tensor, Array] = {}
        with LOCK:
            self._tied = list(tied_sets(tensors))
            arrays = [*map(self._read.add, self._tied)]
        self._in_place = {*tensors, *self._read.tensors} if in_place else set()
        for tied, old in zip(self._tied, arrays):
            with current(tied[0]._device):
                self._copies.update(zip(tied, copied_together(old)))
        self.tied = frozenset(self._copies)

    def read(self, tensor: Tensor) -> Array:
        return self.read_all((tensor,))[0]

    def read_all(self, tensors: Sequence[Tensor]) -> list[Array]:
        if self._copies:
            return [self._copies[each] if each in self._copies else self._read.add((each,))[0] for each in tensors]
        return self._read.add(tensors)

    def set(self, tensor: Tensor, array: Array) -> None:
        """`array` must be nobody else's."""
        self.set_all((tensor,), (as_array(array),))

    def set_all(self, tensors: Sequence[Tensor], arrays: Sequence[Array]) -> None:
        self._new.update(zip(tensors, arrays))
        for tensor in self._copies.keys() & tensors if self._copies else ():
            self._copies[tensor][...] = self._new[tensor]
            self._new[tensor] = self._copies[tensor]

    def read_rows(self, tensor: Tensor, rows: Array) -> Routine[Array]:
        """`rows` ascend, and none comes twice."""
        if tensor not in self._copies:
            with LOCK:
                is_shared = tensor not in self._in_place and _is_shared(tensor)
                version, settled = weakref.ref(tensor._writes), tensor._writes.settled()
            if not is_shared:
                self._rows[tensor] = _Rows(rows, tensor._data.take(rows, 0), version, settled)
                return self._rows[tensor].old
            yield place_for(tensor._data.size)
            array = self.read(tensor)
            self._copies[tensor] = copy_into(np.empty(array.shape, array.dtype), array)
        return self._copies[tensor].take(rows, 0)

    def set_rows(self, tensor: Tensor, rows: Array, values: Array) -> None:
        if tensor in self._copies:
            self._copies[tensor][rows] = values
            self._new[tensor] = self._copies[tensor]
            if tensor not in self.tied:
                self._rows_in_copies[tensor] = rows
        else:
            self._puts[tensor] = values

    def confirm(self) -> bool:
        """Whether `publish` may follow, with the lock still held. If so, witnesses have been told."""
        for tensor, (_, _, version, settled) in self._rows.items():
            if version() is not tensor._writes or tensor._writes.begun != settled:
                return False
        if not self._read.are_current():
            return False
        if witnesses:
            tell_witnesses({id(before.tensor): before for before in self._changes()})
        # Only now: a reader that takes hold of an array after this check then finds that its snapshot has been told.
        return not self._puts or not any([_is_shared(tensor) for tensor in self._puts if tensor not in self._in_place])

    def _changes(self) -> Iterator[Before]:
        for tensor in self._new | self._copies:
            if tensor in self._in_place:
                yield Before.overwriting(tensor)
            else:
                yield Before(tensor, tensor._data, tensor._writes, self._rows_in_copies.get(tensor))
        for tensor in self._puts:
            yield Before(tensor, tensor._data, None, self._rows[tensor].rows, self._rows[tensor].old)

    def publish(self, op: str, also: list[Action]) -> None:
        """With further actions, which succeed or fail together with these."""
        submit(Write(op, [*self._new, *self._puts], self._publish, also))

    def _publish(self, write: Write, also: list[Action]) -> None:
        in_place, whole = self._in_place, self._new | self._copies
        overwritten = {each: array for each, array in self._new.items() if each in in_place} if in_place else {}
        actions = overwriting([*overwritten.items()]) if overwritten else []
        actions += self._replacing({each: whole[each] for each in whole if each not in in_place} if in_place else whole)
        if self._puts:
            puts = [(operator.setitem, each._data, self._rows[each].rows, self._puts[each]) for each in self._puts]
            actions += counting_writes(puts, [each._writes for each in self._puts])
            actions += [(setattr, each._writes, "aliased", False) for each in self._puts if each not in in_place]
        write.counted += map(version_of, (*overwritten, *self._puts))
        publish(actions + also)

    def _replacing(self, whole: Mapping[Tensor, Array]) -> list[Action]:
        actions: list[Action] = []
        versions: dict[Tensor, Version] = {}
        for tied in self._tied:
            versions.update(dict.fromkeys(tied, version_for(tied)))
        for tensor, array in whole.items():
            actions.append((setattr, tensor._writes, "stepped", tensor._writes is not INFERENCE))
            actions += replacing(tensor, array, versions.get(tensor) or version_for((tensor,)))
        return actions

    def let_go(self) -> Iterator[None]:
        """Of the old arrays, one at a time."""
        while self._read.arrays:
            self._read.arrays.pop()
            self._read.tensors.pop()
            yield


async def set_async(op: str, sources: Mapping[Tensor, Tensor], priority: float) -> None:
    """Give each tensor the values of its source, as a step would. A sparse source replaces only its own rows."""
    work = Work(op, next((tensor._device for tensor in sources), CPU), priority)
    gathered: list[tuple[NewValues, list[Seen]]] = []

    def gathering() -> Routine[None]:
        yield Place.KERNEL_THREAD
        values, read = NewValues(sources), list(map(Seen.now, sources.values()))
        for tensor, (source, array, *_) in zip(sources, read):
            if type(array) is RowSparse:
                yield from values.read_rows(tensor, array.rows)
                values.set_rows(tensor, array.rows, array.values.astype(tensor.dtype))
            else:
                values.set(tensor, source.to(tensor.device, tensor.dtype, copy=True)._data)
            yield Place.LOOP
        gathered[:] = [(values, read)]

    def try_publish() -> bool:
        values, read = gathered[0]
        with LOCK:
            work.raise_if_stopped()
            if is_current := all(map(Seen.is_unwritten, read)) and values.confirm():
                values.publish(op, [])
        return is_current

    def phases() -> Phases:
        for _ in attempts(try_publish, lambda: quiet().run(run_here, gathering(), op)):
            yield gathering()

    await LoopDriver(work).drive(phases())
