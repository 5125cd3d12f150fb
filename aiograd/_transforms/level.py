"""What all transforms share: stand-ins, and how views of them and writes to them keep their meaning.

A write never changes the tensor behind a stand-in. It puts a new one behind the base of the written view, and each
other view of that base is read from the new one when it is next used.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from aiograd._atomic import INFERENCE, Version
from aiograd._graph.base import OwnRef, TensorBase, history_of, link_of, new, values_of
from aiograd._kernels.copying import copied
from aiograd._ops.copies import copy_op, detach, overwrite
from aiograd._ops.core.declare import Op, OpCall
from aiograd._ops.core.inplace import is_by_kernel, is_by_ops, is_statistic, new_values, written_copy
from aiograd._ops.core.promotion import cast
from aiograd._ops.core.view_link import DetachOp
from aiograd._ops.core.window import look_through, read_window, window_of, write_window
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Interpreter, Memory, Write
from aiograd._values.mode import DEFAULT_MODE, Mode, changed_mode, current_mode, interpreting, set_mode

T = TypeVar("T")
_WITHOUT_HISTORY = DEFAULT_MODE.replace(grad=False)


_write_by_kernel = Op("write", written_copy)
# A write under `no_grad`, or through `detach()`, changes the values and leaves the history.
_overridden = Op("override", lambda old, new: copied(new, "K"), old=lambda g: g)


class Carried(OwnRef):
    """A stand-in, the tensor behind it, and what else its level knows of it."""

    __slots__ = ("extra", "inner", "is_input", "key", "writes")
    extra: Any
    inner: Tensor
    is_input: bool
    key: int
    writes: int  # to its base so far; of a view, those that `inner` reflects


class FunctionContext:
    """The `ctx` of a custom Function, for one level."""

    materialize = True

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)
        self.for_backward: tuple[Any, ...] = ()
        self.for_forward: tuple[Any, ...] = ()
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.for_backward = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self.for_forward = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize = value

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise RuntimeError("mark_dirty: under a transform of aiograd.func, a Function cannot write to its input")


class Level(Interpreter):
    """One call of a transform. A subclass says what an op on its stand-ins is."""

    transforms = follows_passes = True
    name: str  # of the public function, for errors

    def __init__(self, name: str) -> None:
        self.name = name
        self._carried: dict[int, Carried] = {}
        self._own_memory: weakref.WeakSet[Version] = weakref.WeakSet()  # of other tensors that the function has made
        self._detached: dict[int, tuple[OwnRef, Tensor]] = {}  # results of `detach`, each with its source
        self._modes: tuple[Mode | None, Mode] = None, DEFAULT_MODE

    @contextmanager
    def opened(self, **changes: Any) -> Iterator[None]:
        try:
            with interpreting(self, **changes):
                yield
        finally:
            carried, self._carried, self._modes = self._carried, {}, (None, DEFAULT_MODE)
            self._detached.clear()
            for each in list(carried.values()):
                if (stand_in := each()) is not None:
                    self._retire(stand_in, each)

    def _retire(self, stand_in: Tensor, carried: Carried) -> None:
        """One that has outlived the call, as in a hook's list, becomes the tensor behind it."""
        inner = carried.inner
        stand_in._data, stand_in._writes, stand_in._state = inner._data, inner._writes, None
        inner._writes.aliased = True
        with suppress(RuntimeError):  # a view whose history cannot be rebuilt
            stand_in._edge = history_of(inner)
        for level in current_mode().interpreters:
            if isinstance(level, Level) and (outer := level.find(inner)) is not None:
                level.carry(stand_in, outer.inner, outer.extra)

    def _mode_beneath(self, mode: Mode) -> Mode:
        stack = mode.interpreters
        return mode.replace(interpreters=stack[: stack.index(self)])

    def beneath(self, function: Callable[..., T], *args: Any) -> T:
        """Call it with just the interpreters that are under this one."""
        mode = current_mode()
        if self._modes[0] is not mode:
            self._modes = mode, self._mode_beneath(mode)
        set_mode(self._modes[1])
        try:
            return function(*args)
        finally:
            set_mode(mode)

    def _memory_for(self, inner: Tensor) -> Array:
        """The array of a stand-in, from which wrappers learn its shape, dtype and layout."""
        return inner._data

    def carry(self, tensor: Tensor, inner: Tensor, extra: Any = None, writes: int = 0) -> Carried:
        table = self._carried
        carried = table[id(tensor)] = Carried(tensor, lambda dead: table.pop(dead.key, None))
        carried.key, carried.inner, carried.extra = id(tensor), inner, extra
        carried.writes, carried.is_input = writes, False
        return carried

    def stand_in(self, inner: Tensor, extra: Any = None, *, is_input: bool = False) -> Tensor:
        tensor = new(inner._result_class)
        tensor._data, tensor._device, tensor._writes = self._memory_for(inner), inner._device, Version()
        tensor._edge = tensor._state = None
        self.carry(tensor, inner, extra).is_input = is_input
        return tensor

    def find(self, value: Any) -> Carried | None:
        if not isinstance(value, TensorBase):
            return None
        carried = self._carried.get(id(value))
        if value._state is None or (link := value._state.view) is None:
            return carried
        base = self._carried.get(id(link.base))
        if base is None or base.writes == (0 if carried is None else carried.writes):
            return carried
        fresh = read_window(link.base, window_of(link.base._data, value._data))
        found = self._carried.get(id(fresh))
        inner, extra = (fresh, None) if found is None else (found.inner, found.extra)
        return self.carry(value, inner, extra, base.writes)  # type: ignore[arg-type]

    def carries(self, tensor: Tensor) -> bool:
        return self.find(tensor) is not None

    hides = carries  # type: ignore[assignment]

    def shown(self, tensor: Tensor) -> str:
        return self.beneath(repr, self._carried[id(tensor)].inner)

    def _own(self, tensor: Tensor) -> None:
        if tensor._writes is INFERENCE:  # its views would not be known as such, and writes to them would be lost
            tensor._writes = Version()
        self._own_memory.add(tensor._writes)

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether a write may make a stand-in of it."""
        return tensor._writes in self._own_memory or id(_base_of(tensor)) in self._detached

    def _note_detached(self, call: OpCall) -> None:
        table, key = self._detached, id(call.outputs[0])
        table[key] = OwnRef(call.outputs[0], lambda dead: table.pop(key, None)), call.args[0]

    def op(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        carried = [*map(self.find, call.args)]
        if not any(carried):
            self._pass_on(proceed, call)
            if not call.op.is_view:
                for output in call.outputs:
                    self._own(output)
            elif isinstance(call.op, DetachOp) and self._is_own(call.args[0]):
                self._note_detached(call)
            return
        op, args = call.op, [arg if each is None else each.inner for arg, each in zip(call.args, carried)]
        if op.kernel is look_through:  # which would take the inner tensor to lie in memory as its stand-in does
            op = read_window
        results, keeps = self.beneath(self._apply, OpCall(op, args, call.device), carried)
        call.memory = {}
        if call.op.is_view and carried[0] is not None and any([is_carried for _, is_carried, _ in results]):
            views = _views_of(call)
            for view, (inner, _, extra) in zip(views, results):
                self.carry(view, inner, extra, carried[0].writes)
            call.outputs = views
        else:
            call.outputs = [self.stand_in(inner, extra) if flag else inner for inner, flag, extra in results]
            for inner, flag, _ in results:
                if not (flag or op.is_view):
                    self._own(inner)
        if isinstance(op, DetachOp):
            self._note_detached(call)
        call.keeps = self._keeps(keeps)

    def _pass_on(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        proceed(call)

    def _apply(self, call: OpCall, carried: list[Carried | None]) -> tuple[list[tuple[Tensor, bool, Any]], Any]:
        """Beneath the level, for a call on inner tensors: each output, whether to carry it and with what; the keeps."""
        raise NotImplementedError

    def _keeps(self, keeps: Any) -> Sequence[Any]:
        return keeps  # type: ignore[no-any-return]

    def made(self, tensor: Tensor, array: Array) -> None:
        self._own(tensor)

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        if not any(map(self.find, [*write.targets, *_leaves(write.args)])):
            return proceed(write)
        if write.op == "detach_":
            carried = self._carried[id(write.targets[0])]
            carried.inner, carried.extra = self.beneath(detach, carried.inner), None
            return None
        if is_statistic(write):
            function, *args = write.args
            results = function(*write.targets, *args)
        elif is_by_ops(write):
            results = [new_values(write)]
        elif is_by_kernel(write):
            results = [_write_by_kernel(write.targets[0], *write.args)]
        else:
            raise NotImplementedError(f"{self.name}: {write.op} cannot be used inside it; use an out-of-place op")
        for target, result in zip(write.targets, results):
            self._store(write.op, target, cast(result, target.dtype))

    def _store(self, op: str, target: Tensor, result: Tensor) -> None:
        old = self.find(base := _base_of(target))
        if old is None and not self._is_own(base):
            raise RuntimeError(
                f"{self.name}: {op} would write a transformed value to a tensor from outside the function (shape "
                f"{tuple(base.shape)}); return the value, or pass that tensor as an argument. For batch norm, use "
                "eval() or track_running_stats=False"
            )
        whole = _with_values(base, target, result)
        if old is not None and current_mode().records:
            self._check_written(op, old)
        elif old is not None and self._has_history(base, old):
            with changed_mode(grad=True):
                whole = _overridden(base, whole)
        self._replace(op, base, whole)
        self._pass_values_on(op, base, {id(base)})

    def _pass_values_on(self, op: str, written: Tensor, done: set[int]) -> None:
        """To the tensors that share its memory through `detach`."""
        for reference, source in [*self._detached.values()]:
            if (detached := reference()) is None:
                continue
            origin, target = (detached, source) if detached is written else (source, detached)
            if _base_of(origin) is written and id(base := _base_of(target)) not in done:
                done.add(id(base))
                with changed_mode(grad=True):
                    self._replace(op, base, _overridden(base, _with_values(base, target, origin)), keeps_history=True)
                self._pass_values_on(op, base, done)

    def _replace(self, op: str, base: Tensor, whole: Tensor, *, keeps_history: bool = False) -> None:
        old = self.find(base)
        found, writes = self.find(whole), 1 + (0 if old is None else old.writes)
        inner, extra = (whole, None) if found is None else (found.inner, found.extra)
        if old is not None and old.is_input:
            pair = old.inner, inner
            self.beneath(lambda: overwrite(op, *(map(detach, pair) if keeps_history else pair)))
            self.carry(base, old.inner, extra, writes).is_input = True
        else:
            self.carry(base, inner, extra, writes)

    def _check_written(self, op: str, old: Carried) -> None:
        """For a write that is recorded."""

    def _has_history(self, base: Tensor, old: Carried) -> bool:
        return base.requires_grad or self.beneath(lambda: old.inner.requires_grad)

    def read(self, proceed: Callable[[Tensor], Array], tensor: Tensor) -> Array:
        carried = self.find(tensor)
        return proceed(tensor) if carried is None else self.beneath(values_of, carried.inner)

    def operand(self, proceed: Callable[[Tensor], Memory], tensor: Tensor) -> Memory:
        if id(tensor) in self._carried:
            raise NotImplementedError(
                f"{self.name}: a transformed tensor cannot become a Parameter, or go into a checkpoint, an awaited "
                "Function, a dual level or a stochastic node; do that outside the function"
            )
        return proceed(tensor)

    def custom_op(self, proceed: Callable[..., T], op: Any, arguments: Any) -> T:
        if any(map(self.find, _leaves(arguments.arguments))):
            raise NotImplementedError(f"{self.name}: {op.name} has no rule for it; wrap it in an autograd.Function")
        return proceed(op, arguments)


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if (link := link_of(tensor)) is None else link.base


def _with_values(base: Tensor, part: Tensor, values: Tensor) -> Tensor:
    """A copy of `base` with the values in a part, which is a view of it or all of it."""
    return copy_op(base, values) if part is base else write_window(base, values, window_of(base._data, part._data))


def _views_of(call: OpCall) -> list[Tensor]:
    """The view op on the stand-in's own array, so that the results are known as its views."""
    mode = current_mode()
    set_mode(_WITHOUT_HISTORY)
    try:
        # A check has seen the real values already.
        views: Any = detach(call.args[0]) if isinstance(call.op, DetachOp) else call.op(*call.args)
    finally:
        set_mode(mode)
    return [*views] if call.op.several else [views]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]
    return [value]
