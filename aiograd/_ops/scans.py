"""Running sums and products, and differences."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._dtypes import Array, DTypeLike, as_dtype, float16, float32, int64
from aiograd._ops.copies import cat, clone
from aiograd._ops.core.arguments import as_dim, as_int, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.promotion import cast
from aiograd._ops.operands import at_dim, dim_and_length, takes_axis

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def accumulable(input: Tensor, dtype: DTypeLike | None, op: str) -> Tensor:
    """The tensor in the dtype that its sum or product has."""
    if data_of(input, op).dtype.kind == "f" and dtype is None:
        return input
    return cast(input, int64 if dtype is None else as_dtype(dtype, op))


def _running(function: Any, x: Array, dim: int) -> Array:
    return function(x, dim, float32 if x.dtype == float16 else x.dtype).astype(x.dtype, copy=False)


def _sums_from_end(x: Any, dim: int) -> Any:
    return np.flip(_cumsum(np.flip(x, dim), dim), dim)


_cumsum: Op = Op(
    "cumsum",
    lambda x, dim: _running(np.cumsum, x, dim),
    x=lambda g, dim: _sums_from_end(g, dim),
    linear=True,
    cost=lambda x, dim: 4 * x.size,
)


def _scan(op: Op, input: Tensor, dim: int, dtype: DTypeLike | None) -> Tensor:
    input = accumulable(input, dtype, op.name)
    axis = as_dim(dim, input._data.ndim, op.name)
    return op(input, axis) if input._data.ndim else clone(input)


@takes_axis
def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The running sum along `dim`. Integers and bools give int64."""
    return _scan(_cumsum, input, dim, dtype)


def is_divisible(products: Any) -> bool:
    """For rules: whether dividing these products by a factor gives the product of the other factors."""
    return bool(np.all(np.isfinite(products) & (products != 0)))


def _head(x: Any, dim: int, end: int) -> Any:
    return x[at_dim(dim, slice(end))]


def _tail(x: Any, dim: int, start: int) -> Any:
    return x[at_dim(dim, slice(start, None))]


def products_before(x: Any, dim: int) -> Any:
    """For rules: at each place, the product of the earlier elements."""
    return np.concatenate([np.ones_like(_head(x, dim, 1)), _cumprod(_head(x, dim, -1), dim)], dim)


def _cumprod_rule(g: Any, x: Any, out: Any, dim: int) -> Any:
    if is_divisible(out):
        return _sums_from_end(g * out, dim) / x
    # Solves total[i] = g[i] + x[i + 1] * total[i + 1] by doubling the reach. Nothing is divided, so that zeros are
    # right at every order.
    total, factors, reach = g, _tail(x, dim, 1), 1
    while reach < x.shape[dim]:
        further = _head(total, dim, -reach) + factors * _tail(total, dim, reach)
        total = np.concatenate([further, _tail(total, dim, -reach)], dim)
        factors = _head(factors, dim, -reach) * _tail(factors, dim, reach)
        reach *= 2
    return products_before(x, dim) * total


_cumprod: Op = Op(
    "cumprod", lambda x, dim: _running(np.cumprod, x, dim), x=_cumprod_rule, cost=lambda x, dim: 16 * x.size
)


@takes_axis
def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The running product along `dim`. Integers and bools give int64."""
    return _scan(_cumprod, input, dim, dtype)


@takes_axis
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))`, without overflow."""
    float_data_of(input, "logcumsumexp")
    (axis, length), total, reach = dim_and_length(input, dim, "logcumsumexp"), clone(input), 1
    while reach < length:
        later, earlier = _tail(total, axis, reach), _head(total, axis, -reach)
        empty = earlier == -math.inf  # adds nothing, and two of them would give a NaN gradient
        joined = later.where(empty, later.logaddexp(earlier.masked_fill(empty, 0)))
        total, reach = cat([_head(total, axis, reach), joined], axis), 2 * reach
    return total


@takes_axis
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Differences between neighbours along `dim`, taken `n` times, after joining `prepend` and `append` on."""
    if not data_of(input, "diff").ndim or as_int(n, "diff", "n") < 0:
        raise RuntimeError(f"diff: needs at least one dimension and n >= 0, got shape {input._data.shape} and n={n}")
    axis = as_dim(dim, input._data.ndim, "diff")
    if n == 0:
        return clone(input)
    if prepend is not None or append is not None:
        input = cat([part for part in (prepend, input, append) if part is not None], axis)
    for _ in range(min(n, input._data.shape[axis] + 1)):
        later, earlier = _tail(input, axis, 1), _head(input, axis, -1)
        input = later ^ earlier if input.dtype.kind == "b" else later - earlier
    return input
