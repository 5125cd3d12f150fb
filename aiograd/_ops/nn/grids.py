"""Sampling images and volumes at the points of a grid, whose coordinates run from -1 to 1."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._ops import indexing
from aiograd._ops.choices import where
from aiograd._ops.copies import cat, detach, stack
from aiograd._ops.core.arguments import as_ints, check_same_dtype, float_data_of
from aiograd._ops.core.pointwise import pointwise
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.factories import arange
from aiograd._ops.nn.interpolation import neighbour_weights
from aiograd._ops.views import broadcast, reshape, unbind
from aiograd._values.dtypes import int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_OP = "grid_sample"

# The weight of the nearest input. It depends on the point, so that a grid gets its gradient of zeros.
_one = pointwise(_OP, lambda x: np.ones_like(x), x=lambda g: np.zeros_like(g))


class _Tap(NamedTuple):
    """For each point, one of the inputs around it along one dimension."""

    offset: Tensor  # in the flattened image; 0 where it is outside
    is_inside: Tensor
    weight: Tensor


def _padded(points: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    """The points inside the input that stand for these. On the border and beyond it, the slope is 0."""
    if padding_mode == "zeros":
        return points
    if padding_mode == "reflection" and size > 1:
        edge, period = (0.0, 2 * (size - 1)) if align_corners else (-0.5, 2 * size)
        phase = (points - edge).abs().fmod(period)
        points = where(phase < period / 2, phase, period - phase) + edge
    return where(points > 0, where(points < size - 1, points, size - 1), 0)


def _taps(coordinates: Tensor, size: int, step: int, mode: str, padding_mode: str, align_corners: bool) -> list[_Tap]:
    points = (coordinates + 1) * ((size - 1) / 2) if align_corners else (coordinates + 1) * (size / 2) - 0.5
    if mode != "bicubic":  # which pads each of its taps instead
        points = _padded(points, size, padding_mode, align_corners)
    base = detach(points).round() if mode == "nearest" else detach(points).floor()
    weights = {0: _one(points)} if mode == "nearest" else neighbour_weights(points - base, mode == "bicubic")
    taps = []
    for offset, weight in weights.items():
        place = _padded(base + offset, size, padding_mode, align_corners) if mode == "bicubic" else base + offset
        is_inside = (place >= 0) & (place < size)
        taps.append(_Tap(cast(where(is_inside, place, 0), int64) * step, is_inside, weight))
    return taps


def _check_sampling(input: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f"{_OP}: mode must be 'bilinear', 'nearest' or 'bicubic', got {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"{_OP}: padding_mode must be 'zeros', 'border' or 'reflection', got {padding_mode!r}")
    shape, points = float_data_of(input, _OP).shape, float_data_of(grid, _OP, "grid").shape
    check_same_dtype(_OP, input=input, grid=grid)
    if len(shape) not in (4, 5) or 0 in shape[2:]:
        raise RuntimeError(f"{_OP}: input must be (batch, channels) and 2 or 3 more sizes above 0, got shape {shape}")
    if len(points) != len(shape) or (points[0], points[-1]) != (shape[0], len(shape) - 2):
        raise RuntimeError(
            f"{_OP}: for input of shape {shape}, grid must have the shape ({shape[0]}, the output's {len(shape) - 2} "
            f"sizes, {len(shape) - 2}); got {points}"
        )
    if mode == "bicubic" and len(shape) == 5:
        raise RuntimeError(f"{_OP}: mode 'bicubic' is for images, but input has shape {shape}; use 'bilinear'")


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """The values of images or volumes at the points in `grid`, which is (batch, *output size, coordinates).

    Args:
        grid: x, y and perhaps z, each from -1 to 1; x runs along the input's last dimension.
        mode: "bilinear", "nearest", or for images "bicubic".
        padding_mode: what lies outside: "zeros", the "border", or a "reflection".
        align_corners: -1 and 1 are the centres of the outermost elements, rather than their outer edges.
    """
    _check_sampling(input, grid, mode, padding_mode)
    batch, channels, *size = input._data.shape
    area, options = math.prod(size), (mode, padding_mode, bool(align_corners))
    taps = [
        _taps(coordinates, size[axis], math.prod(size[axis + 1 :]), *options)
        for axis, coordinates in enumerate(reversed(unbind(widened(grid), -1)))
    ]
    # A row of channels for each place, since rows are quick to gather, and a row of zeros for all that is outside.
    table = reshape(widened(input).movedim(1, -1), (batch * area, channels))
    table = cat([table, table.new_zeros(1, channels)])
    starts = reshape(arange(batch, device=input._device) * area, (batch, *(1,) * len(size)))
    total: Any = None
    for corner in itertools.product(*taps):
        offsets, are_inside, weights = zip(*corner)
        rows = where(functools.reduce(operator.and_, are_inside), sum(offsets, starts), batch * area)
        term = indexing.take(table, (True,), rows) * functools.reduce(operator.mul, weights).unsqueeze(-1)
        total = term if total is None else total + term
    return cast(total.movedim(-1, 1).contiguous(), input._data.dtype)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` gives an output of shape `size`, moved by a batch of 2x3 or 3x4 matrices."""
    op = "affine_grid"
    shape, wanted = float_data_of(theta, op, "theta").shape, as_ints((size,), op)
    if len(wanted) not in (4, 5):
        raise NotImplementedError(f"{op}: size must be the shape of a batch of images or volumes, got {wanted}")
    batch, _, *lengths = wanted
    if shape != (fitting := (batch, len(lengths), len(lengths) + 1)) or min(wanted) < 1:
        raise ValueError(f"{op}: size {wanted} must be positive, and theta of shape {fitting}; got shape {shape}")
    wide, coordinates = widened(theta), []
    for after, length in enumerate(reversed(lengths)):
        steps = arange(1 - length, length, 2, dtype=wide.dtype, device=theta._device)
        line = steps / (max(length - 1, 1) if align_corners else length)
        coordinates.append(broadcast(reshape(line, (length, *(1,) * after)), tuple(lengths)))
    points = reshape(stack([*coordinates, wide.new_ones(lengths)], -1), (-1, len(lengths) + 1))
    return cast(reshape(points.matmul(wide.mT), (batch, *lengths, len(lengths))), theta._data.dtype)
