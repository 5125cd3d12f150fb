"""Connectionist temporal classification (Graves et al.), by its forward recursion in aiograd's ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import aiograd
from aiograd import Tensor
from aiograd.nn import functional as F
from aiograd.nn._stateless import Stateless

_NEVER = -1e30  # the log of probability 0, kept finite so that gradients are too


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"aiograd's ctc_loss: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    scores = (log_probs if log_probs.ndim == 3 else log_probs[:, None]).clamp_min(_NEVER)
    steps, sizes = (
        aiograd.as_tensor(each, device=scores.device).reshape(-1) for each in (input_lengths, target_lengths)
    )
    if not len(steps) == len(sizes) == scores.shape[1] or not 0 <= steps.min() <= steps.max() <= len(scores):
        raise RuntimeError(
            f"aiograd's ctc_loss: log_probs of shape {log_probs.shape} does not fit input_lengths {steps.tolist()} and "
            f"target_lengths {sizes.tolist()}; pass it as (time, batch, classes)"
        )
    rows = targets.split(sizes.tolist()) if targets.ndim == 1 and log_probs.ndim == 3 else aiograd.atleast_2d(targets)
    labels = sizes.new_full((len(sizes), 2 * int(sizes.max()) + 1), blank).long()  # with a blank around each
    for at, (row, size) in enumerate(zip(rows, sizes.tolist(), strict=True)):
        if not 0 <= size <= len(row):
            raise RuntimeError(f"aiograd's ctc_loss: target {at} has {len(row)} labels, so its length cannot be {size}")
        labels[at, 1 : 2 * size : 2] = row[:size]
    must_pass_blank = labels == F.pad(labels, (2, 0), value=blank)[:, :-2]
    paths = F.pad(scores.new_zeros(len(labels), 1), (0, labels.shape[1] - 1), value=_NEVER)
    for step, emitted in enumerate(scores.gather(2, labels.expand(len(scores), -1, -1)).unbind()):
        earlier = F.pad(paths, (2, 0), value=_NEVER)
        ways = aiograd.stack([paths, earlier[:, 1:-1], earlier[:, :-2].masked_fill(must_pass_blank, _NEVER)])
        paths = aiograd.where((step < steps)[:, None], ways.logsumexp(0) + emitted, paths)
    ends = aiograd.stack([2 * sizes, 2 * sizes + 1], 1).long()
    losses = -F.pad(paths, (1, 0), value=_NEVER).gather(1, ends).logsumexp(1)
    losses = losses.masked_fill(losses > -_NEVER / 2, 0 if zero_infinity else math.inf)
    if reduction == "mean":
        return (losses / sizes.clamp_min(1)).mean()
    return losses if reduction == "none" and log_probs.ndim == 3 else losses.sum()


class CTCLoss(Stateless, function=ctc_loss):
    """Minus the log-probability of a target, over all its alignments with the input."""

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__(blank=blank, reduction=reduction, zero_infinity=zero_infinity)

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        return self._call(log_probs, targets, input_lengths, target_lengths)
