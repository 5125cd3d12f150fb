"""What a tensor is made of. Ops and the engine work on this; `Tensor` adds the methods."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from aiograd._atomic import INFERENCE, LOCK, Version
from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.hooks import Hooks
from aiograd._graph.node import Node, next_order
from aiograd._values.blanks import refuse_values
from aiograd._values.devices import META, Device
from aiograd._values.dtypes import Array, DType
from aiograd._values.interpreters import Memory, Write
from aiograd._values.memory import place
from aiograd._values.mode import Mode, current_mode

if TYPE_CHECKING:
    from aiograd._ops.core.view_link import ViewLink
    from aiograd._tensor import Tensor

new = object.__new__


class OwnRef(weakref.ref["Tensor"]):
    """One of our own weak references to a tensor; a class of its own, so that `swap_tensors` can tell users'."""

    __slots__ = ()


class TensorState:
    """What most intermediate results never need. The defaults live on the class, so a new one costs little."""

    requires_grad = False  # of a leaf
    accumulator: weakref.ref[AccumulateGrad] | None = None
    grad: Tensor | None = None
    has_grad_dtype = False
    grad_dtype: DType | None = None
    hooks: Hooks | None = None  # of a leaf; other tensors keep theirs on their node
    post_accumulate_hooks: Hooks | None = None
    retains_grad = False
    view: ViewLink | None = None
    tangent: Tensor | None = None  # in forward mode, valid for `tangent_level` only
    tangent_level: Any = None

    def live_accumulator(self) -> AccumulateGrad | None:
        return None if self.accumulator is None else self.accumulator()


GradHolder: TypeAlias = Callable[["Tensor"], TensorState]  # gives what has a leaf's gradient as its `grad`


class TensorBase:
    """The slots of a tensor. `_data` and `_writes` are replaced together, under the lock, and read without it."""

    __slots__ = ("__dict__", "__weakref__", "_data", "_device", "_edge", "_state", "_writes")
    _data: Array
    _device: Device
    _writes: Version
    _edge: Node | None  # None for a leaf; read it through `edge_of`
    _state: TensorState | None

    # The class of an op's results. `Tensor` sets it here, and each subclass of `Tensor` on itself.
    _result_class: ClassVar[type[Tensor]]
    _is_parameter: ClassVar[bool] = False


def wrap(data: Array, device: Device, edge: Node | None = None, writes: Version | None = None) -> Tensor:
    """A Tensor around an array, which is not checked, and is copied only to get it onto a GPU."""
    tensor = new(TensorBase._result_class)
    is_placed = not device._off_host or (device is META and not data.flags.writeable)
    tensor._data = data if is_placed else place(data, device)
    tensor._device = device
    tensor._edge = edge
    tensor._state = None
    if writes is not None:
        tensor._writes = writes
        return tensor
    mode = current_mode()
    tensor._writes = INFERENCE if mode.inference else Version()
    for interpreter in mode.interpreters:
        interpreter.made(tensor, data)
    return tensor


def own_memory(tensor: TensorBase) -> Memory:
    """The array, with the counter that belongs to it even if a step is just replacing both."""
    while True:
        version, array = tensor._writes, tensor._data
        if tensor._writes is version:
            return array, version


def memory_of(tensor: TensorBase) -> Memory:
    """The memory that the tensor stands for in this task."""
    mode = current_mode()
    return mode.interpret("operand", own_memory, tensor) if mode.interpreters else own_memory(tensor)


def values_of(tensor: TensorBase) -> Array:
    """The array, for code that is not a kernel and has to look at values."""
    if tensor._device is META:
        refuse_values("reading a value", tensor._data.shape)
    mode = current_mode()
    return mode.interpret("read", _array_of, tensor) if mode.interpreters else tensor._data


def _array_of(tensor: TensorBase) -> Array:
    return memory_of(tensor)[0]


