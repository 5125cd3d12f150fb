"""One version of all weights, for one task. It holds nothing until a step lands and hands it what that replaces."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from aiograd._atomic import LOCK, Before, Version, witnesses
from aiograd._graph.base import alias, edge_of, own_memory, wrap
from aiograd._kernels.copying import copy_into
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Interpreter, Memory
from aiograd._values.mode import change_mode, current_mode

if TYPE_CHECKING:
    from aiograd._ops.core.declare import OpCall
    from aiograd._tensor import Tensor


class _Old:
    """A tensor's values at the snapshot: `array`, with `kept` rows in place of those that steps have overwritten.

    Rows are kept before they are overwritten. So whoever reads `array` first and `kept` second needs no lock.
    """

    def __init__(self, before: Before) -> None:
        self.tensor, self.array = before.tensor, before.array
        self.version = before.version or Version()
        self.version.stepped = True
        self.kept: list[tuple[Array, Array]] = []  # the oldest first
        self.count = 0

    def note(self, before: Before) -> None:
        if before.version is not None or before.array is not self.array:
            return
        if before.rows is None:
            self.array = before.overwritten
        else:
            self.kept.append((before.rows, before.overwritten))
            self.count += len(before.rows)

    def merged(self, pieces: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        """The oldest values of the rows in the first `pieces` of `kept`, ascending. They take those pieces' place."""
        if len(pieces) == 1:
            return pieces[0]
        rows, values = map(np.concatenate, zip(*pieces))
        rows, first = np.unique(rows, return_index=True)
        piece = rows, values[first]
        with LOCK:
            if self.kept and self.kept[0] is pieces[0]:  # nobody else has merged them meanwhile
                self.kept[: len(pieces)] = [piece]
                self.count = sum([len(rows) for rows, _ in self.kept])
        return piece

    def whole(self) -> Array:
        """Made only for an op that needs more than some rows."""
        while self.kept:
            shared = self.array
            copy = copy_into(np.empty_like(shared), shared)
            with LOCK:
                if self.array is shared and self.kept:
                    for rows, values in reversed(self.kept):
                        copy[rows] = values
                    self.array, self.kept = copy, []
        return self.array


class Snapshot(Interpreter):
    """It lies at the bottom of the stack. Ops keep their fast path unless an operand is among `replaced`."""

    sees_ops = False
    follows_passes = True
    replaced: dict[int, _Old]

    def __init__(self) -> None:
        self.replaced = {}
        self._writes_in_place = 0

    def open(self) -> Self:
        with LOCK:
            witnesses.add(self)
        return self

    def close(self) -> None:
        """A task that was started under it reads current weights from now on."""
        witnesses.discard(self)
        self.replaced.clear()

    def note(self, changes: Mapping[int, Before]) -> None:
        replaced = self.replaced
        for key, before in changes.items():
            if key not in replaced:
                old = _Old(before)
                old.note(before)
                self._writes_in_place += before.version is None
                replaced[key] = old
            elif before.version is None:
                replaced[key].note(before)
                self._writes_in_place += 1

    def needs_whole(self, tensor: Tensor) -> bool:
        old = self.replaced.get(id(tensor))
        return old is not None and old.array is tensor._data and old.count > len(old.array)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """The tensor as it was, on memory of its own, made without holding up the steps on its rows."""
        if not tensor.ndim or tensor._device.is_cuda:  # which no step writes to in place
            return alias(tensor, None, self.operand(own_memory, tensor))
        with LOCK:
            if id(tensor) not in self.replaced:
                self.replaced[id(tensor)] = _Old(Before(tensor, tensor._data, None))
            old = self.replaced[id(tensor)]
            old.kept.append((np.empty(0, np.int64), old.array[:0].copy()))  # so that `whole` makes a copy
        return wrap(old.whole(), tensor._device)

    def operand(self, proceed: Callable[[Tensor], Memory], tensor: Tensor) -> Memory:
        memory = proceed(tensor)  # first, since a step hands over before it changes anything
        old = self.replaced.get(id(tensor))
        return memory if old is None else (old.whole(), old.version)

    def read(self, proceed: Callable[[Tensor], Array], tensor: Tensor) -> Array:
        tensor._writes.aliased = True  # so that no step writes rows into the array while the reader holds it
        return proceed(tensor)

    def op(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        while True:
            if call.op.looks_up_rows and current_mode().plain and self._try_look_up(proceed, call):
                return
            writes = self._writes_in_place
            proceed(call)
            if writes == self._writes_in_place:
                return
            if not any([self._was_overwritten(call.args[at], array) for at, (array, _) in call.memory.items()]):
                return

    def _was_overwritten(self, arg: object, array: Array) -> bool:
        old = self.replaced.get(id(arg))
        return old is not None and (old.array is not array or bool(old.kept))

    def _try_look_up(self, proceed: Callable[[OpCall], None], call: OpCall) -> bool:
        """In the table as it is now, and then among the kept rows."""
        args = table, *others = call.args
        if (old := self.replaced.get(id(table))) is None or not old.kept:
            return False
        array = old.array
        call.args = wrap(array, table._device, edge_of(table) if current_mode().records else None), *others
        try:
            proceed(call)
        finally:
            call.args = args
        with LOCK:
            if old.array is not array or not old.kept:
                return False
            pieces = old.kept.copy()
        rows, values = old.merged(pieces)
        if len(rows):
            indices, found = call.memory[1][0], call.outputs[0]._data
            places = rows.searchsorted(indices).clip(max=len(rows) - 1)
            is_kept = rows[places] == indices
            found[is_kept] = values[places[is_kept]]
        return True


def current_snapshot() -> Snapshot | None:
    stack = current_mode().interpreters
    return stack[0] if stack and isinstance(stack[0], Snapshot) and stack[0] in witnesses else None


class snapshot:
    """Inside, this task reads one version of every parameter and buffer, whatever steps land meanwhile.

    Gradients still reach the real parameters. A snapshot inside another reads the outer one's version.
    """

    def __init__(self) -> None:
        self._entered: list[Snapshot | None] = []

    def __enter__(self) -> None:
        if self._entered:
            raise RuntimeError("snapshot: this one is already in use; call aiograd.snapshot() for each block")
        self._entered.append(made := None if current_snapshot() else Snapshot().open())
        if made is not None:
            change_mode(interpreters=(made, *current_mode().interpreters))

    def __exit__(self, *exception: object) -> None:
        if (made := self._entered.pop()) is not None:
            made.close()
            change_mode(interpreters=current_mode().interpreters_without(made))
