"""The geometry of sliding windows, which convolution and pooling share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiograd._kernels.tiles import spans_of
from aiograd._ops.core.arguments import as_int, as_ints, data_of
from aiograd._values.dtypes import Array, Shape
from aiograd._values.interrupt import check_cancelled

Sizes: TypeAlias = int | Sequence[int]
OutputSize: TypeAlias = int | Sequence[int | None]
FEW_TAPS = 128  # a Python loop over so many holds the GIL for no longer than a turn of the loop


class Windows(NamedTuple):
    """Each field has one entry for each spatial dimension; those come last in an array."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape  # how far the first window starts ahead of the data; negative if inside it
    count: Shape  # type: ignore[assignment]

    def span(self) -> Shape:
        """The size of the frame: all that the windows cover, padding included."""
        return tuple((n - 1) * step + (size - 1) * gap + 1 for size, step, gap, _, n in zip(*self))

    def taps(self) -> Iterator[tuple[Any, ...]]:
        """For each place in the kernel, in row-major order, the index that picks it from every window of a frame."""
        per_dimension = [
            [slice(at * gap, at * gap + (n - 1) * step + 1, step) for at in range(size)]
            for size, step, gap, _, n in zip(*self)
        ]
        for number, tap in enumerate(itertools.product(*per_dimension), 1):
            if not number % FEW_TAPS:
                check_cancelled()
            yield (..., *tap)

    def overlap(self, size: Shape) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Where data of that size and the frame meet: as an index into the data, and as one into the frame."""
        in_data, in_frame = [], []
        for length, before, span in zip(size, self.before, self.span()):
            start = max(-before, 0)
            stop = max(start, min(length, span - before))
            in_data.append(slice(start, stop))
            in_frame.append(slice(start + before, stop + before))
        return (..., *in_data), (..., *in_frame)

    def frame(self, x: Array, fill: float) -> Array:
        """`x`, padded and cropped to the span. A view, if it needs no padding."""
        spatial, span = len(self.kernel), self.span()
        in_data, in_frame = self.overlap(x.shape[-spatial:])
        covered = x[in_data]
        if covered.shape[-spatial:] == span:
            return covered
        frame = np.full_like(x, fill, shape=(*x.shape[:-spatial], *span), order="C")
        frame[in_frame] = covered
        return frame

    def pieces(self, samples: int, positions: int) -> Iterator[tuple[tuple[slice, ...], Windows]]:
        """Runs of samples or parts of a large one, of about so many windows: their span, and their windows."""
        for span in spans_of((samples, *self.count), max(1, positions)):
            yield span, self.part(span)

    def part(self, span: Sequence[slice]) -> Windows:
        """The windows of one of the `pieces`."""
        if span[1] == slice(None):
            return self
        numbers = [range(count)[part] for count, part in zip(self.count, span[1:])]
        before = tuple(pad - kept.start * step for pad, kept, step in zip(self.before, numbers, self.stride))
        return self._replace(before=before, count=tuple(map(len, numbers)))


def per_dimension(op: str, argument: str, value: Sizes, spatial: int, least: int) -> Shape:
    """One integer for each spatial dimension, given once or for each."""
    sizes = as_ints((value,), op, argument)
    if len(sizes) not in (1, spatial) or min(sizes) < least:
        raise RuntimeError(
            f"{op}: {argument} must be one integer, or {spatial} in a tuple, of at least {least}; got {value}"
        )
    return sizes if len(sizes) == spatial else sizes * spatial


def spatial_size(op: str, input: object, spatial: int) -> Shape:
    """The last sizes of an input of shape (batch, channels, ...) or (channels, ...)."""
    shape: Shape = data_of(input, op).shape
    if len(shape) - spatial not in (1, 2) or 0 in shape[-spatial:]:
        sizes = ("length", "height, width", "depth, height, width")[spatial - 1]
        raise RuntimeError(
            f"{op}: input must have the shape (batch, channels, {sizes}) or (channels, {sizes}), and only the batch "
            f"may be empty; got shape {shape}"
        )
    return shape[-spatial:]


def slide(
    op: str, size: Shape, kernel: Shape, stride: Shape, dilation: Shape, padding: Shape, ceil_mode: bool = False
) -> Windows:
    """The windows that fit. With `ceil_mode`, the last may hang over the end, if it starts before the data ends."""
    counts = []
    for length, taps, step, gap, pad in zip(size, kernel, stride, dilation, padding):
        room = length + 2 * pad - (taps - 1) * gap - 1
        count = (-(-room // step) if ceil_mode else room // step) + 1
        counts.append(count - (ceil_mode and (count - 1) * step >= length + pad))
    if min(counts) < 1:
        raise RuntimeError(
            f"{op}: a kernel of size {kernel} with dilation {dilation} does not fit an input of size {size} with "
            f"padding {padding}; use a smaller kernel or more padding"
        )
    return Windows(kernel, stride, dilation, padding, tuple(counts))


def pooling_windows(
    op: str,
    spatial: int,
    input: object,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Windows:
    size = spatial_size(op, input, spatial)
    kernel = per_dimension(op, "kernel_size", kernel_size, spatial, 1)
    steps = kernel if stride is None or stride in ((), []) else per_dimension(op, "stride", stride, spatial, 1)
    pads = per_dimension(op, "padding", padding, spatial, 0)
    if any(pad > taps // 2 for pad, taps in zip(pads, kernel)):
        raise RuntimeError(f"{op}: padding {pads} is more than half of kernel_size {kernel}; use less")
    return slide(op, size, kernel, steps, per_dimension(op, "dilation", dilation, spatial, 1), pads, bool(ceil_mode))


def adaptive_sizes(op: str, spatial: int, input: object, output_size: OutputSize) -> list[tuple[int, int]]:
    """For each spatial dimension, its length and how many windows are to cover it."""
    size = spatial_size(op, input, spatial)
    asked: Any = output_size
    if isinstance(asked, tuple | list) and len(asked) == spatial:
        asked = [length if count is None else as_int(count, op, "output_size") for count, length in zip(asked, size)]
    return list(zip(size, per_dimension(op, "output_size", asked, spatial, 0)))
