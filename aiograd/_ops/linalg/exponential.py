"""The matrix exponential."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.blas import product
from aiograd._ops.core.arguments import float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.linalg.matrices import by_matrix, factoring_cost, identity
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array, float64
from aiograd._values.interrupt import check_cancelled

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_TERMS = 20  # of Taylor's series, which gives float64's precision up to a norm of 1


def _norms(a: Array) -> Array:
    return np.absolute(a).sum(-2, keepdims=True).max(-1, keepdims=True)


def _halvings(a: Array) -> Array:
    """How many make the series converge. Powers tell better than the norm, and each needless squaring loses digits."""
    norms = np.maximum(_norms(a), 1)
    unit = a / norms
    fourth = product(square := product(unit, unit), square)
    growth = norms * np.maximum(_norms(fourth) ** (1 / 4), _norms(product(fourth, unit)) ** (1 / 5))
    return np.ceil(np.log2(np.where(np.isfinite(growth), np.maximum(growth, 1), 1)))


def _scaled_and_squared(a: Array) -> Array:
    halvings = _halvings(wide := a.astype(float64))
    powers = [identity(wide, a.shape[-1]), wide * np.exp2(-halvings)]
    for _ in range(3):
        powers.append(product(powers[-1], powers[1]))
    fourth = powers.pop()
    result: Any = None
    for first in reversed(range(0, _TERMS, 4)):  # Horner's scheme in the fourth power
        terms = sum(power / float(math.factorial(first + k)) for k, power in enumerate(powers))
        result = terms if result is None else terms + product(fourth, result)
    for done in range(int(halvings.max())):
        check_cancelled()
        result = np.where(halvings > done, product(result, result), result)
    return np.where(np.isfinite(_norms(wide)), result, np.nan).astype(a.dtype)


def _exponentials(a: Array) -> Array:
    return by_matrix(_scaled_and_squared, a, a) if a.size and a.shape[-1] > 1 else np.exp(a)


def _largest_or_one(g: Array) -> Array:
    largest = np.absolute(g).max((-2, -1), keepdims=True)
    return np.where(largest > 0, largest, 1)


_magnitude = Op("matrix_exp", _largest_or_one)


def _exponential_rule(g: Any, a: Any) -> Any:
    """The derivative is a corner of the exponential of a block matrix, which a large `g` must not dominate."""
    if 0 in g.shape:
        return g
    size, scale, diagonal = a.shape[-1], _magnitude(g), transposed(a)
    rows = [np.concatenate(pair, -1) for pair in ([diagonal, g / scale], [np.zeros_like(a), diagonal])]
    return _exponential(np.concatenate(rows, -2))[..., :size, size:] * scale


_exponential: Op = Op(
    "linalg.matrix_exp",
    _exponentials,
    node="LinalgMatrixExpBackward0",
    a=_exponential_rule,
    cost=lambda a: 30 * factoring_cost(a),
)


def matrix_exp(input: Tensor) -> Tensor:
    """The sum of `matrix_power(input, k) / k!` over all k."""
    shape = float_data_of(input, "matrix_exp").shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise RuntimeError(f"matrix_exp: input must be a square matrix or a batch of them, got shape {shape}")
    return _exponential(input)
