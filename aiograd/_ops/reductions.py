"""Sums, products, means, variances and truth over dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.copying import converted
from aiograd._kernels.lines import reduced
from aiograd._kernels.masking import dropped, masked
from aiograd._kernels.sums import FAR_FROM_ZERO, may_hold, sums
from aiograd._kernels.tiles import LONG, blockwise
from aiograd._ops.choices import masked_fill
from aiograd._ops.core.arguments import Dims, as_dims, as_ints, check_broadcasts, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import count_over, takes_axis
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.scans import accumulable, is_divisible, products_before
from aiograd._ops.views import broadcast
from aiograd._values.dtypes import Array, DTypeLike, Shape, as_dtype, float16, float32, uint8
from aiograd._values.memory import is_host

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def keep_dims(result: Any, shape: Shape, dims: Shape) -> Any:
    """For rules: a reduction's result or gradient, with size 1 in each reduced dimension of `shape`."""
    if result.ndim in (0, len(shape)):
        return result
    return np.reshape(result, tuple(1 if axis in dims else size for axis, size in enumerate(shape)))


def _spread(g: Any, x_shape: Shape, dims: Shape) -> Any:
    if not g.ndim and is_host(g):  # the start of most passes
        return np.ndarray(x_shape, g.dtype, np.asarray(g), 0, (0,) * len(x_shape))
    return broadcast(keep_dims(g, x_shape, dims), x_shape)


_sum = Op("sum", sums, x=_spread, linear=True)
sum_op = Op("sum", sums, node="SumBackward1", x=_spread, linear=True)


@takes_axis
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The sum over `dim`, or over everything. Integers and bools give int64."""
    data = data_of(input, "sum")
    if dtype is not None or data.dtype.kind != "f":
        input = accumulable(input, dtype, "sum")
    return (_sum if dim is None else sum_op)(input, as_dims(dim, data.ndim, "sum"), keepdim)


def sum_to_size(input: Tensor, *size: int | Sequence[int]) -> Tensor:
    """Sum over the dimensions that broadcasting from `size` would have added or stretched."""
    shape, target = data_of(input, "sum_to_size").shape, as_ints(size, "sum_to_size")
    check_broadcasts("sum_to_size", "the result", target, shape)
    added = len(shape) - len(target)
    dims = [axis for axis in range(len(shape)) if axis < added or shape[axis] != target[axis - added]]
    return sum(input, dims).reshape(target) if dims else input


def _over(totals: Array, count: float) -> Array:
    return totals / count if totals.size <= LONG else blockwise(np.divide, totals, count)


def _average(x: Array, dims: Shape, keepdim: bool) -> Array:
    if x.dtype == float16:
        return converted(_average(converted(x, float32), dims, keepdim), float16)
    return _over(sums(x, dims, keepdim), count_over(x.shape, dims))


def _spread_evenly(g: Any, x_shape: Shape, dims: Shape) -> Any:
    share = 1 / (count_over(x_shape, dims) or 1)  # which float16 may be too coarse to hold
    if g.dtype.itemsize == 2:
        return _spread(cast(blockwise(np.multiply, widened(g), share), float16), x_shape, dims)
    return _spread(blockwise(np.multiply, g, share) if g.ndim else g * share, x_shape, dims)


_mean = Op("mean", _average, x=_spread_evenly, linear=True)
_mean_over = Op("mean", _average, node="MeanBackward1", x=_spread_evenly, linear=True)


@takes_axis
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The mean over `dim`, or over everything."""
    if dtype is not None:
        data_of(input, "mean")
        input = cast(input, as_dtype(dtype, "mean"))
    ndim = float_data_of(input, "mean").ndim
    return (_mean if dim is None else _mean_over)(input, as_dims(dim, ndim, "mean"), keepdim)


@takes_axis
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """`sum`, with NaN counted as 0."""
    data_of(input, "nansum")
    return sum(masked_fill(input, input != input, 0), dim, keepdim, dtype=dtype)


@takes_axis
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    float_data_of(input, "nanmean")
    if (input.dtype if dtype is None else as_dtype(dtype, "nanmean")) == float16:
        return cast(nanmean(cast(input, float32), dim, keepdim), float16)
    return nansum(input, dim, keepdim, dtype=dtype) / sum(input == input, dim, keepdim)


def _prod_rule(g: Any, x: Any, dims: Shape) -> Any:
    """The product of all the other elements, found without dividing."""
    shape = tuple(x.shape)
    if 0 in shape:
        return keep_dims(g, shape, dims) * x
    order = (*(axis for axis in range(len(shape)) if axis not in dims), *dims)
    moved = np.transpose(x, order)
    rows = np.reshape(moved, (-1, count_over(shape, dims)))
    others = blockwise(np.multiply, products_before(rows, 1), np.flip(products_before(np.flip(rows, 1), 1), 1))
    others = np.transpose(np.reshape(others, moved.shape), tuple(map(order.index, range(len(shape)))))
    return blockwise(np.multiply, keep_dims(g, shape, dims), others)


