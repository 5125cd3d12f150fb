"""An array without values. Kernels and rules run on it as they do on a GPU's, and leave statements in its trace.

Whatever it lacks raises, and the kernel is then called as it is. So it need only be right, not complete.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided

from aiograd._capture.native.statements import Untraceable, dense_steps, merged, steps_along
from aiograd._capture.native.trace import View
from aiograd._values.dtypes import DType, Shape, bool_, int64
from aiograd._values.memory import address

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}  # NumPy's, and what stands for them

_ALL = slice(None)
_NOTHING = np.empty(1, np.dtype([]))  # its elements have no bytes, so any strides are safe
_POWERS: dict[float, Callable[[Any], Any]] = {
    0: lambda x: np.ones_like(x),
    1: lambda x: x.copy("K"),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: np.sqrt,
}


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Untraceable


class _Guess:
    """What `any` and `all` give. A kernel that branches on it takes the usual way, and the call checks that it may."""

    def __init__(self, usual: Any, answer: bool) -> None:
        self._usual, self._answer = usual, answer

    def __bool__(self) -> bool:
        self._usual.trace.require(self._usual)
        return self._answer


class _Extreme:
    """An array's least or greatest element, which is taken to be inside whatever range a kernel compares it with."""

    def __init__(self, array: Traced, is_least: bool) -> None:
        self._array, self._is_least = array, is_least

    def _holds(self, relation: np.ufunc, opposite: np.ufunc, other: Any) -> _Guess:
        is_usual = self._is_least == (relation in (np.greater, np.greater_equal))
        return _Guess((relation if is_usual else opposite)(self._array, other), is_usual)

    def __lt__(self, other: Any) -> _Guess:
        return self._holds(np.less, np.greater_equal, other)

    def __le__(self, other: Any) -> _Guess:
        if type(other) is _Extreme and other._array is self._array and self._is_least:
            return _Guess(self._array == self._array, True)
        return self._holds(np.less_equal, np.greater, other)

    def __gt__(self, other: Any) -> _Guess:
        return self._holds(np.greater, np.less_equal, other)

    def __ge__(self, other: Any) -> _Guess:
        return self._holds(np.greater_equal, np.less, other)

    __eq__ = __bool__ = _refuse


