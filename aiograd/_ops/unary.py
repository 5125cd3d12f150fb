"""Elementwise functions of one operand."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.masking import at_least, masked
from aiograd._ops.copies import clone, zeros_of
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._ops.core.pointwise import PointwiseFunction, pointwise
from aiograd._ops.core.precision import in_float32
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_neg = pointwise("neg", np.negative, x=lambda g: -g)


def neg(input: Tensor) -> Tensor:
    """`-input`."""
    if data_of(input, "neg").dtype.kind == "b":
        raise RuntimeError("neg: a bool tensor has no negative; use ~mask to invert it")
    return _neg(input)


def positive(input: Tensor) -> Tensor:
    """`+input`, which is the tensor itself."""
    if data_of(input, "positive").dtype.kind == "b":
        raise RuntimeError("positive: a bool tensor has no sign; convert it with .long()")
    return input


_sign = pointwise("sign", np.sign, x=zeros_of)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1."""
    return clone(input) if data_of(input, "sign").dtype.kind == "b" else _sign(input)


_abs = pointwise("abs", np.absolute, x=lambda g, x: g * np.sign(x))


def abs(input: Tensor) -> Tensor:
    """The absolute value."""
    return _abs(input)


_exp = pointwise("exp", np.exp, to_float=True, x=lambda g, out: g * out)


def exp(input: Tensor) -> Tensor:
    """`e ** input`."""
    return _exp(input)


_log = pointwise("log", np.log, to_float=True, x=lambda g, x: g / x)


def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
    return _log(input)


_sqrt = pointwise("sqrt", np.sqrt, to_float=True, x=lambda g, out: g / (2 * out))


def sqrt(input: Tensor) -> Tensor:
    """The square root."""
    return _sqrt(input)


_sin = pointwise("sin", np.sin, to_float=True, x=lambda g, x: g * np.cos(x))


def sin(input: Tensor) -> Tensor:
    """The sine."""
    return _sin(input)


_cos = pointwise("cos", np.cos, to_float=True, x=lambda g, x: g * -np.sin(x))


def cos(input: Tensor) -> Tensor:
    """The cosine."""
    return _cos(input)


_tanh = pointwise("tanh", np.tanh, to_float=True, x=lambda g, out: g * (1.0 - out * out))


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _tanh(input)


def _logistic(x: Array, *, out: Array = None) -> Array:
    return np.divide(1.0, np.exp(-x) + 1.0, out)


_sigmoid = pointwise("sigmoid", _logistic, to_float=True, x=lambda g, out: g * (out * (1.0 - out)))


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return _sigmoid(input)


def _rectified(x: Array, *, out: Array = None) -> Array:
    if x.dtype.kind == "b":
        raise RuntimeError("relu: a bool tensor has no negative values to remove; convert it with .float()")
    return at_least(x, 0.0 if x.dtype.kind == "f" else 0, out=out)


_relu = pointwise("relu", _rectified, x=lambda g, out: masked(g, out != 0))


def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
    return _relu(input)


_exp2 = pointwise("exp2", np.exp2, to_float=True, x=lambda g, out: g * (out * math.log(2)))


def exp2(input: Tensor) -> Tensor:
    """`2 ** input`."""
    return _exp2(input)


_expm1 = pointwise("expm1", np.expm1, to_float=True, x=lambda g, x: g * np.exp(x))


def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, accurate near 0."""
    return _expm1(input)


_log2 = pointwise("log2", np.log2, to_float=True, x=lambda g, x: g / (x * math.log(2)))


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return _log2(input)


_log10 = pointwise("log10", np.log10, to_float=True, x=lambda g, x: g / (x * math.log(10)))


def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return _log10(input)


_log1p = pointwise("log1p", np.log1p, to_float=True, x=lambda g, x: g / (1 + x))


def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, accurate near 0."""
    return _log1p(input)


_rsqrt = pointwise("rsqrt", lambda x: 1 / np.sqrt(x), to_float=True, x=lambda g, out: g * (-0.5 * out * out * out))


def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    return _rsqrt(input)


_reciprocal = pointwise("reciprocal", np.reciprocal, to_float=True, x=lambda g, out: -g * (out * out))


def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    return _reciprocal(input)


_tan = pointwise("tan", np.tan, to_float=True, x=lambda g, out: g * (1 + out * out))


def tan(input: Tensor) -> Tensor:
    """The tangent."""
    return _tan(input)


_asin = pointwise("asin", np.arcsin, to_float=True, x=lambda g, x: g / np.sqrt((1 - x) * (1 + x)))


