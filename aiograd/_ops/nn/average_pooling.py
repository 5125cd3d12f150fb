"""Average pooling, plain and adaptive: sums over intervals, one dimension after the other, and then a division."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._graph.base import wrap
from aiograd._kernels.slabs import around, empty, slabs
from aiograd._ops.core.arguments import as_int, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.nn.windows import Sizes, per_dimension, pooling_windows, spatial_size
from aiograd._values.dtypes import Array, Shape

if TYPE_CHECKING:
    from collections.abc import Sequence

    from aiograd._tensor import Tensor


class _Intervals(NamedTuple):
    """Ranges of positions, both of whose ends ascend. These are host arrays wherever the data is."""

    starts: Array
    stops: Array

    def lengths(self) -> Array:
        return self.stops - self.starts

    def within(self, low: int, high: int) -> _Intervals:
        return _Intervals(np.maximum(self.starts, low), np.minimum(self.stops, high))

    def containing_each(self, size: int) -> _Intervals:
        """For each position, the run of intervals that it lies in."""
        positions = np.arange(size)
        return _Intervals(self.stops.searchsorted(positions, "right"), self.starts.searchsorted(positions, "right"))


def _sum_intervals(x: Array, axis: int, intervals: _Intervals) -> Array:
    count, longest = len(intervals.starts), int(intervals.lengths().max(initial=0))
    result = empty(x, *x.shape[:axis], count, *x.shape[axis + 1 :])
    positions = intervals.starts + np.arange(longest)[:, None]
    beyond = positions >= intervals.stops
    # NumPy is quick over a long innermost axis, so the longer of the two goes there.
    if by_interval := longest > count:
        positions, beyond = positions.T, beyond.T
    unused = [np.asarray(index, like=x) for index in beyond.nonzero()]
    positions = np.asarray(np.where(beyond, 0, positions), like=x)
    source, target = around(x, axis), around(result, axis)
    for rows in slabs(source, each=positions.size * source.shape[2]):
        terms = source[rows].take(positions, 1)
        terms[:, unused[0], unused[1]] = 0
        terms.sum(2 if by_interval else 1, out=target[rows])
    return result


_interval_sums: Op = Op(
    "avg_pool",
    _sum_intervals,
    x=lambda g, x_shape, axis, intervals: _interval_sums(g, axis, intervals.containing_each(x_shape[axis])),
    linear=True,
    cost=lambda x, axis, intervals: 30_000 + 3 * x.size * max(1, intervals.lengths().sum() // max(1, x.shape[axis])),
)


def _average(input: Tensor, intervals: Sequence[_Intervals], divisors: Any) -> Tensor:
    total: Tensor = widened(input)
    for axis, each in enumerate(intervals, input._data.ndim - len(intervals)):
        total = _interval_sums(total, axis, each)
    divisors = wrap(np.asarray(divisors, total._data.dtype, like=total._data), total._device)
    return cast(total / divisors, input._data.dtype)


def _areas(intervals: Sequence[_Intervals]) -> Array:
    return functools.reduce(np.multiply.outer, [each.lengths() for each in intervals])


def _pool(
    spatial: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    op = f"avg_pool{spatial}d"
    size = float_data_of(input, op).shape[-spatial:]
    windows = pooling_windows(op, spatial, input, kernel_size, stride, padding, 1, ceil_mode)
    if divisor is not None and not as_int(divisor, op, "divisor_override"):
        raise RuntimeError(f"{op}: divisor_override cannot be 0; pass None to divide by the window's size")
    padded, inside = [], []
    for length, taps, step, _, pad, count in zip(size, *windows):
        starts = np.arange(count) * step - pad
        padded.append(_Intervals(starts, starts + taps).within(-pad, length + pad))
        inside.append(padded[-1].within(0, length))
    return _average(input, inside, divisor or _areas(padded if count_include_pad else inside))


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window along the last dimension."""
    return _pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of an image."""
    return _pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def _adaptive_pool(spatial: int, input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    op = f"adaptive_avg_pool{spatial}d"
    float_data_of(input, op)
    size: Shape = spatial_size(op, input, spatial)
    asked: Any = output_size
    if isinstance(asked, tuple | list) and len(asked) == spatial:
        asked = [length if count is None else as_int(count, op, "output_size") for count, length in zip(asked, size)]
    intervals = []
    for length, count in zip(size, per_dimension(op, "output_size", asked, spatial, 0)):
        edges = np.arange(count + 1) * length
        intervals.append(_Intervals(edges[:-1] // count, -(-edges[1:] // count)))
    return _average(input, intervals, _areas(intervals))


def adaptive_avg_pool1d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of `output_size` windows that together cover the last dimension."""
    return _adaptive_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of a grid of windows that together cover an image. A size of None keeps that dimension's."""
    return _adaptive_pool(2, input, output_size)
