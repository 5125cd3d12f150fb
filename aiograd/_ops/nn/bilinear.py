"""A layer that is linear in each of two inputs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from aiograd._ops.core.arguments import check_same_dtype, data_of
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.products import matmul
from aiograd._ops.views import reshape

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Output k is `input1 @ weight[k] @ input2 + bias[k]`, for each pair of vectors along the last dimension."""
    op = "bilinear"
    first, second = data_of(input1, op, "input1").shape, data_of(input2, op, "input2").shape
    shape = data_of(weight, op, "weight").shape
    if len(shape) != 3 or shape[1:] != first[-1:] + second[-1:] or first[:-1] != second[:-1]:
        raise RuntimeError(
            f"{op}: input1, input2 and weight must have the shapes (..., m), (..., n) and (outputs, m, n), with the "
            f"same leading sizes; got {first}, {second} and {shape}"
        )
    if bias is not None and data_of(bias, op, "bias").shape != shape[:1]:
        raise RuntimeError(f"{op}: bias must have one value an output, shape {shape[:1]}, got {bias.shape}")
    check_same_dtype(op, input1=input1, input2=input2, weight=weight, bias=bias)
    pairs, (outputs, m, n) = math.prod(first[:-1]), shape
    halfway = matmul(reshape(widened(input2), (pairs, n)), reshape(widened(weight), (outputs * m, n)).T)
    products = matmul(reshape(halfway, (pairs, outputs, m)), reshape(widened(input1), (pairs, m, 1)))
    result = reshape(products, (*first[:-1], outputs))
    return cast(result if bias is None else result + bias, input1._data.dtype)
