"""An array that is zero but for some of its rows: the gradient of a lookup in a table."""

from __future__ import annotations

import math
import operator
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from aiograd._kernels.adding_at import add_at
from aiograd._kernels.blocks import host_array
from aiograd._values.dtypes import Array, DType, Shape
from aiograd._values.memory import HostArray


class NeedsDense(TypeError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works on a `RowSparse`."""

    def __init__(self) -> None:
        super().__init__(
            "a sparse gradient can only be scaled, added, copied and converted; "
            "for anything else use its .to_dense(), or .coalesce().values()"
        )


class RowSparse(NDArrayOperatorsMixin, HostArray):
    """The sum of `values[i]` at row `rows[i]`, for all i. If `is_coalesced`, the rows ascend and none comes twice.

    It stands where an array would, in a pass and in a Tensor, and has what the ops that keep it sparse need. Nothing
    makes it dense unasked, except adding it to a dense array. Only `rows` may be shared with another.
    """

    base = None
    flags = SimpleNamespace(forc=True, c_contiguous=True, writeable=True)

    def __init__(self, shape: Shape, rows: Array, values: Array, is_coalesced: bool = False) -> None:
        self.shape = shape
        self.parts = rows, values, is_coalesced  # one attribute, so that a write replaces all three at once

    rows = property(lambda self: self.parts[0])
    values = property(lambda self: self.parts[1])
    is_coalesced = property(lambda self: self.parts[2])
    dtype = property(lambda self: self.values.dtype)
    itemsize = property(lambda self: self.values.itemsize)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    strides = property(lambda self: tuple(self.itemsize * math.prod(self.shape[at + 1 :]) for at in range(self.ndim)))

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSparse, (self.shape, *self.parts)

    def _with_values(self, function: Any, *args: Any) -> RowSparse:
        rows, values, is_coalesced = self.parts
        return RowSparse(self.shape, rows, function(values, *args), is_coalesced)

    def copy(self, order: str = "C") -> RowSparse:
        return self._with_values(np.copy)

    def astype(self, dtype: DType, copy: bool = True) -> RowSparse:
        if np.dtype(dtype).kind != "f":  # the parts of a row must be added up before they are rounded
            return self.coalesced()._with_values(np.ndarray.astype, dtype)
        return self._with_values(np.ndarray.astype, dtype) if copy or dtype != self.dtype else self

    def coalesced(self) -> RowSparse:
        rows, values, is_coalesced = self.parts
        if is_coalesced:
            return self
        order = rows.argsort(kind="stable")
        ordered = rows.take(order)
        is_first = np.ones(len(rows), bool)
        np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
        totals = values.take(order[is_first], 0)
        if len(totals) < len(rows):
            repeats = (~is_first).nonzero()[0]
            add_at(totals, (repeats - np.arange(1, len(repeats) + 1),), values.take(order.take(repeats), 0))
        return RowSparse(self.shape, ordered[is_first], totals, True)

    def to_dense(self) -> Array:
        dense, (rows, values, _) = host_array(self.shape, self.dtype, zeroed=True), self.coalesced().parts
        dense[rows] = values
        return dense

    def _plus(self, other: Any) -> Any:
        if np.shape(other) != self.shape:
            raise NeedsDense
        if type(other) is not RowSparse:
            total, (rows, values, _) = other.astype(np.result_type(other, self.dtype)), self.coalesced().parts
            total[rows] += values
            return total
        total = RowSparse(
            self.shape, np.concatenate([self.rows, other.rows]), np.concatenate([self.values, other.values])
        )
        return total.coalesced() if len(total.rows) > len(self) else total  # or many passes would add up without end

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        first, last = operands[0], operands[-1]
        other = last if first is self else first
        if method == "__call__" and not options:
            if ufunc is np.add:
                return self._plus(other)
            if ufunc is np.subtract:
                return first + -last
            if ufunc is np.negative:
                return self._with_values(operator.neg)
            if (ufunc is np.multiply or (ufunc is np.divide and first is self)) and not np.shape(other):
                return self._with_values(ufunc, other)
        raise NeedsDense

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.shape:
            return self.shape
        raise NeedsDense

    def __setitem__(self, key: Any, source: Any) -> None:
        """Only as a whole: with another of its kind, or with 0."""
        if key is ... and type(source) is RowSparse:
            self.parts = source.astype(self.dtype).parts
        elif key is ... and not np.shape(source) and not source:
            self.parts = self.rows[:0], self.values[:0], True
        else:
            raise NeedsDense

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsDense

    def __getitem__(self, key: Any) -> NoReturn:
        raise NeedsDense

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsDense


def stored(array: Array) -> Array:
    """The numbers that an array of either kind holds, each once."""
    return array.coalesced().values if type(array) is RowSparse else array


def densified(array: Array) -> Array:
    return array.to_dense() if type(array) is RowSparse else array
