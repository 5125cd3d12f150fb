"""The tensors that a module registers as its weights."""

from __future__ import annotations

from typing import Self

from aiograd._ops.core.arguments import data_of
from aiograd._ops.factories import empty
from aiograd._tensor import Tensor
from aiograd._tensor.ties import note_parameter

__all__ = ["Parameter"]


class Parameter(Tensor):
    """A leaf on the memory of `data`. Assigned to an attribute of a module, it becomes one of its `parameters()`."""

    __slots__ = ()
    _gives_plain_results = _is_parameter = True

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        source = empty(0) if data is None else data
        data_of(source, "Parameter", "data")
        parameter = source.detach().requires_grad_(requires_grad)
        parameter.__class__ = cls
        note_parameter(parameter)
        return parameter  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
