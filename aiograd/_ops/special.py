"""The error, gamma, sinc and Bessel functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels import special as kernels
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._ops.core.pointwise import PointwiseOp, pointwise
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast, promote
from aiograd._ops.factories import arange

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


def special_function(name: str, kernel: Callable[..., Any], rule: Callable[..., Any]) -> PointwiseOp:
    """An op of dozens of NumPy calls, which `pointwise` would count as one. Public functions call `promoted`."""
    op = PointwiseOp(name, kernel, x=rule, cost=lambda x, *_: 50_000 + 100 * x.size)
    op.to_float = True
    return op


_polygamma: PointwiseOp = special_function(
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


_lgamma = special_function("lgamma", kernels.lgamma, lambda g, x: g * _polygamma(x, 0))


def lgamma(input: Tensor) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    return _lgamma.promoted(input)  # type: ignore[no-any-return]


def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function in `p` dimensions, for an input above `(p - 1) / 2`."""
    data_of(input, "mvlgamma")
    if (p := as_int(p, "mvlgamma", "p")) < 1:
        raise RuntimeError(f"mvlgamma: p counts dimensions, so it must be 1 or more; got {p}")
    (input,) = promote("mvlgamma", input, to_float=True)
    wide = widened(input)
    terms = lgamma(wide.unsqueeze(-1) - arange(0, p / 2, 0.5, dtype=wide.dtype, device=wide.device))
    return cast(terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi), input.dtype)


_sinc: PointwiseOp = special_function("sinc", kernels.sinc, lambda g, x, order: g * _sinc(x, order + 1))


def sinc(input: Tensor) -> Tensor:
    """`sin(pi * input) / (pi * input)`, and 1 at 0."""
    return _sinc.promoted(input, 0)  # type: ignore[no-any-return]


def bessel_op(name: str) -> PointwiseOp:
    """An op `(x, order, scaled)`, under the given name. Its derivative is the mean of the neighbouring orders."""

    def rule(g: Any, x: Any, order: int, scaled: bool) -> Any:
        slope = op(x, order + 1, scaled)
        if order:
            slope = slope / 2 + op(x, order - 1, scaled) / 2
        return g * (slope - np.sign(x) * op(x, order, scaled) if scaled else slope)

    op = special_function(name, kernels.bessel, rule)
    return op


_i0 = bessel_op("i0")


def i0(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 0."""
    return _i0.promoted(input, 0, False)  # type: ignore[no-any-return]
