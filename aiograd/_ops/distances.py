"""The top-level `norm` and `renorm`, and distances."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aiograd._ops.copies import cat
from aiograd._ops.core.arguments import Dims, as_dim, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.operands import broadcast_shape, takes_axis
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.linalg.norms import matrix_norm, vector_norm
from aiograd._ops.views import unsqueeze
from aiograd._values.dtypes import DTypeLike, float16

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_RENORM_MARGIN = 1e-7  # as in PyTorch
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


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`. Batches broadcast."""
    a, b = float_data_of(x1, "cdist", "x1").shape, float_data_of(x2, "cdist", "x2").shape
    check_same_dtype("cdist", x1=x1, x2=x2)
    if min(len(a), len(b)) < 2 or a[-1] != b[-1] or not p >= 0:
        raise RuntimeError(f"cdist: expected matrices with equally long rows and p >= 0, got {a}, {b} and p={p}")
    if compute_mode not in _MOST_POINTS_DIRECT:
        raise ValueError(f"cdist: compute_mode must be one of {', '.join(_MOST_POINTS_DIRECT)}; got {compute_mode!r}")
    broadcast_shape("cdist", a[:-2], b[:-2])
    if p == 2 and max(a[-2], b[-2]) > _MOST_POINTS_DIRECT[compute_mode] and x1.dtype != float16:
        return _euclidean_by_product(x1, x2)
    return vector_norm(unsqueeze(x1, -2) - unsqueeze(x2, -3), p if a[-1] else 1, -1)
