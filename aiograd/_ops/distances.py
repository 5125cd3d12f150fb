"""The top-level `norm` and `renorm`, and distances."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.slabs import empty, zeros
from aiograd._kernels.sums import sums
from aiograd._kernels.tiles import spans_of
from aiograd._ops.copies import cat
from aiograd._ops.core.arguments import Dims, as_dim, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.operands import broadcast_shape, takes_axis
from aiograd._ops.core.precision import WideOp, widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.linalg.norms import matrix_norm, power_norm, power_norm_rule, vector_norm
from aiograd._ops.views import expand, unsqueeze
from aiograd._values.dtypes import Array, DTypeLike, float16

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_RENORM_MARGIN = 1e-7  # as in PyTorch
_HOST_TILE, _DEVICE_TILE = 1 << 16, 1 << 26  # differences that exist at a time
# By `compute_mode`: how many points a side may have before Euclidean distances are found through a product.
_MOST_POINTS_DIRECT = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": -1,
    "donot_use_mm_for_euclid_dist": float("inf"),
}


@takes_axis
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The vector `p`-norm over `dim`, or over everything. "fro" is the 2-norm; "nuc" the nuclear norm of matrices."""
    shape = data_of(input, "norm").shape
    if input.is_sparse and dim is None and not keepdim and (p in (None, "fro") or (not isinstance(p, str) and p > 0)):
        return norm(cat([input.coalesce().values().flatten(), input.new_zeros(1)]), p, dtype=dtype)
    if p == "nuc" and (dim is not None or len(shape) == 2) and not isinstance(dim, int):
        return matrix_norm(input, "nuc", dim or (0, 1), keepdim, dtype=dtype)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(
            f"norm: p must be a number, 'fro', or over two dimensions 'nuc'; got {p!r} for dim={dim} of shape {shape}"
        )
    return vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


@takes_axis
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """A copy in which each slice along `dim` whose `p`-norm is above `maxnorm` is scaled down to that."""
    data = float_data_of(input, "renorm")
    if data.ndim < 2 or not (p > 0 and maxnorm >= 0):
        raise RuntimeError(
            "renorm: needs at least 2 dimensions, p > 0 and maxnorm >= 0; "
            f"got shape {data.shape}, p={p} and maxnorm={maxnorm}"
        )
    axis, wide = as_dim(dim, data.ndim, "renorm"), widened(input)
    norms = vector_norm(wide, p if data.size else 1, [each for each in range(data.ndim) if each != axis], True)
    is_short = ~(norms > maxnorm)
    factors = maxnorm / (norms.masked_fill(is_short, 1) + _RENORM_MARGIN)
    return cast(wide * factors.masked_fill(is_short, 1), data.dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`."""
    data_of(input, "dist")
    return vector_norm(input - other, p)


def _euclidean_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    """Needs no array of all differences, at the price of cancellation between points that nearly coincide."""
    squares = (x1 * x1).sum(-1, True) + unsqueeze((x2 * x2).sum(-1), -2) - (2 * x1) @ x2.mT
    coincide = squares <= 0
    return squares.masked_fill(coincide, 1).sqrt().masked_fill(coincide, 0)


def _differences(x1: Array, x2: Array) -> Iterator[tuple[Any, ...]]:
    """For each tile: its index among the distances, those of its points in `x1` and in `x2`, and their differences."""
    shape, most = (*x1.shape[:-1], x2.shape[-2]), _HOST_TILE if type(x1) is np.ndarray else _DEVICE_TILE
    for block in spans_of(shape, max(1, most // x1.shape[-1])):
        pairs = block + (slice(None),) * (len(shape) - len(block))
        first, second = pairs[:-1], (*pairs[:-2], pairs[-1])
        yield pairs, first, second, x1[first][..., None, :] - x2[second][..., None, :, :]


def _distances_in_tiles(x1: Array, x2: Array, p: float) -> Array:
    result = empty(x1, *x1.shape[:-1], x2.shape[-2])
    for pairs, _, _, apart in _differences(x1, x2):
        result[pairs] = np.abs(apart).max(-1) if p == math.inf else power_norm(apart, p, (x1.ndim,), False)
    return result


def _slopes(g: Any, apart: Any, distances: Any, p: float) -> Any:
    """The gradient of the differences."""
    if p != math.inf:
        return power_norm_rule(g, apart, distances, p, (apart.ndim - 1,))
    is_largest = cast(np.absolute(apart) == distances[..., None], apart.dtype)
    return np.sign(apart) * is_largest * (g / np.sum(is_largest, -1))[..., None]


def _distances_rule(g: Any, needs: Any, x1: Any, x2: Any, out: Any, p: float) -> list[Any]:
    slopes = _slopes(g, x1[..., None, :] - x2[..., None, :, :], out, p)
    return [np.sum(slopes, -2) if needs[0] else None, -np.sum(slopes, -3) if needs[1] else None]


def _distances_fused(g: Array, needs: Any, x1: Array, x2: Array, out: Array, p: float) -> list[Array | None]:
    x1_grad, x2_grad = (zeros(g, *x.shape) if need else None for x, need in zip((x1, x2), needs))
    for pairs, first, second, apart in _differences(x1, x2):
        slopes = _slopes(g[pairs], apart, out[pairs], p)
        if x1_grad is not None:
            x1_grad[first] += sums(slopes, (x1.ndim - 1,))
        if x2_grad is not None:
            x2_grad[second] -= sums(slopes, (x1.ndim - 2,))
    return [x1_grad, x2_grad]


_distances = WideOp(
    "cdist",
    _distances_in_tiles,
    inputs=("x1", "x2"),
    backward=_distances_rule,
    fused=_distances_fused,
    cost=lambda x1, x2, p: 20 * x1.size * x2.shape[-2],
)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`. Batches broadcast."""
    a, b = float_data_of(x1, "cdist", "x1").shape, float_data_of(x2, "cdist", "x2").shape
    check_same_dtype("cdist", x1=x1, x2=x2)
    if min(len(a), len(b)) < 2 or a[-1] != b[-1] or not p >= 0:
        raise RuntimeError(f"cdist: expected matrices with equally long rows and p >= 0, got {a}, {b} and p={p}")
    if compute_mode not in _MOST_POINTS_DIRECT:
        raise ValueError(f"cdist: compute_mode must be one of {', '.join(_MOST_POINTS_DIRECT)}; got {compute_mode!r}")
    batch = broadcast_shape("cdist", a[:-2], b[:-2])
    if p == 2 and max(a[-2], b[-2]) > _MOST_POINTS_DIRECT[compute_mode] and x1.dtype != float16:
        return _euclidean_by_product(x1, x2)
    if math.prod((*batch, *a[-2:], b[-2])) > _HOST_TILE:
        return _distances(expand(x1, (*batch, -1, -1)), expand(x2, (*batch, -1, -1)), float(p))
    apart = unsqueeze(widened(x1), -2) - unsqueeze(widened(x2), -3)
    return cast(vector_norm(apart, p if a[-1] else 1, -1), x1.dtype)
