"""Forward mode: each op's tangent follows from its kind, or from transposing its backward rule."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._atomic.version import INFERENCE
from aiograd._graph.base import TensorBase, TensorState, alias, link_of, requires_grad, state_of, wrap
from aiograd._ops.core.declare import Op
from aiograd._ops.core.inplace import write_values
from aiograd._ops.core.layout import Layout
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
from aiograd._values.dtypes import Array
from aiograd._values.memory import compute, current
from aiograd._values.mode import changed_mode, current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


_view_window = ViewOp("as_strided", look_through, base=lambda g, window: scatter_window(g, window))


def zeros_for(tensor: TensorBase) -> Tensor:
    return wrap(compute(np.zeros_like, tensor._data), tensor._device)


def _is_plain_memory(tensor: Tensor) -> bool:
    data = tensor._data
    is_writable = getattr(data.flags, "writeable", True) and tensor._writes is not INFERENCE and not has_repeats(data)
    return is_writable and not requires_grad(tensor)


class DualLevel:
    """The tangents of one `dual_level` block. `grad` is `autograd.grad`, which ops may not import."""

    def __init__(self, grad: Callable[..., tuple[Tensor | None, ...]]) -> None:
        self._grad = grad
        self._states: weakref.WeakSet[TensorState] = weakref.WeakSet()

    def close(self) -> None:
        for state in list(self._states):
            state.tangent = state.tangent_level = None

    def attach(self, tensor: TensorBase, tangent: Tensor | None) -> None:
        state = state_of(tensor)
        state.tangent, state.tangent_level = tangent, self
        self._states.add(state)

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
        with changed_mode(dual_level=None):
            return (_view_window if is_laid_out_as_base(whole._data, window) else read_window)(whole, window)

    def copy_tangent(self, source: Tensor, target: Tensor) -> None:
        tangent = self.tangent_of(source)
        self.attach(target, None if tangent is None else tangent.clone())

    def overwrite(self, target: Tensor, tangent: Tensor | None) -> None:
        """Follow an in-place write to `target`."""
        holder = self._holder(target)
        whole = self.tangent_of(holder)
        if (whole is None and tangent is None) or current_mode().inference:
            return
        if holder is not target:
            with changed_mode(dual_level=None):
                whole = zeros_for(holder) if whole is None else whole
                tangent = write_window(whole, 0 if tangent is None else tangent, window_of(holder._data, target._data))
        tangent, old = zeros_for(holder) if tangent is None else tangent, self.tangent_of(holder)
        # In place, for whoever holds the tangent or a view of it, unless it is part of a graph.
        if old is None or not _is_plain_memory(old) or requires_grad(tangent) or requires_grad(holder):
            self.attach(holder, tangent)
        else:
            write_values(old, tangent._data)

    def snapshot(self, tensor: Tensor) -> Tensor:
        """What a node saves, so that a backward pass inside the level has the tangent too."""
        saved = alias(tensor)
        self.attach(saved, self.tangent_of(tensor))
        return saved

    def push_forward(
        self, op: Op, layout: Layout, args: Sequence[Any], keeps: Sequence[Array], outputs: list[Tensor]
    ) -> None:
        tangents = [self.tangent_of(args[position]) for position in layout.inputs]
        floats = [output._data.dtype.kind == "f" for output in outputs]
        if all(tangent is None for tangent in tangents) or not any(floats) or current_mode().inference:
            return
        shapes = [getattr(getattr(arg, "_data", arg), "shape", None) for arg in args] if layout.has_shapes else []
        values = [*args, *shapes, *keeps, *outputs]
        with (
            changed_mode(dual_level=None, substitute=None, saved_hooks=None),
            np.errstate(all="ignore"),
            current(outputs[0]._device),
        ):
            if op.linear:
                results = self._through_linear(op, layout, args, tangents, outputs[0])
            elif op.operand_count:
                results = [self._through_pointwise(op, layout, values, tangents, outputs[0])]
            else:
                results = self._by_transposing(op, layout, values, tangents, outputs)
            for output, result, is_float in zip(outputs, results, floats):
                if is_float:
                    self.attach(output, zeros_for(output) if result is None else result.to(output.dtype))

    @staticmethod
    def _through_linear(
        op: Op, layout: Layout, args: Sequence[Any], tangents: list[Tensor | None], output: Tensor
    ) -> Sequence[Tensor | None]:
        args = list(args)
        for position, tangent in zip(layout.inputs, tangents):
            if tangent is not None:
                args[position] = tangent
            elif args[position] is not None:
                args[position] = zeros_for(args[position]) if isinstance(args[position], TensorBase) else 0
        result = op.apply(args, output._device)
        return result if op.several else [result]

    @staticmethod
    def _through_pointwise(
        op: Op, layout: Layout, values: list[Any], tangents: list[Tensor | None], output: Tensor
    ) -> Tensor:
        total = zeros_for(output)  # which also broadcasts
        for rule, tangent in zip(op.rules.values(), tangents):
            if tangent is not None:
                total = total + rule(tangent, *layout.getters[rule](values))
        return total

    def _by_transposing(
        self, op: Op, layout: Layout, values: list[Any], tangents: list[Tensor | None], outputs: list[Tensor]
    ) -> Sequence[Tensor | None]:
        """A backward rule is linear in the output's gradient, so its own backward is the forward derivative."""
        records = current_mode().records and any(
            isinstance(value, TensorBase) and requires_grad(value) for value in (*values, *tangents)
        )
        with changed_mode(grad=True, inference=False):
            probes = [zeros_for(each).requires_grad_() if each._data.dtype.kind == "f" else None for each in outputs]
            needs: Any = tuple(None if tangent is None else True for tangent in tangents)
            grads = op.differentiate(probes if op.several else probes[0], needs, values, layout, False)
            products = [
                (grad * tangent).sum()
                for grad, tangent in zip(grads, tangents)
                if tangent is not None and isinstance(grad, TensorBase) and requires_grad(grad)
            ]
            if not products:
                return [None] * len(outputs)
            wanted = [probe for probe in probes if probe is not None]
            found = iter(self._grad(products, wanted, retain_graph=True, create_graph=records, allow_unused=True))
        return [None if probe is None else next(found) for probe in probes]
