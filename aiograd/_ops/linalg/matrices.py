"""What the matrix ops share: their error, their checks, and helpers for rules, which take arrays or Tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from aiograd._graph.base import TensorBase, wrap
from aiograd._kernels.blas import product, product_cost
from aiograd._kernels.forks import between_forks
from aiograd._kernels.slabs import batchwise, empty
from aiograd._kernels.tiles import blocks
from aiograd._ops.core.arguments import data_of
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array, float32, float64
from aiograd._values.memory import compute, is_host, raising_linalg_errors

# In elements: a few milliseconds of a batch, and what it takes to start on any matrix.
_PIECE, _PER_MATRIX = 1 << 16, 8


class LinAlgError(RuntimeError):
    """A matrix is singular or not positive definite, or a decomposition did not converge."""


LinAlgError.__module__ = "aiograd.linalg"


def by_matrix(function: Callable[..., Any], like: Any, *operands: Any) -> Any:
    """`function(*operands)`, a kernel or rule for a batch of matrices like these, on a few of them at a time."""
    shape = like.shape
    if len(shape) == 2:
        return function(*operands)
    return batchwise(function, shape[:-2], _PIECE // (shape[-2] * shape[-1] + _PER_MATRIX), *operands)


def by_system(solve: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """`solve(a, b)`, for a few systems or a stretch of the columns of `b` at a time. Their batches broadcast."""
    if a.shape[:-2] != b.shape[:-2]:  # CuPy's `solve` would not do this
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b))
    size, columns = b.shape[-2:]
    stretch = max(8 * size, _PIECE // (size + 1))  # so long that factoring `a` again for each does not count

    def in_stretches(a: Array, b: Array) -> Array:
        result = empty(b, *b.shape)
        for (part,) in blocks((columns,), stretch):
            result[..., part] = solve(a, b[..., part])
        return result

    count = _PIECE // (size * max(size, columns) + _PER_MATRIX)
    return batchwise(in_stretches if columns > 2 * stretch and is_host(b) else solve, b.shape[:-2], count, a, b)


def explained(op: str, problem: str, a: Array, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that uses `np.linalg` on `a`, and explain its failure."""
    try:
        with raising_linalg_errors(a):
            return function(*args)
    except np.linalg.LinAlgError:
        raise failure(op, a, problem) from None


def call_lapack(op: str, problem: str, routine: Callable[..., Any], a: Array, *args: Any) -> Any:
    """Call a routine of `np.linalg`."""
    return explained(op, problem, a, by_matrix, between_forks, a, routine, a, *args)


def products(*matrices: Any) -> Any:
    """`a @ b @ ...`, which on arrays would not be tiled nor kept apart from a fork."""
    return reduce(product, matrices)


def failure(op: str, a: Array, problem: str) -> LinAlgError:
    subject = "the matrix" if a.ndim == 2 else "a matrix in the batch"
    return LinAlgError(f"{op}: {subject} of shape {a.shape} {problem}")


def checked(op: str, tensor: object, *, square: bool = False, argument: str = "A") -> Array:
    """The array of an argument that must hold float32 or float64 matrices."""
    data = data_of(tensor, op, argument)
    if data.ndim < 2 or (square and data.shape[-1] != data.shape[-2]):
        kind = "a square matrix" if square else "a matrix"
        raise RuntimeError(f"{op}: {argument} must be {kind} or a batch of them, got shape {data.shape}")
    if data.dtype not in (float32, float64):
        raise RuntimeError(f"{op}: {argument} must be float32 or float64, got {data.dtype}; convert it with .float()")
    return data


def _broadcast_size(a: Array, b: Array) -> int:
    return math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])


def factoring_cost(a: Array, *others: Any) -> float:
    """LAPACK is several times slower than a product of the same size, and takes microseconds for any matrix."""
    columns = max(a.shape[-2:]) + sum(other.shape[-1] for other in others if getattr(other, "ndim", 0) > 1)
    elements = max([a.size, *(getattr(other, "size", 0) for other in others)])
    if a.ndim > 2:  # each of a batch may meet each of another's
        elements = max([elements, *(_broadcast_size(a, other) for other in others if getattr(other, "ndim", 0) > 1)])
    return product_cost(8 * elements * columns, a, a) + 50 * elements + 20_000


def _identity(like: Array, size: int) -> Array:
    return np.identity(size, like.dtype, like=like)  # `np.eye` hands CuPy a keyword that it does not have


def identity(like: Any, size: int) -> Any:
    """As the same kind of thing as `like`."""
    if isinstance(like, TensorBase):
        return wrap(identity(like._data, size), like._device)
    return compute(_identity, like, size)


def mirrored_lower(matrices: Any) -> Any:
    """The symmetric matrices that have the same lower triangle."""
    return np.tril(matrices) + transposed(np.tril(matrices, -1))
