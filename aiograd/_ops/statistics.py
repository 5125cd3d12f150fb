"""How values are distributed: distinct ones, counts and quantiles."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.copying import zeros
from aiograd._kernels.distinct import distinct, tallied
from aiograd._kernels.selecting import range_of
from aiograd._ops import indexing
from aiograd._ops.checks import checked
from aiograd._ops.core.arguments import as_dim, as_int, data_of, float_data_of
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.core.operands import takes_axis, with_size
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.factories import as_tensor
from aiograd._ops.gathering import gather, index_select
from aiograd._ops.ordering import sort
from aiograd._ops.views import with_a_dim
from aiograd._values.dtypes import Array, DType, Shape, float16, float32, float64, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")
_MOST_FLOAT32_RANKS = 2**24


_unique, _tally = MultiOp("unique", distinct), MultiOp("unique", tallied)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in order. The gradient goes to the first occurrence of each."""
    axis = as_dim(dim or 0, data_of(input, "unique").ndim, "unique")
    if dim is None and not return_inverse and input.dtype.kind != "f":
        values, counts = _tally(input)  # with no gradient to place, the slow sort of indices is not needed
        return (values, counts) if return_counts else values
    first, inverse, counts = _unique(input, None if dim is None else axis)
    values = index_select(input.reshape(-1) if dim is None else input, axis, first)
    extras = [extra for extra, wanted in ((inverse, return_inverse), (counts, return_counts)) if wanted]
    return (values, *extras) if extras else values


def _empty_bins(x: Array, minlength: int, dtype: DType) -> Array:
    low, high = map(int, range_of(x)) if x.size else (0, -1)
    if low < 0 or minlength < 0:
        raise RuntimeError(f"bincount: the least value, {low}, and minlength, {minlength}, must both be 0 or more")
    return zeros(np.empty_like(x, dtype, shape=0), (max(minlength, high + 1),))


_bins = Op("bincount", _empty_bins)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """For each integer from 0, how often it occurs, or the sum of its `weights`."""
    data = data_of(input, "bincount")
    if data.ndim != 1 or data.dtype.kind not in "iu":
        raise RuntimeError(
            f"bincount: expected a vector of integers, got {data.dtype} of shape {data.shape}; use .flatten().long()"
        )
    minlength = as_int(minlength, "bincount", "minlength")
    if weights is None:
        weights = input.new_ones(data.shape, dtype=int64)
    elif data_of(weights, "bincount", "weights").shape != data.shape:
        raise RuntimeError(f"bincount: weights must have the input's shape {data.shape}, got {weights._data.shape}")
    elif weights.dtype != float32:
        weights = weights.double()
    return indexing.put(_bins(input, minlength, weights.dtype), weights, True, (True,), input.long())


def _check_shares(shares: Array, op: str, shape: Shape) -> None:
    if 0 in shape or shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise RuntimeError(
            f"{op}: needs elements, and q from 0 to 1 or a vector of such; got {shape} and q={shares.tolist()}"
        )


