"""Padding the last dimensions of a tensor. Negative amounts crop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase, wrap
from aiograd._kernels.copying import copy_into
from aiograd._kernels.slabs import empty
from aiograd._ops.copies import as_source, clone, concatenate
from aiograd._ops.core.arguments import as_ints, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.indexing import getitem, take
from aiograd._values.dtypes import Array, Shape

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_Margins = Sequence[tuple[int, int]]  # before and after, for every dimension


def _kept(shape: Shape, margins: _Margins) -> tuple[Any, ...]:
    """The part of an array that negative margins leave."""
    return (*(slice(max(-low, 0), max(size + min(high, 0), 0)) for size, (low, high) in zip(shape, margins)), ...)


def _negated(margins: _Margins) -> _Margins:
    return [(-low, -high) for low, high in margins]


def _surround(x: Array, margins: _Margins, fill: float) -> Array:
    shape = tuple(size + low + high for size, (low, high) in zip(x.shape, margins))
    result = copy_into(empty(x, *shape), x.dtype.type(fill))
    copy_into(result[_kept(shape, _negated(margins))], x[_kept(x.shape, margins)])
    return result


# For rules too.
constant_pad: Op = Op("constant_pad_nd", _surround, x=lambda g, margins: constant_pad(g, _negated(margins), 0))


def _sources(mode: str, positions: Array, size: int) -> Array:
    """Which element each position outside of `range(size)` repeats."""
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(positions))
    return positions.clip(0, size - 1) if mode == "replicate" else positions % size


def _extend(x: Tensor, axis: int, low: int, high: int, mode: str) -> Tensor:
    before = (slice(None),) * axis
    if mode == "circular":  # it wraps around what is left after cropping
        x = getitem(x, (*before, *_kept(x._data.shape[axis:], [(low, high)])))
        low, high = max(low, 0), max(high, 0)
    size = x._data.shape[axis]
    limit = {"reflect": size - 1, "circular": size}.get(mode, max(low, high) if size else 0)
    if max(low, high) > limit or size + low + high < 1:
        raise RuntimeError(
            f"pad: a dimension of size {size} cannot take ({low}, {high}) in mode {mode!r}; each must be at most "
            f"{limit}, and something must be left"
        )

    def border(start: int, stop: int) -> list[Tensor]:
        sources = wrap(_sources(mode, np.arange(start, max(start, stop)), size), x._device)
        return [take(x, (*(False,) * axis, True), sources)] if start < stop else []

    middle = getitem(x, (*before, *_kept((size,), [(low, high)])))
    return concatenate(axis, *border(-low, min(0, size + high)), middle, *border(max(size, -low), size + high))


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Add `pad[0]` and `pad[1]` elements around the last dimension, `pad[2]` and `pad[3]` around the one before...

    They hold `value`, or with a `mode` of "reflect", "replicate" or "circular", elements of the input.
    """
    shape, amounts = data_of(input, "pad").shape, as_ints((pad,), "pad", "pad")
    padded = len(amounts) // 2
    if len(amounts) % 2 or padded > len(shape):
        raise RuntimeError(f"pad: got {amounts} for shape {shape}; give a pair for each of its last dimensions")
    margins = [(0, 0)] * (len(shape) - padded) + list(zip(amounts[::2], amounts[1::2]))[::-1]
    if mode == "constant":
        if any(size + min(low, 0) + min(high, 0) < 0 for size, (low, high) in zip(shape, margins)):
            raise RuntimeError(f"pad: {amounts} crops more than there is of shape {shape}")
        fill = value.item() if isinstance(value, TensorBase) else 0 if value is None else value
        return constant_pad(input, margins, as_source("pad", fill, input)._data.item())
    if mode not in ("reflect", "replicate", "circular"):
        raise NotImplementedError(f"pad: mode must be 'constant', 'reflect', 'replicate' or 'circular', got {mode!r}")
    if value:
        raise RuntimeError(f"pad: mode {mode!r} repeats the input, so it takes no value; got {value}")
    if len(shape) - padded not in (1, 2):
        raise NotImplementedError(
            f"pad: mode {mode!r} pads all but the first one or two dimensions; got {amounts} for shape {shape}"
        )
    result = input
    for axis, (low, high) in enumerate(margins):
        if low or high:
            result = _extend(result, axis, low, high, mode)
    return clone(input) if result is input else result
