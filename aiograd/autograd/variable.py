"""`Variable`, which older PyTorch code wraps its tensors in."""

from __future__ import annotations

from types import SimpleNamespace

from aiograd._ops.core.arguments import data_of
from aiograd._tensor import Tensor
from aiograd.autograd._passes import queue_callback

__all__ = ["Variable"]


class _EveryTensor(type):
    """Makes every Tensor an instance of `Variable`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_EveryTensor):
    """`Variable(data, requires_grad)` is `data.detach().requires_grad_(requires_grad)`."""

    # PyTorch has no other way to `queue_callback`, so code written for it comes through here.
    _execution_engine = SimpleNamespace(queue_callback=queue_callback)

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:  # type: ignore[misc]
        data_of(data, "Variable", "data")
        return data.detach().requires_grad_(requires_grad)