def _quantile(op: str, input: Tensor, q: float | Tensor, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    shape, shares = float_data_of(input, op).shape, as_tensor(q, float64, input._device)
    checked(shares, _check_shares, op, shape)
    if interpolation not in INTERPOLATIONS:
        raise RuntimeError(f"{op}: interpolation must be one of {INTERPOLATIONS}, got {interpolation!r}")
    axis, skips_nan = as_dim(dim or 0, len(shape), op), op == "nanquantile"
    ordered = sort(input.reshape(-1) if dim is None else with_a_dim(input).movedim(axis, 0), 0).values
    # The product is rounded as the shares were, or 0.7 in float32 would fall just short of rank 7 in 10.
    narrow = input.dtype != float64 and len(ordered) <= _MOST_FLOAT32_RANKS
    last: Any = (ordered == ordered).sum(0) - 1 if skips_nan else len(ordered) - 1
    rank = shares.to(float32 if narrow else float64).reshape(shares.numel(), *(1,) * (ordered.ndim - 1)) * last
    if skips_nan:
        rank = rank.masked_fill(last < 0, 0)  # a line of nothing but NaN, which must not reach the gradient of q

    def at(rank: Tensor) -> Tensor:
        return gather(ordered, 0, rank.long()) if skips_nan else index_select(ordered, 0, rank.long().reshape(-1))

    if interpolation in ("linear", "midpoint"):
        below, above = at(rank), at(rank.ceil())
        result = below.lerp(above, rank.frac().to(input.dtype)) if interpolation == "linear" else below / 2 + above / 2
    else:
        result = at({"lower": rank.floor, "higher": rank.ceil, "nearest": rank.round}[interpolation]())
    if not skips_nan:
        result = result.masked_fill(ordered[-1].isnan(), math.nan)
    kept = (1,) * keepdim
    reduced = kept * len(shape) if dim is None or not shape else with_size(shape, axis, *kept)
    return result.reshape((*shares._data.shape, *reduced))


@takes_axis
def quantile(
    input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value that a share `q` of the elements lie below. A vector of shares gives a new first dimension.

    Between two elements, `interpolation` is "linear", "lower", "higher", "nearest" or "midpoint".
    """
    return _quantile("quantile", input, q, dim, keepdim, interpolation)


@takes_axis
def nanquantile(
    input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """`quantile` of the elements that are not NaN; NaN if there are none."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation)


def _check_weights(weights: Array, name: str) -> None:
    if weights.size and not ((weights >= 0).all() and weights.any(-1).all()):
        raise RuntimeError(
            f"cov: {name} must be 0 or more and not all 0, but go from {weights.min()} to {weights.max()}"
        )


def _weights_of(count: int, name: str, weights: Tensor, kinds: str) -> Tensor:
    data = data_of(weights, "cov", name)
    if data.ndim > 1 or data.size != count or data.dtype.kind not in kinds:
        raise RuntimeError(
            f"cov: {name} must be a vector of {count} {'floats' if kinds == 'f' else 'integers'}, one for each "
            f"observation; got {data.dtype} of shape {data.shape}"
        )
    checked(weights := with_a_dim(weights), _check_weights, name)
    return weights


def cov(
    input: Tensor, *, correction: float = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariances between rows, each a variable with an observation in each column.

    `fweights` says how often each observation was made, and `aweights` how much it is to count.
    """
    data = data_of(input, "cov")
    if data.ndim > 2:
        raise RuntimeError(f"cov: expected a vector or a matrix, got shape {data.shape}; reshape it")
    if data.dtype == float16:
        return cast(cov(widened(input), correction=correction, fweights=fweights, aweights=widened(aweights)), float16)
    rows = (input if data.ndim == 2 else input.reshape(1, data.size)) * 1.0
    count, has_both = rows.shape[1], fweights is not None and aweights is not None
    frequency = 1 if fweights is None else _weights_of(count, "fweights", fweights, "iu")
    importance = 1 if aweights is None else _weights_of(count, "aweights", aweights, "f")
    weights: Any = frequency * importance
    if fweights is None and (aweights is None or count == 1):  # a lone weight cancels, but not in floating point
        centred = rows - rows.mean(1, keepdim=True)
        return (centred @ centred.T / max(count - correction, 0)).squeeze()
    if has_both:
        checked(weights, _check_weights, "the products of fweights and aweights")
    total = weights.sum()
    centred = rows - (rows if count == 1 and not has_both else (rows * weights).sum(1, keepdim=True) / total)
    freedom = total - (correction if aweights is None else correction * (weights * importance).sum() / total)
    return (centred @ (centred * weights).T / freedom.clamp_min(0)).squeeze()  # type: ignore[no-any-return]


def corrcoef(input: Tensor) -> Tensor:
    """The correlation coefficients between rows."""
    if data_of(input, "corrcoef").dtype == float16:
        return cast(corrcoef(widened(input)), float16)
    covariances = cov(input)
    if not covariances.ndim:
        return covariances / covariances
    deviations = covariances.diagonal().sqrt()
    return (covariances / deviations / deviations[:, None]).clamp(-1, 1)
