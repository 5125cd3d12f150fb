"""Eigenvalues of symmetric matrices, singular values, and the pseudoinverse.

Vectors have a derivative only where their values are distinct. The values themselves always have one.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels import lapack
from aiograd._kernels.blas import product
from aiograd._kernels.copying import copied
from aiograd._kernels.forks import between_forks
from aiograd._kernels.tiles import blockwise
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.linalg.matrices import by_matrix, checked, explained, factoring_cost, failure, identity, products
from aiograd._ops.nn.padding import constant_pad
from aiograd._ops.products import transposed
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class Eigen(NamedTuple):
    """Ascending eigenvalues, and their eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    """A matrix as `U @ diag(S) @ Vh`, with S descending."""

    U: Tensor
    S: Tensor
    Vh: Tensor


_DIVERGED = "could not be decomposed, as the iteration did not converge; check it for NaN"
_eigenpairs, _triplets = partial(between_forks, np.linalg.eigh), partial(between_forks, np.linalg.svd)


def _decompose(op: str, a: Array, function: Callable[..., Any], *operands: Any) -> Any:
    return explained(op, _DIVERGED, a, by_matrix, function, a, *operands)


def _finite(op: str, a: Array) -> Array:
    if not blockwise(np.isfinite, a).all():  # LAPACK may never return from these
        raise failure(op, a, "holds NaN or an infinity, so it has no singular values")
    return a


def _cost(a: Array, *_: Any) -> float:
    return 5 * factoring_cost(a)


def _rebuilt(left: Any, values: Any, right: Any) -> Any:
    """`left @ diag(values) @ right`."""
    return product(blockwise(np.multiply, left, values[..., None, :]), right)


def _turn(vectors: Any, grad: Any, values: Any) -> Any:
    """How a gradient pulls on each pair of columns to rotate, over the gap between their values."""
    overlap = product(transposed(vectors), grad)
    gaps = values[..., None, :] - values[..., :, None] + identity(values, values.shape[-1])
    return (overlap - transposed(overlap)) / gaps


def _eigh_rule(g: Any, out: Any) -> Any:
    (values_grad, vectors_grad), (values, vectors) = g, out
    grad = 0 if values_grad is None else _rebuilt(vectors, values_grad, transposed(vectors))
    if vectors_grad is not None:
        grad = grad + products(vectors, _turn(vectors, vectors_grad, values) * 0.5, transposed(vectors))
    return grad


def _eigenvalues_rule(g: Any, a: Any, triangle: str) -> Any:
    return by_matrix(_eigh_rule, a, (g, None), _eigh(a, triangle))


_eigh = MultiOp(
    "linalg.eigh",
    lambda a, triangle: tuple(_decompose("linalg.eigh", a, _eigenpairs, a, triangle)),
    node="LinalgEighBackward0",
    a=lambda g, out: by_matrix(_eigh_rule, out[1], g, out),
    cost=_cost,
)
_eigenvalues = Op(
    "linalg.eigvalsh",
    lambda a, triangle: _decompose("linalg.eigvalsh", a, between_forks, np.linalg.eigvalsh, a, triangle),
    node="LinalgEighBackward0",
    a=_eigenvalues_rule,
    cost=_cost,
)


def _symmetric_operands(op: str, A: Tensor, UPLO: str) -> tuple[Tensor, str]:
    checked(op, A, square=True)
    if UPLO not in ("L", "U", "l", "u"):
        raise RuntimeError(f"{op}: UPLO must be 'L' or 'U', for the triangle to read; got {UPLO!r}")
    return A, UPLO.upper()


