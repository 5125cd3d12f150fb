"""Adapters for NumPy's products. Unlike the ops, they promote operands of different dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._ops import einsum, products
from aiograd._ops.core.promotion import promote
from aiograd._tensor.numpy_dispatch import as_tensors, implements


def promoted(op: str, *values: Any) -> list[Any]:
    return promote(op, *as_tensors(*values))


def matmul_operator(a: Any, b: Any) -> Any:
    """`a @ b`. An array is promoted with the Tensor beside it; two Tensors must have one dtype."""
    if isinstance(a, TensorBase) and isinstance(b, TensorBase):
        return products.matmul(a, b)  # type: ignore[arg-type]
    return _matmul(a, b)


@implements((np.matmul, "__call__"), np.linalg.matmul)
def _matmul(x1: Any, x2: Any) -> Any:
    return products.matmul(*promoted("matmul", x1, x2))


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = promoted("np.dot", a, b)
    if not (a.ndim and b.ndim):
        return a * b
    return products.matmul(a, b) if b.ndim <= 2 else products.inner(a, b.mT)


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return products.dot(*(each.reshape(-1) for each in promoted("np.vdot", a, b)))


@implements((np.vecdot, "__call__"), np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    a, b = (each.movedim(axis, -1) for each in promoted("np.vecdot", x1, x2))
    return products.matmul(a[..., None, :], b[..., None])[..., 0, 0]


@implements(np.outer, np.linalg.outer)
def _outer(a: Any, b: Any) -> Any:
    return products.outer(*(each.reshape(-1) for each in as_tensors(a, b)))


@implements(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return products.inner(*promoted("np.inner", a, b))


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    return products.kron(*as_tensors(a, b))


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = promoted("np.tensordot", a, b)
    return products.tensordot(a, b, axes)


@implements(np.einsum)
def _einsum(*operands: Any, optimize: Any = False) -> Any:
    arguments = list(operands)
    arrays = slice(1, None) if isinstance(operands[0], str) else slice(0, len(operands) // 2 * 2, 2)
    arguments[arrays] = as_tensors(*operands[arrays])
    return einsum.einsum(*arguments)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    short, long = sorted((each.reshape(-1) for each in promoted("np.convolve", a, v)), key=len)
    reach = len(short) - 1
    paddings = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in paddings or reach < 0:
        return NotImplemented
    padded: Any = np.pad(long, paddings[mode])
    return padded.unfold(0, len(short), 1) @ short.flip(0)
