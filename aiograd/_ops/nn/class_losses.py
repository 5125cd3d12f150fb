"""Losses over a choice among classes: cross-entropy and negative log-likelihood."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import requires_grad
from aiograd._kernels.copying import copied
from aiograd._kernels.selecting import count_true, greatest, range_of
from aiograd._kernels.slabs import around, batchwise, empty, into, reshaped, slabs, zeros
from aiograd._kernels.sums import row_peaks, row_sums, sums
from aiograd._kernels.tiles import BLOCK, LONG, blockwise, is_long, spans_of
from aiograd._ops.choices import where
from aiograd._ops.core.arguments import as_int, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import WideOp, widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.indexing import take
from aiograd._ops.nn.labels import LabelledOp, all_below
from aiograd._ops.nn.reduction import as_reduction, reduced
from aiograd._ops.reductions import sum
from aiograd._ops.softmax import log_softmax, softmax_op
from aiograd._ops.views import reshape
from aiograd._values.dtypes import Array, DType, Shape, int64
from aiograd._values.memory import is_host
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


_IGNORED = -1  # in checked labels


class _WideLabelledOp(LabelledOp, WideOp):
    """An op over class labels that computes float16 in float32."""


def _as_int64(op: str, target: Tensor) -> Tensor:
    if target._data.dtype is int64:
        return target
    if target._data.dtype.kind not in "iu":
        raise RuntimeError(f"{op}: class indices must be integers, got {target._data.dtype}; use target.long()")
    return cast(target, int64)


def _check_labels(target: Array, op: str, classes: int, ignore_index: int) -> Array:
    """The labels, with `_IGNORED` for those that do not count. `target` itself only if all do."""
    if type(target) is np.ndarray and not 0 <= ignore_index < classes and all_below(target, classes):
        return target
    counted = blockwise(lambda target: np.where(target == ignore_index, 0, target), target)
    if not all_below(counted, classes) and (target != ignore_index).any():
        low, high = range_of(counted)
        raise IndexError(
            f"{op}: target {low if low < 0 else high} is out of bounds for {classes} classes; "
            f"use indices from 0 to {classes - 1}, or ignore_index ({ignore_index})"
        )
    return blockwise(lambda target: np.where(target == ignore_index, _IGNORED, target), target)


def _own_labels(target: Array, op: str, classes: int, ignore_index: int) -> Array:
    labels = _check_labels(target, op, classes, ignore_index)
    return copied(labels) if labels is target else labels


def _count_of(counts: Array, dtype: DType) -> Array:
    return np.asarray(count_true(counts), dtype) if is_host(counts) else counts.sum().astype(dtype)


def _count_labels(labels: Array, dtype: DType) -> Array:
    return _count_of(blockwise(np.not_equal, labels, _IGNORED), dtype)


_checked_labels = LabelledOp("nll_loss", _own_labels)
_count = Op("nll_loss", _count_labels)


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


def _label_keys(x: Array, labels: Array) -> Iterator[tuple[tuple[slice, ...], Array, tuple[Array, ...]]]:
    """For each piece of a (batch, classes, positions) array: its span, itself, and an index at its labels."""
    is_whole = not is_long(labels, BLOCK)
    for span in [(slice(None),) * 2] if is_whole else spans_of(labels.shape, BLOCK):
        part = x[span[0], :, span[1]]
        yield span, part, (np.arange(len(part), like=x)[:, None], labels[span], np.arange(part.shape[2], like=x))


def _pick_labelled(x: Array, labels: Array, axis: int) -> Array:
    """An ignored label gets -0, so that its loss is 0."""
    grid = around(x, axis)
    result = empty(x, *grid.shape[::2])
    for span, part, key in _label_keys(grid, reshaped(labels, result.shape)):
        result[span] = np.where(key[1] == _IGNORED, -0.0, part[key])
    return result.reshape(labels.shape)


def _place_labelled(values: Array, labels: Array, axis: int, shape: Shape) -> Array:
    result = zeros(values, *shape)
    grid = around(result, axis)
    values = reshaped(values, grid.shape[::2])
    for span, part, key in _label_keys(grid, reshaped(labels, values.shape)):
        part[key] = np.where(key[1] == _IGNORED, 0, values[span])
    return result


_pick: Op = Op(
    "nll_loss",
    _pick_labelled,
    x=lambda g, labels, axis, x_shape: _place(g, labels, axis, x_shape),
    linear=True,
    cost=lambda x, labels, axis: x.size + 10 * labels.size,
)
_place: Op = Op(
    "nll_loss_backward",
    _place_labelled,
    values=lambda g, labels, axis: _pick(g, labels, axis),
    linear=True,
    cost=lambda values, *_: 10 * values.size,
)


def _row_losses(x: Array, labels: Array) -> tuple[Array, ...]:
    """The losses, and what their gradient is made from."""
    x = x if x.flags.c_contiguous else copied(x)
    labelled = np.arange(0, x.size, x.shape[1], like=x) + labels  # flat indices, which are the quickest
    if x.size <= LONG:
        peaks = row_peaks(x)
        odds = np.exp(x - peaks[:, None])
    else:
        peaks = greatest(x, (1,), False)
        odds = blockwise(lambda x, peaks: np.exp(x - peaks), x, peaks[:, None])
    totals = row_sums(odds)
    return np.log(totals) + (peaks - x.take(labelled)), peaks, totals, labelled, odds


def _logit_loss(x: Array, target: Array, ignore_index: int, reduction: str) -> tuple[Array, ...]:
    count, classes = x.shape
    labels, counts = _check_labels(target, "cross_entropy", classes, ignore_index), None
    if labels is not target:
        counts, labels = blockwise(np.not_equal, labels, _IGNORED), blockwise(np.maximum, labels, 0)
    if x.size <= BLOCK:
        losses, peaks, totals, labelled, odds = _row_losses(x, labels)
    else:
        rows, labelled, odds = 2 * BLOCK // classes, labels if labels is not target else copied(labels), None
        losses, peaks, totals = batchwise(lambda *part: _row_losses(*part)[:3], (count,), rows, x, labels)
    if counts is not None:
        losses, count = blockwise(np.where, counts, losses, 0), _count_of(counts, x.dtype)
    if reduction != "none":
        total = losses.sum() if losses.size <= LONG else sums(losses, (0,))
        losses = total / count if reduction == "mean" else total
    scale = 1.0 if reduction != "mean" else 1 / (count if counts is None else np.maximum(count, 1))
    return losses, (odds, peaks, totals, labelled, counts, scale)


def _logit_loss_rule(g: Any, x: Any, target: Any, ignore_index: int, reduction: str) -> Any:
    labels = _checked_labels(target, "cross_entropy", x.shape[1], ignore_index)
    if reduction == "mean":
        g = g / np.maximum(_count(labels, x.dtype), 1)
    grads = np.where(labels == _IGNORED, 0, g)
    return softmax_op(x, 1) * grads[:, None] - _place(grads, labels, 1, x.shape)


def _row_grads(g: Array, counts: Array | None, scale: float) -> Array:
    return g * scale if counts is None else np.where(counts, g * scale, 0)


def _logit_loss_fused(g: Array, needs: Any, x: Array, parts: Any) -> tuple[Array]:
    odds, peaks, totals, labelled, counts, scale = parts
    if odds is not None:
        grads = _row_grads(g[()], counts, scale)  # NumPy's scalars are quicker than its 0-d arrays
        result = odds * (grads / totals)[:, None]
        result.ravel()[labelled] -= grads
        return (result,)
    result = empty(x, *x.shape)
    for rows in slabs(x):  # `labelled` then counts from the start of each row
        grads = _row_grads(g[rows] if g.ndim else g, None if counts is None else counts[rows], scale)
        part = into(result[rows], np.subtract, x[rows], peaks[rows, None])
        into(part, np.multiply, into(part, np.exp, part), (grads / totals[rows])[:, None])
        part.ravel()[np.arange(0, part.size, part.shape[1], like=x) + labelled[rows]] -= grads
    return (result,)


# The common case as one node. Unless the logits are few, it holds no second array of their size.
_cross_entropy = _WideLabelledOp(
    "cross_entropy",
    _logit_loss,
    node="NllLossBackward0",
    keeps=("parts",),
    x=_logit_loss_rule,
    fused=_logit_loss_fused,
    cost=lambda x, target, ignore_index, reduction: 4 * x.size,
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
    labels = _checked_labels(_as_int64(op, target if axis else reshape(target, ())), op, shape[axis], ignore_index)
    if weight is not None:
        per_class = _class_weights(op, weight, log_probs, axis)
        if current_mode().records and requires_grad(weight):
            raise RuntimeError(f"{op}: weight has no derivative when target holds class indices; pass weight.detach()")
        shares = where(labels == _IGNORED, 0, take(weight, (True,), labels))
    losses = _pick(log_probs, labels, axis) if weight is None else _pick(log_probs, labels, axis) * shares
    if smoothing:
        spread = where(labels == _IGNORED, -0.0, sum(log_probs if weight is None else log_probs * per_class, axis))
        losses = losses * (1 - smoothing) + spread * (smoothing / shape[axis])
    if reduction != "mean":
        return reduced(-losses, reduction)
    return sum(-losses) / (_count(labels, losses._data.dtype) if weight is None else sum(shares))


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
        return _cross_entropy(input, _as_int64(op, target), ignore_index, reduction)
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


def _indicators(labels: Array, count: int) -> Array:
    if not all_below(labels, count):
        low, high = range_of(labels)
        raise RuntimeError(f"one_hot: class indices run from {low} to {high}; they must be from 0 to {count - 1}")
    ones = np.broadcast_to(np.ones_like(labels, shape=()), labels.shape)
    return _place_labelled(ones, labels, labels.ndim, (*labels.shape, count))


_one_hot = Op("one_hot", _indicators)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """An int64 tensor with a new last dimension, which is 1 at each class index and 0 elsewhere."""
    labels, count = data_of(tensor, "one_hot"), as_int(num_classes, "one_hot", "num_classes")
    if labels.dtype != int64:
        raise RuntimeError(f"one_hot: class indices must be int64, got {labels.dtype}; convert them with .long()")
    if count == -1 and labels.size:
        count = max(int(tensor.max()), 0) + 1
    if count < 1:
        raise RuntimeError(f"one_hot: num_classes must be positive, or -1 for a tensor that is not empty, got {count}")
    return _one_hot(tensor, count)
