"""Norms of vectors and matrices. At a kink, such as 0, the gradient is 0; ties share it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.lines import reduced
from aiograd._kernels.masking import dropped
from aiograd._kernels.sums import sums
from aiograd._kernels.tiles import LONG, blockwise, is_long
from aiograd._ops.core.arguments import Dims, as_dim, as_dims, as_ints, float_data_of
from aiograd._ops.core.operands import takes_axis
from aiograd._ops.core.precision import WideOp
from aiograd._ops.core.promotion import cast
from aiograd._ops.linalg.spectra import svdvals
from aiograd._ops.ordering import amax, amin
from aiograd._ops.reductions import keep_dims, sum
from aiograd._ops.unary import abs
from aiograd._ops.views import movedim, reshape
from aiograd._values.dtypes import Array, DTypeLike, Shape, as_dtype

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _power_sums(x: Array, dims: Shape, keepdim: bool, order: float) -> Array:
    if order == 0:
        return (x != 0).sum(dims, keepdims=keepdim)
    return sums(np.square(x) if order == 2 else np.absolute(x) ** order, dims, keepdim)


def power_norm(x: Array, order: float, dims: Shape, keepdim: bool) -> Array:
    def root(total: Array) -> Array:
        return np.sqrt(total) if order == 2 else total ** (1 / order) if order else total.astype(x.dtype)

    if not is_long(x):
        return root(_power_sums(x, dims, keepdim, order))
    return blockwise(root, reduced(partial(_power_sums, order=order), np.add, x, dims, keepdim))


def _slopes(g: Any, x: Any, norm: Any, order: float) -> Any:
    if order in (0, 1):
        return g * np.sign(x) if order else np.zeros_like(x)
    if order == 2:
        return g * (x / norm)
    return g * np.sign(x) * np.where(x == 0, 1, np.absolute(x) / norm) ** (order - 1)


def power_norm_rule(g: Any, x: Any, out: Any, order: float, dims: Shape) -> Any:
    g, norm = keep_dims(g, x.shape, dims), keep_dims(out, x.shape, dims)
    if order not in (0, 1):  # operands are replaced as well as results, so that no later derivative divides by 0
        g = blockwise(lambda g, norm: dropped(g, norm == 0), g, norm)
        norm = blockwise(lambda norm: np.where(norm == 0, 1, norm), norm)
    return blockwise(_slopes, g, x, norm, order, elements=LONG // 4)


_vector_norm = WideOp(
    "linalg.vector_norm",
    power_norm,
    node="LinalgVectorNormBackward0",
    x=power_norm_rule,
    cost=lambda x, order, *_: x.size * (2 if order <= 2 and order == int(order) else 20),
)


def _in_dtype(op: str, x: Tensor, dtype: DTypeLike | None) -> Tensor:
    own = float_data_of(x, op).dtype
    wanted = own if dtype is None else as_dtype(dtype, op)
    if wanted.kind != "f" or wanted.itemsize < own.itemsize:
        raise RuntimeError(f"{op}: dtype must be a float dtype at least as wide as the input's {own}, got {wanted}")
    return cast(x, wanted)


@takes_axis
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `dim`, or over everything. An `ord` of 0 counts what is not 0."""
    op = "linalg.vector_norm"
    x = _in_dtype(op, x, dtype)
    if isinstance(ord, str):
        raise TypeError(f"{op}: ord must be a number, got {ord!r}; for that norm of a matrix, use linalg.matrix_norm")
    shape, order = x._data.shape, float(ord)
    dims = as_dims(dim, len(shape), op)
    if (order < 0 or order == math.inf) and any(shape[axis] == 0 for axis in dims):
        raise RuntimeError(f"{op}: order {ord} has no value over no elements, and shape {shape} has none along {dims}")
    if math.isinf(order):
        return (amax if order > 0 else amin)(abs(x), dims, keepdim)
    return _vector_norm(x, order, dims, keepdim)


def _extreme(values: Tensor, order: float) -> Tensor:
    """Over the last dimension. The largest of no values is 0, since none is negative."""
    if order > 0 and not values._data.shape[-1]:
        return sum(values, -1)
    return (amax if order > 0 else amin)(values, -1)


@takes_axis
def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """A norm of the matrices in the two dimensions `dim`.

    `ord` is "fro"; "nuc", the sum of the singular values; 2, the largest of them; 1 or inf, the largest absolute
    sum of a column or of a row; or -2, -1 or -inf for the smallest.
    """
    op = "linalg.matrix_norm"
    A = _in_dtype(op, A, dtype)
    shape = A._data.shape
    dims = [as_dim(each, len(shape), op) for each in as_ints((dim,), op, "dim")] if len(shape) > 1 else []
    if len(dims) != 2 or dims[0] == dims[1]:
        raise RuntimeError(f"{op}: dim must name two different dimensions of shape {shape}, got {dim}")
    if ord == "fro":
        return vector_norm(A, 2, dims, keepdim)
    matrices = movedim(A, dims, (-2, -1))
    if ord == "nuc":
        result = sum(svdvals(matrices), -1)
    elif isinstance(ord, str) or math.fabs(ord) not in (1, 2, math.inf):
        raise RuntimeError(f"{op}: ord must be 'fro', 'nuc', or 1, 2 or inf with either sign; got {ord!r}")
    elif math.fabs(ord) == 2:
        result = _extreme(svdvals(matrices), ord)
    else:
        result = _extreme(vector_norm(matrices, 1, -1 if math.isinf(ord) else -2), ord)
    return reshape(result, [1 if axis in dims else size for axis, size in enumerate(shape)]) if keepdim else result


@takes_axis
def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """`vector_norm` over one dimension or `matrix_norm` over two. With no `ord` and no `dim`, the 2-norm of all."""
    shape = float_data_of(A, "linalg.norm").shape
    dims = tuple(range(len(shape))) if dim is None else as_ints((dim,), "linalg.norm", "dim")
    if len(dims) not in (1, 2) and (ord is not None or dim is not None):
        raise RuntimeError(
            f"linalg.norm: a norm is taken over 1 or 2 dimensions, but these are {dims} of shape {shape}; "
            "pass dim, or use linalg.vector_norm"
        )
    if isinstance(ord, str) or (ord is not None and len(dims) == 2):
        return matrix_norm(A, ord, dims, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, dims, keepdim, dtype=dtype)
