"""Layers that pad the last one, two or three dimensions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from aiograd._ops.nn.padding import pad
from aiograd._tensor import Tensor
from aiograd.nn._module import Module


class _Padding(Module):
    """`padding` is one amount for every side, or a pair for each dimension, from the last."""

    _shown = ("padding",)
    _dimensions: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value: float | None = None

    def __init_subclass__(cls, dimensions: int = 0, mode: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if dimensions:
            cls._dimensions, cls._mode = dimensions, mode or cls._mode

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Iterable) else (padding,) * 2 * self._dimensions

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)


class _ConstantPadding(_Padding):
    """With a value to pad with."""

    _shown = ("padding", "value")  # type: ignore[assignment]

    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPadding, dimensions=1):
    """Pads a sequence with `value`."""


class ConstantPad2d(_ConstantPadding, dimensions=2):
    """Pads an image with `value`."""


class ConstantPad3d(_ConstantPadding, dimensions=3):
    """Pads a volume with `value`."""


class ZeroPad1d(_Padding, dimensions=1):
    """Pads a sequence with zeros."""


class ZeroPad2d(_Padding, dimensions=2):
    """Pads an image with zeros."""


class ZeroPad3d(_Padding, dimensions=3):
    """Pads a volume with zeros."""


class ReflectionPad1d(_Padding, dimensions=1, mode="reflect"):
    """Pads a sequence with its mirror image."""


class ReflectionPad2d(_Padding, dimensions=2, mode="reflect"):
    """Pads an image with its mirror image."""


class ReflectionPad3d(_Padding, dimensions=3, mode="reflect"):
    """Pads a volume with its mirror image."""


class ReplicationPad1d(_Padding, dimensions=1, mode="replicate"):
    """Pads a sequence with its edges."""


class ReplicationPad2d(_Padding, dimensions=2, mode="replicate"):
    """Pads an image with its edges."""


class ReplicationPad3d(_Padding, dimensions=3, mode="replicate"):
    """Pads a volume with its edges."""


class CircularPad1d(_Padding, dimensions=1, mode="circular"):
    """Pads a sequence with its other side."""


class CircularPad2d(_Padding, dimensions=2, mode="circular"):
    """Pads an image with its other side."""


class CircularPad3d(_Padding, dimensions=3, mode="circular"):
    """Pads a volume with its other side."""
