"""Elementwise functions of one operand."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aiograd._dtypes import Array
from aiograd._ops.core.pointwise import pointwise

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_neg = pointwise("neg", np.negative, x=lambda g: -g)


def neg(input: Tensor) -> Tensor:
    """`-input`."""
    return _neg(input)


_sign = pointwise("sign", np.sign, x=lambda g: np.zeros_like(g))


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1."""
    return _sign(input)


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


_tanh = pointwise("tanh", np.tanh, to_float=True, x=lambda g, out: g * (1 - out * out))


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _tanh(input)


def _logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


_sigmoid = pointwise("sigmoid", _logistic, to_float=True, x=lambda g, out: g * (out * (1 - out)))


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return _sigmoid(input)


_relu = pointwise("relu", lambda x: np.maximum(x, 0), x=lambda g, out: np.where(out <= 0, 0, g))


def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
    return _relu(input)
