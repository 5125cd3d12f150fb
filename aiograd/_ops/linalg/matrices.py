"""What the matrix ops share: their error, their checks, and helpers for rules, which take arrays or Tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from aiograd._graph.base import TensorBase, wrap
from aiograd._kernels.blas import product_cost
from aiograd._ops.core.arguments import data_of
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array, float32, float64
from aiograd._values.memory import compute, is_host, raising_linalg_errors


class LinAlgError(RuntimeError):
    """A matrix is singular or not positive definite, or a decomposition did not converge."""


LinAlgError.__module__ = "aiograd.linalg"


def lapack(op: str, problem: str, routine: Callable[..., Any], a: Array, *args: Any) -> Any:
    """Call a routine of `np.linalg`, and explain its failure."""
    try:
        with raising_linalg_errors(a):
            return routine(a, *args)
    except np.linalg.LinAlgError:
        raise failure(op, a, problem) from None


def solve_batches(a: Array, b: Array) -> Array:
    """`np.linalg.solve` for matrices. CuPy's does not broadcast their batch dimensions."""
    if not is_host(a):
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b))
    return np.linalg.solve(a, b)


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


def factoring_cost(a: Array, *others: Any) -> float:
    """LAPACK is several times slower than a product of the same size, and takes microseconds for any matrix."""
    columns = max(a.shape[-2:]) + sum(other.shape[-1] for other in others if getattr(other, "ndim", 0) > 1)
    elements = max([a.size, *(getattr(other, "size", 0) for other in others)])
    return product_cost(8 * elements * columns, a, a) + 50 * elements + 20_000


def array_of(value: Any) -> Array:
    """The values alone, for a decision that is constant near them."""
    return value._data if isinstance(value, TensorBase) else value


def beside(like: Any, constant: Array) -> Any:
    """An array as the same kind of thing as `like`."""
    return wrap(constant, like._device) if isinstance(like, TensorBase) else constant


def _identity(like: Array, size: int) -> Array:
    return np.identity(size, like.dtype, like=like)  # `np.eye` hands CuPy a keyword that it does not have


def identity(like: Any, size: int) -> Any:
    return beside(like, compute(_identity, array_of(like), size))


def mirrored_lower(matrices: Any) -> Any:
    """The symmetric matrices that have the same lower triangle."""
    return np.tril(matrices) + transposed(np.tril(matrices, -1))
