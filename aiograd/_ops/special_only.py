"""The functions that only `aiograd.special` has, which load with it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from aiograd._kernels import normal_tails
from aiograd._kernels.masking import dropped
from aiograd._ops.core.operands import promoted_tensors
from aiograd._ops.core.pointwise import PointwiseOp, pointwise
from aiograd._ops.core.promotion import Operand
from aiograd._ops.special import bessel_op, special_function

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_ROOT_TWO_PI = math.sqrt(2 * math.pi)

_entr = pointwise(
    "entr",
    lambda x: np.where(x < 0, -math.inf, dropped(-x * np.log(x), x == 0)),
    to_float=True,
    x=lambda g, x: -g * (np.log(x) + 1),
)


def entr(input: Tensor) -> Tensor:
    """`-input * log(input)`; 0 at 0, and `-inf` below."""
    return _entr(input)


_xlog1py = pointwise(
    "xlog1py",
    lambda x, y: dropped(x * np.log1p(y), (x == 0) & ~np.isnan(y)),
    x=lambda g, x, y: g * np.log1p(np.where((x == 0) & (y <= -1), 0, y)),
    y=lambda g, x, y: g * (x / (1 + y)),
)


def xlog1py(input: Operand, other: Operand) -> Tensor:
    """`input * log1p(other)`, and 0 where `input` is 0."""
    return _xlog1py(*promoted_tensors("xlog1py", input, other, to_float=True))


_i0e, _i1, _i1e = map(bessel_op, ("i0e", "i1", "i1e"))


def i0e(input: Tensor) -> Tensor:
    """`exp(-abs(input)) * i0(input)`, without overflow."""
    return _i0e.promoted(input, 0, True)  # type: ignore[no-any-return]


def i1(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 1."""
    return _i1.promoted(input, 1, False)  # type: ignore[no-any-return]


def i1e(input: Tensor) -> Tensor:
    """`exp(-abs(input)) * i1(input)`, without overflow."""
    return _i1e.promoted(input, 1, True)  # type: ignore[no-any-return]


_erfcx: PointwiseOp = special_function("erfcx", normal_tails.erfcx, lambda g, x, order: g * _erfcx(x, order + 1))


def erfcx(input: Tensor) -> Tensor:
    """`exp(input ** 2) * erfc(input)`, without overflow or underflow on the way."""
    return _erfcx.promoted(input, 0)  # type: ignore[no-any-return]


_ndtr = special_function("ndtr", normal_tails.ndtr, lambda g, x: g * (np.exp(x * x * -0.5) / _ROOT_TWO_PI))


def ndtr(input: Tensor) -> Tensor:
    """The probability that a standard normal variable is at most `input`."""
    return _ndtr.promoted(input)  # type: ignore[no-any-return]


_log_ndtr_slope = special_function(
    "log_ndtr_backward", normal_tails.log_ndtr_slope, lambda g, x, out: -g * (out * (x + out))
)
_log_ndtr = special_function("log_ndtr", normal_tails.log_ndtr, lambda g, x: g * _log_ndtr_slope(x))


def log_ndtr(input: Tensor) -> Tensor:
    """`log(ndtr(input))`, accurate where `ndtr` rounds to 0 or 1."""
    return _log_ndtr.promoted(input)  # type: ignore[no-any-return]


_ndtri = special_function("ndtri", normal_tails.ndtri, lambda g, out: g * (np.exp(out * out * 0.5) * _ROOT_TWO_PI))


def ndtri(input: Tensor) -> Tensor:
    """The inverse of `ndtr`: the quantiles of the standard normal distribution."""
    return _ndtri.promoted(input)  # type: ignore[no-any-return]
