"""Forms that PyTorch has deprecated, and that published optimizers and losses still use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from aiograd import Tensor, linalg, nn


class Svd(NamedTuple):
    """With V itself, where `linalg.svd` gives its transpose."""

    U: Tensor
    S: Tensor
    V: Tensor


def svd(input: Tensor, some: bool = True) -> Svd:
    left, values, right = linalg.svd(input, full_matrices=not some)
    return Svd(left, values, right.mT)


def qr(input: Tensor, some: bool = True) -> Any:
    return linalg.qr(input, "reduced" if some else "complete")


def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(input, upper=upper)


def taking_scale_first(method: Callable[..., Tensor], keyword: str, tensors: int) -> Callable[..., Tensor]:
    """`x.add_(0.1, y)` for `x.add_(y, alpha=0.1)`."""

    @functools.wraps(method)
    def call(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) > tensors:
            return method(self, *args[1:], **{keyword: float(args[0])}, **kwargs)
        return method(self, *args, **kwargs)

    return call


class _Loss(nn.Module):
    """A base for losses of one's own. aiograd's losses do not derive from it."""

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__()
        if size_average is not None or reduce is not None:
            reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        self.reduction = reduction


class _WeightedLoss(_Loss):
    """One with a weight for each class."""

    def __init__(self, weight: Tensor | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("weight", weight)
