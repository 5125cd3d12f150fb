"""Losses as layers. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

from aiograd._tensor import Tensor
from aiograd.nn import functional as F
from aiograd.nn._stateless import Stateless


class _Loss(Stateless):
    """Its weights are buffers, so that they move and are saved with a model."""

    def __init__(self, buffers: dict[str, Tensor | None], **settings: Any) -> None:
        """The weights are buffers, so that `to` and state dicts include them."""
        super().__init__(**settings)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self._weight_names = tuple(buffers)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._call(input, target, **{name: getattr(self, name) for name in self._weight_names})


class _Unweighted(_Loss):
    """A loss whose only setting is `reduction`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__({}, reduction=reduction)


class MSELoss(_Unweighted, function=F.mse_loss):
    """The squared difference."""


class L1Loss(_Unweighted, function=F.l1_loss):
    """The absolute difference."""


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    """The absolute difference, rounded off to a parabola below `beta`."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__({}, reduction=reduction, beta=beta)


class HuberLoss(_Loss, function=F.huber_loss):
    """Half the squared difference up to `delta`, and linear beyond."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__({}, reduction=reduction, delta=delta)


class KLDivLoss(_Loss, function=F.kl_div):
    """The Kullback-Leibler divergence, from log-probabilities. `reduction="batchmean"` gives it per sample."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__({}, reduction=reduction, log_target=log_target)


class NLLLoss(_Loss, function=F.nll_loss):
    """Minus the log-probability of the target class, from log-probabilities."""

    def __init__(self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__({"weight": weight}, ignore_index=ignore_index, reduction=reduction)


class CrossEntropyLoss(_Loss, function=F.cross_entropy):
    """Cross entropy, from logits. Targets are class numbers or probabilities."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        settings = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
        super().__init__({"weight": weight}, **settings)


class BCELoss(_Loss, function=F.binary_cross_entropy):
    """Binary cross entropy, from probabilities."""

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__({"weight": weight}, reduction=reduction)


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits):
    """Binary cross entropy, from logits. `pos_weight` scales the positive examples' share."""

    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        super().__init__({"weight": weight, "pos_weight": pos_weight}, reduction=reduction)
