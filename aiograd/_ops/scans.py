"""Running sums and products, and differences."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.lines import scanned
from aiograd._kernels.selecting import count_true
from aiograd._kernels.sums import MOST_IN_ORDER
from aiograd._kernels.tiles import blockwise
from aiograd._ops.copies import cat, clone, concatenate
from aiograd._ops.core.arguments import as_dim, as_int, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import at_dim, takes_axis
from aiograd._ops.core.precision import WideOp
from aiograd._ops.core.promotion import cast
from aiograd._values.dtypes import Array, DTypeLike, as_dtype, float32, float64, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def accumulable(input: Tensor, dtype: DTypeLike | None, op: str) -> Tensor:
    """The tensor in the dtype that its sum or product has."""
    if data_of(input, op).dtype.kind == "f" and dtype is None:
        return input
    return cast(input, int64 if dtype is None else as_dtype(dtype, op))


def _head(x: Any, dim: int, end: int) -> Any:
    return x[at_dim(dim, slice(end))]


def _tail(x: Any, dim: int, start: int) -> Any:
    return x[at_dim(dim, slice(start, None))]


def _running(ufunc: np.ufunc, x: Array, dim: int) -> Array:
    dtype = x.dtype
    if dtype.kind == "f":
        dtype = float64 if x.shape[dim] > MOST_IN_ORDER else np.promote_types(dtype, float32)
    return scanned(ufunc, x, dim, dtype)


def _sums_from_end(x: Any, dim: int) -> Any:
    return np.flip(_cumsum(np.flip(x, dim), dim), dim)


_cumsum: Op = Op(
    "cumsum",
    lambda x, dim: _running(np.add, x, dim),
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


def _has_all_digits(products: Array) -> Array:
    return np.isfinite(products) & (np.absolute(products) >= float(np.finfo(products.dtype).smallest_normal))


def is_divisible(products: Array) -> bool:
    """For fused rules: whether dividing these products by a factor gives the product of the other factors."""
    return count_true(blockwise(_has_all_digits, products)) == int(products.size)


def products_before(x: Any, dim: int) -> Any:
    """For rules: at each place, the product of the earlier elements."""
    return concatenate(dim, np.ones_like(_head(x, dim, 1)), _cumprod(_head(x, dim, -1), dim))


def _discounted_sums(terms: Any, factors: Any, dim: int) -> Any:
    """For rules: solves `total[i] = terms[i] + factors[i] * total[i + 1]`, by doubling the reach."""
    total, reach = terms, 1
    while reach < terms.shape[dim]:
        own, later = _head(total, dim, -reach), _tail(total, dim, reach)
        further = blockwise(np.add, own, blockwise(np.multiply, factors, later))
        total = concatenate(dim, further, _tail(total, dim, -reach))
        factors = blockwise(np.multiply, _head(factors, dim, -reach), _tail(factors, dim, reach))
        reach *= 2
    return total


def _cumprod_rule(g: Any, x: Any, dim: int) -> Any:
    """Nothing is divided, so that zeros are right at every order."""
    return blockwise(np.multiply, products_before(x, dim), _discounted_sums(g, _tail(x, dim, 1), dim))


def _cumprod_by_dividing(g: Array, needs: Any, x: Array, out: Array, dim: int) -> list[Array]:
    if not is_divisible(out):
        return [_cumprod_rule(g, x, dim)]
    return [blockwise(np.divide, _sums_from_end(blockwise(np.multiply, g, out), dim), x)]


_cumprod: Op = Op(
    "cumprod",
    lambda x, dim: _running(np.multiply, x, dim),
    x=_cumprod_rule,
    fused=_cumprod_by_dividing,
    cost=lambda x, dim: 16 * x.size,
)


@takes_axis
def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The running product along `dim`. Integers and bools give int64."""
    return _scan(_cumprod, input, dim, dtype)


def _share(part: Any, whole: Any) -> Any:
    """`exp(part) / exp(whole)`, which counts as 1 for equal infinities."""
    return np.exp(np.where(np.isinf(whole) & (part == whole), 0, part - whole))


def _inherited(earlier: Any, later: Any, own: Any) -> Any:
    """Of equal infinities the last takes all, so that the shares still add up to 1."""
    return np.where(np.isinf(later), 1 - own, _share(earlier, later))


def _logcumsumexp_rule(g: Any, x: Any, out: Any, dim: int) -> Any:
    own = blockwise(_share, x, out)
    inherited = blockwise(_inherited, _head(out, dim, -1), _tail(out, dim, 1), _tail(own, dim, 1))
    return blockwise(np.multiply, own, _discounted_sums(g, inherited, dim))


_logcumsumexp = WideOp(
    "logcumsumexp",
    lambda x, dim: scanned(np.logaddexp, x, dim, float64),  # late terms of a long run would be lost in float32
    x=_logcumsumexp_rule,
    cost=lambda x, dim: (20_000 + 4 * x.size) * x.shape[dim].bit_length(),
)


@takes_axis
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))`, without overflow."""
    float_data_of(input, "logcumsumexp")
    return _scan(_logcumsumexp, input, dim, None)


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
