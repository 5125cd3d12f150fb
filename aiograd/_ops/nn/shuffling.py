"""Moving channels into the height and width of an image, and back."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from aiograd._kernels.copying import copied
from aiograd._kernels.slabs import reshaped
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._ops.core.declare import Op
from aiograd._values.dtypes import Array, Shape

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _shuffled(x: Array, factor: int) -> Array:
    *batch, channels, height, width = x.shape
    blocks = reshaped(x, (math.prod(x.shape[:-2]) // factor**2, factor, factor, height, width))
    moved = copied(blocks.transpose(0, 3, 1, 4, 2))
    return moved.reshape(*batch, channels // factor**2, height * factor, width * factor)


def _unshuffled(x: Array, factor: int) -> Array:
    *batch, channels, height, width = x.shape
    blocks = reshaped(x, (math.prod(x.shape[:-2]), height // factor, factor, width // factor, factor))
    moved = copied(blocks.transpose(0, 2, 4, 1, 3))
    return moved.reshape(*batch, channels * factor**2, height // factor, width // factor)


_shuffle: Op = Op("pixel_shuffle", _shuffled, x=lambda g, factor: _unshuffle(g, factor), linear=True)
_unshuffle: Op = Op("pixel_unshuffle", _unshuffled, x=lambda g, factor: _shuffle(g, factor), linear=True)


def _checked(op: str, input: Tensor, argument: str, factor: int) -> tuple[Shape, int]:
    shape, factor = data_of(input, op).shape, as_int(factor, op, argument)
    if len(shape) < 3 or factor < 1:
        raise RuntimeError(
            f"{op}: input must be (..., channels, height, width) and {argument} positive; got {shape} and {factor}"
        )
    return shape, factor


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., channels * r * r, height, width) as (..., channels, height * r, width * r), for a factor of r."""
    shape, factor = _checked("pixel_shuffle", input, "upscale_factor", upscale_factor)
    if shape[-3] % factor**2:
        raise RuntimeError(f"pixel_shuffle: the channels of shape {shape} must be a multiple of {factor} * {factor}")
    return _shuffle(input, factor)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    shape, factor = _checked("pixel_unshuffle", input, "downscale_factor", downscale_factor)
    if shape[-2] % factor or shape[-1] % factor:
        raise RuntimeError(f"pixel_unshuffle: the height and width of shape {shape} must be multiples of {factor}")
    return _unshuffle(input, factor)
