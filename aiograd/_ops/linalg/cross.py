"""The cross product."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aiograd._ops.core.arguments import as_dim, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import broadcast_shape, takes_axis

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_cross: Op = Op(
    "linalg.cross",
    lambda a, b, axis: np.cross(a, b, axis=axis),
    node="LinalgCrossBackward0",
    a=lambda g, b, axis: _cross(b, g, axis),
    b=lambda g, a, axis: _cross(g, a, axis),
    cost=lambda a, b, axis: 5 * max(a.size, b.size) + 20_000,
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
