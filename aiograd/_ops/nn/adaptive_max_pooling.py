"""Adaptive max pooling: the windows are laid side by side at one size, and then pooled in the plain way."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, overload

from aiograd._ops import indexing
from aiograd._ops.factories import arange
from aiograd._ops.nn.max_pooling import max_over
from aiograd._ops.nn.windows import OutputSize, Windows, adaptive_sizes
from aiograd._ops.views import reshape
from aiograd._values.devices import Device

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _members(length: int, count: int, longest: int, device: Device) -> Tensor:
    """The positions in each window in turn. A shorter window repeats its last one."""
    numbers = arange(count, device=device).unsqueeze(1)
    first, last = numbers * length // count, ((numbers + 1) * length - 1) // count
    return reshape((first + arange(longest, device=device)).minimum(last), -1)


def _pool(spatial: int, input: Tensor, output_size: OutputSize, return_indices: bool) -> Tensor | tuple[Tensor, Tensor]:
    op = f"adaptive_max_pool{spatial}d"
    size, counts = zip(*adaptive_sizes(op, spatial, input, output_size))
    origins = reshape(arange(math.prod(size), device=input._device), size) if return_indices else None
    kernel, leading = [], input._data.ndim - spatial
    for axis, (length, count) in enumerate(zip(size, counts)):
        kernel.append((length + 2 * count - math.gcd(length, count) - 1) // count if count else 1)
        if count and length % count:
            members = _members(length, count, kernel[-1], input._device)
            input = indexing.take(input, (*(False,) * (leading + axis), True), members)
            origins = None if origins is None else indexing.take(origins, (*(False,) * axis, True), members)
    windows = Windows(tuple(kernel), tuple(kernel), (1,) * spatial, (0,) * spatial, counts)
    result, indices = max_over(op, input, windows, return_indices)
    return result if origins is None else (result, indexing.take(reshape(origins, -1), (True,), indices))


@overload
def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: Literal[False] = ...) -> Tensor: ...
@overload
def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = ...) -> Any: ...
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The maxima of windows that together cover the last dimension; with `return_indices`, also where they are."""
    return _pool(1, input, output_size, return_indices)


@overload
def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: Literal[False] = ...) -> Tensor: ...
@overload
def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = ...) -> Any: ...
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The maxima of windows that together cover an image; with `return_indices`, also where they are."""
    return _pool(2, input, output_size, return_indices)


@overload
def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: Literal[False] = ...) -> Tensor: ...
@overload
def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = ...) -> Any: ...
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The maxima of windows that together cover a volume; with `return_indices`, also where they are."""
    return _pool(3, input, output_size, return_indices)
