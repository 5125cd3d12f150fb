"""Adapters for `np.linalg`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._ops.linalg import cross, determinants, factoring, norms, solving, spectra
from aiograd._ops.linalg.matrices import LinAlgError
from aiograd._ops.views import broadcast_tensors
from aiograd._tensor.numpy_dispatch import ADAPTERS, WITHOUT_GRADIENT, as_floats, as_tensors, implements
from aiograd._tensor.numpy_products import promoted


class _NumPyLinAlgError(LinAlgError, np.linalg.LinAlgError):
    """Caught by code that expects either library's error."""


def _as_float(value: Any) -> Any:
    return as_floats(value) if isinstance(value, TensorBase) else value


def _on_floats(adapter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(adapter)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return adapter(*map(_as_float, args), **{name: _as_float(value) for name, value in kwargs.items()})
        except LinAlgError as error:
            raise _NumPyLinAlgError(*error.args) from None

    return call


def _solve(a: Any, b: Any) -> Any:
    a, b = map(as_floats, promoted("np.linalg.solve", a, b))
    # NumPy takes only a 1-d b for a vector; the extra dimension keeps a matrix from being taken for a batch of them.
    return solving.solve(a, b if b.ndim == 1 or b.ndim >= a.ndim else b[(None,) * (a.ndim - b.ndim)])


def _qr(a: Any, mode: str = "reduced") -> Any:
    return NotImplemented if mode == "raw" else factoring.qr(a).R if mode == "r" else factoring.qr(a, mode)


def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return spectra.svd(a, full_matrices) if compute_uv else spectra.svdvals(a)


def _pinv(a: Any, rcond: float = 1e-15, hermitian: bool = False, *, rtol: float | None = None) -> Any:
    return spectra.pinv(a, rcond if rtol is None else rtol, hermitian)


def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    return norms.vector_norm(x, ord, axis, keepdims)


_ADAPTERS: dict[Any, Callable[..., Any]] = {
    np.linalg.cholesky: lambda a, /, *, upper=False: factoring.cholesky(a, upper=upper),
    np.linalg.det: lambda a: determinants.det(a),
    np.linalg.eigh: lambda a, UPLO="L": spectra.eigh(a, UPLO),
    np.linalg.eigvalsh: lambda a, UPLO="L": spectra.eigvalsh(a, UPLO),
    np.linalg.inv: lambda a: solving.inv(a),
    np.linalg.matrix_norm: lambda x, /, *, keepdims=False, ord="fro": norms.matrix_norm(x, ord, keepdim=keepdims),
    np.linalg.norm: lambda x, ord=None, axis=None, keepdims=False: norms.norm(x, ord, axis, keepdims),
    np.linalg.pinv: _pinv,
    np.linalg.qr: _qr,
    np.linalg.slogdet: lambda a: determinants.slogdet(a),
    np.linalg.solve: _solve,
    np.linalg.svd: _svd,
    np.linalg.svdvals: lambda x: spectra.svdvals(x),
    np.linalg.vector_norm: _vector_norm,
}
ADAPTERS.update({function: _on_floats(adapter) for function, adapter in _ADAPTERS.items()})
WITHOUT_GRADIENT.add(np.linalg.matrix_rank)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    return solving.matrix_power(a, n) if n >= 0 else _on_floats(solving.matrix_power)(a, int(n))


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    return functools.reduce(np.dot, as_tensors(*arrays))


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (each.movedim(axis, -1) for each in promoted("np.cross", a, b))
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        return NotImplemented
    return cross.cross(*broadcast_tensors(a, b)).movedim(-1, axis)