def _prod_by_dividing(g: Array, needs: Any, x: Array, out: Array, dims: Shape) -> list[Array]:
    if not is_divisible(out):
        return [_prod_rule(g, x, dims)]
    return [blockwise(np.divide, keep_dims(blockwise(np.multiply, g, out), x.shape, dims), x)]


def _product(x: Array, dims: Shape, keepdim: bool) -> Array:
    return x.prod(dims, x.dtype, keepdims=keepdim)


_prod = Op(
    "prod",
    lambda x, dims, keepdim: reduced(_product, np.multiply, x, dims, keepdim),
    x=_prod_rule,
    fused=_prod_by_dividing,
    cost=lambda x, *_: 8 * x.size,
)


@takes_axis
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The product over `dim`, or over everything. Integers and bools give int64."""
    input = accumulable(input, dtype, "prod")
    return _prod(input, as_dims(dim, input._data.ndim, "prod"), keepdim)


def _variance(x: Array, dims: Shape, keepdim: bool, freedom: float) -> Array:
    wide = converted(x, float32) if x.dtype == float16 else x
    mean, limit = _average(wide, dims, True), FAR_FROM_ZERO**2 / (count_over(x.shape, dims) or 1)
    totals = sums(blockwise(_squared_distance, wide, mean), dims, True)
    if may_hold(is_far := blockwise(lambda mean, totals: mean * mean > totals * limit, mean, totals)):
        deviations = blockwise(np.subtract, wide, mean)
        error = blockwise(masked, _average(deviations, dims, True), is_far)  # which rounding has left in the mean
        totals = sums(blockwise(_squared_distance, deviations, error), dims, True)
    return _over(totals if keepdim else totals.squeeze(dims), freedom)


def _squared_distance(x: Array, mean: Array, *, out: Array = None) -> Array:
    deviation = np.subtract(x, mean, out=out)
    deviation *= deviation
    return deviation


def _var_rule(g: Any, x: Any, dims: Shape, freedom: float) -> Any:
    scale = blockwise(np.multiply, keep_dims(widened(g), x.shape, dims), 2 / freedom if freedom else math.inf)
    x = widened(x)
    return blockwise(lambda x, mean, scale: (x - mean) * scale, x, _mean_over(x, dims, True), scale)


def _through_root(g: Any, root: Any) -> Any:
    constant = root == 0
    return dropped(g / (2 * np.where(constant, 1, root)), constant)


def _std_rule(g: Any, x: Any, out: Any, dims: Shape, freedom: float) -> Any:
    return _var_rule(blockwise(_through_root, widened(g), widened(out)), x, dims, freedom)


def _cost_of_deviations(x: Array, *_: Any) -> float:
    return (16 if x.itemsize == 2 else 6) * int(x.size)


_var = Op(
    "var",
    lambda x, dims, keepdim, freedom: cast(_variance(x, dims, keepdim, freedom), x.dtype),
    x=_var_rule,
    cost=_cost_of_deviations,
)
_std = Op(
    "std",
    lambda x, dims, keepdim, freedom: cast(blockwise(np.sqrt, _variance(x, dims, keepdim, freedom)), x.dtype),
    x=_std_rule,
    cost=_cost_of_deviations,
)


def _dispersion(
    op: Op, input: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Tensor:
    shape = float_data_of(input, op.name).shape
    if isinstance(dim, bool):  # `var(input, unbiased)`
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op.name}: got both unbiased={unbiased} and correction={correction}; pass one")
    dims = as_dims(dim, len(shape), op.name)
    lost = float(correction if correction is not None else unbiased is None or unbiased)
    return op(input, dims, keepdim, max(count_over(shape, dims) - lost, 0.0))


@takes_axis
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance: squared deviations summed, over the count less `correction` (1 by default)."""
    return _dispersion(_var, input, dim, unbiased, keepdim, correction)


@takes_axis
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _dispersion(_std, input, dim, unbiased, keepdim, correction)


@takes_axis
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean` over the same dimensions."""
    spread = var(input, dim, unbiased, keepdim, correction=correction)
    return spread, mean(input, None if isinstance(dim, bool) else dim, keepdim)


@takes_axis
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean` over the same dimensions."""
    spread = std(input, dim, unbiased, keepdim, correction=correction)
    return spread, mean(input, None if isinstance(dim, bool) else dim, keepdim)


def _logical(name: str, ufunc: np.ufunc) -> Op:
    def whole(x: Array, dims: Shape, keepdim: bool) -> Array:
        return getattr(x, name)(dims, keepdims=keepdim)

    return Op(name, lambda x, dims, keepdim: reduced(whole, ufunc, x, dims, keepdim))


_all, _any = _logical("all", np.logical_and), _logical("any", np.logical_or)


def _truth(op: Op, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    data = data_of(input, op.name)
    result = op(input, () if dim in ((), []) else as_dims(dim, data.ndim, op.name), keepdim)
    return cast(result, uint8) if data.dtype == uint8 else result  # PyTorch takes uint8 for a kind of bool


@takes_axis
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is 0."""
    return _truth(_all, input, dim, keepdim)


@takes_axis
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not 0."""
    return _truth(_any, input, dim, keepdim)


@takes_axis
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not 0."""
    data_of(input, "count_nonzero")
    return sum(input != 0, dim)
