"""Losses that want scores or distances to be a margin apart. Their targets are 1 or -1, unless they say otherwise."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aiograd._ops.choices import clamp_min, where
from aiograd._ops.core.arguments import check_broadcasts, data_of, float_data_of
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast, promote
from aiograd._ops.nn.activations import logsigmoid
from aiograd._ops.nn.directions import pairwise_distance
from aiograd._ops.nn.reduction import as_reduction, reduced

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_LEAST_SQUARE = 1e-12  # added to a squared length, so that a vector of zeros has a cosine


def _check_alike(op: str, **operands: Tensor) -> None:
    """Across ranks, broadcasting would pair each example with all the others."""
    shapes = {name: data_of(tensor, op, name).shape for name, tensor in operands.items()}
    if len(set(map(len, shapes.values()))) > 1:
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise RuntimeError(f"{op}: the operands must have equally many dimensions, but {found}; reshape them")
    broadcast_shape(op, *shapes.values())


def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much `target * (input1 - input2)` falls short of `margin`."""
    op = "margin_ranking_loss"
    _check_alike(op, input1=input1, input2=input2, target=target)
    reduction = as_reduction(op, reduction, size_average, reduce)
    return reduced(clamp_min(float(margin) - target * (input1 - input2), 0), reduction)


def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """A distance itself where `target` is 1, and by how much it falls short of `margin` where that is -1."""
    op = "hinge_embedding_loss"
    broadcast_shape(op, float_data_of(input, op).shape, data_of(target, op, "target").shape)
    reduction = as_reduction(op, reduction, size_average, reduce)
    return reduced(
        where(target != 1, clamp_min(float(margin) - input, 0), 0) + where(target != -1, input, 0), reduction
    )


def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """1 less the cosine of two vectors where `target` is 1, and by how much that exceeds `margin` where it is -1."""
    op = "cosine_embedding_loss"
    _check_alike(op, input1=input1, input2=input2)
    shape, labels = input1._data.shape, data_of(target, op, "target").shape
    if len(labels) > 1 or len(shape) != len(labels) + 1:
        raise RuntimeError(
            f"{op}: pass two matrices with a vector of targets, or two vectors with a 0-d target; "
            f"got input1 of shape {shape} and target of shape {labels}"
        )
    reduction = as_reduction(op, reduction, size_average, reduce)
    operands = promote(op, input1, input2, to_float=True)
    first, second = map(widened, operands)
    squares = ((first * first).sum(-1) + _LEAST_SQUARE) * ((second * second).sum(-1) + _LEAST_SQUARE)
    cosine = (first * second).sum(-1) / squares.sqrt()
    losses = where(target == 1, 1 - cosine, where(target == -1, clamp_min(cosine - float(margin), 0), 0))
    return cast(reduced(losses, reduction), operands[0].dtype)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much `negative` fails to be `margin` further from `anchor` than `positive` is.

    With `swap`, its distance from `positive` counts instead, where that is smaller.
    """
    op = "triplet_margin_loss"
    _check_alike(op, anchor=anchor, positive=positive, negative=negative)
    reduction = as_reduction(op, reduction, size_average, reduce)
    if margin <= 0:
        raise ValueError(f"{op}: margin must be positive, got {margin}")
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    return reduced(clamp_min(float(margin) + near - far, 0), reduction)


def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`log(1 + exp(-target * input))`."""
    op = "soft_margin_loss"
    x = float_data_of(input, op)
    check_broadcasts(op, "target", data_of(target, op, "target").shape, x.shape)
    reduction = as_reduction(op, reduction, size_average, reduce)
    return cast(reduced(-logsigmoid(input * target), reduction), x.dtype)


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The binary cross-entropy of logits and targets of 0 or 1, averaged over the classes in the last dimension."""
    op = "multilabel_soft_margin_loss"
    shape = float_data_of(input, op).shape
    broadcast_shape(op, shape, data_of(target, op, "target").shape)
    reduction = as_reduction(op, reduction, size_average, reduce)
    if not shape:
        raise IndexError(f"{op}: input must have a dimension for the classes, got a 0-d tensor; use .unsqueeze(0)")
    losses = (target - 1) * logsigmoid(-input) - target * logsigmoid(input)
    if weight is not None:
        broadcast_shape(op, losses._data.shape, data_of(weight, op, "weight").shape)
        losses = losses * weight
    return reduced(losses.mean(-1), reduction)
