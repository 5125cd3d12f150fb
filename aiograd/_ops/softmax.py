"""Softmax and its logarithms. Each subtracts the largest value first, so that no logit overflows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.selecting import greatest
from aiograd._kernels.slabs import around, empty, into, slabs
from aiograd._kernels.sums import row_peaks, row_sums, sums
from aiograd._kernels.tiles import BLOCK, LONG, blockwise
from aiograd._ops.core.arguments import Dims, as_dim, as_dims, data_of, float_data_of
from aiograd._ops.core.operands import takes_axis
from aiograd._ops.core.precision import WideOp
from aiograd._ops.core.promotion import cast
from aiograd._ops.reductions import keep_dims
from aiograd._values.dtypes import Array, DTypeLike, Shape, as_dtype, get_default_dtype

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _along(step: Callable[..., None], axis: int, *arrays: Array) -> Array:
    """Call `step(result, *arrays)` on slabs that have `axis` as their axis 1."""
    result = empty(arrays[0], *arrays[0].shape)
    if result.size:
        parts = [around(array, axis) for array in (result, *arrays)]
        if result.size <= 2 * BLOCK:
            step(*parts)
            return result
        for rows in slabs(parts[0]):
            step(*[part[rows] for part in parts])
    return result


def _peaks(slab: Array) -> Array:
    if slab.shape[2] == 1 and slab.size <= LONG:
        return row_peaks(slab[..., 0])[:, None, None]
    return greatest(slab, (1,), True)


def _sums(slab: Array) -> Array:
    return row_sums(slab[..., 0])[:, None, None] if slab.shape[2] == 1 else sums(slab, (1,), True)


def _total(x: Any, axis: int) -> Any:
    return np.sum(x, axis, keepdims=True) if x.ndim else x


def _softmax_into(out: Array, x: Array) -> None:
    into(out, np.subtract, x, _peaks(x))
    into(out, np.exp, out)
    into(out, np.divide, out, _sums(out))


def _softmax_grad_into(grad: Array, g: Array, out: Array) -> None:
    into(grad, np.multiply, g, out)
    into(grad, np.subtract, g, _sums(grad))
    into(grad, np.multiply, grad, out)


def softmax_grad(g: Array, out: Array, axis: int) -> Array:
    return _along(_softmax_grad_into, axis, g, out)


def softmax_rule(g: Any, out: Any, axis: int) -> Any:
    return out * (g - _total(g * out, axis))


# For rules too; the axis counts from 0.
softmax_op = WideOp(
    "softmax",
    lambda x, axis: _along(_softmax_into, axis, x),
    x=softmax_rule,
    fused=lambda g, needs, out, axis: (softmax_grad(g, out, axis),),
    cost=lambda x, axis: 3 * x.size,
)


def _log_softmax_into(out: Array, x: Array) -> None:
    into(out, np.subtract, x, _peaks(x))
    totals = _sums(np.exp(out) if out.size <= LONG else blockwise(np.exp, out))
    into(out, np.subtract, out, into(totals, np.log, totals))


def _log_softmax_grad_into(grad: Array, g: Array, out: Array) -> None:
    into(grad, np.exp, out)
    into(grad, np.multiply, grad, _sums(g))
    into(grad, np.subtract, g, grad)


_log_softmax = WideOp(
    "log_softmax",
    lambda x, axis: _along(_log_softmax_into, axis, x),
    x=lambda g, out, axis: g - np.exp(out) * _total(g, axis),
    fused=lambda g, needs, out, axis: (_along(_log_softmax_grad_into, axis, g, out),),
    cost=lambda x, axis: 4 * x.size,
)


def _operands(op: str, input: Tensor, dim: int, dtype: DTypeLike | None) -> tuple[Tensor, int]:
    if dtype is not None:
        data_of(input, op)
        input = cast(input, as_dtype(dtype, op))
    return input, as_dim(dim, float_data_of(input, op).ndim, op)


@takes_axis
def softmax(input: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`. A row that is all `-inf` gives NaN."""
    return softmax_op(*_operands("softmax", input, dim, dtype))


@takes_axis
def log_softmax(input: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of `softmax`, accurate where that would round to 0."""
    return _log_softmax(*_operands("log_softmax", input, dim, dtype))


def _log_of_summed_exp(x: Array, dims: Shape, keepdim: bool) -> Array:
    peak: Any = 0.0
    if x.size:
        # Subtracting an infinity from itself would give NaN.
        peak = blockwise(lambda peak: np.where(np.isinf(peak), 0, peak), greatest(x, dims, True))
    totals = sums(blockwise(lambda x, peak: np.exp(x - peak), x, peak), dims, True)
    result = blockwise(lambda total, peak: np.log(total) + peak, totals, peak)
    return result if keepdim else result.squeeze(dims)


def _logsumexp_rule(g: Any, x: Any, out: Any, dims: Shape) -> Any:
    g, out = keep_dims(g, x.shape, dims), keep_dims(out, x.shape, dims)
    return blockwise(lambda g, x, out: g * np.exp(x - out), g, x, out)


_logsumexp = WideOp(
    "logsumexp",
    _log_of_summed_exp,
    x=_logsumexp_rule,
    cost=lambda x, dims, keepdim: 4 * x.size,
)


@takes_axis
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, without overflow."""
    data = data_of(input, "logsumexp")
    if data.dtype.kind != "f":
        input = cast(input, get_default_dtype())
    return _logsumexp(input, as_dims(dim, data.ndim, "logsumexp"), keepdim)
