"""Determinants."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.linalg.matrices import array_of, beside, checked, factoring_cost, identity
from aiograd._ops.linalg.solving import invert
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class SignAndLog(NamedTuple):
    """A determinant, as `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


def _regular_cofactors(a: Any, determinant: Any) -> Any:
    return determinant[..., None, None] * transposed(invert(a))


def _filler(a: Array) -> tuple[Array, int]:
    """Matrices that act only on the null spaces of `a`, at its scale; and the largest rank among them."""
    u, values, vh = np.linalg.svd(a)
    largest, precision = values[..., :1], np.finfo(a.dtype).eps
    null = values <= largest * (precision * a.shape[-1])
    smallest_kept = np.where(null, largest, values).min(-1, keepdims=True)
    scale = np.where(largest == 0, 1, np.maximum(smallest_kept, largest * math.sqrt(precision)))
    return (u * (null * scale)[..., None, :]) @ vh, int(null.sum(-1).max())


def _cofactors(a: Any, determinant: Any) -> Any:
    """The derivative of the determinant, which exists to every order at singular matrices too."""
    data = array_of(a)
    # A first derivative is accurate however near to singular the matrix is. Later ones are not.
    if not data.size or not (isinstance(a, TensorBase) or (determinant == 0).any()):
        return _regular_cofactors(a, determinant)
    filler, rank = _filler(np.where(np.isfinite(data), data, 0))
    if not rank:
        return _regular_cofactors(a, determinant)
    # The cofactors of `a + t * filler` are a polynomial in t of degree `rank` at most, and the matrix is regular
    # except at t = 0. So interpolate to 0 from Chebyshev points; an even number of them leaves 0 out.
    count = 2 * (rank // 2 + 1)
    points = [math.cos(math.pi * (index + 0.5) / count) for index in range(count)]
    total = 0
    for point in points:
        shifted = a + beside(a, filler * point)
        weight = math.prod(other / (other - point) for other in points if other != point)
        total = total + weight * _regular_cofactors(shifted, _det(shifted))
    return total


_det: Op = Op(
    "linalg.det",
    lambda a: np.linalg.det(a),
    node="LinalgDetBackward0",
    a=lambda g, a, out: g[..., None, None] * _cofactors(a, out),
    cost=factoring_cost,
)


def det(A: Tensor) -> Tensor:
    """The determinant."""
    checked("linalg.det", A, square=True)
    return _det(A)


def _slogdet_rule(g: Any, a: Any, out: Any) -> Any:
    if g[1] is None:
        return np.zeros_like(a)
    singular = (out[0] == 0)[..., None, None]
    inverse = invert(np.where(singular, identity(a, a.shape[-1]), a))
    return g[1][..., None, None] * np.where(singular, math.nan, transposed(inverse))


_slogdet = MultiOp(
    "linalg.slogdet",
    lambda a: tuple(np.linalg.slogdet(a)),
    node="LinalgSlogdetBackward0",
    a=_slogdet_rule,
    cost=factoring_cost,
)


def slogdet(A: Tensor) -> SignAndLog:
    """The determinant as a sign and a logarithm, which does not overflow. A singular matrix gives (0, -inf)."""
    checked("linalg.slogdet", A, square=True)
    return SignAndLog(*_slogdet(A))
