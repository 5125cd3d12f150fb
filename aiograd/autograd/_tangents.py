"""Forward mode: each op's tangent follows from its kind, or from transposing its backward rule."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from aiograd._atomic import INFERENCE
from aiograd._graph.base import (
    TensorBase,
    TensorState,
    alias,
    edge_of,
    link_of,
    memory_of,
    requires_grad,
    standing_in,
    state_of,
    wrap,
)
from aiograd._graph.pins import Pins
from aiograd._ops.core.declare import OpCall
from aiograd._ops.core.inplace import write_in_place
from aiograd._ops.core.view_link import ViewOp
from aiograd._ops.core.window import (
    has_repeats,
    is_laid_out_as_base,
    look_through,
    read_window,
    scatter_window,
    window_of,
    write_window,
)
from aiograd._tensor import Tensor
from aiograd._transforms.tangents import pushed_forward
from aiograd._values.interpreters import Interpreter, Write
from aiograd._values.memory import compute, write_array
from aiograd._values.mode import changed_mode, current_mode
from aiograd.autograd._arguments import as_tuple
from aiograd.autograd._nested import leaves_of

if TYPE_CHECKING:
    import inspect

    from aiograd.autograd._function_call import FunctionCall
    from aiograd.library import CustomOp


T = TypeVar("T")
_view_window = ViewOp("as_strided", look_through, base=lambda g, window: scatter_window(g, window))


def zeros_for(tensor: TensorBase) -> Tensor:
    return wrap(compute(np.zeros_like, tensor._data), tensor._device)


def _is_plain_memory(tensor: Tensor) -> bool:
    data = tensor._data
    is_writable = getattr(data.flags, "writeable", True) and tensor._writes is not INFERENCE and not has_repeats(data)
    return is_writable and not requires_grad(tensor)


class DualLevel(Interpreter):
    """The tangents of one `dual_level` block. An op's float outputs get one if any of its inputs has one."""

    transforms = follows_passes = True

    def __init__(self) -> None:
        self._states: weakref.WeakSet[TensorState] = weakref.WeakSet()

    def close(self) -> None:
        for state in list(self._states):
            state.tangent = state.tangent_level = None

    def attach(self, tensor: TensorBase, tangent: Tensor | None) -> None:
        state = state_of(tensor)
        state.tangent, state.tangent_level = tangent, self
        self._states.add(state)

    def _beneath(self, **changes: Any) -> changed_mode:
        """For computing tangents, which only the interpreters under this one are to see."""
        stack = current_mode().interpreters
        return changed_mode(interpreters=stack[: stack.index(self)] if self in stack else stack, **changes)

    def _holder(self, tensor: Tensor) -> Tensor:
        """A view has no tangent of its own, so that a write through any alias is seen by all."""
        link = link_of(tensor)
        if link is None or link.tangent_base is None or link.tangent_base._writes is not tensor._writes:
            return tensor
        return link.tangent_base

    def tangent_of(self, tensor: Any) -> Tensor | None:
        if not isinstance(tensor, TensorBase) or tensor._state is None:
            return None
        holder = self._holder(tensor)  # type: ignore[arg-type]
        state = holder._state
        if state is None or state.tangent_level is not self or state.tangent is None:
            return None
        if holder is tensor:
            return state.tangent
        whole, window = state.tangent, window_of(holder._data, tensor._data)
        with self._beneath():
            return (_view_window if is_laid_out_as_base(whole._data, window) else read_window)(whole, window)

    def carries(self, tensor: Tensor) -> bool:
        return self.tangent_of(tensor) is not None

    def copied(self, source: Tensor, stand_in: Tensor) -> None:
        if (tangent := self.tangent_of(source)) is not None:
            # Tangents follow writes in place, so they share memory exactly where their tensors do.
            self.attach(stand_in, tangent if stand_in._writes is source._writes else tangent.clone())

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        proceed(write)
        if write.result is not None:
            self._overwrite(write.targets[0], self.tangent_of(write.result))

    def _overwrite(self, target: Tensor, tangent: Tensor | None) -> None:
        """Follow an in-place write to `target`."""
        holder = self._holder(target)
        whole = self.tangent_of(holder)
        if (whole is None and tangent is None) or current_mode().inference:
            return
        if holder is not target:
            with self._beneath():
                whole = zeros_for(holder) if whole is None else whole
                tangent = write_window(whole, 0 if tangent is None else tangent, window_of(holder._data, target._data))
        tangent, old = zeros_for(holder) if tangent is None else tangent, self.tangent_of(holder)
        # In place, for whoever holds the tangent or a view of it, unless it is part of a graph.
        if old is None or not _is_plain_memory(old) or requires_grad(tangent) or requires_grad(holder):
            self.attach(holder, tangent)
        else:
            write_in_place("copy_", (old,), write_array, tangent)

    def custom_op(self, proceed: Callable[..., T], op: CustomOp, arguments: inspect.BoundArguments) -> T:
        if any(map(self.carries, leaves_of(arguments.arguments))):
            raise NotImplementedError(f"{op.name} does not support forward mode; wrap it in a Function with a jvp")
        return proceed(op, arguments)

    def function(self, proceed: Callable[[FunctionCall], None], call: FunctionCall) -> None:
        call.inside = call.inside.replace(interpreters=call.inside.interpreters_without(self))
        call.on_outputs.append(self._through_function)
        proceed(call)

    def op(self, proceed: Callable[[OpCall], None], call: OpCall) -> None:
        met = Pins()
        for arg in call.args:
            if isinstance(arg, Tensor):
                met.add(arg, memory_of(arg))
        proceed(call)
        if call.op.inputs and not call.op.is_view and self._push_forward(call):
            for position in call.memory:  # the rules have read them a second time
                met.check_unwritten(call.args[position], f"the tangent of {call.op.name}")
        if call.node is not None:  # it keeps Tensors, so that a backward pass inside the level has the tangents too
            for position, tensor, memory, _ in call.saved():
                call.node._kept[position] = standing_in(tensor, alias(tensor, None, memory))
                call.node._ensure_extras()  # which keeps the node off the engine's fast path

    def _push_forward(self, call: OpCall) -> bool:
        """False if there is no tangent to compute."""
        op, args, outputs = call.op, [*call.args], call.outputs
        tangents = [self.tangent_of(args[position]) for position in op.layout(len(args)).inputs]
        if all(each is None for each in tangents) or not any(map(Tensor.is_floating_point, outputs)):
            return False
        if current_mode().inference:
            return False
        for position, memory in call.memory.items():  # as the kernel had them, whatever step has landed since
            args[position] = alias(args[position], edge_of(args[position]) if current_mode().records else None, memory)
        as_read = OpCall(op, args, call.device)
        as_read.keeps, as_read.outputs = call.keeps, outputs
        with self._beneath(saved_hooks=None):
            for output, tangent in zip(outputs, pushed_forward(as_read, tangents)):
                if tangent is not None:
                    self.attach(output, tangent)
        return True

    def _through_function(self, call: FunctionCall, outputs: list[Any], differentiable: list[bool]) -> None:
        ctx = call.ctx
        tangents = [self.tangent_of(arg) for arg in call.args]
        if all(tangent is None for tangent in tangents):
            return
        if ctx._declared.materialize:
            tangents = [
                zeros_for(arg) if tangent is None and isinstance(arg, Tensor) and arg.is_floating_point() else tangent
                for arg, tangent in zip(call.args, tangents)
            ]
        with changed_mode(interpreters=current_mode().interpreters_without(self), saved_hooks=None):
            result = ctx._forward_cls.jvp(ctx, *tangents)
        for tensor in call.inputs:
            call.pins.check_unwritten(tensor, f"{call.name}.jvp")
        results = as_tuple(result)
        if len(results) != len(outputs):
            raise RuntimeError(
                f"{call.name}.jvp returned {len(results)} tangents for {len(outputs)} outputs; return one each"
            )
        for output, tangent, flows in zip(outputs, results, differentiable):
            if tangent is None or not (isinstance(output, Tensor) and output.is_floating_point()):
                continue
            if not flows:
                raise RuntimeError(f"{call.name}.jvp returned a tangent for a non-differentiable output; return None")
            if not isinstance(tangent, Tensor) or tangent.shape != output.shape:
                found = tuple(tangent.shape) if isinstance(tangent, Tensor) else type(tangent).__name__
                raise RuntimeError(f"{call.name}.jvp returned {found}; return a tangent of shape {output._data.shape}")
            if any(output is each for each in ctx._declared.dirty):
                self._overwrite(output, tangent)
                continue
            # Tangents follow in-place writes, so they share memory exactly where their tensors do.
            viewed = [
                given for arg, given in zip(call.args, tangents) if given is not None and arg._writes is output._writes
            ]
            if viewed and not any(tangent._writes is given._writes for given in viewed):
                raise RuntimeError(
                    f"{call.name}: forward returns a view of an input, so jvp must return the same view of its tangent"
                )
            self.attach(output, tangent if viewed else tangent.to(output.dtype, copy=True))
