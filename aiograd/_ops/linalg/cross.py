"""The cross product."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from aiograd._kernels.slabs import batchwise
from aiograd._kernels.tiles import BLOCK
from aiograd._ops.core.arguments import as_dim, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import broadcast_shape, takes_axis
from aiograd._ops.core.precision import WideOp
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _cross_product(a: Array, b: Array, axis: int) -> Array:
    if type(a) is not np.ndarray or math.prod(map(max, a.shape, b.shape)) <= 3 * BLOCK:
        return np.cross(a, b, axis=axis)
    a, b = (np.moveaxis(each, axis, -1) for each in np.broadcast_arrays(a, b))
    return np.moveaxis(batchwise(np.cross, a.shape[:-1], BLOCK, a, b), -1, axis)


_cross: Op = WideOp(
    "linalg.cross",
    _cross_product,
    node="LinalgCrossBackward0",
    a=lambda g, b, axis: _cross(b, g, axis),
    b=lambda g, a, axis: _cross(g, a, axis),
    cost=lambda a, b, axis: 15 * math.prod(map(max, a.shape, b.shape)) + 20_000,
)


@takes_axis
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of the 3-vectors along `dim`. The other dimensions broadcast."""
    op = "linalg.cross"
    a, b = data_of(input, op).shape, data_of(other, op, "other").shape
    axis = as_dim(dim, len(a), op)
    if len(a) != len(b) or not a or not a[axis] == b[axis] == 3:
        raise RuntimeError(f"{op}: shapes {a} and {b} must be equally long, and have size 3 in dimension {dim}")
    check_same_dtype(op, input=input, other=other)
    broadcast_shape(op, a, b)
    return _cross(input, other, axis)
