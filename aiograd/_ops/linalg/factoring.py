"""The Cholesky and QR factorizations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels.blas import product
from aiograd._kernels.lapack import qr as qr_factors
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.linalg.matrices import (
    by_matrix,
    call_lapack,
    checked,
    factoring_cost,
    failure,
    mirrored_lower,
)
from aiograd._ops.linalg.solving import substitute
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_INDEFINITE = "is not positive-definite; check it for NaN, or add a small multiple of the identity"


class QR(NamedTuple):
    """A matrix as `Q @ R`: orthonormal columns, and an upper triangle."""

    Q: Tensor
    R: Tensor


def lower_factor(a: Array) -> Array:
    factor = call_lapack("linalg.cholesky", _INDEFINITE, np.linalg.cholesky, a)
    if np.isnan(factor.diagonal(0, -2, -1)).any():  # not every LAPACK reports this
        raise failure("linalg.cholesky", a, _INDEFINITE)
    return factor


def cholesky_rule(g: Any, out: Any) -> Any:
    upper = transposed(out)
    half = substitute(upper, mirrored_lower(product(upper, g)) * 0.5, True, False)
    return substitute(upper, transposed(half), True, False)


_cholesky = Op(
    "linalg.cholesky",
    lower_factor,
    node="LinalgCholeskyExBackward0",
    a=lambda g, out: by_matrix(cholesky_rule, out, g, out),
    cost=factoring_cost,
)


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangle L with `L @ L.mT = A`, or with `upper` its transpose. Only that triangle of A is read."""
    checked("linalg.cholesky", A, square=True)
    return transposed(_cholesky(transposed(A))) if upper else _cholesky(A)


def _orthogonalize(a: Array, mode: Any) -> tuple[Array, Array]:
    q, r = by_matrix(qr_factors, a, a, mode)
    return np.empty_like(a, shape=(0,)) if q is None else q, r


def _tall_qr_rule(q_grad: Any, r_grad: Any, q: Any, r: Any) -> Any:
    numerator = q_grad + product(q, mirrored_lower(product(r, transposed(r_grad)) - product(transposed(q_grad), q)))
    return transposed(substitute(r, transposed(numerator), True, False))


def _qr_rule(g: Any, out: Any, mode: str) -> Any:
    rows, columns = out[1].shape[-2:]
    if mode == "r" or rows > columns:
        raise RuntimeError(f"linalg.qr: mode={mode!r} has no derivative for this matrix; use mode='reduced'")
    return by_matrix(_reduced_qr_rule, out[0] if rows == columns else out[1], g, out)


def _reduced_qr_rule(g: Any, out: Any) -> Any:
    q, r = out
    rows, columns = r.shape[-2:]
    q_grad, r_grad = (np.zeros_like(factor) if grad is None else grad for grad, factor in zip(g, out))
    if rows == columns:
        return _tall_qr_rule(q_grad, r_grad, q, r)
    # The leading square of a wide matrix decides Q, and the rest of R is Q.mT times the rest of the matrix.
    square, rest = (..., slice(rows)), (..., slice(rows, None))
    q_grad = q_grad + product(q, product(r[rest], transposed(r_grad[rest])))
    return np.concatenate([_tall_qr_rule(q_grad, r_grad[square], q, r[square]), product(q, r_grad[rest])], -1)


_qr = MultiOp("linalg.qr", _orthogonalize, node="LinalgQrBackward0", a=_qr_rule, cost=factoring_cost)


def qr(A: Tensor, mode: str = "reduced") -> QR:
    """The QR factorization. `mode="complete"` makes Q square, and `mode="r"` leaves it empty."""
    checked("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', got {mode!r}")
    return QR(*_qr(A, mode))
