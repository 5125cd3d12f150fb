"""One version of all weights, for one task. It holds nothing until a step lands and hands it what that replaces."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from aiograd._atomic import LOCK, Before, Version, other_holders_of, witnesses
from aiograd._graph.base import alias, edge_of, link_of, own_memory, wrap
from aiograd._kernels.copying import copy_into
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Interpreter, Memory
from aiograd._values.memory import address
from aiograd._values.mode import change_mode, current_mode

if TYPE_CHECKING:
    from aiograd._ops.core.declare import OpCall
    from aiograd._tensor import Tensor


class _Old:
    """A tensor's values at the snapshot: `array`, with `kept` rows in place of those that steps have overwritten.

    Rows are kept before they are overwritten. So whoever reads `array` first and `kept` second needs no lock.
    """

    def __init__(self, before: Before) -> None:
        self.tensor = before.tensor
        # While only rows change, the tensor keeps the array alive. To hold it would make the next step copy it.
        self._live = weakref.ref(before.array) if before.version is None and before.rows is not None else None
        self._array = before.array if self._live is None else None
        self.version = before.version or Version()
        self.version.stepped = True
        self.kept: list[tuple[Array, Array]] = []  # the oldest first
        self.count = 0
        self.viewed: Array | None = None  # the memory that has been overwritten under views of the tensor

    @property
    def array(self) -> Array:
        if self._live is not None and (live := self._live()) is not None and self._array is None:
            return live
        with LOCK:
            if self._array is None:  # gone with an assignment to `.data`, which no snapshot hides
                self._array, self.kept = self.tensor._data, []
                self.copy_when_read()
        return self._array

    def copy_when_read(self) -> None:
        self.kept.append((np.empty(0, np.int64), self.array[:0].copy()))

    def note(self, before: Before) -> None:
        if before.array is not self.array:
            return
        if before.version is not None:
            self._array = before.array
            return
        if before.rows is None or other_holders_of(self.tensor, "_writes"):
            self.viewed = before.array
        if before.rows is None:
            self._array = before.overwritten
        elif not (self.kept and self.kept[-1][1] is before.overwritten):  # nested snapshots each tell of it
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
                    self._array, self.kept = copy, []
        return self.array

    def like(self, view: Array) -> Array | None:
        """The old values of a view; None if it is not on memory that has been overwritten."""
        viewed = self.viewed
        if type(viewed) is not np.ndarray or not viewed.flags.forc or not np.may_share_memory(view, viewed):
            return None
        start = address(view) - address(viewed)
        return np.ndarray(view.shape, view.dtype, self.whole().ravel(order="K"), start, view.strides)


class _Replaced(dict[int, _Old]):
    """By the tensors' ids. Nobody knows the ids of their views, so it claims to have any once those matter."""

    has_views = False

    def __contains__(self, key: object) -> bool:
        return self.has_views or self.get(key) is not None  # type: ignore[call-overload]


