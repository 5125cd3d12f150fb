"""Elementwise ops: promotion, broadcasting, and large operands in blocks.

    _tanh = pointwise("tanh", np.tanh, to_float=True, x=lambda g, out: g * (1 - out * out))

The operands are `x`, `y` and `z`; any but one may be a Python number, in the kernel and in rules. A Python kernel
may take further parameters, which are passed through as they are. Like a ufunc, it may also take the keyword `out`,
which spares large results a copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._graph.node import Edges, Gradients
from aiograd._kernels.row_sparse import RowSparse
from aiograd._kernels.tiles import LONG, WORTH_CUTTING, blockwise
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.layout import Layout, Rule, parameters_of
from aiograd._ops.core.promotion import OPERAND_TYPES, cast, promote
from aiograd._ops.core.unrolled import recorder
from aiograd._values.dtypes import Array, float16, float32
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_OPERANDS = ("x", "y", "z")


class PointwiseFunction(Protocol):
    """What `pointwise` returns."""

    def __call__(self, *operands: Any) -> Tensor: ...

    @property
    def operator(self) -> Callable[[Tensor, Any], Tensor]:
        """The form for `__add__` and its kin, which leaves unknown types to the other operand."""


class PointwiseOp(Op):
    """Its kernel and rules see operands of one dtype, and large ones a block at a time."""

    to_float = False

    def __init__(self, name: str, kernel: Callable[..., Any], /, **options: Any) -> None:
        super().__init__(name, kernel, **options)
        self.operand_count = sum(name in _OPERANDS for name in self.parameters)

    def promoted(self, *args: Any) -> Any:
        count = self.operand_count
        if count == 1:
            data_of(args[0], self.name)
        operands = promote(self.name, *args[:count], to_float=self.to_float, exact_numbers=not self.rules)
        args = (*operands, *args[count:])
        if len(args) > 1 and self.rules and _rounds_a_number(args):
            wide = [cast(each, float32) if isinstance(each, TensorBase) else each for each in args]
            return cast(self.apply(wide), float16)
        return self.apply(args)

    def as_operator(self, x: Tensor, y: Any) -> Any:
        return self.promoted(x, y) if isinstance(y, OPERAND_TYPES) else NotImplemented

    def in_blocks(self, *values: Any) -> Array:
        return self.kernel(*values) if RowSparse in map(type, values) else blockwise(self.kernel, *values)

    def run_kernel(self, values: Sequence[Any], kernel: Callable[..., Any] | None = None) -> Any:
        return super().run_kernel(values, self.in_blocks)

    def kernel_error(self, error: Exception, values: Sequence[Any]) -> Exception:
        shapes = [value.shape for value in values if hasattr(value, "strides")]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            return RuntimeError(
                f"{self.name}: shapes {' and '.join(map(str, shapes))} do not broadcast; counted from the last "
                "dimension, each size must match or be 1"
            )
        return super().kernel_error(error, values)

    def differentiate(self, grad: Any, needs: Edges, kept: Sequence[Any], layout: Layout, fused: bool) -> Gradients:
        if not fused or grad.size <= WORTH_CUTTING or self.fused is not None:
            return super().differentiate(grad, needs, kept, layout, fused)
        grads: list[Array | None] = []
        for rule, need in zip(self.rules.values(), needs):
            saved = layout.getters[rule](kept)
            # A product's rule is a product too, and as a ufunc it writes straight into the result.
            function = np.multiply if self.kernel is np.multiply else rule
            # Blocks keep a rule's temporaries in the cache. One without saved values makes none, and may copy nothing.
            is_cut = saved or (grad.size > LONG and rule(nothing := grad[:0]) is not nothing)
            grads.append(None if not need else blockwise(function, grad, *saved) if is_cut else rule(grad))
        return grads


def pointwise(
    name: str, kernel: Callable[..., Any], /, *, to_float: bool = False, node: str | None = None, **rules: Rule
) -> PointwiseFunction:
    """Declare an elementwise op. With `to_float`, integer operands give a float result."""
    parameters = _OPERANDS[: kernel.nin] if isinstance(kernel, np.ufunc) else parameters_of(kernel)
    op = PointwiseOp(name, kernel, node=node, parameters=parameters, **rules)
    op.to_float = to_float
    op.weight = 1 if kernel in (np.add, np.subtract, np.multiply, np.negative) else 4
    op.cost = lambda *values: op.weight * _elements_in(values)
    function: Any = recorder(op, op.promoted)
    function.operator = recorder(op, op.as_operator)
    return function  # type: ignore[no-any-return]


def _rounds_a_number(args: Sequence[Any]) -> bool:
    """NumPy rounds a number to float16 before using it, which would turn a loss scale of 1e5 into inf."""
    if not any(isinstance(each, TensorBase) and each._data.dtype == float16 for each in args):
        return False
    return any(type(each) is float and float(quiet().run(np.float16, each)) != each for each in args)


def _elements_in(values: Sequence[Any]) -> int:
    """Of the result; counted many times over for float16, which NumPy computes one element at a time."""
    arrays = [value for value in values if hasattr(value, "strides")]
    shapes = {array.shape for array in arrays}
    size = arrays[0].size if len(shapes) == 1 else math.prod(np.broadcast_shapes(*shapes))
    return size * 8 if arrays[0].dtype == np.float16 else size
