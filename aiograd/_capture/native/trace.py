"""Statements, made from operations on whole arrays: broadcasting, promotion and layout are settled here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from aiograd._capture.layouts import lie_alike, relaid
from aiograd._capture.native.arithmetic import SUPPORTED, supports
from aiograd._capture.native.statements import (
    Access,
    Buffer,
    Call,
    Map,
    Matrices,
    Product,
    Scalar,
    Statement,
    Untraceable,
    dense_steps,
    memory_order,
    merged,
)
from aiograd._kernels.blas import matrix_product_cost, product_into
from aiograd._values.dtypes import Array, DType, Shape, bool_
from aiograd._values.memory import Symbolic

MOST_BATCH_DIMS = 3
_LONG_ROW = 8192  # a longer one is summed in two rounds, so that threads can share it and a cancel can cut it
_LONGEST_ROW = 1 << 22
_MOST_INNER = 1 << 16  # of a product with few results, which cannot be cut
_WORTH_BLAS = 1 << 23  # multiply-adds


class View(Symbolic):
    """Where an array lies in a buffer. Offset and steps count elements."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "size", "steps", "trace")

    def __init__(self, trace: Trace, buffer: Buffer, offset: int, shape: Shape, steps: Shape, dtype: DType) -> None:
        self.trace, self.buffer, self.offset = trace, buffer, offset
        self.shape, self.steps, self.dtype = shape, steps, dtype
        self.size = math.prod(shape)

    def seen_as(self, shape: Sequence[int], steps: Sequence[int], offset: int = 0) -> Any:
        return type(self)(self.trace, self.buffer, self.offset + offset, tuple(shape), tuple(steps), self.dtype)

    def access(self, shape: Shape, order: Shape) -> Access:
        steps = self.steps if self.shape == shape else self.steps_in(shape)
        return Access(self.buffer, self.offset, merged(shape, steps, order), self.dtype)

    def steps_in(self, shape: Shape) -> Shape:
        """When it is broadcast to that shape."""
        added = len(shape) - len(self.shape)
        if added < 0 or any([size not in (1, wanted) for size, wanted in zip(self.shape, shape[added:])]):
            raise Untraceable
        return (0,) * added + tuple([step if size != 1 else 0 for size, step in zip(self.shape, self.steps)])


@lru_cache(1024)
def _loop_dtypes(ufunc: np.ufunc, given: tuple[Any, ...]) -> tuple[DType, ...]:
    dtypes: tuple[DType, ...] = ufunc.resolve_dtypes((*given, None))
    if len(set(dtypes[:-1])) > 1 or not supports(ufunc.__name__, dtypes[0]):
        raise Untraceable
    return dtypes


