"""Losses that are minus the log-likelihood of a target under a predicted distribution."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.selecting import range_of
from aiograd._kernels.tiles import blockwise
from aiograd._ops.checks import CheckingOp
from aiograd._ops.choices import where
from aiograd._ops.core.arguments import data_of, float_data_of
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.core.precision import in_float32
from aiograd._ops.nn.reduction import as_reduction, reduced
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_GAUSSIAN = "gaussian_nll_loss"


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For counts, whose rate is `exp(input)`, or without `log_input` is `input`.

    `full` adds Stirling's approximation of `log(target!)`.
    """
    op = "poisson_nll_loss"
    broadcast_shape(op, data_of(input, op).shape, data_of(target, op, "target").shape)
    reduction = as_reduction(op, reduction, size_average, reduce)
    losses = input.exp() - target * input if log_input else input - target * (input + float(eps)).log()
    if full:
        count = where(is_small := target <= 1, 1, target).to(losses.dtype)
        losses = losses + where(is_small, 0, count * count.log() - count + 0.5 * (2 * math.pi * count).log())
    return reduced(losses, reduction)


def _floored(var: Array, eps: float) -> Array:
    if var.size and (low := range_of(var)[0]) < 0:
        raise ValueError(f"{_GAUSSIAN}: var must not be negative, but holds {low}; predict it through softplus or exp")
    return blockwise(np.maximum, var, eps)


# As in PyTorch, the floor only guards the division, and the gradient passes through it.
_variance = CheckingOp(_GAUSSIAN, _floored, var=lambda g: g)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """For a normal distribution with mean `input` and variance `var`, at least `eps`. `full` adds the constant term.

    `var` is a number, or has the shape of `input`, in which one size may be 1 or the last may be left out.
    """
    op = _GAUSSIAN
    shape = float_data_of(input, op).shape
    broadcast_shape(op, shape, data_of(target, op, "target").shape)
    reduction = as_reduction(op, reduction)
    variance: Tensor = var if isinstance(var, TensorBase) else input.new_full(shape, var)
    given = float_data_of(variance, op, "var").shape
    if given != shape and given == shape[:-1]:
        variance = variance.unsqueeze(-1)
    elif len(given) != len(shape) or [size for size, wanted in zip(given, shape) if size != wanted] not in ([], [1]):
        raise ValueError(
            f"{op}: var must have the input's shape, {shape}, in which one size may be 1 or the last may be left out; "
            f"got {given}"
        )

    def loss(input: Tensor, target: Tensor, variance: Tensor) -> Tensor:
        variance = _variance(variance, float(eps))
        losses = 0.5 * (variance.log() + (input - target).square() / variance)
        return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)

    return in_float32(loss, input, target, variance)