def asin(input: Tensor) -> Tensor:
    """The inverse sine."""
    return _asin(input)


_acos = pointwise("acos", np.arccos, to_float=True, x=lambda g, x: -g / np.sqrt((1 - x) * (1 + x)))


def acos(input: Tensor) -> Tensor:
    """The inverse cosine."""
    return _acos(input)


_atan = pointwise("atan", np.arctan, to_float=True, x=lambda g, x: g / (1 + x * x))


def atan(input: Tensor) -> Tensor:
    """The inverse tangent."""
    return in_float32(_atan, input)


_sinh = pointwise("sinh", np.sinh, to_float=True, x=lambda g, x: g * np.cosh(x))


def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return _sinh(input)


_cosh = pointwise("cosh", np.cosh, to_float=True, x=lambda g, x: g * np.sinh(x))


def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return _cosh(input)


_asinh = pointwise("asinh", np.arcsinh, to_float=True, x=lambda g, x: g / np.sqrt(x * x + 1))


def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return in_float32(_asinh, input)


_acosh = pointwise("acosh", np.arccosh, to_float=True, x=lambda g, x: g / np.sqrt((x - 1) * (x + 1)))


def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return in_float32(_acosh, input)


_atanh = pointwise("atanh", np.arctanh, to_float=True, x=lambda g, x: g / ((1 - x) * (1 + x)))


def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return _atanh(input)


_deg2rad = pointwise("deg2rad", np.deg2rad, to_float=True, x=lambda g: g * (math.pi / 180))


def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    return _deg2rad(input)


_rad2deg = pointwise("rad2deg", np.rad2deg, to_float=True, x=lambda g: g * (180 / math.pi))


def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    return _rad2deg(input)


_square = pointwise("square", np.square, x=lambda g, x: g * (2 * x))


def square(input: Tensor) -> Tensor:
    """`input ** 2`."""
    return _square(input.long() if data_of(input, "square").dtype.kind == "b" else input)


def _log_odds(x: Array, eps: float | None) -> Array:
    x = x if eps is None else np.where(x < eps, eps, np.minimum(x, 1 - eps))
    return np.log(x / (1 - x))


def _logit_rule(g: Any, x: Any, eps: float | None) -> Any:
    if eps is None:
        return g / np.where((x < 0) | (x > 1), math.nan, x * (1 - x))
    inside = (x >= eps) & (x <= 1 - eps)
    return masked(g / np.where(inside, x * (1 - x), 1), inside)


_logit = pointwise("logit", _log_odds, to_float=True, x=_logit_rule)


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first clamped to [eps, 1 - eps]."""
    return _logit(input, None if eps is None or eps < 0 else float(eps))


def _finite(x: Array, replacements: tuple[float, float | None, float | None]) -> Array:
    nan, posinf, neginf = replacements  # as plain numbers they could widen float16, and so change its extremes
    return np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


_nan_to_num = pointwise("nan_to_num", _finite, x=lambda g, x: masked(g, np.isfinite(x)))


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN, and the infinities: by default with the dtype's extremes."""
    return _nan_to_num(input, (nan or 0.0, posinf, neginf))


def _rounded(name: str, op: PointwiseFunction, input: Tensor) -> Tensor:
    return op(input) if data_of(input, name).dtype.kind == "f" else clone(input)


_floor = pointwise("floor", np.floor, x=zeros_of)


def floor(input: Tensor) -> Tensor:
    """Round down."""
    return _rounded("floor", _floor, input)


_ceil = pointwise("ceil", np.ceil, x=zeros_of)


def ceil(input: Tensor) -> Tensor:
    """Round up."""
    return _rounded("ceil", _ceil, input)


_trunc = pointwise("trunc", np.trunc, x=zeros_of)


def trunc(input: Tensor) -> Tensor:
    """Round toward 0."""
    return _rounded("trunc", _trunc, input)


def _nearest(x: Array, decimals: int) -> Array:
    if x.dtype.kind != "f" and decimals >= 0:
        return x.copy()
    # Scaling by a power of ten overflows float16 early.
    return np.round(x.astype(np.float32) if x.dtype == np.float16 else x, decimals).astype(x.dtype, copy=False)


_round = pointwise("round", _nearest, x=zeros_of)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to so many decimal places; halves go to the even neighbour."""
    return _round(input, as_int(decimals, "round", "decimals"))


_frac = pointwise("frac", lambda x: x - np.trunc(x), to_float=True, x=lambda g: g)


def frac(input: Tensor) -> Tensor:
    """The fractional part, with the sign of the input."""
    return _frac(input)
