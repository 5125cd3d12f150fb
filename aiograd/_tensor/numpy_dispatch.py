"""NumPy functions on Tensors. They record history, which is also how derivative rules reach higher orders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from aiograd._base import TensorBase, wrap
from aiograd._ops import arithmetic, comparison, copies, factories, products, reductions, unary, views
from aiograd._ops.core.arguments import common_device
from aiograd._ops.core.promotion import promote

F = TypeVar("F", bound=Callable[..., Any])


def as_tensors(*values: Any) -> list[Any]:
    """Arrays and lists as Tensors, on the device of the Tensors beside them."""
    device = common_device("NumPy", values)
    return [value if isinstance(value, TensorBase) else factories.tensor(value, device=device) for value in values]


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`. An array is promoted with the Tensor beside it; two Tensors must have one dtype."""
    if isinstance(a, TensorBase) and isinstance(b, TensorBase):
        return products.matmul(a, b)  # type: ignore[arg-type]
    return products.matmul(*promote("matmul", a, b))


UFUNCS: dict[Any, Callable[..., Any]] = {
    np.add: arithmetic.add,
    np.subtract: arithmetic.sub,
    np.multiply: arithmetic.mul,
    np.divide: arithmetic.div,
    np.power: arithmetic.pow,
    np.negative: unary.neg,
    np.sign: unary.sign,
    np.absolute: unary.abs,
    np.exp: unary.exp,
    np.log: unary.log,
    np.sqrt: unary.sqrt,
    np.sin: unary.sin,
    np.cos: unary.cos,
    np.tanh: unary.tanh,
    np.equal: comparison.eq,
    np.not_equal: comparison.ne,
    np.less: comparison.lt,
    np.less_equal: comparison.le,
    np.greater: comparison.gt,
    np.greater_equal: comparison.ge,
    np.bitwise_and: comparison.bitwise_and,
    np.bitwise_or: comparison.bitwise_or,
    np.bitwise_xor: comparison.bitwise_xor,
    np.invert: comparison.bitwise_not,
    np.isnan: comparison.isnan,
    np.matmul: matmul,
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def implements(function: Any) -> Callable[[F], F]:
    def register(adapter: F) -> F:
        FUNCTIONS[function] = adapter
        return adapter

    return register


def array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method != "__call__" or kwargs or ufunc not in UFUNCS:
        raise TypeError(f"np.{ufunc.__name__} in this form has no derivative; call it on tensor.detach().numpy()")
    return UFUNCS[ufunc](*inputs)


def array_function(self: Any, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function not in FUNCTIONS:
        raise TypeError(f"np.{function.__name__} has no derivative; call it on tensor.detach().numpy()")
    return FUNCTIONS[function](*args, **kwargs)


@implements(np.where)
def _where(condition: Any, x: Any, y: Any) -> Any:
    return arithmetic.where(as_tensors(condition, x, y)[0].bool(), x, y)


@implements(np.zeros_like)
def _zeros_like(a: Any, dtype: Any = None, shape: Any = None) -> Any:
    return wrap(np.zeros_like(a._data, dtype, shape=shape), a._device)


@implements(np.ones_like)
def _ones_like(a: Any, dtype: Any = None, shape: Any = None) -> Any:
    return wrap(np.ones_like(a._data, dtype, shape=shape), a._device)


@implements(np.shape)
def _shape(a: Any) -> Any:
    return a._data.shape


@implements(np.sum)
def _sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return copies.clone(a) if axis == () else reductions.sum(a, axis, keepdims, dtype=dtype)


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return copies.clone(a) if axis == () else reductions.mean(a, axis, keepdims, dtype=dtype)


@implements(np.reshape)
def _reshape(a: Any, shape: Any) -> Any:
    return views.reshape(a, shape)


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Any:
    return views.permute(a, tuple(reversed(range(a.ndim))) if axes is None else axes)


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    return views.transpose(a, axis1, axis2)


@implements(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    return views.view(a, np.expand_dims(a._data, axis).shape)


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Any:
    return views.expand(array, shape)


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: int = 0) -> Any:
    return copies.cat(as_tensors(*arrays), axis)


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0) -> Any:
    return copies.stack(as_tensors(*arrays), axis)
