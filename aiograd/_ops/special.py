"""The error and gamma functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels import special as kernels
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._ops.core.pointwise import PointwiseOp, pointwise

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)


_erf = pointwise("erf", kernels.erf, to_float=True, x=lambda g, x: g * (_SLOPE_AT_ZERO * np.exp(-x * x)))


def erf(input: Tensor) -> Tensor:
    """The error function."""
    return _erf(input)


_erfc = pointwise("erfc", kernels.erfc, to_float=True, x=lambda g, x: g * (-_SLOPE_AT_ZERO * np.exp(-x * x)))


def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, accurate where that is tiny."""
    return _erfc(input)


_erfinv = pointwise("erfinv", kernels.erfinv, to_float=True, x=lambda g, out: g * (np.exp(out * out) / _SLOPE_AT_ZERO))


def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return _erfinv(input)


def _of_gamma_kind(name: str, kernel: Callable[..., Any], rule: Callable[..., Any]) -> PointwiseOp:
    """These take dozens of NumPy calls, which `pointwise` would count as one."""
    op = PointwiseOp(name, kernel, x=rule, cost=lambda x, *_: 50_000 + 100 * x.size)
    op.to_float = True
    return op


_polygamma: PointwiseOp = _of_gamma_kind(
    "polygamma", kernels.polygamma, lambda g, x, order: g * _polygamma(x, order + 1)
)


def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`th derivative of `digamma`."""
    if as_int(n, "polygamma", "n") < 0:
        raise RuntimeError(f"polygamma: n counts derivatives, so it cannot be negative; got {n}")
    return _polygamma.promoted(input, int(n))  # type: ignore[no-any-return]


def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    data_of(input, "digamma")
    return polygamma(0, input)


_lgamma = _of_gamma_kind("lgamma", kernels.lgamma, lambda g, x: g * _polygamma(x, 0))


def lgamma(input: Tensor) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    return _lgamma.promoted(input)  # type: ignore[no-any-return]
