"""The node of a custom Function, which is also its `ctx`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple

import numpy as np

from aiograd._atomic import Version
from aiograd._graph.base import TensorBase, wrap
from aiograd._graph.gradients import for_user, from_user
from aiograd._graph.node import Edges, Gradients, Node, OutputSpec
from aiograd._graph.pins import Pins
from aiograd._graph.saved import Freed, Packed, modified_error
from aiograd._ops.core.op_node import SavedTensor, check_packable, pack, reattach, unpack
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Array
from aiograd._values.memory import place
from aiograd._values.mode import SavedHooks
from aiograd._values.routines import Routine, UserCall, place_for, run_here
from aiograd.autograd._arguments import as_tuple, checked_flag


class Saved(NamedTuple):
    """A tensor from `save_for_backward`, as it was then."""

    value: Tensor | Packed  # an alias with no history, so that it keeps the array if the tensor's is replaced
    original: Tensor | None  # None for an output, which would make a cycle
    edge: Node | None
    output: int | None
    version: Version
    expected: int


class _Running:
    """One call of `backward`. What varies by pass is here and never on the node, which passes may share."""

    def __init__(self, node: FunctionCtx, needs: tuple[bool, ...]) -> None:
        self.node: FunctionCtx | None = node
        self.needs = needs
        self.kept = node._kept
        self.unpacked: tuple[Tensor | None, ...] | None = None
        self.was_read = False
        self.pins = node._pins.resumed()

    def enter(self) -> None:
        _running.set(self)
        self.pins.enter()

    def close(self) -> None:
        """A task or a pooled connection that the call started keeps its context, and must not keep the graph."""
        self.pins.close()
        self.node = self.kept = self.unpacked = None


_running: ContextVar[_Running | None] = ContextVar("aiograd.function", default=None)


class Declarations:
    """What `forward` has told its `ctx`."""

    def __init__(self, requires_grad: tuple[bool, ...]) -> None:
        self.requires_grad = requires_grad
        self.argument_count = len(requires_grad)
        self.tensor_positions: list[int] = []
        self.to_save: Sequence[Tensor | None] = ()
        self.for_jvp: Sequence[Tensor | None] | None = None
        self.dirty: Sequence[Tensor] = ()
        self.non_differentiable: Sequence[Tensor] = ()
        self.materialize = True
        self.in_forward = True
        self.output_specs: list[OutputSpec | None] = []  # None for what is not a tensor


class FunctionCtx(Node):
    """What a Function's `forward` and `backward` share. It takes any attribute; tensors go to `save_for_backward`."""

    _forward_cls: ClassVar[Any]
    _declared: Declarations
    _gives_gradient_to_user = True
    _pins = Pins()  # what `forward` read, until a pass frees the node

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`, which reads them from `saved_tensors`."""
        self._declared.to_save = self._tensors("save_for_backward", tensors, allow_none=True)

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`, which reads them from `saved_tensors`."""
        self._declared.for_jvp = self._tensors("save_for_forward", tensors, allow_none=True)

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Say that `forward` has changed these inputs in place. It must return them."""
        self._declared.dirty = self._tensors("mark_dirty", tensors)

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Say that no gradient flows through these outputs."""
        self._declared.non_differentiable = self._tensors("mark_non_differentiable", tensors)

    def set_materialize_grads(self, value: bool) -> None:
        """Whether `backward` gets zeros (the default) or None for an output that has no gradient."""
        self._declared.materialize = checked_flag(value, "set_materialize_grads", "value")

    def apply(self, *grad_outputs: Tensor | None) -> Any:
        """Call the Function's `backward` by hand."""
        return self._backward_function()(self, *grad_outputs)

    def _tensors(self, op: str, values: Sequence[Any], allow_none: bool = False) -> Sequence[Any]:
        for position, value in enumerate(values):
            if not isinstance(value, TensorBase) and not (allow_none and value is None):
                kind = TypeError if allow_none else RuntimeError  # PyTorch's, for saving and for marking
                raise kind(
                    f"{self._forward_cls.__name__}: {op} takes only tensors, but argument {position} is "
                    f"{type(value).__name__}; keep other values as attributes of ctx"
                )
        return values

    def _running_backward(self) -> _Running | None:
        running = _running.get()
        return running if running is not None and running.node is self else None

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        """For each argument of `forward`, whether a gradient is wanted; in `backward`, by this very pass."""
        running = self._running_backward()
        return self._declared.requires_grad if running is None else running.needs

    @needs_input_grad.setter
    def needs_input_grad(self, needs: tuple[bool, ...]) -> None:
        running = self._running_backward()
        if running is None:
            self._declared.requires_grad = needs
        else:
            running.needs = needs

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given."""
        declared, running = self._declared, self._running_backward()
        if declared.in_forward:
            return tuple(declared.to_save if declared.for_jvp is None else declared.for_jvp)
        kept = self._unfreed(self._kept if running is None else running.kept)
        if running is None or running.unpacked is None:
            tensors = run_here(self._unpack(kept), f"reading what {type(self).__name__} saved")
        else:
            tensors = running.unpacked
        if running is not None:
            running.unpacked, running.was_read = tensors, True
        self._check_unmodified(kept, tensors, {} if running is None else running.pins.own_writes)
        return tensors

    def _unfreed(self, kept: Any) -> Sequence[Saved | None]:
        if isinstance(kept, Freed):
            raise kept.error(type(self).__name__)
        return kept or ()

    @property
    def _raw_saved_tensors(self) -> tuple[SavedTensor, ...]:
        return tuple(SavedTensor(self, position) for position in range(len(self._unfreed(self._kept))))

    def _pack_saved(self, position: int, hooks: SavedHooks) -> None:
        kept = list(self._unfreed(self._kept))
        saved = kept[position]
        check_packable(saved and saved.value, saved is not None)
        assert saved is not None and isinstance(saved.value, Tensor)
        self._check_unmodified([saved], [saved.value], {})
        packed = pack(saved.value, (saved.value._data, saved.version), saved.expected, hooks)
        kept[position] = saved._replace(value=packed or saved.value, original=None)
        self._kept = kept

    def _unpack(self, kept: Sequence[Saved | None] | None) -> Routine[tuple[Tensor | None, ...]]:
        tensors: list[Tensor | None] = []
        for saved in kept or ():
            if saved is None:
                tensors.append(None)
                continue
            value, original = saved.value, saved.original
            if isinstance(value, Packed):
                value = yield from unpack(value, type(self).__name__)
            if original is not None and original._data is value._data and original._writes is value._writes:
                tensors.append(original)
            else:
                edge = saved.edge if saved.output is None else self._edge_of_output(saved.output)
                tensors.append(reattach(value, edge))
        return tuple(tensors)

    def _check_unmodified(
        self, kept: Sequence[Saved | None] | None, tensors: Sequence[Tensor | None], own_writes: Mapping[Version, int]
    ) -> None:
        for position, (saved, tensor) in enumerate(zip(kept or (), tensors)):
            # A copy that a pack hook made cannot have been changed by a write to the original.
            if saved is None or tensor is None:
                continue
            if isinstance(saved.value, Packed) and tensor._writes is not saved.version:
                continue
            if saved.version.begun != saved.expected + own_writes.get(saved.version, 0):
                what = f"saved tensor {position} (a {tensor.dtype} tensor of shape {tensor._data.shape})"
                raise modified_error(type(self).__name__, what, saved.version, saved.expected)

    def _release(self, freed: Freed) -> None:
        super()._release(freed)
        vars(self).pop("_pins", None)

    def _backward_function(self) -> Callable[..., Any]:
        return self._forward_cls._backward_function()  # type: ignore[no-any-return]

    def _user_code(self) -> Iterator[object]:
        yield from super()._user_code()
        yield self._backward_function()
        yield from (value.unpack for value in self._packed_values())

    def _packed_values(self) -> list[Packed]:
        kept = self._kept if isinstance(self._kept, list) else []
        return [saved.value for saved in kept if saved is not None and isinstance(saved.value, Packed)]

    def _routine(self, grad: Array | None, needs: Edges, as_tensors: bool) -> Routine[Gradients]:
        declared = self._declared
        wanted = {position for position, edge in zip(declared.tensor_positions, needs) if edge is not None}
        running = _Running(self, tuple(position in wanted for position in range(declared.argument_count)))
        if self._packed_values():  # now, since an unpack hook may be async and `saved_tensors` cannot await
            running.unpacked = yield from self._unpack(running.kept)
        yield place_for(self._cost)
        grads = [self._grad_for_user(each, spec) for each, spec in zip(self._split(grad), declared.output_specs)]
        try:
            result = yield UserCall(self._backward_function(), self, *grads, prepare=running.enter)
            if running.was_read:  # again, for a write that came while it computed
                self._check_unmodified(running.kept, running.unpacked or (), running.pins.own_writes)
        finally:
            running.close()
        return [from_user(each, as_tensors, edge) for each, edge in zip(self._checked_gradients(result, needs), needs)]

    def _grad_for_user(self, grad: Array | None, spec: OutputSpec | None) -> Tensor | None:
        if spec is None:
            return None
        if grad is None and self._declared.materialize:
            return wrap(place(np.zeros(spec.shape, spec.dtype), spec.device), spec.device)
        return for_user(grad, spec.device)

    def _checked_gradients(self, result: Any, needs: Edges) -> list[Tensor | None]:
        name, declared = type(self).__name__, self._declared
        grads, count = as_tuple(result), declared.argument_count
        if len(grads) < count or any(extra is not None for extra in grads[count:]):
            raise RuntimeError(
                f"{name} returned an incorrect number of gradients: expected {count}, got {len(grads)}. "
                "Return one for each argument of forward, with None for those that have none."
            )
        edges = dict(zip(declared.tensor_positions, needs))
        for position, grad in enumerate(grads):
            if grad is None:
                continue
            if position not in edges:
                raise RuntimeError(
                    f"{name} returned a gradient at index {position}, but that argument of forward was not a "
                    "Tensor; return None there"
                )
            if not isinstance(grad, TensorBase):
                raise RuntimeError(
                    f"{name} returned {type(grad).__name__} at index {position}; return a Tensor or None, and several "
                    "of them as a tuple"
                )
            edge = edges[position]
            if edge is not None and grad._device is not edge._out_device and grad._data.ndim:
                raise RuntimeError(
                    f"{name} returned an invalid gradient at index {position}: it is on device {grad._device}, but "
                    f"that input is on {edge._out_device}; move it with .to(device)"
                )
        return [None if edge is None else grads[position] for position, edge in edges.items()]
