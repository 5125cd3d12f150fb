"""The `_ex` forms, which report for each matrix how it failed rather than raise.

NumPy does not say where LAPACK stopped, so a batch that fails is factored again here, a column at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels.blas import product
from aiograd._kernels.tiles import blockwise
from aiograd._ops.core.declare import MultiOp
from aiograd._ops.linalg.factoring import cholesky, cholesky_rule, lower_factor
from aiograd._ops.linalg.matrices import LinAlgError, by_matrix, by_system, checked, factoring_cost, identity
from aiograd._ops.linalg.solving import as_system, inv, inverse_rule, invert, solve, solve_op, substitute
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array, float64, int32
from aiograd._values.interrupt import check_cancelled

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class CholeskyAndInfo(NamedTuple):
    """A Cholesky factor, and 0 or the size of the first leading block that is not positive-definite."""

    L: Tensor
    info: Tensor


class InverseAndInfo(NamedTuple):
    """An inverse, and 0 or the number of the first pivot that is 0, counted from 1."""

    inverse: Tensor
    info: Tensor


class SolutionAndInfo(NamedTuple):
    """A solution, and 0 or the number of the first pivot that is 0, counted from 1."""

    result: Tensor
    info: Tensor


def _no_failures(a: Array) -> Array:
    return np.zeros_like(a, int32, shape=a.shape[:-2])


def _reported(raising: Callable[..., Array], reporting: Callable[..., Any], a: Array, *rest: Array) -> Any:
    try:
        return raising(a, *rest), _no_failures(a)
    except LinAlgError:
        pass
    return reporting(a, *rest)


def _factored_by_columns(a: Array) -> tuple[Array, Array]:
    """From the column at which a matrix fails, its own lower triangle stays."""
    factor, info = np.tril(a).astype(float64), _no_failures(a)
    for at in range(a.shape[-1]):
        check_cancelled()
        own = factor[..., at:, at]
        column = own - product(factor[..., at:, :at], factor[..., at, :at, None])[..., 0]
        info[(info == 0) & ~(column[..., 0] > 0)] = at + 1
        own[...] = np.where(info[..., None] == 0, column / np.sqrt(column[..., :1]), own)
    return factor.astype(a.dtype), info


_cholesky = MultiOp(
    "linalg.cholesky_ex",
    lambda a: _reported(lower_factor, _factored_by_columns, a),
    node="LinalgCholeskyExBackward0",
    a=lambda g, out: by_matrix(cholesky_rule, out[0], g[0], out[0]),
    cost=factoring_cost,
)


def _succeeded(A: Tensor) -> Tensor:
    return A.new_zeros(A.shape[:-2], dtype=int32)


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CholeskyAndInfo:
    """`cholesky` and `info`, which is not 0 where a matrix has no factor. It raises only with `check_errors`."""
    checked("linalg.cholesky_ex", A, square=True)
    if check_errors:
        return CholeskyAndInfo(cholesky(A, upper=upper), _succeeded(A))
    factor, info = _cholesky(transposed(A) if upper else A)
    return CholeskyAndInfo(transposed(factor) if upper else factor, info)


def _eliminated(rows: Array) -> Array:
    """Gaussian elimination with partial pivoting. What is below the diagonal afterwards means nothing."""
    work = rows.astype(float64, order="C").reshape(-1, *rows.shape[-2:])
    matrices = np.arange(len(work), like=work)
    for at in range(work.shape[1] - 1):
        check_cancelled()
        best = at + np.absolute(work[:, at:, at]).argmax(1)
        work[matrices, best], work[:, at] = work[:, at].copy(), work[matrices, best]
        pivot = work[:, at, at, None]
        multiples = work[:, at + 1 :, at] / np.where(pivot == 0, 1, pivot)
        work[:, at + 1 :, at + 1 :] -= multiples[:, :, None] * work[:, None, at, at + 1 :]
    return work.reshape(rows.shape)


def _solved_by_rows(a: Array, b: Array) -> tuple[Array, Array]:
    def solution(a: Array, b: Array) -> Array:
        upper, right = np.split(_eliminated(np.concatenate([a, b], -1)), [a.shape[-1]], -1)
        return substitute.kernel(upper, right, True, False).astype(a.dtype)

    is_zero = by_matrix(_eliminated, a, a).diagonal(0, -2, -1) == 0
    return by_system(solution, a, b), ((is_zero.argmax(-1) + 1) * is_zero.any(-1)).astype(int32)


_invert = MultiOp(
    "linalg.inv_ex",
    lambda a: _reported(invert, lambda a: _solved_by_rows(a, identity(a, a.shape[-1])), a),
    node="LinalgInvExBackward0",
    a=lambda g, out: inverse_rule(g[0], out[0]),
    cost=factoring_cost,
)


def inv_ex(A: Tensor, *, check_errors: bool = False) -> InverseAndInfo:
    """`inv` and `info`, which is not 0 where a matrix is singular. It raises only with `check_errors`."""
    checked("linalg.inv_ex", A, square=True)
    return InverseAndInfo(inv(A), _succeeded(A)) if check_errors else InverseAndInfo(*_invert(A))


def _solve_rule(g: Any, needs: Any, a: Any, out: Any) -> tuple[Any, Any]:
    b_grad = _solve(transposed(a), g[0])[0]
    return blockwise(np.negative, product(b_grad, transposed(out[0]))) if needs[0] else None, b_grad


_solve: MultiOp = MultiOp(
    "linalg.solve_ex",
    lambda a, b: _reported(solve_op, _solved_by_rows, a, b),
    node="LinalgSolveExBackward0",
    inputs=("a", "b"),
    backward=_solve_rule,
    cost=factoring_cost,
)


def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> SolutionAndInfo:
    """`solve` and `info`, which is not 0 where a matrix is singular. It raises only with `check_errors`."""
    if check_errors:
        return SolutionAndInfo(solve(A, B, left=left), _succeeded(A))
    A, B, finish = as_system("linalg.solve_ex", A, B, left)
    X, info = _solve(A, B)
    return SolutionAndInfo(finish(X), info)
