"""Activation functions. At a kink, each has the slope that PyTorch gives it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.masking import at_least, chosen, dropped, masked
from aiograd._ops import softmax as softmaxes
from aiograd._ops import unary
from aiograd._ops.core.arguments import as_dim, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.inplace import update
from aiograd._ops.core.pointwise import pointwise
from aiograd._ops.views import chunk, reshape
from aiograd._values.dtypes import Array, DTypeLike

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _activate(op: str, function: Callable[..., Tensor], inplace: bool, input: Tensor, *options: float) -> Tensor:
    float_data_of(input, op)
    options = tuple(map(float, options))  # a NumPy float64 would widen the result
    return update(f"{op}_", input, function, *options) if inplace else function(input, *options)


def logistic(x: Any) -> Any:
    """For rules: the sigmoid of an array or a Tensor."""
    return unary.sigmoid(x) if isinstance(x, TensorBase) else 1.0 / (1.0 + np.exp(-x))  # type: ignore[arg-type]


def soft_ramp(x: Array) -> Array:
    """For kernels: `log(1 + exp(x))`, without overflow."""
    return at_least(x, 0.0) + np.log1p(np.exp(-np.absolute(x)))


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    return update("relu_", input, unary.relu) if inplace else unary.relu(input)


_leaky_relu = pointwise(
    "leaky_relu",
    lambda x, slope: np.maximum(x, x * slope) if 0 < slope <= 1 else chosen(x > 0, x, x * slope),
    x=lambda g, x, slope: chosen(x > 0, g, g * slope),
)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` where it is positive, else `negative_slope * input`."""
    return _activate("leaky_relu", _leaky_relu, inplace, input, negative_slope)


_prelu = pointwise(
    "prelu",
    lambda x, y: chosen(x > 0, x, x * y),
    x=lambda g, x, y: chosen(x > 0, g, g * y),
    y=lambda g, x: dropped(g * x, x > 0),
)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with slopes that can be learnt: one in all, or one for each channel, which is dimension 1."""
    shape, slopes = float_data_of(input, "prelu").shape, data_of(weight, "prelu", "weight")
    check_same_dtype("prelu", input=input, weight=weight)
    if slopes.ndim > 1 or slopes.size not in (1, *shape[1:2]):
        raise RuntimeError(
            f"prelu: weight must be one slope, or a vector with one for each channel (dimension 1) of shape {shape}; "
            f"got shape {slopes.shape}"
        )
    return _prelu(input, reshape(weight, () if slopes.size == 1 else (slopes.size, *(1,) * (len(shape) - 2))))


def _elu_rule(g: Any, x: Any, alpha: float, scale: float) -> Any:
    positive = x > 0
    slope = np.exp(dropped(x, positive))  # which is 1 where x is positive
    return g * (slope if alpha == scale == 1 else chosen(positive, scale, slope * (alpha * scale)))


_elu = pointwise("elu", lambda x, alpha, scale: chosen(x > 0, x, alpha * np.expm1(x)) * scale, x=_elu_rule)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, else `alpha * (exp(input) - 1)`."""
    return _activate("elu", _elu, inplace, input, alpha, 1)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, with the constants that keep a layer's mean at 0 and its variance at 1."""
    return _activate("selu", _elu, inplace, input, _SELU_ALPHA, _SELU_SCALE)


_celu = pointwise(
    "celu",
    lambda x, alpha: chosen(x > 0, x, alpha * np.expm1(x / alpha)),
    x=lambda g, x, alpha: g * np.exp(masked(x, x <= 0) / alpha),
)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, else `alpha * (exp(input / alpha) - 1)`."""
    if alpha == 0:
        raise RuntimeError("celu: alpha cannot be 0, since the input is divided by it; use relu")
    return _activate("celu", _celu, inplace, input, alpha)


_threshold = pointwise(
    "threshold", lambda x, limit, value: chosen(x <= limit, value, x), x=lambda g, x, limit: dropped(g, x <= limit)
)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`input` where it is above `threshold`, else `value`."""
    number = float if data_of(input, "threshold").dtype.kind == "f" else int
    options = number(threshold), number(value)
    return update("threshold_", input, _threshold, *options) if inplace else _threshold(input, *options)


def _shrink_rule(g: Any, x: Any, width: float) -> Any:
    return dropped(g, np.absolute(x) <= width)