class Traced(View, NDArrayOperatorsMixin):
    """The part of NumPy's array that kernels and rules use."""

    __slots__ = ()
    __array__ = __bool__ = __index__ = __int__ = __float__ = _refuse

    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.dtype.itemsize)
    strides = property(lambda self: tuple([step * self.dtype.itemsize for step in self.steps]))
    T = property(lambda self: self.seen_as(self.shape[::-1], self.steps[::-1]))

    @property
    def flags(self) -> SimpleNamespace:
        c, f = (self._dims(order) in ((), ((self.size, 1),)) for order in (1, -1))
        return SimpleNamespace(c_contiguous=c, f_contiguous=f, forc=c or f, writeable=True)

    def _dims(self, direction: int = 1) -> Any:
        return merged(self.shape, self.steps, tuple(range(len(self.shape)))[::direction])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self.seen_as(self.shape[1:], self.steps[1:], at * self.steps[0]) for at in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        if options or not (out is None or type(out) is Traced):
            raise Untraceable
        if method == "at" and ufunc is np.add:
            return operands[0]._write_at("add_at", *operands[1:])
        if method != "__call__":
            raise Untraceable
        if ufunc is np.matmul:
            result = _product(*map(self.trace.operand, operands))
        elif ufunc is np.power and isinstance(operands[1], int | float) and self.dtype.kind == "f":
            result = _POWERS[operands[1]](self)
        else:
            return self.trace.ufunc(ufunc, operands, out)
        return result if out is None else self.trace.assign(out, result)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return FUNCTIONS[function](self.trace, *args, **kwargs)

    def through(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The view that one of NumPy's own functions makes."""
        whole = as_strided(_NOTHING, self.shape, self.steps)
        part = function(whole, *args, **kwargs)
        return self.seen_as(part.shape, part.strides, address(part) - address(whole))

    def strided(self, shape: Shape, byte_strides: Sequence[int]) -> Traced:
        return self.seen_as(shape, [step // self.dtype.itemsize for step in byte_strides])  # type: ignore[no-any-return]

    def transpose(self, *axes: Any) -> Any:
        return self.through(np.ndarray.transpose, *axes)

    def swapaxes(self, first: int, second: int) -> Any:
        return self.through(np.swapaxes, first, second)

    def squeeze(self, axis: Any = None) -> Any:
        return self.through(np.squeeze, axis)

    def diagonal(self, *args: int) -> Any:
        return self.through(np.diagonal, *args)

    def reshape(self, *sizes: Any) -> Any:
        shape = tuple(map(operator.index, sizes[0] if len(sizes) == 1 and np.ndim(sizes[0]) else sizes))
        shape = tuple([self.size // -math.prod(shape) if size == -1 else size for size in shape])
        if math.prod(shape) != self.size or not self.size:
            raise Untraceable
        steps = steps_along(self._dims(), shape)
        if steps is None:
            return self.copy().seen_as(shape, dense_steps(shape))
        return self.seen_as(shape, dense_steps(shape) if self.flags.c_contiguous else steps)

    def ravel(self) -> Any:
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def view(self, dtype: DType) -> Traced:
        if (dtype := np.dtype(dtype)).itemsize != self.itemsize or bool_ in (dtype, self.dtype):
            raise Untraceable
        return Traced(self.trace, self.buffer, self.offset, self.shape, self.steps, dtype)

    def copy(self, order: str = "C") -> Any:
        return self.astype(self.dtype, order)

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Any:
        if order not in "CK":
            raise Untraceable
        return self.trace.copy(self, np.dtype(dtype), order) if copy or dtype != self.dtype or order == "C" else self

    def fill(self, value: Any) -> None:
        self.trace.assign(self, value)

    def clip(self, low: Any, high: Any, out: Any = None) -> Any:
        raised = self if low is None else np.maximum(self, low)
        result = raised if high is None else np.minimum(raised, high)
        return self.trace.assign(out, result) if out is not None else self.copy("K") if result is self else result

    def dot(self, other: Any) -> Any:
        return self @ other if self.ndim <= 2 >= other.ndim else _refuse()

    def _reduce(self, op: str, axis: Any, keepdims: bool) -> Any:
        axes = tuple(range(self.ndim)) if axis is None else normalize_axis_tuple(axis, self.ndim)
        if self.dtype.kind == "b" or not self.size:
            raise Untraceable
        result = self.trace.reduce(op, self, axes)
        return result if keepdims else result.squeeze(axes)

    def sum(self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        wide = np.zeros(1, self.dtype).sum().dtype if dtype is None else dtype
        total = self.astype(wide, copy=False)._reduce("sum", axis, keepdims)
        return total if out is None else self.trace.assign(out, total)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        total = self.sum(axis, keepdims=keepdims)
        return total / (self.size // total.size)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduce("min", axis, keepdims)

    def any(self) -> _Guess:
        return _Guess(np.logical_not(self), False)

    def all(self) -> _Guess:
        return _Guess(self.astype(bool_, copy=False), True)

    def extremes(self) -> tuple[_Extreme, _Extreme]:
        return _Extreme(self, True), _Extreme(self, False)

    def take(self, indices: Any, axis: int | None = None) -> Any:
        if axis is None:
            return self.reshape(-1)[(indices,)]
        return self[(*(_ALL,) * normalize_axis_index(axis, self.ndim), indices)]

    def __getitem__(self, key: Any) -> Any:
        key = key if type(key) is tuple else (key,)
        if _is_basic(key):
            return self.through(operator.getitem, key if any(entry is ... for entry in key) else (*key, ...))
        offsets, window = self._indexed(key)
        result = self.trace.empty(window.shape, self.dtype)
        self.trace.map("take", result, (offsets, window), window.shape, tuple(range(window.ndim)))
        return result

    def __setitem__(self, key: Any, values: Any) -> None:
        if _is_basic(key if type(key) is tuple else (key,)):
            self.trace.assign(self[key], values)
        else:
            self._write_at("put", key, values)

    def _write_at(self, op: str, key: Any, values: Any) -> None:
        offsets, window = self._indexed(key if type(key) is tuple else (key,))
        values = self.trace.cast(self.trace.operand(values), self.dtype)
        if isinstance(values, View) and values.buffer is self.buffer:
            values = self.trace.copy(values)
        self.trace.map(op, window, (offsets, values), window.shape, tuple(range(window.ndim)))

    def _indexed(self, key: tuple[Any, ...]) -> tuple[Traced, Traced]:
        """For a key of index arrays and full slices: checked offsets, and the view that they are added to."""
        axes = [axis for axis, entry in enumerate(key) if not (type(entry) is slice and entry == _ALL)]
        offsets: Any = None
        for axis in axes:
            index, size = self.trace.operand(key[axis]), self.shape[axis]
            if type(index) is not Traced or index.dtype.kind == "b" or not np.can_cast(index.dtype, int64) or not size:
                raise Untraceable
            index = index.astype(int64, "C")  # a copy, so that what is checked is what is used
            self.trace.require(is_inside := (index >= -size) & (index < size))
            offset = np.where(is_inside, np.where(index < 0, index + size, index), 0) * self.steps[axis]
            offsets = offset if offsets is None else offsets + offset
        others = [axis for axis in range(self.ndim) if axis not in axes]
        at = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        sizes, steps = [self.shape[axis] for axis in others], [self.steps[axis] for axis in others]
        window = self.seen_as(
            (*sizes[:at], *offsets.shape, *sizes[at:]), (*steps[:at], *(0,) * offsets.ndim, *steps[at:])
        )
        after = len(others) - at
        return offsets.seen_as((*offsets.shape, *(1,) * after), (*offsets.steps, *(0,) * after)), window


def _is_basic(key: tuple[Any, ...]) -> bool:
    return all([entry is None or entry is ... or type(entry) in (int, slice) for entry in key])


def _product(a: Traced, b: Traced) -> Any:
    dtype, trace = np.promote_types(a.dtype, b.dtype), a.trace
    result = trace.product(
        trace.cast(a[None] if a.ndim == 1 else a, dtype), trace.cast(b[:, None] if b.ndim == 1 else b, dtype)
    )
    return result[..., 0 if a.ndim == 1 else _ALL, 0 if b.ndim == 1 else _ALL] if 1 in (a.ndim, b.ndim) else result
