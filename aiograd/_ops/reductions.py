"""Sums and means."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._dtypes import Array, DTypeLike, Shape, as_dtype, float16, float32, int64
from aiograd._ops.core.arguments import Dims, as_dims, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.promotion import cast
from aiograd._ops.views import broadcast

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def keep_dims(reduced: Any, shape: Shape, dims: Shape) -> Any:
    """For rules: a reduction's result or gradient, with size 1 in each reduced dimension of `shape`."""
    if reduced.ndim in (0, len(shape)):
        return reduced
    return np.reshape(reduced, tuple(1 if axis in dims else size for axis, size in enumerate(shape)))


def _total(x: Array, dims: Shape, keepdim: bool) -> Array:
    if x.dtype == float16:
        return x.sum(dims, float32, keepdims=keepdim).astype(float16)
    return x.sum(dims, x.dtype, keepdims=keepdim)


def _spread(g: Any, x_shape: Shape, dims: Shape) -> Any:
    return broadcast(keep_dims(g, x_shape, dims), x_shape)


_sum = Op("sum", _total, x=_spread, linear=True)
_sum_over = Op("sum", _total, node="SumBackward1", x=_spread, linear=True)


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The sum over `dim`, or over everything. Integers and bools give int64."""
    data = data_of(input, "sum")
    if dtype is not None or data.dtype.kind != "f":
        input = cast(input, int64 if dtype is None else as_dtype(dtype, "sum"))
    return (_sum if dim is None else _sum_over)(input, as_dims(dim, data.ndim, "sum"), keepdim)


def _count(shape: Shape, dims: Shape) -> int:
    return math.prod(shape[axis] for axis in dims)


def _average(x: Array, dims: Shape, keepdim: bool) -> Array:
    total = x.sum(dims, float32 if x.dtype == float16 else x.dtype, keepdims=keepdim)
    return (total / _count(x.shape, dims)).astype(x.dtype, copy=False)


def _spread_evenly(g: Any, x_shape: Shape, dims: Shape) -> Any:
    return _spread(g * (1 / max(_count(x_shape, dims), 1)), x_shape, dims)


_mean = Op("mean", _average, x=_spread_evenly, linear=True)
_mean_over = Op("mean", _average, node="MeanBackward1", x=_spread_evenly, linear=True)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The mean over `dim`, or over everything."""
    if dtype is not None:
        data_of(input, "mean")
        input = cast(input, as_dtype(dtype, "mean"))
    ndim = float_data_of(input, "mean").ndim
    return (_mean if dim is None else _mean_over)(input, as_dims(dim, ndim, "mean"), keepdim)
