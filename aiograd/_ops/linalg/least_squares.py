"""Least squares, by the singular value decomposition whichever driver is named."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels.blas import product
from aiograd._kernels.copying import copied
from aiograd._kernels.tiles import blockwise
from aiograd._ops.core.arguments import check_same_dtype, data_of
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.linalg.matrices import LinAlgError, checked, factoring_cost, failure, products
from aiograd._ops.linalg.spectra import pinv_op, svd_op
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


class LeastSquares(NamedTuple):
    """The best fit, the squared error in each column, and the rank and singular values of the matrix."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _fitted(a: Array, b: Array, rcond: float) -> tuple[Array, Array, Array]:
    """The factors are applied one by one, which leaves a smaller residual than the pseudoinverse would."""
    try:
        u, values, vh = svd_op.kernel(a, False)
    except LinAlgError:
        raise failure("linalg.lstsq", a, "could not be decomposed; check it for NaN and infinities") from None
    counts = values > rcond * values[..., :1]
    scaled = blockwise(np.divide, product(transposed(u), b), np.where(counts, values, np.inf)[..., None])
    return product(transposed(vh), scaled), counts.sum(-1, int64), values


def _fit_rule(g: Any, needs: Any, a: Any, b: Any, out: Any, rcond: float) -> tuple[Any, Any]:
    grad, x, inverse = g[0], out[0], pinv_op(a, 0.0, rcond, False)
    b_grad = product(transposed(inverse), grad)
    if not needs[0]:
        return None, b_grad
    from_residual = product(b - product(a, x), transposed(product(inverse, b_grad)))
    from_null_space = products(transposed(inverse), x, transposed(grad - product(transposed(a), b_grad)))
    return from_residual + from_null_space - product(b_grad, transposed(x)), b_grad


_fit = MultiOp(
    "linalg.lstsq",
    _fitted,
    node="LinalgLstsqBackward0",
    inputs=("a", "b"),
    backward=_fit_rule,
    cost=lambda a, b, rcond: 5 * factoring_cost(a, b),
)
_if_full_rank = Op(
    "linalg.lstsq",
    lambda x, rank, columns: copied(x) if (rank == columns).all() else np.empty_like(x, shape=(0,)),
    node="LinalgLstsqBackward0",
    x=lambda g, x_shape: g if tuple(g.shape) == x_shape else np.zeros_like(g, shape=x_shape),
)


def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The smallest X for which `A @ X` is nearest to B. Singular values up to `rcond` times the largest count as 0.

    B holds vectors if 1-d or of shape `A.shape[:-1]`. `driver` says which other results are not empty: with "gelsy",
    the default, the rank; with "gels", which takes the rank to be full, the residuals; with "gelsd" or "gelss", all.
    Only tall matrices of full rank have residuals.
    """
    op, driver = "linalg.lstsq", "gelsy" if driver is None else driver.lower()
    a, b = checked(op, A), data_of(B, op, "B")
    if driver not in _DRIVERS:
        raise RuntimeError(f"{op}: driver must be None or one of {_DRIVERS}, got {driver!r}")
    check_same_dtype(op, A=A, B=B)
    vectors, (rows, columns) = b.ndim == 1 or b.shape == a.shape[:-1], a.shape[-2:]
    if not b.ndim or b.shape[-1 if vectors else -2] != rows:
        raise RuntimeError(f"{op}: A of shape {a.shape} needs {rows} rows in B, got shape {b.shape}")
    B = B.unsqueeze(-1) if vectors else B
    broadcast_shape(op, a.shape[:-2], B._data.shape[:-2])
    eps = float(np.finfo(a.dtype).eps)
    if rcond is None:
        rcond = 0 if driver == "gels" else eps * max(rows, columns)
    X, rank, values = _fit(A, B, eps if rcond < 0 else float(rcond))
    if rows <= columns or driver == "gelsy":
        residuals = X.reshape(-1)[:0].clone()
    else:
        residuals = (A.matmul(X) - B).square().sum(-2)
        residuals = residuals if driver == "gels" else _if_full_rank(residuals, rank, columns)
    return LeastSquares(
        X.squeeze(-1) if vectors else X,
        residuals,
        rank.new_empty(0) if driver == "gels" else rank,
        values.detach() if driver in ("gelsd", "gelss") else values.new_empty(0),
    )
