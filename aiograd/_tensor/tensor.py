"""`Tensor`: every op bound as a method. Each is the same function as `aiograd.<name>`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from aiograd import _dtypes
from aiograd._base import TensorBase
from aiograd._dtypes import DType
from aiograd._ops import arithmetic, comparison, copies, factories, indexing, products, reductions, unary, views
from aiograd._ops.core.inplace import inplace
from aiograd._ops.core.promotion import OPERAND_TYPES, cast
from aiograd._tensor import numpy_dispatch
from aiograd._tensor.values import Values


def _operator(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def operator(self: Tensor, other: Any) -> Any:
        return function(self, other) if isinstance(other, OPERAND_TYPES) else NotImplemented

    return operator


def _reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return _operator(lambda self, other: function(other, self))


def _converter(dtype: DType) -> Callable[[Tensor], Tensor]:
    def convert(self: Tensor) -> Tensor:
        return cast(self, dtype)

    convert.__doc__ = f"The tensor as {dtype}."
    return convert


class Tensor(Values):
    """An array that remembers how it was computed. Make one with `aiograd.tensor` or another factory."""

    __slots__ = ()
    __module__ = "aiograd"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """`Tensor(data)` gives the default float dtype; `Tensor(2, 3)` unset values; `Tensor(tensor)` an alias."""
        made: Tensor
        if args and isinstance(args[0], Tensor):
            made = args[0].as_subclass(cls)
        elif args and all(type(arg) is int for arg in args):
            made = factories.empty(*args)
        else:
            made = factories.tensor(args[0] if args else [], dtype=_dtypes.get_default_dtype())
        made.__class__ = cls
        return made  # type: ignore[return-value]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Ops on a subclass give that subclass, unless it or a parent of it (as `Parameter` does) asks for Tensor.
        if not cls._gives_plain_results:
            cls._result_class = cls

    _gives_plain_results = False

    __hash__ = object.__hash__
    __array_priority__ = 1000
    __array_ufunc__ = numpy_dispatch.array_ufunc
    __array_function__ = numpy_dispatch.array_function

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __add__ = __radd__ = arithmetic.add_operator
    __mul__ = __rmul__ = arithmetic.mul_operator
    __sub__, __rsub__ = arithmetic.sub_operator, _reflected(arithmetic.sub)
    __truediv__, __rtruediv__ = arithmetic.div_operator, _reflected(arithmetic.div)
    __pow__, __rpow__ = arithmetic.pow_operator, _reflected(arithmetic.pow)
    __matmul__ = _operator(numpy_dispatch.matmul)
    __rmatmul__ = _reflected(numpy_dispatch.matmul)
    __neg__ = unary.neg
    __abs__ = unary.abs
    __invert__ = comparison.bitwise_not
    __and__ = __rand__ = _operator(comparison.bitwise_and)
    __or__ = __ror__ = _operator(comparison.bitwise_or)
    __xor__ = __rxor__ = _operator(comparison.bitwise_xor)
    __eq__ = _operator(comparison.eq)  # type: ignore[assignment]
    __ne__ = _operator(comparison.ne)  # type: ignore[assignment]
    __lt__ = _operator(comparison.lt)
    __le__ = _operator(comparison.le)
    __gt__ = _operator(comparison.gt)
    __ge__ = _operator(comparison.ge)

    add = arithmetic.add
    add_ = __iadd__ = inplace(arithmetic.add)
    sub = arithmetic.sub
    sub_ = __isub__ = inplace(arithmetic.sub)
    mul = arithmetic.mul
    mul_ = __imul__ = inplace(arithmetic.mul)
    div = arithmetic.div
    div_ = __itruediv__ = inplace(arithmetic.div)
    pow = arithmetic.pow
    pow_ = __ipow__ = inplace(arithmetic.pow)

    abs, abs_ = unary.abs, inplace(unary.abs)
    cos, cos_ = unary.cos, inplace(unary.cos)
    exp, exp_ = unary.exp, inplace(unary.exp)
    log, log_ = unary.log, inplace(unary.log)
    neg, neg_ = unary.neg, inplace(unary.neg)
    relu, relu_ = unary.relu, inplace(unary.relu)
    sigmoid, sigmoid_ = unary.sigmoid, inplace(unary.sigmoid)
    sign, sign_ = unary.sign, inplace(unary.sign)
    sin, sin_ = unary.sin, inplace(unary.sin)
    sqrt, sqrt_ = unary.sqrt, inplace(unary.sqrt)
    tanh, tanh_ = unary.tanh, inplace(unary.tanh)

    eq, ne, lt, le, gt, ge = comparison.eq, comparison.ne, comparison.lt, comparison.le, comparison.gt, comparison.ge
    isnan = comparison.isnan

    mean = reductions.mean
    sum = reductions.sum

    matmul = products.matmul

    chunk = views.chunk
    expand = views.expand
    expand_as = views.expand_as
    flatten = views.flatten
    permute = views.permute
    reshape = views.reshape
    split = views.split
    squeeze = views.squeeze
    t = views.t
    transpose = views.transpose
    unbind = views.unbind
    unsqueeze = views.unsqueeze
    view = views.view
    view_as = views.view_as

    @property
    def T(self) -> Tensor:
        """A view with the dimensions reversed."""
        return views.permute(self, tuple(reversed(range(self.ndim))))

    clone = copies.clone
    contiguous = copies.contiguous
    copy_ = copies.copy_
    detach = copies.detach
    fill_ = copies.fill_
    zero_ = copies.zero_

    # Last, because these names hide the built-in types from the rest of the class body.
    half = _converter(_dtypes.float16)
    double = _converter(_dtypes.float64)
    long = _converter(_dtypes.int64)
    float = _converter(_dtypes.float32)
    int = _converter(_dtypes.int32)
    bool = _converter(_dtypes.bool_)


TensorBase._result_class = Tensor
