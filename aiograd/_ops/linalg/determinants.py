"""Determinants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels import lapack
from aiograd._kernels.blas import product
from aiograd._kernels.forks import between_forks
from aiograd._kernels.tiles import blockwise
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.linalg.matrices import by_matrix, checked, factoring_cost, identity
from aiograd._ops.linalg.solving import invert
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class SignAndLog(NamedTuple):
    """A determinant, as `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


def _adjugate_derivative(steps: Sequence[Array], unit: Array) -> Array:
    """At the identity, along each of the steps: from `matrix @ adjugate = determinant` and Jacobi's formula."""
    terms = [
        product(step, _adjugate_derivative([*steps[:at], *steps[at + 1 :]], unit)) for at, step in enumerate(steps)
    ]
    return terms[0].trace(0, -2, -1)[..., None, None] * unit - sum(terms) if terms else unit


def _regular_cofactors(a: Array, determinant: Array, directions: Sequence[Array]) -> Array:
    inverse = invert(a)
    if directions:  # moving `a` along one is multiplying it by a matrix that moves away from the identity
        steps = [product(inverse, direction) for direction in directions]
        inverse = product(_adjugate_derivative(steps, identity(a, a.shape[-1])), inverse)
    return determinant[..., None, None] * transposed(inverse)


def _filler(a: Array) -> tuple[Array, int]:
    """Matrices that act only on the null spaces of `a`, at its scale; and the largest rank among them."""
    u, values, vh = between_forks(np.linalg.svd, a)
    largest, precision = values[..., :1], np.finfo(a.dtype).eps
    null = values <= largest * (precision * a.shape[-1])
    smallest_kept = np.where(null, largest, values).min(-1, keepdims=True)
    scale = np.where(largest == 0, 1, np.maximum(smallest_kept, largest * math.sqrt(precision)))
    return product(u * (null * scale)[..., None, :], vh), int(null.sum(-1).max())


def _any_cofactors(a: Array, determinant: Array, directions: Sequence[Array]) -> Array:
    # A first derivative is accurate however near to singular the matrix is. Later ones are not.
    if not a.size or not (directions or (determinant == 0).any()):
        return _regular_cofactors(a, determinant, directions)
    filler, rank = _filler(np.where(np.isfinite(a), a, 0))
    if not rank:
        return _regular_cofactors(a, determinant, directions)
    # The cofactors of `a + t * filler` are a polynomial in t of degree `rank` at most, and the matrix is regular
    # except at t = 0. So interpolate to 0 from Chebyshev points; an even number of them leaves 0 out.
    count = 2 * (rank // 2 + 1)
    points = [math.cos(math.pi * (index + 0.5) / count) for index in range(count)]
    total = 0
    for point in points:
        shifted = a + filler * point
        weight = math.prod(other / (other - point) for other in points if other != point)
        total = total + weight * _regular_cofactors(shifted, lapack.det(shifted), directions)
    return total


def _directions_rule(g: Any, a: Any, determinant: Any, directions: Any) -> list[Any]:
    return [_cofactors(a, determinant, g, *directions[:at], *directions[at + 1 :]) for at in range(len(directions))]


# The gradient of the determinant, differentiated along each direction. That exists at singular matrices too, and is
# symmetric in the directions and `g`.
_cofactors: Op = Op(
    "linalg.det",
    lambda a, determinant, *directions: by_matrix(_any_cofactors, a, a, determinant, directions),
    node="LinalgDetBackwardBackward0",
    a=lambda g, a, determinant, directions: _cofactors(a, determinant, *directions, g),
    directions=_directions_rule,
    cost=lambda a, *_: 8 * factoring_cost(a),
)
_det: Op = Op(
    "linalg.det",
    lambda a: by_matrix(lapack.det, a, a),
    node="LinalgDetBackward0",
    a=lambda g, a, out: blockwise(np.multiply, g[..., None, None], _cofactors(a, out)),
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
    lambda a: by_matrix(lapack.slogdet, a, a),
    node="LinalgSlogdetBackward0",
    a=lambda g, a, out: by_matrix(_slogdet_rule, a, g, a, out),
    cost=factoring_cost,
)


def slogdet(A: Tensor) -> SignAndLog:
    """The determinant as a sign and a logarithm, which does not overflow. A singular matrix gives (0, -inf)."""
    checked("linalg.slogdet", A, square=True)
    return SignAndLog(*_slogdet(A))
