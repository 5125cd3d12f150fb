"""Parameters as tensors, and products that stay right where a probability is 0."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

from aiograd._ops.choices import where
from aiograd._ops.factories import tensor
from aiograd._tensor import Tensor
from aiograd._tensor.values import Size
from aiograd._values.dtypes import Shape, get_default_dtype


def as_tensors(owner: str, values: Sequence[Any]) -> list[Tensor]:
    """Numbers become like the first float tensor."""
    tensors = [each for each in values if isinstance(each, Tensor)]
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), get_default_dtype())
    device = tensors[0].device if tensors else "cpu"
    for each in values:
        if not isinstance(each, Tensor | Real):
            raise ValueError(f"{owner}: expected tensors or numbers, got {type(each).__name__}; use aiograd.tensor")
    return [each if isinstance(each, Tensor) else tensor(float(each), dtype=dtype, device=device) for each in values]


def as_floats(owner: str, *values: Any) -> list[Tensor]:
    """`as_tensors`, with integer tensors converted too."""
    tensors = as_tensors(owner, values)
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), get_default_dtype())
    return [each if each.is_floating_point() else each.to(dtype) for each in tensors]


def as_size(owner: str, argument: str, shape: Sequence[int]) -> Size:
    try:
        return Size(shape)
    except TypeError:
        raise TypeError(f"{owner}: {argument} must be a tuple of sizes, got {shape!r}") from None


def expanded(value: Tensor, shape: Shape) -> Tensor:
    """The tensor itself if it has the shape, since a view would stay behind when a step replaces its array."""
    return value if value._data.shape == shape else value.expand(shape)


def weighted(weight: Tensor, logarithm: Tensor) -> Tensor:
    """The product, in which a weight of 0 beats an infinity, also in the gradient."""
    return weight * where((weight == 0) & logarithm.isinf(), 0, logarithm)


def weighted_log(weight: Tensor, value: Tensor) -> Tensor:
    """`xlogy`, with a finite gradient where both are 0."""
    return weight * where((weight == 0) & (value == 0), 1, value).log()


def shown(value: Any) -> str:
    """For a `repr`: a number's value, or a tensor's shape."""
    if not isinstance(value, Tensor):
        return str(value)
    if value.numel() == 1:
        try:
            return str(value.detach() if value.ndim else value.item())
        except RuntimeError:  # under vmap it has many values
            pass
    return str(value.shape)