_hardshrink = pointwise("hardshrink", lambda x, width: dropped(x, np.absolute(x) <= width), x=_shrink_rule)
_softshrink = pointwise("softshrink", lambda x, width: x - np.clip(x, -width, width), x=_shrink_rule)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 where `input` is within `lambd` of 0, else `input`."""
    return _activate("hardshrink", _hardshrink, False, input, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`input`, moved towards 0 by at most `lambd`."""
    if not lambd >= 0:
        raise RuntimeError(f"softshrink: lambd must not be negative, got {lambd}")
    return _activate("softshrink", _softshrink, False, input, lambd)


def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    data_of(input, "tanhshrink")
    return input - unary.tanh(input)


_hardtanh = pointwise(
    "hardtanh",
    lambda x, low, high: np.clip(x, low, high).astype(x.dtype, copy=False),
    x=lambda g, x, low, high: dropped(g, (x <= low) | (x >= high)),
)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`input`, held between `min_val` and `max_val`. The slope at either bound is 0."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val ({min_val}) is above max_val ({max_val}); swap them")
    bounds = float(min_val), float(max_val)
    return update("hardtanh_", input, _hardtanh, *bounds) if inplace else _hardtanh(input, *bounds)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input`, held between 0 and 6."""
    data_of(input, "relu6")
    return hardtanh(input, 0, 6, inplace)


def _hard_gate(x: Array) -> Array:
    return np.clip(x + 3, 0, 6) / 6


_hardsigmoid = pointwise("hardsigmoid", _hard_gate, x=lambda g, x: masked(g / 6, (x > -3) & (x < 3)))


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`input / 6 + 1 / 2`, held between 0 and 1."""
    return _activate("hardsigmoid", _hardsigmoid, inplace, input)


_hardswish = pointwise(
    "hardswish",
    lambda x: x * _hard_gate(x),
    x=lambda g, x: np.where(x <= -3, 0, np.where(x < 3, g * (x / 3 + 0.5), g)),
)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return _activate("hardswish", _hardswish, inplace, input)


def _silu_rule(g: Any, x: Any) -> Any:
    gate = logistic(x)
    return g * (gate * (1 + x * (1 - gate)))


_silu = pointwise("silu", lambda x: x * logistic(x), x=_silu_rule)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return _activate("silu", _silu, inplace, input)


def _smoothed(x: Array, beta: float, threshold: float) -> Array:
    scaled = x if beta == 1 else x * beta
    return chosen(scaled > threshold, x, soft_ramp(x) if beta == 1 else soft_ramp(scaled) / beta)


def _softplus_rule(g: Any, x: Any, beta: float, threshold: float) -> Any:
    scaled = x if beta == 1 else x * beta
    return chosen(scaled > threshold, g, g * logistic(scaled))


_softplus = pointwise("softplus", _smoothed, x=_softplus_rule)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`; or `input` itself, where `beta * input` is above `threshold`."""
    return _activate("softplus", _softplus, False, input, beta, threshold)


def _mish_rule(g: Any, x: Any) -> Any:
    gate = np.tanh(_softplus(x, 1.0, np.inf) if isinstance(x, TensorBase) else soft_ramp(x))
    return g * (gate + x * logistic(x) * (1 - gate * gate))


_mish = pointwise("mish", lambda x: x * np.tanh(soft_ramp(x)), x=_mish_rule)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return _activate("mish", _mish, inplace, input)


_logsigmoid = pointwise("log_sigmoid", lambda x: -soft_ramp(-x), x=lambda g, x: g * logistic(-x))


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(input))`, accurate for any size of `input`."""
    return _activate("logsigmoid", _logsigmoid, False, input)


def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`."""
    data_of(input, "softsign")
    return input / (unary.abs(input) + 1)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `input` along `dim`, times the sigmoid of the second."""
    shape = float_data_of(input, "glu").shape
    if not shape or shape[as_dim(dim, len(shape), "glu")] % 2:
        raise RuntimeError(f"glu: dimension {dim} of shape {shape} cannot be halved; it must have an even size")
    values, gates = chunk(input, 2, dim)
    return values * unary.sigmoid(gates)


def _dim_or_guess(op: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    if dim is None:
        dim = 0 if data_of(input, op).ndim in (0, 1, 3) else 1
        warnings.warn(f"{op}: no dim was given, so {dim} is assumed; pass dim", stacklevel=stacklevel)
    return dim


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    return softmaxes.softmax(input, _dim_or_guess("softmax", input, dim, _stacklevel), dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None) -> Tensor:
    """`softmax` of `-input`."""
    data_of(input, "softmin")
    return softmaxes.softmax(-input, _dim_or_guess("softmin", input, dim, _stacklevel), dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of `softmax`, accurate where that would round to 0."""
    return softmaxes.log_softmax(input, _dim_or_guess("log_softmax", input, dim, _stacklevel), dtype)
