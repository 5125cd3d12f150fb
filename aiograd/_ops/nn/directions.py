"""Vectors scaled to length 1, and the angles and distances between them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aiograd._ops import indexing
from aiograd._ops.choices import clamp_min
from aiograd._ops.core.arguments import Dims, data_of, float_data_of
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.core.pointwise import pointwise
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast, promote
from aiograd._ops.factories import arange
from aiograd._ops.linalg.norms import vector_norm
from aiograd._ops.reductions import sum
from aiograd._ops.views import broadcast_tensors
from aiograd._values.devices import Device
from aiograd._values.dtypes import float64, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Each vector along `dim`, divided by its `p`-norm, or by `eps` if that is larger."""
    dtype, wide = data_of(input, "normalize").dtype, widened(input)
    return cast(wide / clamp_min(vector_norm(wide, p, dim, True), eps), dtype)


# As in PyTorch, the floor only guards the division, and the gradient passes through it.
_at_least = pointwise("clamp_min", lambda x, floor: np.maximum(x, floor), x=lambda g: g)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. A length below `eps` counts as `eps`."""
    op = "cosine_similarity"
    dtypes = data_of(x1, op, "x1").dtype, data_of(x2, op, "x2").dtype
    if "f" not in (dtype.kind for dtype in dtypes):
        raise RuntimeError(f"{op}: x1 or x2 must have a float dtype, got {dtypes[0]} and {dtypes[1]}; use .float()")
    if eps < 0:
        raise RuntimeError(f"{op}: eps must not be negative, got {eps}")
    operands = promote(op, x1, x2)
    first, second = (
        x / _at_least(vector_norm(x, 2, dim, True), float(eps)) for x in broadcast_tensors(*map(widened, operands))
    )
    return cast(sum(first * second, dim), operands[0].dtype)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last dimension."""
    op = "pairwise_distance"
    broadcast_shape(op, data_of(x1, op, "x1").shape, data_of(x2, op, "x2").shape)
    return vector_norm(x1 - x2 + float(eps), p, -1, keepdim)


def _pairs(count: int, device: Device) -> tuple[Tensor, Tensor]:
    """Each i < j below `count`. Seen from the end, the runs of one i have 1, 2, 3... pairs: triangular numbers."""
    from_end = arange(count * (count - 1) // 2 - 1, -1, -1, device=device)
    run = cast(((8 * cast(from_end, float64) + 1).sqrt() - 1) / 2, int64)
    return count - 2 - run, count - 1 - from_end + run * (run + 1) // 2


def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The `p`-norm distance between each two rows of a matrix: (0, 1), (0, 2) and so on, then (1, 2)."""
    x = float_data_of(input, "pdist")
    if x.ndim != 2 or not p >= 0:
        raise RuntimeError(f"pdist: expected a matrix and p >= 0, got shape {x.shape} and p={p}")
    first, second = (indexing.take(input, (True,), rows) for rows in _pairs(x.shape[0], input._device))
    return vector_norm(first - second, p if x.shape[1] else 1, -1)
