"""Losses that compare two tensors element by element."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.masking import chosen
from aiograd._kernels.selecting import range_of
from aiograd._kernels.tiles import blockwise
from aiograd._ops.core.arguments import check_broadcasts, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.pointwise import pointwise
from aiograd._ops.core.precision import in_float32, widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.nn.activations import logistic, logsigmoid, soft_ramp
from aiograd._ops.nn.reduction import as_reduction, reduced
from aiograd._ops.reductions import sum
from aiograd._ops.unary import abs, exp
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

# They keep the binary cross-entropy and its slope finite at probabilities of 0 and 1. PyTorch's are the same.
_LOWEST_LOG, _LOWEST_VARIANCE = -100.0, float(np.float32(1e-12))


def _check_comparable(op: str, input: Tensor, target: Tensor) -> None:
    x, y = data_of(input, op), data_of(target, op, "target")
    if y.dtype.kind != "f":
        float_data_of(input, op)
    if x.shape != y.shape:
        warnings.warn(
            f"{op}: input has shape {x.shape} but target has shape {y.shape}. Broadcasting them compares pairs that "
            "were probably not meant; give them one shape",
            stacklevel=3,
        )


def _check_same_shape(op: str, input: Tensor, other: Tensor, argument: str) -> None:
    wanted, shape = input._data.shape, data_of(other, op, argument).shape
    if shape != wanted:
        raise ValueError(f"{op}: {argument} must have the shape of input, {wanted}, got {shape}; reshape it")


def _weighted(op: str, losses: Tensor, input: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    """With weights, the mean is a weighted one."""
    if weight is None:
        return reduced(losses, reduction)
    _check_same_shape(op, input, weight, "weight")
    return sum(losses * weight) / sum(weight) if reduction == "mean" else reduced(losses * weight, reduction)


_squared_error = pointwise(
    "mse_loss",
    lambda x, y: np.square(x - y),
    x=lambda g, x, y: (x - y) * 2 * g,
    y=lambda g, x, y: (y - x) * 2 * g,
)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared difference."""
    _check_comparable("mse_loss", input, target)
    reduction = as_reduction("mse_loss", reduction, size_average, reduce)
    return _weighted("mse_loss", _squared_error(input, target), input, weight, reduction)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute difference."""
    _check_comparable("l1_loss", input, target)
    reduction = as_reduction("l1_loss", reduction, size_average, reduce)
    return _weighted("l1_loss", abs(input - target), input, weight, reduction)


def _rounded_ramp(x: Array, width: float, slope: float) -> Array:
    size = np.absolute(x)
    return chosen(size < width, size / width * size * 0.5, size - 0.5 * width) * slope


# A parabola within `width` of 0, continued by straight lines.
_huber = pointwise(
    "huber_loss",
    _rounded_ramp,
    x=lambda g, x, width, slope: g * (chosen(np.absolute(x) >= width, np.sign(x), x / width) * slope),
)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute difference, rounded off to a parabola where it is below `beta`."""
    _check_comparable("smooth_l1_loss", input, target)
    reduction = as_reduction("smooth_l1_loss", reduction, size_average, reduce)
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss: beta must not be negative, got {beta}")
    return reduced(_huber(input - target, float(beta), 1.0) if beta else abs(input - target), reduction)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared difference where that difference is below `delta`, and linear beyond."""
    _check_comparable("huber_loss", input, target)
    reduction = as_reduction("huber_loss", reduction)
    if delta <= 0:
        raise RuntimeError(f"huber_loss: delta must be positive, got {delta}")
    losses = _huber(input - target, float(delta), float(delta))
    if weight is not None:
        _check_same_shape("huber_loss", input, weight, "weight")
        losses = losses * weight
    return reduced(losses, reduction)


def _surprise(x: Array, y: Array) -> Array:
    return (y - 1) * np.maximum(np.log1p(-x), _LOWEST_LOG) - y * np.maximum(np.log(x), _LOWEST_LOG)


def _surprise_rule(g: Any, x: Any, y: Any) -> Any:
    variance = x * (1 - x)
    return g * (x - y) / np.where(variance < _LOWEST_VARIANCE, _LOWEST_VARIANCE, variance)


def _checked_surprise(x: Array, y: Array) -> Array:
    op = _binary_cross_entropy.name
    for argument, values in (("input", x), ("target", y)):
        low, high = range_of(values) if values.size else (0, 1)
        if not 0 <= low <= high <= 1:
            raise RuntimeError(
                f"{op}: {argument} must hold probabilities between 0 and 1, but runs from {low} to {high}; "
                f"for logits, use {op}_with_logits"
            )
    return blockwise(_surprise, x, y)


_binary_cross_entropy: Op = Op(
    "binary_cross_entropy",
    _checked_surprise,
    x=lambda g, x, y: blockwise(_surprise_rule, g, x, y),
    y=lambda g, x: blockwise(lambda g, x: g * (np.log(1 - x) - np.log(x)), g, x),
    cost=lambda x, y: 4 * x.size,
)


def _scaled(op: str, losses: Tensor, factor: Tensor | None, argument: str) -> Tensor:
    if factor is None:
        return losses
    check_broadcasts(op, argument, data_of(factor, op, argument).shape, losses._data.shape)
    return losses * factor


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of two probabilities. Each logarithm is held at -100 or above."""
    op = "binary_cross_entropy"
    x = float_data_of(input, op)
    _check_same_shape(op, input, target, "target")
    check_same_dtype(op, input=input, target=target)
    reduction = as_reduction(op, reduction, size_average, reduce)
    losses = _binary_cross_entropy(widened(input), widened(target))
    return cast(reduced(_scaled(op, losses, weight, "weight"), reduction), x.dtype)


_logit_surprise = pointwise(
    "binary_cross_entropy_with_logits",
    # Written so that no two large terms cancel when a confident answer is right.
    lambda x, y: x * ((x > 0) - y) + soft_ramp(-np.absolute(x)),
    x=lambda g, x, y: g * (logistic(x) - y),
    y=lambda g, x: g * -x,
)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, accurate for any logit. `pos_weight` scales the positive term."""
    op = "binary_cross_entropy_with_logits"
    float_data_of(input, op)
    dtype = float_data_of(target, op, "target").dtype
    _check_same_shape(op, input, target, "target")
    reduction = as_reduction(op, reduction, size_average, reduce)
    if pos_weight is None:
        losses = _logit_surprise(input, target)
    else:
        losses = (target - 1) * logsigmoid(-input) - _scaled(op, target * logsigmoid(input), pos_weight, "pos_weight")
    return cast(reduced(_scaled(op, losses, weight, "weight"), reduction), dtype)


_negative_entropy = pointwise("xlogy", lambda x: np.where(x == 0, 0, x * np.log(x)), x=lambda g, x: g * (np.log(x) + 1))


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The Kullback-Leibler divergence of `target` from the log-probabilities in `input`.

    Only `reduction="batchmean"`, the sum over the batch size, gives the mean divergence of a batch.
    """
    shape = float_data_of(input, "kl_div").shape
    float_data_of(target, "kl_div", "target")
    per_sample = reduction == "batchmean" and size_average is None and reduce is None
    reduction = "sum" if per_sample else as_reduction("kl_div", reduction, size_average, reduce)

    def divergence(input: Tensor, target: Tensor) -> Tensor:
        losses = exp(target) * (target - input) if log_target else _negative_entropy(target) - target * input
        total = reduced(losses, reduction)
        return total / shape[0] if per_sample and shape else total

    return in_float32(divergence, input, target)