class Trace:
    """The statements so far.

    Args:
        kind: the class of the arrays that it makes.
        leaves_large_products: to BLAS, which has more threads than native code would get.
    """

    def __init__(self, kind: type[View], leaves_large_products: bool) -> None:
        self.statements: list[Statement] = []
        self._kind, self._leaves_large_products = kind, leaves_large_products

    def empty(self, shape: Shape, dtype: DType, order: Shape | None = None) -> Any:
        return self._kind(self, Buffer(math.prod(shape), dtype.itemsize), 0, shape, dense_steps(shape, order), dtype)

    def given(self, shape: Shape, dtype: DType, steps: Shape) -> Any:
        """An array that Python will put into a slot."""
        buffer = Buffer(math.prod(shape), dtype.itemsize)
        buffer.given = shape, steps, dtype
        return self._kind(self, buffer, 0, shape, steps, dtype)

    def constant(self, array: Array) -> Any:
        made = self.given(array.shape, array.dtype, tuple([step // array.itemsize for step in array.strides]))
        made.buffer.constant = array
        return made

    def viewable(self, view: Any) -> Any:
        """The same values, in a place of which Python can make an array."""
        if not (given := view.buffer.given) or not getattr(view, "size", 0):  # a `Held` has no layout
            return view
        if given == (view.shape, view.steps, view.dtype) and not view.offset:
            return view
        shape, steps, _ = given
        return view if lie_alike(shape, steps, dense_steps(shape)) else relaid(view, view.shape, view.strides)

    def operand(self, value: Any) -> Any:
        """A view, or a number."""
        if isinstance(value, View | int | float | np.generic):
            return value
        if type(value) is not np.ndarray:
            raise Untraceable
        return self.constant(value.copy()) if value.ndim else value[()]

    def map(self, op: str, out: View | None, args: Sequence[Any], shape: Shape, order: Shape, row: int = 0) -> None:
        """One statement. `args` are views and `Scalar`s."""
        target = None if out is None else out.access(shape, order)
        accesses: list[Any] = []
        for arg in args:
            if arg.dtype not in SUPPORTED:
                raise Untraceable
            if type(arg) is not Scalar:
                access = arg.access(shape, order)
                if target is not None and access.buffer is target.buffer and access != target:
                    access = self.copy(arg).access(shape, order)  # NumPy reads all before it writes
                arg = access
            accesses.append(arg)
        if target is not None and (target.buffer.given or target.dtype not in SUPPORTED):
            raise Untraceable
        if 0 not in shape:
            self.statements.append(Map(op, math.prod(shape), target, tuple(accesses), row))

    def cast(self, value: Any, dtype: DType) -> Any:
        if not isinstance(value, View):
            return Scalar(dtype.type(value), dtype)
        return value if value.dtype == dtype else self.copy(value, dtype)

    def copy(self, view: View, dtype: DType | None = None, order: str = "K") -> Any:
        axes = self.order_of([view], view.shape) if order == "K" else None
        return self.assign(self.empty(view.shape, dtype or view.dtype, axes), view)

    def assign(self, target: View, value: Any) -> Any:
        if not isinstance(value := self.operand(value), View):
            value = self.cast(value, target.dtype)
        elif (extra := len(value.shape) - len(target.shape)) > 0 and set(value.shape[:extra]) == {1}:
            value = value.seen_as(value.shape[extra:], value.steps[extra:])
        order = memory_order(target.steps)
        if type(value) is Scalar or value.access(target.shape, order) != target.access(target.shape, order):
            self.map("copy", target, (value,), target.shape, order)
        return target

    def order_of(self, operands: Sequence[Any], shape: Shape) -> Shape | None:
        """The order in memory that NumPy gives a result: the operands', unless they differ. None for row order."""
        found = None
        for operand in operands if len(shape) > 1 else ():
            if isinstance(operand, View):
                steps = operand.steps_in(shape)
                moving = [abs(step) for step in steps if step]
                if len(moving) > 1 and moving == sorted(moving, reverse=True):
                    return None
                if found is None and len(moving) > 1 and len(moving) == len(shape) - shape.count(1):
                    found = memory_order(steps)
        return found

    def elementwise(self, op: str, args: Sequence[Any], dtype: DType, out: View | None = None) -> Any:
        """`args` are views and `Scalar`s of the dtypes that the op takes."""
        if out is not None and out.dtype == dtype:
            result = out
        else:
            shapes = {arg.shape for arg in args if type(arg) is not Scalar}
            shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
            result = self.empty(shape, dtype, self.order_of(args, shape))
        self.map(op, result, args, result.shape, memory_order(result.steps))
        return result if out is None or result is out else self.assign(out, result)

    def ufunc(self, ufunc: np.ufunc, operands: Sequence[Any], out: View | None = None) -> Any:
        operands = list(map(self.operand, operands))
        given: Any = tuple([bool_ if type(each) is bool else getattr(each, "dtype", type(each)) for each in operands])
        dtypes = _loop_dtypes(ufunc, given)
        return self.elementwise(ufunc.__name__, list(map(self.cast, operands, dtypes)), dtypes[-1], out)

    def require(self, condition: View) -> None:
        """The call leaves native code unless all of it holds."""
        self.map("require", None, (condition,), condition.shape, memory_order(condition.steps))

    def reduce(self, op: str, view: View, axes: Shape) -> Any:
        """The axes stay, with size 1. Neighbours in memory that are both reduced, or both kept, count as one."""
        order = [axis for axis in memory_order(view.steps) if view.shape[axis] != 1]
        order.sort(key=lambda axis: view.steps[axis] != 0)
        runs: list[tuple[int, int, bool]] = []
        for axis in order:
            size, step, is_reduced = view.shape[axis], view.steps[axis], axis in axes
            if runs and runs[-1][1:] == (size * step, is_reduced):
                size *= runs.pop()[0]
            runs.append((size, step, is_reduced))
        reduced = [is_reduced for _, _, is_reduced in runs]
        part = view.seen_as([size for size, _, _ in runs], [step for _, step, _ in runs])
        if not any(reduced):
            part = self.copy(part, order="C")
        while any(reduced):
            at = len(reduced) - 1 - reduced[::-1].index(True)
            part = self._reduce_axis(op, part, at)
            del reduced[at]
        shape = tuple([1 if axis in axes else size for axis, size in enumerate(view.shape)])
        return part.seen_as(shape, dense_steps(shape, (*(a for a in range(len(shape)) if a not in order), *order)))

    def _reduce_axis(self, op: str, view: View, axis: int) -> Any:
        """Gives a new array in row order, without that axis."""
        shape, steps = list(view.shape), list(view.steps)
        size, step = shape.pop(axis), steps.pop(axis)
        if op == "sum" and view.dtype.kind == "f" and axis < len(shape) <= MOST_BATCH_DIMS + 1 and size <= _MOST_INNER:
            # A loop reduces only its inner dimension, so an outer one is summed as a product with ones.
            ones = self.constant(np.ones(1, view.dtype)).seen_as((1, size), (0, 0))
            columns = view.seen_as((*shape[:-1], size, shape[-1]), (*steps[:-1], step, steps[-1]))
            return self.product(ones, columns).seen_as(shape, dense_steps(tuple(shape)))
        if size > _LONG_ROW and (row := next((n for n in range(_LONG_ROW, 127, -1) if not size % n), None)):
            halves = view.seen_as((*shape, size // row, row), (*steps, step * row, step))
            return self._reduce_axis(op, self._reduce_axis(op, halves, len(shape) + 1), len(shape))
        if size > _LONGEST_ROW:
            raise Untraceable
        result, whole = self.empty(tuple(shape), view.dtype), (*shape, size)
        target, order = result.seen_as(whole, (*result.steps, 0)), tuple(range(len(whole)))
        self.map(op, target, (view.seen_as(whole, (*steps, step)),), whole, order, size)
        return result

    def product(self, a: View, b: View) -> Any:
        """Of two matrices, or batches of them, of one dtype."""
        (rows, inner), columns = a.shape[-2:], b.shape[-1]
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        work = math.prod(batch) * rows * inner * columns
        if a.dtype.char not in "fd" or inner != b.shape[-2] or len(batch) > MOST_BATCH_DIMS or not work:
            raise Untraceable
        if (self._leaves_large_products and rows * inner * columns > _WORTH_BLAS) or inner > _MOST_INNER:
            result, a, b = self.empty((*batch, rows, columns), a.dtype), self.viewable(a), self.viewable(b)
            used, cost = [a.buffer, b.buffer], matrix_product_cost(a, b)
            self.statements.append(
                Call("BLAS", product_into, (result, a, b), used, (), False, cost, True, result.buffer)
            )
            return result
        if columns == 1 < rows:  # a vector is quicker as a row
            result = self.product(_transposed(b), _transposed(a))
            return result.seen_as(shape := (*batch, rows, 1), dense_steps(shape))
        if 1 not in b.steps[-2:] and columns > 1:
            b = self.copy(b, order="C")
        result = self.empty((*batch, rows, columns), a.dtype)
        operands = [Matrices(x.buffer, x.offset, x.steps_in((*batch, *x.shape[-2:]))) for x in (result, a, b)]
        self.statements.append(Product(a.dtype, batch, rows, inner, columns, *operands))
        return result


def _transposed(view: View) -> Any:
    return view.seen_as((*view.shape[:-2], *view.shape[:-3:-1]), (*view.steps[:-2], *view.steps[:-3:-1]))