def alias(tensor: TensorBase, edge: Node | None = None, memory: Memory | None = None) -> Tensor:
    """Another Tensor on the same memory and version counter, with the given history. No step replaces its array."""
    array, version = memory or memory_of(tensor)
    version.aliased = True
    return wrap(array, tensor._device, edge, version)


def standing_in(source: Any, stand_in: Tensor) -> Tensor:
    """`stand_in`, with what interpreters have attached to `source`, such as a tangent."""
    for interpreter in current_mode().interpreters:
        interpreter.copied(source, stand_in)
    return stand_in


def submit(write: Write) -> None:
    """Every change of a tensor in place comes this way."""
    current_mode().interpret("write", Write.carry_out, write)


def state_of(tensor: TensorBase) -> TensorState:
    if tensor._state is None:
        made = TensorState()
        with LOCK:
            tensor._state = tensor._state or made
    return tensor._state


def grad_holder_for(mode: Mode) -> GradHolder:
    return mode.interpret("accumulation", lambda: state_of) if mode.interpreters else state_of


def visible_grad_holder() -> GradHolder:
    """What `.grad` means in this task. Its passes may add elsewhere, as in a transaction."""
    mode = current_mode()
    return mode.interpret("grads", lambda: state_of) if mode.interpreters else state_of


def link_of(tensor: TensorBase) -> ViewLink | None:
    """How a view is tied to its base; None for other tensors."""
    return None if tensor._state is None else tensor._state.view


def history_of(tensor: Any) -> Node | None:
    """The edge to the op that made `tensor`; None for a leaf."""
    state = tensor._state
    if state is not None and state.view is not None and state.view.seen_version != tensor._writes.begun:
        state.view.refresh(tensor)
    return tensor._edge  # type: ignore[no-any-return]


def requires_grad(tensor: TensorBase) -> bool:
    state = tensor._state
    if tensor._edge is not None or state is None:
        return tensor._edge is not None
    return state.requires_grad or (state.view is not None and requires_grad(state.view.base))


def edge_of(tensor: Any) -> Node | None:
    """Where the gradient of `tensor` goes; None if it does not require grad."""
    state = tensor._state
    if state is None:
        return tensor._edge  # type: ignore[no-any-return]
    edge: Node | None = tensor._edge if state.view is None else history_of(tensor)
    if edge is not None or not (state.requires_grad or requires_grad(tensor)):
        return edge
    reference = state.accumulator  # `live_accumulator`, written out: every use of a weight comes this way
    return (None if reference is None else reference()) or _make_accumulator(tensor, state)


def _make_accumulator(leaf: Tensor, state: TensorState) -> AccumulateGrad:
    # `_link`, written out: every weight needs a new one in every step.
    made, data = new(AccumulateGrad), leaf._data
    made._edges, made._order, made._cost, made._variable = (), next_order(), 0, leaf
    made._out_shape, made._out_device = data.shape, leaf._device
    made._out_dtype = state.grad_dtype if state.has_grad_dtype else data.dtype
    made._extras = made._kept = made._guards = None
    if state.hooks is not None:
        made._ensure_extras().tensor_hooks = state.hooks
    with LOCK:
        rival = None if state.accumulator is None else state.accumulator()
        if rival is None:
            state.accumulator = weakref.ref(made)  # weak, or leaf and node would form a cycle
    return rival or made


def grad_dtype_of(tensor: TensorBase) -> DType | None:
    state = tensor._state
    return state.grad_dtype if state is not None and state.has_grad_dtype else tensor._data.dtype


def set_history(tensor: Tensor, edge: Node | None) -> None:
    """Give a tensor a new history. Its hooks stay with the old value; `retain_grad` follows the tensor."""
    state, old = tensor._state, tensor._edge
    if state is not None and state.retains_grad:
        if old is not None:
            old._ensure_extras().retained = None
        if edge is not None:
            edge._ensure_extras().retained = OwnRef(tensor)
    tensor._edge = edge