def eigh(A: Tensor, UPLO: str = "L") -> Eigen:
    """The eigenvalues and eigenvectors of a symmetric matrix, of which only the triangle `UPLO` is read."""
    return Eigen(*_eigh(*_symmetric_operands("linalg.eigh", A, UPLO)))


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The ascending eigenvalues of a symmetric matrix, of which only the triangle `UPLO` is read."""
    return _eigenvalues(*_symmetric_operands("linalg.eigvalsh", A, UPLO))


def _leading_columns(grad: Array, count: int) -> Array:
    if grad[..., count:].any():
        warnings.warn(
            f"linalg.svd: singular vectors past the first {count} are arbitrary, so their gradient is ignored; "
            "use full_matrices=False",
            stacklevel=1,
        )
    return copied(grad[..., :count])


_leading: Op = Op(
    "linalg.svd",
    _leading_columns,
    grad=lambda g, grad_shape, count: constant_pad(g, [(0, 0)] * (g.ndim - 1) + [(0, grad_shape[-1] - count)], 0),
    linear=True,
)


def _left_vectors_grad(u_grad: Any, u: Any, values: Any, vh: Any) -> Any:
    """What the gradient of U gives the matrix. That of V gives the same to its transpose."""
    count = values.shape[-1]
    if u_grad.shape[-1] > count:
        u_grad = _leading(u_grad, count)
    grad = product(u, _turn(u, u_grad, values * values) * values[..., None, :])
    if u.shape[-2] > count:  # the columns can also leave the space that they span
        grad = grad + (u_grad - product(u, product(transposed(u), u_grad))) / values[..., None, :]
    return product(grad, vh)


def _svd_grad(g: Any, out: Any) -> Any:
    (u_grad, values_grad, vh_grad), (u, values, vh) = g, out
    u, vh = u[..., : values.shape[-1]], vh[..., : values.shape[-1], :]
    grad = 0 if values_grad is None else _rebuilt(u, values_grad, vh)
    if u_grad is not None:
        grad = grad + _left_vectors_grad(u_grad, u, values, vh)
    if vh_grad is not None:
        grad = grad + transposed(_left_vectors_grad(transposed(vh_grad), transposed(vh), values, transposed(u)))
    return grad


def _svd_rule(g: Any, out: Any) -> Any:
    u, _, vh = out
    return by_matrix(_svd_grad, u if u.shape[-2] > vh.shape[-1] else vh, g, out)


svd_op = MultiOp(
    "linalg.svd",
    lambda a, full: tuple(_decompose("linalg.svd", _finite("linalg.svd", a), _triplets, a, full)),
    node="LinalgSvdBackward0",
    a=_svd_rule,
    cost=_cost,
)
_singular_values = Op(
    "linalg.svdvals",
    lambda a: _decompose("linalg.svdvals", _finite("linalg.svdvals", a), lapack.svdvals, a),
    node="LinalgSvdBackward0",
    a=lambda g, a: _svd_rule((None, g, None), svd_op(a, False)),
    cost=_cost,
)


def _check_driver(op: str, driver: str | None) -> None:
    if driver is not None:
        raise RuntimeError(f"{op}: there is no choice of driver, got {driver!r}; pass None")


def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVD:
    """The singular value decomposition. With `full_matrices`, U and Vh are filled up to squares."""
    checked("linalg.svd", A)
    _check_driver("linalg.svd", driver)
    return SVD(*svd_op(A, bool(full_matrices)))


def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, descending."""
    checked("linalg.svdvals", A)
    _check_driver("linalg.svdvals", driver)
    return _singular_values(A)


def _inverted(a: Array, atol: Any, rtol: Any, symmetric: bool) -> Array:
    if symmetric:
        values, u = _eigenpairs(a)
        vh = transposed(u)
    else:
        u, values, vh = _triplets(a, False)
    sizes = np.absolute(values)
    if rtol is None:  # a positive absolute tolerance takes the place of the default
        rtol = (atol <= 0) * float(np.finfo(a.dtype).eps * max(a.shape[-2:]))
    cutoff = np.maximum(atol, rtol * sizes.max(-1))[..., None]
    return _rebuilt(transposed(vh), np.where(sizes > cutoff, 1 / values, 0), transposed(u))


def _pseudoinvert(a: Array, atol: Any, rtol: Any, symmetric: bool) -> Array:
    if not a.size:
        return transposed(a).copy()
    if not symmetric:
        _finite("linalg.pinv", a)
    if any(type(each) is np.ndarray for each in (atol, rtol)):
        batch = np.broadcast_shapes(a.shape[:-2], np.shape(atol), np.shape(rtol))
        a = np.broadcast_to(a, batch + a.shape[-2:])
        atol, rtol = (np.broadcast_to(each, batch) if type(each) is np.ndarray else each for each in (atol, rtol))
    return _decompose("linalg.pinv", a, _inverted, a, atol, rtol, symmetric)


def _pinv_rule(g: Any, a: Any, out: Any) -> Any:
    if a.shape[-2] > a.shape[-1]:  # the products below are smallest for a wide matrix
        return transposed(_pinv_rule(transposed(g), transposed(a), transposed(out)))
    inner, out_t = product(transposed(g), out), transposed(out)
    leaves_range = product(inner - products(a, out, inner), out_t)
    leaves_row_space = products(out_t, out, transposed(g) - product(inner, a))
    return leaves_range + leaves_row_space - transposed(product(out, inner))


pinv_op = Op(
    "linalg.pinv",
    _pseudoinvert,
    node="LinalgPinvBackward0",
    a=lambda g, a, out: by_matrix(_pinv_rule, out, g, np.broadcast_to(a, out.shape[:-2] + a.shape[-2:]), out),
    cost=_cost,
)


def pinv(
    A: Tensor,
    rcond: float | Tensor | None = None,
    hermitian: bool = False,
    *,
    atol: float | Tensor | None = None,
    rtol: float | Tensor | None = None,
) -> Tensor:
    """The pseudoinverse. Singular values up to `atol`, or to `rtol` (or `rcond`) times the largest, count as 0."""
    checked("linalg.pinv", A, square=hermitian)
    if rcond is not None and (atol is not None or rtol is not None):
        raise TypeError("linalg.pinv: got rcond beside atol or rtol; rcond is another name for rtol, so pass that")
    tolerances = (0.0 if atol is None else atol, rtol if rcond is None else rcond)
    return pinv_op(
        A, *(each if each is None or isinstance(each, TensorBase) else float(each) for each in tolerances), hermitian
    )
