"""Elementwise ops: promotion and broadcasting, and the short path that makes small ones fast.

    _tanh = pointwise("tanh", np.tanh, to_float=True, x=lambda g, out: g * (1 - out * out))

The operands are `x`, `y` and `z`; any but one may be a Python number, in the kernel and in rules. A Python kernel
may take further parameters, which are passed through as they are.

The short path does for plain float tensors exactly what `Op.apply` does, written out flat. Small models spend
most of their time there, and each call or container that it avoids is several percent of that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy import ndarray

from aiograd._base import TensorBase, edge_of, new
from aiograd._dtypes import Array, float16, float32, float64
from aiograd._graph.node import Edges, Gradients, next_order
from aiograd._graph.saved import Freed
from aiograd._graph.version import Version
from aiograd._interrupt import check_cancelled, this_thread
from aiograd._mode import current_mode
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.layout import Layout, Rule, parameters_of
from aiograd._ops.core.op_node import OpNode
from aiograd._ops.core.promotion import OPERAND_TYPES, cast, promote
from aiograd._ops.core.tiles import BLOCK, LARGE, blockwise
from aiograd._quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_OPERANDS = ("x", "y", "z")
_TWO_BLOCKS = 2 * BLOCK


class PointwiseFunction(Protocol):
    def __call__(self, *operands: Any) -> Tensor: ...

    @property
    def operator(self) -> Callable[[Tensor, Any], Tensor]:
        """The form for `__add__` and its kin, which leaves unknown types to the other operand."""


class PointwiseOp(Op):
    is_pointwise = True
    to_float = False
    weight = 1  # the cost of an element

    @cached_property
    def operand_count(self) -> int:
        return sum(name in _OPERANDS for name in self.parameters)

    def promoted(self, *args: Any) -> Any:
        count = self.operand_count
        if count == 1:
            data_of(args[0], self.name)
        operands = promote(self.name, *args[:count], to_float=self.to_float, exact_numbers=not self.rules)
        if count > 1 and self.rules and _rounds_a_number(operands):
            wide = [cast(each, float32) if isinstance(each, TensorBase) else each for each in operands]
            return cast(self.apply((*wide, *args[count:])), float16)
        return self.apply((*operands, *args[count:]))

    def run_kernel(self, values: Sequence[Any], kernel: Callable[..., Any] | None = None) -> Any:
        arrays = [value for value in values if hasattr(value, "strides")]
        if len(arrays) > 1 and any(array.shape != arrays[0].shape for array in arrays):
            try:
                np.broadcast_shapes(*(array.shape for array in arrays))
            except ValueError:
                shapes = " and ".join(str(array.shape) for array in arrays)
                raise RuntimeError(
                    f"{self.name}: shapes {shapes} do not broadcast; counted from the last dimension, each size "
                    "must match or be 1"
                ) from None
        if type(self.kernel) is not np.ufunc:
            return super().run_kernel(values, partial(blockwise, self.kernel))
        if this_thread.watch is not None:
            return super().run_kernel(values, partial(blockwise, self.kernel, elements=LARGE))
        return super().run_kernel(values)

    def differentiate(self, grad: Any, needs: Edges, kept: Sequence[Any], layout: Layout, fused: bool) -> Gradients:
        if not fused or grad.size <= _TWO_BLOCKS or self.fused is not None:
            return super().differentiate(grad, needs, kept, layout, fused)
        grads: list[Array | None] = []
        for rule, need in zip(self.rules.values(), needs):
            saved = layout.getters[rule](kept)
            # Blocks keep a rule's temporaries in the cache. One without saved values makes none.
            grads.append(None if not need else blockwise(rule, grad, *saved) if saved else rule(grad))
        return grads

    def _node_members(self) -> dict[str, Any]:
        members = super()._node_members()
        if len(self.rules) in (1, 2) and not self.layout(len(self.parameters)).has_shapes:
            members["_backward"] = _short_backward(self)
        return members


def pointwise(
    name: str, kernel: Callable[..., Any], /, *, to_float: bool = False, node: str | None = None, **rules: Rule
) -> PointwiseFunction:
    """Declare an elementwise op. With `to_float`, integer operands give a float result."""
    parameters = _OPERANDS[: kernel.nin] if isinstance(kernel, np.ufunc) else parameters_of(kernel)
    options: dict[str, Any] = {"node": node, "parameters": parameters, **rules}
    op = PointwiseOp(name, kernel, **options)
    op.to_float = to_float
    op.weight = 1 if kernel in (np.add, np.subtract, np.multiply, np.negative) else 4
    op.cost = lambda *values: op.weight * _elements_in(values)

    def as_operator(x: Tensor, y: Any) -> Any:
        return op.promoted(x, y) if isinstance(y, OPERAND_TYPES) else NotImplemented

    function: Any
    if parameters == op.inputs == ("x",):
        function = _short_unary(op)
    elif parameters == op.inputs == ("x", "y"):
        function = _short_binary(op, op.promoted)
        function.operator = _short_binary(op, as_operator)
    else:
        function = partial(op.promoted)
        function.operator = as_operator
    return function  # type: ignore[no-any-return]


def _rounds_a_number(operands: Sequence[Any]) -> bool:
    """NumPy rounds a number to float16 before using it, which would turn a loss scale of 1e5 into inf."""
    if not any(isinstance(each, TensorBase) and each._data.dtype == float16 for each in operands):
        return False
    return any(type(each) is float and float(quiet().run(np.float16, each)) != each for each in operands)


def _elements_in(values: Sequence[Any]) -> int:
    """Of the result; counted many times over for float16, which NumPy computes one element at a time."""
    arrays = [value for value in values if hasattr(value, "strides")]
    shapes = {array.shape for array in arrays}
    size = arrays[0].size if len(shapes) == 1 else math.prod(np.broadcast_shapes(*shapes))
    return size * 8 if arrays[0].dtype == np.float16 else size


def _short_unary(op: PointwiseOp) -> Callable[[Any], Tensor]:
    kernel, general, weight = op.kernel, op.promoted, op.weight
    uses = parameters_of(op.rules["x"])
    saves_x, saves_out = "x" in uses, "out" in uses

    def unary(x: Any) -> Tensor:
        mode = current_mode()
        if not (mode.plain and isinstance(x, TensorBase)):
            return general(x)  # type: ignore[no-any-return]
        data = x._data
        dtype, size = data.dtype, data.size
        if size > _TWO_BLOCKS or (dtype is not float32 and dtype is not float64) or type(data) is not ndarray:
            return general(x)  # type: ignore[no-any-return]
        if mode.watched:
            check_cancelled()
        edge = None if not mode.records else x._edge if x._state is None else edge_of(x)
        guards: Any = (x._writes, x._writes.ended, 0, ()) if saves_x and edge is not None else None
        out = quiet().run(kernel, data)
        result = new(x._result_class)
        result._data = out = out if type(out) is ndarray else np.asarray(out)
        result._device = device = x._device
        result._writes = writes = Version()
        result._state = None
        if edge is None:
            result._edge = None
            return result
        result._edge = node = new(op.node_class)
        node._edges = (edge,)
        node._order = next_order()
        node._out_shape = out.shape
        node._out_dtype = dtype
        node._out_device = device
        node._cost = size * weight
        node._extras = None
        node._kept = (data if saves_x else None, out if saves_out else None)
        node._guards = (writes, 0, 1, guards) if saves_out else guards
        return result

    return unary


def _short_binary(op: PointwiseOp, general: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    kernel, weight = op.kernel, op.weight
    x_uses, y_uses = (parameters_of(op.rules[name]) for name in ("x", "y"))

    def savings(*uses: str) -> tuple[bool, bool, bool]:
        return "x" in uses, "y" in uses, "out" in uses

    for_x, for_y, for_both = savings(*x_uses), savings(*y_uses), savings(*x_uses, *y_uses)

    def binary(x: Any, y: Any) -> Tensor:
        mode = current_mode()
        if not (mode.plain and isinstance(x, TensorBase)):
            return general(x, y)
        left, device, result_class = x._data, x._device, x._result_class
        dtype = left.dtype
        if is_tensor := type(y) is type(x) or isinstance(y, TensorBase):
            right = y._data
            if right.dtype is not dtype or y._device is not device or y._result_class is not result_class:
                return general(x, y)
        elif type(y) is float or type(y) is int:
            right = y
        else:
            return general(x, y)
        if (dtype is not float32 and dtype is not float64) or type(left) is not ndarray:
            return general(x, y)
        if mode.watched:
            if left.size > LARGE or (is_tensor and right.size > LARGE):
                return general(x, y)
            check_cancelled()

        x_edge = y_edge = None
        if mode.records:
            x_edge = x._edge if x._state is None else edge_of(x)
            if is_tensor:
                y_edge = y._edge if y._state is None else edge_of(y)
        if records := x_edge is not None or y_edge is not None:
            saves_x, saves_y, saves_out = for_x if y_edge is None else for_y if x_edge is None else for_both
            guards: Any = (x._writes, x._writes.ended, 0, ()) if saves_x else None
            if saves_y:
                guards = (y._writes, y._writes.ended, 1, guards) if is_tensor else guards or ()
        try:
            out = quiet().run(kernel, left, right)
        except (ValueError, OverflowError):
            out = None
        if out is None:
            return general(x, y)  # which explains the error
        result = new(result_class)
        result._data = out = out if type(out) is ndarray else np.asarray(out)
        result._device = device
        result._writes = writes = Version()
        result._state = None
        if not records:
            result._edge = None
            return result
        result._edge = node = new(op.node_class)
        node._edges = (x_edge, y_edge)
        node._order = next_order()
        node._out_shape = out.shape
        node._out_dtype = dtype
        node._out_device = device
        node._cost = out.size * weight
        node._extras = None
        node._kept = (left if saves_x else None, right if saves_y else None, out if saves_out else None)
        node._guards = (writes, 0, 2, guards) if saves_out else guards
        return result

    return binary


def _short_backward(op: PointwiseOp) -> Callable[[OpNode, Array, Edges], Gradients]:
    getters = op.layout(len(op.parameters)).getters
    first, *others = op.rules.values()
    second, is_unary = others[0] if others else first, not others
    first_values, second_values = getters[first], getters[second]
    # A call with `*` costs as much as the arithmetic, so rules that take one saved value or none are called directly.
    first_at, second_at = (getters[rule](range(len(op.parameters) + 1)) for rule in (first, second))
    first_count, second_count = len(first_at), len(second_at)
    first_position, second_position = (*first_at, 0)[0], (*second_at, 0)[0]

    def backward(node: OpNode, grad: Array, needs: Edges) -> Gradients:
        kept = node._kept
        if node._cost > _TWO_BLOCKS or type(kept) is Freed:
            return OpNode._backward(node, grad, needs)
        if needs[0] is None:
            x_grad = None
        elif first_count == 1:
            x_grad = first(grad, kept[first_position])
        else:
            x_grad = first(grad, *first_values(kept)) if first_count else first(grad)
        if is_unary or needs[1] is None:
            y_grad = None
        elif second_count == 1:
            y_grad = second(grad, kept[second_position])
        else:
            y_grad = second(grad, *second_values(kept)) if second_count else second(grad)
        guards = node._guards
        while guards:
            version, expected, _, guards = guards
            if version.begun != expected:
                node._check_unmodified(node._guards, kept)
        return (x_grad,) if is_unary else (x_grad, y_grad)

    return backward
