"""Losses over a choice among classes: cross-entropy and negative log-likelihood."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import requires_grad, wrap
from aiograd._kernels.slabs import around, empty, slabs
from aiograd._kernels.sums import row_peaks, row_sums
from aiograd._kernels.tiles import BLOCK
from aiograd._ops.choices import where
from aiograd._ops.core.arguments import as_int, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import WideOp, widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.indexing import take
from aiograd._ops.nn.labels import all_below
from aiograd._ops.nn.reduction import as_reduction, reduced
from aiograd._ops.reductions import sum
from aiograd._ops.softmax import log_softmax, softmax_op
from aiograd._ops.views import reshape
from aiograd._values.dtypes import Array, Shape, int64
from aiograd._values.memory import compute, extremes
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _labels(op: str, target: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor | None]:
    """int64 labels with 0 for the ignored ones; and a mask of those that count, unless all do."""
    if target._data.dtype is not int64:
        if target._data.dtype.kind not in "iu":
            raise RuntimeError(f"{op}: class indices must be integers, got {target._data.dtype}; use target.long()")
        target = cast(target, int64)
    labels = target._data
    if not 0 <= ignore_index < classes and all_below(labels, classes):
        return target, None
    counts = target != ignore_index
    counted = where(counts, target, 0)
    if not all_below(counted._data, classes) and counts.any():
        low, high = extremes(counted._data)
        raise IndexError(
            f"{op}: target {low if low < 0 else high} is out of bounds for {classes} classes; "
            f"use indices from 0 to {classes - 1}, or ignore_index ({ignore_index})"
        )
    return counted, counts


def _class_axis(op: str, shape: Shape) -> int:
    if not shape:
        raise ValueError(f"{op}: input is 0-d; give it the shape (classes,) or (batch, classes, ...)")
    return int(len(shape) > 1)


def _check_target_shape(op: str, shape: Shape, target: Shape) -> None:
    expected = (shape[0], *shape[2:]) if len(shape) > 1 else ()
    if target != expected and not (len(shape) == 1 and target == (1,)):
        kind = ValueError if target[:1] != expected[:1] else RuntimeError
        raise kind(f"{op}: input of shape {shape} needs class indices of shape {expected}, got shape {target}")


def _class_weights(op: str, weight: Tensor, input: Tensor, axis: int) -> Tensor:
    """One weight a class, shaped to broadcast against `input`."""
    shape, classes = data_of(weight, op, "weight").shape, input._data.shape[axis]
    if shape != (classes,):
        raise RuntimeError(f"{op}: weight must have one value a class, shape ({classes},), got shape {shape}")
    return reshape(weight, (classes, *(1,) * (input._data.ndim - axis - 1)))


def _label_key(x: Array, labels: Array) -> tuple[Array, ...]:
    """Indexes a (batch, classes, positions) array at each position's label."""
    batch, _, positions = x.shape
    return np.arange(batch, like=x)[:, None], labels.reshape(batch, positions), np.arange(positions, like=x)


def _pick_labelled(x: Array, labels: Array, axis: int) -> Array:
    grid = around(x, axis)
    return grid[_label_key(grid, labels)].reshape(x.shape[:axis] + x.shape[axis + 1 :])


def _place_labelled(values: Array, labels: Array, axis: int, shape: Shape) -> Array:
    result = np.zeros_like(values, shape=shape, order="C")
    grid = around(result, axis)
    grid[_label_key(grid, labels)] = values.reshape(grid.shape[::2])
    return result


_pick: Op = Op(
    "nll_loss", _pick_labelled, x=lambda g, labels, axis, x_shape: _place(g, labels, axis, x_shape), linear=True
)
_place: Op = Op(
    "nll_loss_backward", _place_labelled, values=lambda g, labels, axis: _pick(g, labels, axis), linear=True
)


def _logit_loss(x: Array, labels: Array, counts: Array | None, reduction: str) -> tuple[Array, ...]:
    count, classes = x.shape
    x, odds = x if x.flags.c_contiguous else x.copy(), None
    labelled = np.arange(0, x.size, classes, like=x) + labels  # flat indices, which are the quickest
    peaks = row_peaks(x)
    if x.size <= BLOCK:
        odds = np.exp(x - peaks[:, None])
        totals = row_sums(odds)
    else:
        totals = np.concatenate([row_sums(np.exp(x[rows] - peaks[rows, None])) for rows in slabs(x)])
    losses = np.log(totals) + (peaks - x.take(labelled))
    if counts is not None:
        losses, count = np.where(counts, losses, 0), int(counts.sum())
    if reduction != "none":
        losses = losses.sum() / count if reduction == "mean" else losses.sum()
    return losses, (odds, peaks, totals, labelled), 1 / max(count, 1) if reduction == "mean" else 1.0


def _row_grads(g: Any, counts: Any, scale: float) -> Any:
    return g * scale if counts is None else np.where(counts, g * scale, 0)


def _logit_loss_rule(g: Any, x: Any, labels: Any, counts: Any, scale: float) -> Any:
    grads = np.broadcast_to(_row_grads(g, counts, scale), labels.shape)
    return softmax_op(x, 1) * grads[:, None] - _place(grads, labels, 1, x.shape)


