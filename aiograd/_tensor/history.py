"""The part of `Tensor` that is about gradients: history, `.grad`, hooks, and starting a pass."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aiograd._atomic import INFERENCE, LOCK, publish, replacing
from aiograd._backward import GraphTask, run_pass, run_pass_async, start_pass
from aiograd._graph.base import (
    OwnRef,
    TensorBase,
    alias,
    grad_dtype_of,
    history_of,
    link_of,
    memory_of,
    requires_grad,
    set_history,
    state_of,
    submit,
    visible_grad_holder,
)
from aiograd._graph.hooks import Hooks, RemovableHandle
from aiograd._graph.node import Node
from aiograd._ops.copies import detach
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.view_link import retyped
from aiograd._tensor.requests import Endpoints, backward_request
from aiograd._tensor.ties import note_parameter, version_beside
from aiograd._values.dtypes import DType, DTypeLike, as_dtype
from aiograd._values.interpreters import Write
from aiograd._values.mode import announce, current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

T = TypeVar("T", bound="Tensor")


def take_memory(write: Write, other: Tensor, is_unused: bool = False) -> None:
    """The target gets the memory of `other`, and if nothing else will use that, its counter too."""
    (target,), (data, theirs) = write.targets, memory_of(other)
    adopts = is_unused and (theirs is INFERENCE) == (target._writes is INFERENCE)
    state, version = state_of(target), theirs if adopts else version_beside(theirs)
    with LOCK:
        if version is not INFERENCE:
            version.begun = version.ended = target._writes.begun
        actions = [*replacing(target, data, version), (setattr, target, "_device", other._device)]
        if (data.shape, data.dtype, other._device) != (target._data.shape, target._data.dtype, target._device):
            actions.append((setattr, state, "accumulator", None))
        publish(actions)
        note_parameter(target)


class Differentiable(TensorBase):
    """History, `.grad`, hooks, and the calls that start a pass."""

    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor."""
        return requires_grad(self) or current_mode().differentiates(self, in_reverse=True)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if history_of(self) is not None:
            raise RuntimeError(
                "requires_grad can be set only on a leaf, and this tensor was computed from others; "
                "use .detach() to get a leaf with the same values"
            )
        if not isinstance(value, bool):
            raise RuntimeError(f"requires_grad must be a bool, got {value!r}")
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on a leaf."""
        if not isinstance(requires_grad, bool):
            raise TypeError(f"requires_grad must be True or False, got {requires_grad!r}")
        if history_of(self) is not None:
            if not requires_grad:
                self.requires_grad = False  # which refuses
            return self
        if requires_grad and self._data.dtype.kind != "f":
            raise RuntimeError(f"only floating point tensors can require grad, not {self._data.dtype}; use .float()")
        if requires_grad and self._writes is INFERENCE and not current_mode().inference:
            raise RuntimeError("an inference tensor cannot be made to require grad outside inference_mode; .clone() it")
        announce("sets requires_grad")
        state_of(self).requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The node that made this tensor; None for a leaf."""
        edge = history_of(self)
        return None if edge is None else edge._as_output()[0]

    @property
    def output_nr(self) -> int:
        """Which of its node's outputs this tensor is."""
        edge = history_of(self)
        return 0 if edge is None else edge._as_output()[1]

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor has no history."""
        return history_of(self) is None

    @property
    def _version(self) -> int:
        return self._writes.ended

    @property
    def _base(self) -> Tensor | None:
        link = link_of(self)
        return None if link is None else link.base

    def _is_view(self) -> bool:
        return self._base is not None

    def is_inference(self) -> bool:
        """Whether the tensor was made in `inference_mode`."""
        return self._writes is INFERENCE

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients of all committed passes."""
        state = self._state
        if current_mode().interpreters:
            announce("uses a .grad")
            state = state and visible_grad_holder()(self)  # type: ignore[arg-type]
        if state is not None and (state.grad is not None or self.retains_grad):
            return state.grad
        if self._edge is not None:
            message = "this tensor is not a leaf, so backward leaves its .grad empty; call .retain_grad() on it first"
            warnings.warn(message, stacklevel=2)
        return None

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        state = self._state or state_of(self)
        if current_mode().interpreters:
            announce("uses a .grad")
            state = visible_grad_holder()(self)  # type: ignore[arg-type]
        if grad is not None and grad is not state.grad:
            self._check_grad(grad)
            grad._writes.aliased = True
        with LOCK:
            old, state.grad = state.grad, grad
        del old  # freed outside the lock

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _check_grad(self, grad: Tensor) -> None:
        data = data_of(grad, "grad", "the assigned value")
        if grad is self:
            raise RuntimeError("grad: a tensor cannot be its own .grad; assign its .detach().clone()")
        dtype = grad_dtype_of(self)
        for what, found, expected in (
            ("dtype", data.dtype, data.dtype if dtype is None else dtype),
            ("device", grad._device, self._device),
            ("shape", data.shape, self._data.shape),
        ):
            if found != expected:
                remedy = ", or set grad_dtype" if what == "dtype" else ""
                raise RuntimeError(
                    f"grad: the assigned tensor has {what} {found}, but this one's gradient has {what} {expected}; "
                    f"assign one that matches{remedy}"
                )

    @property
    def grad_dtype(self) -> DType | None:
        """The dtype that a leaf's gradient is cast to: by default the tensor's own; None takes any as it comes."""
        self._require_leaf("grad_dtype")
        return grad_dtype_of(self)

    @grad_dtype.setter
    def grad_dtype(self, dtype: DTypeLike | None) -> None:
        self._require_leaf("grad_dtype")
        try:
            chosen, state = None if dtype is None else as_dtype(dtype, "grad_dtype"), state_of(self)
        except TypeError:
            raise RuntimeError(f"grad_dtype must be a dtype or None, got {dtype!r}") from None
        with LOCK:
            if chosen is not None and state.grad is not None and state.grad._data.dtype != chosen:
                raise RuntimeError(
                    f"grad_dtype: cannot be set to {chosen} while .grad has dtype {state.grad._data.dtype}; "
                    "set .grad to None first"
                )
            state.has_grad_dtype, state.grad_dtype = True, chosen
            if (accumulator := state.live_accumulator()) is not None:
                accumulator._out_dtype = chosen

    def _require_leaf(self, op: str) -> None:
        if history_of(self) is not None:
            raise RuntimeError(f"{op}: only a leaf tensor has this, and this one was computed from others")

    def _prepare_to_observe(self, op: str) -> None:
        if current_mode().hider_of(self):
            raise RuntimeError(f"{op}: a tensor inside a transform of aiograd.func has no node; use func.vjp instead")
        if not requires_grad(self):
            raise RuntimeError(f"{op}: this tensor does not require grad, so it gets none; call .requires_grad_()")
        announce(f"calls {op}")

    @property
    def data(self) -> Tensor:
        """The same memory with no history. Unlike with `detach`, writes through it go unnoticed."""
        exposed = detach(self)  # type: ignore[arg-type]
        if exposed._writes is not INFERENCE:
            exposed._writes = version_beside(exposed._writes)
        return exposed

    @data.setter
    def data(self, other: Tensor) -> None:
        data = data_of(other, "data", "the assigned value")
        if data is self._data:  # as in `p.data -= step`
            return
        if requires_grad(self) and data.dtype.kind != "f":
            raise RuntimeError(f"data: a tensor that requires grad needs floating point data, got {data.dtype}")
        history_of(self)
        submit(Write("data", (self,), take_memory, other))  # type: ignore[arg-type]

    @data.deleter
    def data(self) -> None:
        raise RuntimeError("data: a tensor's data cannot be deleted; delete the tensor, or assign an empty one")

    @staticmethod
    def _make_subclass(cls: type[T], data: Tensor, require_grad: bool = False) -> T:
        """A leaf of class `cls` on the memory of `data`; what a subclass's `__new__` calls."""
        data_of(data, "_make_subclass", "data")
        made = retyped(alias(data), cls).requires_grad_(require_grad)
        note_parameter(made)
        return made

    def detach_(self) -> Self:
        """Drop the history, making this tensor a leaf that does not require grad."""
        if self._is_view():
            raise RuntimeError("detach_: a view cannot be detached in place; use .detach()")
        announce("calls detach_")
        if current_mode().hider_of(self):
            submit(Write("detach_", (self,), lambda write: None))  # type: ignore[arg-type]
        set_history(self, None)  # type: ignore[arg-type]
        state = state_of(self)
        state.requires_grad = state.retains_grad = False
        state.tangent = None
        return self

    @property
    def retains_grad(self) -> bool:
        """Whether `retain_grad` has been called on this non-leaf."""
        return self._state is not None and self._state.retains_grad

    def retain_grad(self) -> None:
        """Let passes fill in `.grad` although this tensor is not a leaf."""
        self._prepare_to_observe("retain_grad")
        edge = history_of(self)
        if edge is not None:
            state_of(self).retains_grad = True
            edge._ensure_extras().retained = OwnRef(self)  # type: ignore[arg-type]

    def register_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle:
        """Call `hook(grad)`, a def or async def, on this tensor's gradient. It may return one to use instead."""
        self._prepare_to_observe("register_hook")
        edge = history_of(self)
        hooks = self._leaf_hooks() if edge is None else edge._ensure_extras().tensor_hooks
        return hooks.add(hook, "register_hook")

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle:
        """Call `hook(leaf)`, a def or async def, after each pass that reached this leaf has committed."""
        op = "register_post_accumulate_grad_hook"
        self._prepare_to_observe(op)
        self._require_leaf(op)
        self._leaf_hooks()  # gives the accumulator extras, by which the engine knows to look
        state = state_of(self)
        with LOCK:
            if state.post_accumulate_hooks is None:
                state.post_accumulate_hooks = Hooks()
        return state.post_accumulate_hooks.add(hook, op)

    def _leaf_hooks(self) -> Hooks:
        state = state_of(self)
        with LOCK:
            if state.hooks is None:
                state.hooks = Hooks()
                if (accumulator := state.live_accumulator()) is not None:
                    accumulator._ensure_extras().tensor_hooks = state.hooks
            return state.hooks

    def backward(
        self: Any,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Endpoints | None = None,
    ) -> None:
        """Add this tensor's gradient to the `.grad` of its leaves, or of `inputs`, blocking until done."""
        run_pass(backward_request("backward", self, gradient, retain_graph, create_graph, inputs))

    async def backward_async(
        self: Any,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Endpoints | None = None,
        priority: float = 0,
    ) -> None:
        """`backward`, with the loop alive meanwhile. If it fails or is cancelled, no `.grad` has changed."""
        request = backward_request("backward_async", self, gradient, retain_graph, create_graph, inputs, priority)
        del self  # so that a graph which only this call holds is freed piece by piece
        await run_pass_async(request)

    def start_backward(
        self: Any,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Endpoints | None = None,
        priority: float = 0,
    ) -> GraphTask[None]:
        """Start `backward_async` and return its `GraphTask`, to watch, pause, cancel or await."""
        request = backward_request("start_backward", self, gradient, retain_graph, create_graph, inputs, priority)
        return start_pass(request)
