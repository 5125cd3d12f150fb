"""Linear systems, inverses and powers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.blas import product
from aiograd._ops.copies import clone
from aiograd._ops.core.arguments import as_int, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.linalg.matrices import checked, factoring_cost, identity, lapack, solve_batches
from aiograd._ops.products import matmul, transposed
from aiograd._ops.views import squeeze, unsqueeze
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_SINGULAR = "is singular; use linalg.pinv, or add a small multiple of the identity"
_LARGEST_DIRECT_TRIANGLE = 32

# This and the other ops here serve rules too.
invert = Op(
    "linalg.inv",
    lambda a: lapack("linalg.inv", _SINGULAR, np.linalg.inv, a),
    node="LinalgInvExBackward0",
    a=lambda g, out: -(transposed(out) @ g @ transposed(out)),
    cost=factoring_cost,
)


def inv(A: Tensor) -> Tensor:
    """The inverse. Raises `LinAlgError` for a singular matrix."""
    checked("linalg.inv", A, square=True)
    return invert(A)


def _solve_rule(g: Any, needs: Any, a: Any, out: Any) -> tuple[Any, Any]:
    b_grad = _solve(transposed(a), g)
    return -(b_grad @ transposed(out)) if needs[0] else None, b_grad


_solve: Op = Op(
    "linalg.solve",
    lambda a, b: lapack("linalg.solve", _SINGULAR, solve_batches, a, b),
    node="LinalgSolveExBackward0",
    inputs=("a", "b"),
    backward=_solve_rule,
    cost=factoring_cost,
)


def _check_system(op: str, A: Tensor, B: Tensor, left: bool) -> None:
    a, b = checked(op, A, square=True), checked(op, B, argument="B")
    check_same_dtype(op, A=A, B=B)
    if b.shape[-2 if left else -1] != a.shape[-1]:
        equation, side = ("A @ X = B", "rows") if left else ("X @ A = B", "columns")
        raise RuntimeError(f"{op}: {equation} with A of shape {a.shape} needs {a.shape[-1]} {side} in B, got {b.shape}")
    broadcast_shape(op, a.shape[:-2], b.shape[:-2])


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with `A @ X = B`, or without `left`, `X @ A = B`. B holds vectors if 1-d or of shape `A.shape[:-1]`."""
    op = "linalg.solve"
    a, b = checked(op, A, square=True), data_of(B, op, "B")
    if vectors := b.ndim == 1 or b.shape == a.shape[:-1]:
        if not left:
            raise RuntimeError(f"{op}: with left=False, B of shape {b.shape} cannot hold vectors; use B.unsqueeze(-2)")
        B = unsqueeze(B, -1)
    _check_system(op, A, B, left)
    if not left:
        return transposed(_solve(transposed(A), transposed(B)))  # type: ignore[no-any-return]
    return squeeze(_solve(A, B), -1) if vectors else _solve(A, B)


def _back_substitute(a: Array, b: Array) -> Array:
    """NumPy has no triangular solver. Halving leaves nearly all of the work to products."""
    size = a.shape[-1]
    if size == 1:
        return b / a
    if size <= _LARGEST_DIRECT_TRIANGLE and np.isfinite(a).all() and a.diagonal(0, -2, -1).all():
        return solve_batches(a, b)  # which finds nothing to pivot or eliminate in an upper triangle
    top, bottom = slice(size // 2), slice(size // 2, None)
    last = _back_substitute(a[..., bottom, bottom], b[..., bottom, :])
    first = _back_substitute(a[..., top, top], b[..., top, :] - product(a[..., top, bottom], last))
    return np.concatenate([first, last], -2)


def _triangle(a: Any, upper: bool, strict: bool) -> Any:
    return np.triu(a, int(strict)) if upper else np.tril(a, -int(strict))


def _substitute(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    a = _triangle(a, upper, unit)
    if unit:
        a += identity(a, a.shape[-1])
    if upper:
        return _back_substitute(a, b)
    # Reversing the order of equations and unknowns turns a lower triangle into an upper one.
    return _back_substitute(a[..., ::-1, ::-1].copy(), b[..., ::-1, :])[..., ::-1, :].copy()


def _substitute_rule(g: Any, needs: Any, a: Any, out: Any, upper: bool, unit: bool) -> tuple[Any, Any]:
    b_grad = substitute(transposed(a), g, not upper, unit)
    return -_triangle(b_grad @ transposed(out), upper, unit) if needs[0] else None, b_grad


substitute: Op = Op(
    "linalg.solve_triangular",
    _substitute,
    node="LinalgSolveTriangularBackward0",
    inputs=("a", "b"),
    backward=_substitute_rule,
    cost=factoring_cost,
)


def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """`solve`, reading only one triangle of A; with `unitriangular`, its diagonal counts as ones."""
    _check_system("linalg.solve_triangular", A, B, left)
    if left:
        return substitute(A, B, upper, unitriangular)
    return transposed(substitute(transposed(A), transposed(B), not upper, unitriangular))  # type: ignore[no-any-return]


_identities = Op(
    "linalg.matrix_power",
    lambda a: np.broadcast_to(identity(a, a.shape[-1]), a.shape).copy(),
    node="LinalgMatrixPowerBackward0",
    a=lambda g: np.zeros_like(g),
)


def matrix_power(input: Tensor, n: int) -> Tensor:
    """The product of `n` copies of a matrix, or for negative `n` of its inverse."""
    op = "linalg.matrix_power"
    shape, n = data_of(input, op).shape, as_int(n, op, "n")
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise RuntimeError(f"{op}: input must be a square matrix or a batch of them, got shape {shape}")
    if n in (0, 1):
        return clone(input) if n else _identities(input)
    if n < 0:
        checked(op, input, argument="input")
    result = base = invert(input) if n < 0 else input
    for bit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        if bit == "1":
            result = matmul(result, base)
    return result
