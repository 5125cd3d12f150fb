"""Forms that PyTorch has deprecated, and that published optimizers and losses still use."""

from __future__ import annotations

import functools
import inspect
from abc import ABCMeta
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


def _reduction(size_average: bool | None, reduce: bool | None) -> str | None:
    if size_average is None and reduce is None:
        return None
    return "none" if reduce is not None and not reduce else "mean" if size_average is None or size_average else "sum"


def taking_size_average(loss: Callable[..., None]) -> Callable[..., None]:
    """A loss's constructor with the two flags that `reduction` replaced, and PyTorch's order around them."""
    parameters = inspect.signature(loss).parameters
    between = [name for name in ("ignore_index", "eps") if name in parameters and "swap" not in parameters]
    after = [name for name in ("pos_weight", "label_smoothing", "log_target", "beta") if name in parameters]
    before = [name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY]
    order = [*before, "size_average", *between, "reduce", "reduction", *after]

    @functools.wraps(loss)
    def call(*args: Any, **kwargs: Any) -> None:
        if len(args) > len(order):
            raise TypeError(f"aiograd's {type(args[0]).__name__} takes only {order[1:]}, got {len(args) - 1} arguments")
        kwargs = dict(**dict(zip(order[len(before) :], args[len(before) :])), **kwargs)
        if reduction := _reduction(kwargs.pop("size_average", None), kwargs.pop("reduce", None)):
            kwargs["reduction"] = reduction
        loss(*args[: len(before)], **kwargs)

    return call


def taking_placement_last(constructor: Callable[..., None]) -> Callable[..., None]:
    """`device` and `dtype` by position, as subclasses of layers pass them on."""
    count = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in inspect.signature(constructor).parameters.values())

    @functools.wraps(constructor)
    def call(*args: Any, **kwargs: Any) -> None:
        placement = dict(zip(("device", "dtype"), args[count:]))
        constructor(*args[:count], *args[count + 2 :], **placement, **kwargs)

    return call


def remove_norm(module: nn.Module, name: str = "weight") -> nn.Module:
    return nn.utils.parametrize.remove_parametrizations(module, name)


class _Loss(nn.Module, metaclass=ABCMeta):
    """A base for losses of one's own. aiograd's losses count as instances of it."""

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = _reduction(size_average, reduce) or reduction


class _WeightedLoss(_Loss):
    """One with a weight for each class."""

    def __init__(self, weight: Tensor | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("weight", weight)


for _name in nn.__all__:
    if _name.endswith("Loss"):
        _Loss.register(getattr(nn, _name))
