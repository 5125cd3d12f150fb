"""The error and gamma functions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._base import TensorBase
from aiograd._ops import special_kernels
from aiograd._ops.core.arguments import as_int
from aiograd._ops.core.pointwise import PointwiseFunction, pointwise

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)


_erf = pointwise("erf", special_kernels.erf, to_float=True, x=lambda g, x: g * (_SLOPE_AT_ZERO * np.exp(-x * x)))


def erf(input: Tensor) -> Tensor:
    """The error function."""
    return _erf(input)


_erfc = pointwise("erfc", special_kernels.erfc, to_float=True, x=lambda g, x: g * (-_SLOPE_AT_ZERO * np.exp(-x * x)))


def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, accurate where that is tiny."""
    return _erfc(input)


_erfinv = pointwise(
    "erfinv", special_kernels.erfinv, to_float=True, x=lambda g, out: g * (np.exp(out * out) / _SLOPE_AT_ZERO)
)


def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return _erfinv(input)


def _derivative(x: Any, order: int) -> Any:
    return _polygamma(x, order) if isinstance(x, TensorBase) else special_kernels.polygamma(x, order)


_polygamma: PointwiseFunction = pointwise(
    "polygamma", special_kernels.polygamma, to_float=True, x=lambda g, x, order: g * _derivative(x, order + 1)
)


def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`th derivative of `digamma`."""
    if as_int(n, "polygamma", "n") < 0:
        raise RuntimeError(f"polygamma: n counts derivatives, so it cannot be negative; got {n}")
    return _polygamma(input, int(n))


_digamma = pointwise(
    "digamma", lambda x: special_kernels.polygamma(x, 0), to_float=True, x=lambda g, x: g * _derivative(x, 1)
)


def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    return _digamma(input)


_lgamma = pointwise("lgamma", special_kernels.lgamma, to_float=True, x=lambda g, x: g * _derivative(x, 0))


def lgamma(input: Tensor) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    return _lgamma(input)
