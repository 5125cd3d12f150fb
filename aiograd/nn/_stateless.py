"""The base of layers that only remember the keywords of one function in `nn.functional`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from aiograd._tensor import Tensor
from aiograd.nn._module import Module


class Stateless(Module):
    """`class ReLU(Stateless, function=F.relu)`. The settings become attributes, which each call reads afresh."""

    _function: ClassVar[Callable[..., Tensor]]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls._function = function

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        vars(self).update(settings, _shown=tuple(settings))

    def _call(self, *inputs: Tensor, **keywords: Any) -> Tensor:
        for name in self._shown:
            keywords[name] = getattr(self, name)
        return type(self)._function(*inputs, **keywords)


class OneInput(Stateless):
    """Its function takes one tensor."""

    def forward(self, input: Tensor) -> Tensor:
        return self._call(input)
