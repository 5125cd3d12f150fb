"""Linear systems, inverses and powers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.blas import product
from aiograd._kernels.copying import copied, copy_into
from aiograd._kernels.forks import between_forks
from aiograd._kernels.slabs import empty, into
from aiograd._kernels.tiles import blockwise
from aiograd._ops.copies import clone
from aiograd._ops.core.arguments import as_int, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.linalg.matrices import (
    by_matrix,
    by_system,
    call_lapack,
    checked,
    explained,
    factoring_cost,
    identity,
    products,
)
from aiograd._ops.products import matmul, transposed
from aiograd._ops.views import squeeze, unsqueeze
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_SINGULAR = "is singular; use linalg.pinv, or add a small multiple of the identity"
_LARGEST_DIRECT_TRIANGLE = 32
_solve_directly = partial(between_forks, np.linalg.solve)


def inverse_rule(g: Any, out: Any) -> Any:
    return blockwise(np.negative, products(transposed(out), g, transposed(out)))


# This and the other ops here serve rules too.
invert = Op(
    "linalg.inv",
    lambda a: call_lapack("linalg.inv", _SINGULAR, np.linalg.inv, a),
    node="LinalgInvExBackward0",
    a=inverse_rule,
    cost=factoring_cost,
)


def inv(A: Tensor) -> Tensor:
    """The inverse. Raises `LinAlgError` for a singular matrix."""
    checked("linalg.inv", A, square=True)
    return invert(A)


def _solve_rule(g: Any, needs: Any, a: Any, out: Any) -> tuple[Any, Any]:
    b_grad = solve_op(transposed(a), g)
    return blockwise(np.negative, product(b_grad, transposed(out))) if needs[0] else None, b_grad


solve_op: Op = Op(
    "linalg.solve",
    lambda a, b: explained("linalg.solve", _SINGULAR, a, by_system, _solve_directly, a, b),
    node="LinalgSolveExBackward0",
    inputs=("a", "b"),
    backward=_solve_rule,
    cost=factoring_cost,
)


def check_system(op: str, A: Tensor, B: Tensor, left: bool) -> None:
    a, b = checked(op, A, square=True), checked(op, B, argument="B")
    check_same_dtype(op, A=A, B=B)
    if b.shape[-2 if left else -1] != a.shape[-1]:
        equation, side = ("A @ X = B", "rows") if left else ("X @ A = B", "columns")
        raise RuntimeError(f"{op}: {equation} with A of shape {a.shape} needs {a.shape[-1]} {side} in B, got {b.shape}")
    broadcast_shape(op, a.shape[:-2], b.shape[:-2])


def as_system(op: str, A: Tensor, B: Tensor, left: bool) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """The arguments of `solve` as matrices in `A @ X = B`, and what turns that X into the result."""
    a, b = checked(op, A, square=True), data_of(B, op, "B")
    if vectors := b.ndim == 1 or b.shape == a.shape[:-1]:
        if not left:
            raise RuntimeError(f"{op}: with left=False, B of shape {b.shape} cannot hold vectors; use B.unsqueeze(-2)")
        B = unsqueeze(B, -1)
    check_system(op, A, B, left)
    if not left:
        return transposed(A), transposed(B), transposed
    return A, B, lambda X: squeeze(X, -1) if vectors else X


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with `A @ X = B`, or without `left`, `X @ A = B`. B holds vectors if 1-d or of shape `A.shape[:-1]`."""
    A, B, finish = as_system("linalg.solve", A, B, left)
    return finish(solve_op(A, B))


def _triangle(a: Any, upper: bool, strict: bool) -> Any:
    return np.triu(a, int(strict)) if upper else np.tril(a, -int(strict))


def _substitute_in(x: Array, a: Array, upper: bool, unit: bool) -> Array:
    """Turns `x` from the right-hand side into the solution.

    NumPy has no triangular solver. Halving leaves nearly all of the work to products.
    """
    size = a.shape[-1]
    if size <= _LARGEST_DIRECT_TRIANGLE:
        a = _triangle(a, upper, unit) + identity(a, size) if unit else _triangle(a, upper, unit)
        if size == 1:
            return np.divide(x, a, out=x)
        if np.isfinite(a).all() and a.diagonal(0, -2, -1).all():
            # LAPACK finds nothing to pivot or eliminate in an upper triangle. Reversed, a lower triangle is one.
            order = slice(None, None, 1 if upper else -1)
            x[..., order, :] = _solve_directly(a[..., order, order], x[..., order, :])
            return x
    halves = slice(size // 2), slice(size // 2, None)
    first, last = halves[::-1] if upper else halves
    known = _substitute_in(x[..., first, :], a[..., first, first], upper, unit)
    rest = into(x[..., last, :], np.subtract, x[..., last, :], product(a[..., last, first], known))
    _substitute_in(rest, a[..., last, last], upper, unit)
    return x


def _substitute(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    return by_system(lambda a, b: _substitute_in(copied(b), a, upper, unit), a, b)


def _substitute_rule(g: Any, needs: Any, a: Any, out: Any, upper: bool, unit: bool) -> tuple[Any, Any]:
    b_grad = substitute(transposed(a), g, not upper, unit)
    if not needs[0]:
        return None, b_grad
    whole = product(b_grad, transposed(out))
    return blockwise(np.negative, by_matrix(_triangle, whole, whole, upper, unit)), b_grad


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
    check_system("linalg.solve_triangular", A, B, left)
    if left:
        return substitute(A, B, upper, unitriangular)
    return transposed(substitute(transposed(A), transposed(B), not upper, unitriangular))  # type: ignore[no-any-return]


_identities = Op(
    "linalg.matrix_power",
    lambda a: copy_into(empty(a, *a.shape), identity(a, a.shape[-1])),
    node="LinalgMatrixPowerBackward0",
    a=lambda g: blockwise(np.zeros_like, g),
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
