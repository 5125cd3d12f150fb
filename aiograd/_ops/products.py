"""Matrix products."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._dtypes import Array, Shape
from aiograd._ops.core.arguments import check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.tiles import product
from aiograd._ops.views import reshape, squeeze, unsqueeze

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

# How many multiply-adds BLAS does in the time that an elementwise op takes for one element. It is far slower
# without BLAS, which has no loops for float16 or integers.
_BLAS_SPEEDUP = 16


def product_cost(multiply_adds: int, *operands: Array) -> float:
    speedup = _BLAS_SPEEDUP if operands[0].itemsize >= 4 else 0.2
    return max(multiply_adds / speedup, *(operand.size for operand in operands))


def _swapped(matrices: Any) -> Any:
    return matrices.T if matrices.ndim == 2 else np.swapaxes(matrices, -1, -2)


def _matrix_product(name: str) -> Op:
    return Op(
        name,
        lambda a, b: product(a, b),
        a=lambda g, b: matrix_product(g, _swapped(b)),
        b=lambda g, a: matrix_product(_swapped(a), g),
        cost=lambda a, b: product_cost(max(a.size * b.shape[-1], b.size * a.shape[-2]), a, b),
    )


# For rules too: operands of at least two dimensions, whose leading ones broadcast.
matrix_product, _batched_product = _matrix_product("mm"), _matrix_product("bmm")


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product. A vector counts as a row on the left and a column on the right; batches broadcast."""
    a, b = data_of(input, "matmul"), data_of(other, "matmul", "other")
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise RuntimeError(
            f"matmul: shapes {a.shape} and {b.shape} cannot be multiplied; the last size of the first must equal "
            "the second-to-last (or only) size of the second"
        )
    if a.dtype is not b.dtype:
        check_same_dtype("matmul", input, other)
    if a.ndim == b.ndim == 2:
        return matrix_product(input, other)
    if b.ndim == 1:
        return squeeze(matmul(input, unsqueeze(other, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(unsqueeze(input, 0), other), -2)
    if b.ndim == 2:  # one large product is quicker than a batch, and its gradient needs no sum
        return reshape(matrix_product(reshape(input, _as_rows(a.shape)), other), (*a.shape[:-1], b.shape[1]))
    return _batched_product(input, other)


def _as_rows(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


def _rows(array: Any) -> Any:
    return array if array.ndim == 2 else np.reshape(array, _as_rows(array.shape))


def _affine(x: Array, weight: Array, bias: Array | None) -> Array:
    result = product(_rows(x), weight.T)
    if x.ndim != 2:
        result = result.reshape(*x.shape[:-1], len(weight))
    if bias is not None:
        result += bias
    return result


def _affine_input_rule(g: Any, weight: Any, x_shape: Shape) -> Any:
    grad = matrix_product(_rows(g), weight)
    return grad if len(x_shape) == 2 else np.reshape(grad, x_shape)


_linear = Op(
    "linear",
    _affine,
    node="AddmmBackward0",
    x=_affine_input_rule,
    weight=lambda g, x: matrix_product(_rows(g).T, _rows(x)),
    bias=lambda g: g,
    cost=lambda x, weight, bias: product_cost(x.size * len(weight), x, weight),
)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    x, w = data_of(input, "linear"), data_of(weight, "linear", "weight")
    if not x.ndim or w.ndim not in (1, 2) or x.shape[-1] != w.shape[-1]:
        raise RuntimeError(
            f"linear: input of shape {x.shape} does not fit weight of shape {w.shape}; "
            "the shapes must be (..., in_features) and (out_features, in_features)"
        )
    if x.dtype is not w.dtype or (bias is not None and data_of(bias, "linear", "bias").dtype is not x.dtype):
        check_same_dtype("linear", input, weight, *([] if bias is None else [bias]))
    if w.ndim == 1:
        return matmul(input, weight) if bias is None else matmul(input, weight) + bias
    return _linear(input, weight, bias)
