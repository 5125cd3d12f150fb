"""Losses and distances as layers. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

from aiograd._tensor import Tensor
from aiograd.nn import functional as F
from aiograd.nn._module import Module
from aiograd.nn._stateless import Stateless


class _Loss(Stateless):
    """Its weights are buffers, so that they move and are saved with a model."""

    def __init__(self, buffers: dict[str, Tensor | None], **settings: Any) -> None:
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


class SoftMarginLoss(_Unweighted, function=F.soft_margin_loss):
    """The logistic loss, for targets of 1 or -1."""


class MultiLabelSoftMarginLoss(_Loss, function=F.multilabel_soft_margin_loss):
    """Binary cross entropy, from logits, averaged over the classes."""

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__({"weight": weight}, reduction=reduction)


class HingeEmbeddingLoss(_Loss, function=F.hinge_embedding_loss):
    """Wants a distance of 0 where the target is 1, and of at least `margin` where it is -1."""

    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__({}, margin=margin, reduction=reduction)


class PoissonNLLLoss(_Loss, function=F.poisson_nll_loss):
    """Minus the log-likelihood of counts, from the logarithm of their rate, or without `log_input` from the rate."""

    def __init__(
        self, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: str = "mean"
    ) -> None:
        super().__init__({}, log_input=log_input, full=full, eps=eps, reduction=reduction)


class GaussianNLLLoss(Stateless, function=F.gaussian_nll_loss):
    """Minus the log-likelihood of the target, from the mean and the variance of a normal distribution."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(full=full, eps=eps, reduction=reduction)

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Tensor:
        return self._call(input, target, var=var)


class _PairLoss(Stateless):
    """Its target, 1 or -1, says how two inputs should relate."""

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return self._call(input1, input2, target)


class MarginRankingLoss(_PairLoss, function=F.margin_ranking_loss):
    """Wants the first input higher by `margin` where the target is 1, and the second where it is -1."""


class CosineEmbeddingLoss(_PairLoss, function=F.cosine_embedding_loss):
    """Wants a cosine of 1 where the target is 1, and of at most `margin` where it is -1."""


class TripletMarginLoss(Stateless, function=F.triplet_margin_loss):
    """Wants the negative example `margin` further from the anchor than the positive one."""

    def __init__(
        self, margin: float = 1.0, p: float = 2.0, eps: float = 1e-6, swap: bool = False, *, reduction: str = "mean"
    ) -> None:
        if margin <= 0:
            raise ValueError(f"TripletMarginLoss: margin must be positive, got {margin}")
        super().__init__(margin=margin, p=p, eps=eps, swap=swap, reduction=reduction)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return self._call(anchor, positive, negative)


class CosineSimilarity(Stateless, function=F.cosine_similarity):
    """The cosine of the angle between vectors along `dim`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__(dim=dim, eps=eps)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self._call(x1, x2)


class PairwiseDistance(Module):
    """The `p`-norm distance between vectors along the last dimension."""

    _shown = ("norm", "eps", "keepdim")

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