class Snapshot(Interpreter):
    """It lies at the bottom of the stack. Ops keep their fast path unless an operand is among `replaced`."""

    sees_ops = False
    follows_passes = True
    replaced: _Replaced

    def __init__(self) -> None:
        self.replaced = _Replaced()
        self._writes_in_place = 0

    def open(self, outer: Snapshot | None = None) -> Self:
        """At the version of `outer`, which may belong to another task and close first; else at the current one."""
        with LOCK:
            if outer is not None:
                self.replaced.update(outer.replaced)
                self.replaced.has_views = outer.replaced.has_views
            witnesses.add(self)
        return self

    def close(self) -> None:
        """A task that was started under it reads current weights from now on."""
        witnesses.discard(self)
        self.replaced.clear()

    def note(self, changes: Mapping[int, Before]) -> None:
        replaced = self.replaced
        for key, before in changes.items():
            old = replaced.get(key) or _Old(before)
            old.note(before)
            replaced.has_views |= old.viewed is not None
            self._writes_in_place += before.version is None
            replaced[key] = old

    def show(self, tensor: Tensor, memory: Memory) -> None:
        """Answer for the tensor, and for its views, with memory that it has never had."""
        with LOCK:
            shown, own = _Old(Before(tensor, *memory)), tensor._data
            is_alike = (own.shape, own.strides) == (shown.array.shape, shown.array.strides)
            if is_alike and tensor._writes.aliased and other_holders_of(tensor, "_writes"):
                shown.viewed, self.replaced.has_views = own, True
            self.replaced[id(tensor)] = shown

    def catch_up(self, tensor: Tensor) -> None:
        """Answer for the tensor as it is now."""
        with LOCK:
            self.replaced.pop(id(tensor), None)

    def needs_whole(self, tensor: Tensor) -> bool:
        old = self.replaced.get(id(tensor))
        return old is not None and old.array is tensor._data and old.count > len(old.array)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """The tensor as it was, on memory of its own, made without holding up the steps on its rows."""
        if not tensor.ndim or tensor._device.is_cuda:  # which no step writes to in place
            return alias(tensor, None, self.operand(own_memory, tensor))
        with LOCK:
            if self.replaced.get(id(tensor)) is None:
                self.replaced[id(tensor)] = _Old(Before(tensor, tensor._data, None))
            old = self.replaced[id(tensor)]
            old.copy_when_read()
        return wrap(old.whole(), tensor._device)

    def operand(self, proceed: Callable[[Tensor], Memory], tensor: Tensor) -> Memory:
        memory = proceed(tensor)  # first, since a step hands over before it changes anything
        if (old := self.replaced.get(id(tensor))) is not None:
            return old.whole(), old.version
        return (self.replaced.has_views and self._old_view(tensor, memory[0])) or memory

    def _old_view(self, tensor: Tensor, array: Array) -> Memory | None:
        """For a view that was taken before its base was overwritten in place."""
        if (link := link_of(tensor)) is None or (old := self.replaced.get(id(link.base))) is None:
            return None
        return None if (view := old.like(array)) is None else (view, old.version)

    def read(self, proceed: Callable[[Tensor], Array], tensor: Tensor) -> Array:
        tensor._writes.aliased = True  # so that no step writes rows into the array while the reader holds it
        return proceed(tensor)

    def op(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        while True:
            if call.op.looks_up_rows and self._try_look_up(proceed, call):
                return
            writes = self._writes_in_place
            proceed(call)
            if writes == self._writes_in_place:
                return
            if not any([self._was_overwritten(call.args[at], array) for at, (array, _) in call.memory.items()]):
                return

    def _was_overwritten(self, arg: Tensor, array: Array) -> bool:
        if (old := self.replaced.get(id(arg))) is None:
            return self._old_view(arg, array) is not None
        return old.array is not array or bool(old.kept)

    def _try_look_up(self, proceed: Callable[[OpCall], None], call: OpCall) -> bool:
        """In the table as it is now, and then among the kept rows."""
        args = table, *others = call.args
        if (old := self.replaced.get(id(table))) is None or not old.kept:
            return False
        if any([each.sees_ops for each in current_mode().interpreters]):  # they must meet the table itself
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
        self._own: Snapshot | None = None

    def __enter__(self) -> None:
        if self._own is not None:
            raise RuntimeError("snapshot: this one is already in use; call aiograd.snapshot() for each block")
        self._outer = outer = current_snapshot()
        self._own = Snapshot().open(outer)
        stack = current_mode().interpreters
        change_mode(interpreters=(self._own, *(stack if outer is None else stack[1:])))

    def __exit__(self, *exception: object) -> None:
        assert self._own is not None
        own, outer, self._own, self._outer = self._own, self._outer, None, None
        own.close()
        rest = current_mode().interpreters_without(own)
        change_mode(interpreters=rest if outer is None or outer in rest else (outer, *rest))
