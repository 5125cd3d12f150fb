"""The tensors that a module registers as its weights."""

from __future__ import annotations

from typing import Self

from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.view_link import retyped
from aiograd._ops.factories import empty
from aiograd._tensor import Tensor
from aiograd._tensor.ties import note_parameter

__all__ = ["Buffer", "Parameter"]


class Parameter(Tensor):
    """A leaf on the memory of `data`. Assigned to an attribute of a module, it becomes one of its `parameters()`."""

    __slots__ = ()
    _gives_plain_results = _is_parameter = True

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        source = empty(0) if data is None else data
        data_of(source, "Parameter", "data")
        parameter = retyped(source.detach().requires_grad_(requires_grad), cls)
        note_parameter(parameter)
        return parameter

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class _Marked(type):
    """The type of `Buffer`, whose instances are plain tensors with a mark."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and vars(instance).get("_is_buffer", False)


class Buffer(Tensor, metaclass=_Marked):
    """A tensor on the memory of `data`. Assigned to an attribute of a module, it becomes one of its `buffers()`."""

    __slots__ = ()

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        source = empty(0) if data is None else data
        data_of(source, "Buffer", "data")
        buffer = source.detach().requires_grad_(source.requires_grad)
        vars(buffer).update(_is_buffer=True, persistent=persistent)
        return buffer  # type: ignore[return-value]
