"""The windows of an array laid out as columns, and the transpose of that: for convolution, `unfold` and `fold`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels.slabs import empty, zeros
from aiograd._kernels.tiles import LONG
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.nn.windows import FEW_TAPS, Sizes, Windows, per_dimension, slide, spatial_size
from aiograd._ops.views import reshape
from aiograd._values.dtypes import Array, Shape

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_ALL = slice(None)
_LARGE_TAP = 1 << 13  # elements
_WORTH_STAGGERING = 1 << 17  # elements


class _Shift(NamedTuple):
    """One tap, where windows and data have rows of one length: a single run of the flattened data."""

    tap: int
    in_data: slice
    in_windows: slice
    padding: list[tuple[Any, ...]]  # the windows in which the tap is outside the data, so that the run wraps around


class _Phase(NamedTuple):
    """The elements that lie a stride apart, and the taps that meet them. Among those, the windows have stride 1."""

    elements: tuple[Any, ...]
    shifts: list[_Shift]


def _shift(tap: int, offsets: Shape, size: Shape, count: Shape) -> _Shift:
    distance = sum(offset * math.prod(size[axis + 1 :]) for axis, offset in enumerate(offsets))
    start = max(-distance, 0)
    stop = max(start, min(math.prod(count), math.prod(size) - distance))
    padding = [
        (_ALL, _ALL, *(_ALL,) * axis, outside)
        for axis, offset in enumerate(offsets)
        for outside in (slice(max(-offset, 0)), slice(max(size[axis] - offset, 0), None))
        if range(count[axis])[outside]
    ]
    return _Shift(tap, slice(start + distance, stop + distance), slice(start, stop), padding)


@functools.lru_cache(256)
def _phases_of(windows: Windows, size: Shape) -> list[_Phase] | None:
    """NumPy moves one long run several times faster than its rows one by one. None if the rows do not line up."""
    if math.prod(windows.kernel) > FEW_TAPS:
        return None
    places = [[divmod(at * gap - pad, step) for at in range(n)] for n, step, gap, pad, _ in zip(*windows)]
    by_start: dict[Shape, dict[int, Shape]] = {}
    for tap, place in enumerate(itertools.product(*places)):
        offsets, starts = zip(*place)
        by_start.setdefault(starts, {})[tap] = offsets
    phases = []
    for starts, taps in by_start.items():
        rows, *rest = map(range, starts, size, windows.stride)
        if tuple(map(len, rest)) != windows.count[1:]:
            return None
        reach = [offsets[0] for offsets in taps.values()]
        skipped = max(min(reach), 0)
        rows = rows[skipped : max(max(reach) + windows.count[0], 0)]  # a piece of a sample meets only some
        kept = (len(rows), *windows.count[1:])
        shifts = [_shift(tap, (first - skipped, *other), kept, windows.count) for tap, (first, *other) in taps.items()]
        phases.append(_Phase((..., *(slice(each.start, each.stop, each.step) for each in (rows, *rest))), shifts))
    return phases


def _is_large(by_tap: Array) -> bool:
    """Whether a further pass over a tap can make up for its calls."""
    return type(by_tap) is np.ndarray and by_tap[0].size >= _LARGE_TAP


def _phases(x: Array, by_tap: Array, windows: Windows) -> list[_Phase] | None:
    return _phases_of(windows, x.shape[2:]) if max(windows.stride) == 1 or _is_large(by_tap) else None


def _flat(images: Array) -> Array:
    return images.reshape(*images.shape[:2], math.prod(images.shape[2:]))


def staggered(like: Array, rows: int, width: int) -> Array:
    """An empty matrix. Rows that lie a multiple of 2 KiB apart would compete for a few sets of the cache."""
    if rows * width < _WORTH_STAGGERING or width * like.itemsize % 2048 or type(like) is not np.ndarray:
        return empty(like, rows, width)
    return empty(like, rows, width + 16)[:, :width]


def columns_of(x: Array, windows: Windows) -> Array:
    """(channels, taps, samples, *positions), so that every copy moves whole rows of the input."""
    shape = x.shape[1], math.prod(windows.kernel), len(x), *windows.count
    columns = staggered(x, shape[0] * shape[1], math.prod(shape[2:])).reshape(shape)
    by_tap = columns.swapaxes(0, 1)
    if phases := _phases(x, by_tap, windows):
        for elements, shifts in phases:
            source = _flat(x[elements].copy() if max(windows.stride) > 1 else x[elements]).swapaxes(0, 1)
            for tap, in_data, in_windows, padding in shifts:
                column = by_tap[tap]
                _flat(column)[..., in_windows] = source[..., in_data]
                for outside in padding:
                    column[outside] = 0
    else:
        frame = windows.frame(x.swapaxes(0, 1), 0)
        for column, place in zip(by_tap, windows.taps()):
            column[...] = frame[place]
    return columns


def _add_widened(frame: Array, by_tap: Array, windows: Windows) -> None:
    """NumPy copies short rows much faster than it adds them. Filled up with zeros, they are added as one run."""
    wide = zeros(frame, *frame.shape)
    filled, source, target = wide[(..., *map(slice, windows.count))], wide.reshape(-1), frame.reshape(-1)
    for column, (_, *place) in zip(by_tap, windows.taps()):
        filled[...] = column
        distance = sum(part.start * step for part, step in zip(place, frame.strides[2:])) // frame.itemsize
        target[distance:] += source[: len(source) - distance]


def add_columns(x: Array, columns: Array, windows: Windows) -> None:
    """The transpose of `columns_of`, into a row-major `x`. It uses the columns up."""
    by_tap = columns.reshape(x.shape[1], math.prod(windows.kernel), len(x), *windows.count).swapaxes(0, 1)
    if phases := _phases(x, by_tap, windows):
        for elements, shifts in phases:
            phase = x[elements]
            total = zeros(x, *phase.shape) if max(windows.stride) > 1 else phase
            target = _flat(total).swapaxes(0, 1)
            for tap, in_data, in_windows, padding in shifts:
                column = by_tap[tap]
                for outside in padding:
                    column[outside] = 0
                target[..., in_data] += _flat(column)[..., in_windows]
            if total is not phase:
                phase += total
    else:
        frame = zeros(x, x.shape[1], len(x), *windows.span())
        if max(windows.stride) == 1 and _is_large(by_tap) and frame.size < 2 * by_tap[0].size:
            _add_widened(frame, by_tap, windows)
        else:
            for column, place in zip(by_tap, windows.taps()):
                frame[place] += column
        covered, in_frame = windows.overlap(x.shape[2:])
        x.swapaxes(0, 1)[covered] += frame[in_frame]


def _pieces(planes: Array, windows: Windows) -> Iterator[tuple[slice, tuple[slice, ...], Windows]]:
    """Runs of planes or parts of a large one: which planes, an index into their columns, and the windows."""
    positions = LONG // 2 // math.prod(windows.kernel) if type(planes) is np.ndarray else 1 << 62
    for (run, *place), part in windows.pieces(len(planes), positions):
        yield run, (run, _ALL, *place), part


def _unfolded(planes: Array, windows: Windows) -> Array:
    result = empty(planes, len(planes), math.prod(windows.kernel), *windows.count)
    for run, index, part in _pieces(planes, windows):
        result[index] = columns_of(planes[None, run], part)[:, :, 0]
    return result


def _folded(columns: Array, size: Shape, windows: Windows) -> Array:
    planes = zeros(columns, len(columns), *size)
    for run, index, part in _pieces(planes, windows):
        add_columns(planes[None, run], columns[index].copy(), part)
    return planes


_unfold: Op = Op(
    "im2col",
    _unfolded,
    planes=lambda g, planes_shape, windows: _fold(g, planes_shape[1:], windows),
    linear=True,
    cost=lambda planes, windows: (3 * len(planes) * math.prod(windows.count) + 3_000) * math.prod(windows.kernel),
)
_fold: Op = Op(
    "col2im",
    _folded,
    columns=lambda g, windows: _unfold(g, windows),
    linear=True,
    cost=lambda columns, size, windows: 3 * columns.size + 3_000 * math.prod(windows.kernel),
)


def _blocks(op: str, size: Shape, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Windows:
    kernel, pads = per_dimension(op, "kernel_size", kernel_size, 2, 1), per_dimension(op, "padding", padding, 2, 0)
    steps, gaps = per_dimension(op, "stride", stride, 2, 1), per_dimension(op, "dilation", dilation, 2, 1)
    return slide(op, size, kernel, steps, gaps, pads)


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """Each window of an image as a column: (batch, channels * places in the kernel, windows)."""
    size = spatial_size("unfold", input, 2)
    windows, (*batch, channels) = _blocks("unfold", size, kernel_size, dilation, padding, stride), input.shape[:-2]
    columns = _unfold(reshape(input, (math.prod(batch) * channels, *size)), windows)
    return reshape(columns, (*batch, channels * math.prod(windows.kernel), math.prod(windows.count)))


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Columns as `unfold` gives them, added into images of `output_size`."""
    shape, size = data_of(input, "fold").shape, per_dimension("fold", "output_size", output_size, 2, 1)
    windows = _blocks("fold", size, kernel_size, dilation, padding, stride)
    taps, count = math.prod(windows.kernel), math.prod(windows.count)
    if len(shape) not in (2, 3) or shape[-2] % taps or shape[-1] != count:
        raise RuntimeError(
            f"fold: for these windows on a size of {size}, input must have the shape (batch, channels * {taps}, "
            f"{count}), with or without the batch; got {shape}"
        )
    leading = (*shape[:-2], shape[-2] // taps)
    planes = _fold(reshape(input, (math.prod(leading), taps, *windows.count)), size, windows)
    return reshape(planes, (*leading, *size))
