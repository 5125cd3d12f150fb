"""Helpers for writing a distribution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any, Generic, Self, TypeVar, overload

from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.inspecting import finfo
from aiograd._ops.random import randn
from aiograd._tensor import Tensor
from aiograd._values.devices import DeviceLike
from aiograd._values.dtypes import DType
from aiograd._values.mode import changed_mode, current_mode
from aiograd.distributions._operands import as_tensors, expanded

__all__ = ["broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits"]

T = TypeVar("T")


def broadcast_all(*values: Tensor | float) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers get the dtype of the first float tensor, or else the default one."""
    tensors = as_tensors("broadcast_all", values)
    shape = broadcast_shape("broadcast_all", *[each.shape for each in tensors])
    return tuple([expanded(each, shape) for each in tensors])


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities that keep the dtype's epsilon away from 0 and 1."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The logarithms of `clamp_probs(probs)`, or with `is_binary` their log-odds."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The softmax over the last dimension, or with `is_binary` the sigmoid."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


class lazy_property(Generic[T]):
    """A property that is computed on first use and then kept. It has a history even if that use was under `no_grad`."""

    def __init__(self, wrapped: Callable[[Any], T]) -> None:
        self.wrapped = wrapped
        update_wrapper(self, wrapped)  # type: ignore[arg-type]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if current_mode().inference:  # such a value could get no history
            return self.wrapped(instance)
        with changed_mode(grad=True):
            value = self.wrapped(instance)
        setattr(instance, self.wrapped.__name__, value)
        return value


# PyTorch's subclasses use these two by these names.
def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    return value.sum(tuple(range(-dim, 0))) if dim else value


def _standard_normal(shape: Sequence[int], dtype: DType, device: DeviceLike) -> Tensor:
    return randn(shape, dtype=dtype, device=device)