def _logit_loss_fused(g: Array, needs: Any, x: Array, counts: Array | None, parts: Any, scale: float) -> tuple[Array]:
    odds, peaks, totals, labelled = parts
    grads = _row_grads(g[()], counts, scale)  # NumPy's scalars are quicker than its 0-d arrays
    factors = (grads / totals)[:, None]
    if odds is not None:
        result = odds * factors
    else:
        result = empty(x, *x.shape)
        for rows in slabs(x):
            part = np.subtract(x[rows], peaks[rows, None], out=result[rows])
            np.exp(part, out=part)
            part *= factors[rows]
    result.ravel()[labelled] -= grads
    return (result,)


# The common case as one node. Unless the logits are few, it holds no second array of their size.
_cross_entropy = WideOp(
    "cross_entropy",
    _logit_loss,
    node="NllLossBackward0",
    keeps=("parts", "scale"),
    x=_logit_loss_rule,
    fused=_logit_loss_fused,
    cost=lambda x, labels, counts, reduction: 4 * x.size,
)


def _likelihood_loss(
    op: str,
    log_probs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    shape = log_probs._data.shape
    axis = _class_axis(op, shape)
    _check_target_shape(op, shape, target._data.shape)
    labels, counts = _labels(op, target if axis else reshape(target, ()), shape[axis], ignore_index)
    shares = wrap(compute(np.ones_like, labels._data, log_probs._data.dtype), labels._device)
    if weight is not None:
        per_class, shares = _class_weights(op, weight, log_probs, axis), take(weight, (True,), labels)
        if current_mode().records and requires_grad(weight):
            raise RuntimeError(f"{op}: weight has no derivative when target holds class indices; pass weight.detach()")
    losses = _pick(log_probs, labels, axis) * shares
    if smoothing:
        spread = sum(log_probs if weight is None else log_probs * per_class, axis)
        losses = losses * (1 - smoothing) + spread * (smoothing / shape[axis])
    losses = -losses
    if reduction == "mean":
        total = sum(shares if counts is None else where(counts, shares, 0))
        return sum(losses if counts is None else where(counts, losses, 0)) / total
    return reduced(losses if counts is None else where(counts, losses, 0), reduction)


def _soft_target_loss(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor:
    axis = _class_axis("cross_entropy", logits._data.shape)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / max(logits._data.shape[axis], 1)
    if weight is not None:
        target = target * _class_weights("cross_entropy", weight, logits, axis)
    return reduced(-sum(log_softmax(logits, axis) * target, axis), reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits, with classes along dimension 1, against class indices or probabilities."""
    op = "cross_entropy"
    x, wanted = float_data_of(input, op), data_of(target, op, "target")
    reduction = as_reduction(op, reduction, size_average, reduce)
    if weight is None and not label_smoothing and x.ndim == 2 and wanted.shape == x.shape[:1] and x.size:
        return _cross_entropy(input, *_labels(op, target, x.shape[1], ignore_index), reduction)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{op}: label_smoothing must be between 0 and 1, got {label_smoothing}")
    if wanted.shape == x.shape and (wanted.dtype.kind == "f" or x.shape != (1,)):
        float_data_of(target, op, "a target of the input's shape, which holds probabilities,")
        if ignore_index >= 0:
            raise RuntimeError(f"{op}: ignore_index ({ignore_index}) needs class indices, but target has probabilities")
        loss = _soft_target_loss(widened(input), widened(target), widened(weight), reduction, label_smoothing)
        return cast(loss, np.promote_types(x.dtype, wanted.dtype))
    _check_weight_dtype(op, input, weight)
    log_probs = log_softmax(widened(input), _class_axis(op, x.shape))
    loss = _likelihood_loss(op, log_probs, target, widened(weight), ignore_index, reduction, label_smoothing)
    return cast(loss, x.dtype)


def _check_weight_dtype(op: str, input: Tensor, weight: Tensor | None) -> None:
    if weight is not None:
        data_of(weight, op, "weight")
        check_same_dtype(op, input=input, weight=weight)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability, along dimension 1 of `input`, of each class index in `target`."""
    dtype = float_data_of(input, "nll_loss").dtype
    data_of(target, "nll_loss", "target")
    _check_weight_dtype("nll_loss", input, weight)
    reduction = as_reduction("nll_loss", reduction, size_average, reduce)
    return cast(_likelihood_loss("nll_loss", widened(input), target, widened(weight), ignore_index, reduction), dtype)


_one_hot = Op("one_hot", lambda labels, count: (labels[..., None] == np.arange(count, like=labels)).astype(int64))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """An int64 tensor with a new last dimension, which is 1 at each class index and 0 elsewhere."""
    labels, count = data_of(tensor, "one_hot"), as_int(num_classes, "one_hot", "num_classes")
    if labels.dtype != int64:
        raise RuntimeError(f"one_hot: class indices must be int64, got {labels.dtype}; convert them with .long()")
    if count == -1 and labels.size:
        count = max(int(tensor.max()), 0) + 1
    if count < 1:
        raise RuntimeError(f"one_hot: num_classes must be positive, or -1 for a tensor that is not empty, got {count}")
    if not all_below(labels, count):
        low, high = extremes(labels)
        raise RuntimeError(f"one_hot: class indices run from {low} to {high}; they must be from 0 to {count - 1}")
    return _one_hot(tensor, count)
