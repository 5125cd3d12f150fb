"""Average pooling, plain and adaptive: sums over intervals, one dimension after the other, and then a division."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from aiograd._graph.base import wrap
from aiograd._kernels.copying import converted, copy_into, counting
from aiograd._kernels.slabs import around, empty, slabs
from aiograd._kernels.sums import sums
from aiograd._kernels.tiles import blocks, blockwise
from aiograd._ops.core.arguments import as_int, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.nn.windows import OutputSize, Sizes, adaptive_sizes, pooling_windows
from aiograd._values.dtypes import Array, DType

if TYPE_CHECKING:
    from collections.abc import Sequence

    from aiograd._tensor import Tensor


_PIECE = 1 << 18  # terms
_FEW = 1024  # intervals, whose ends are worth keeping


class _Intervals(NamedTuple):
    """Ranges within `range(size)`. Number i runs from `(i * step + first) // scale` to `(i * step + last) // scale`."""

    count: int  # type: ignore[assignment]
    size: int
    step: int
    first: int
    last: int
    scale: int = 1

    def ends(self, numbers: Array) -> tuple[Array, Array]:
        """Host arrays, wherever the data is."""
        ends = (numbers * self.step + np.array([[self.first], [self.last]])) // self.scale
        return tuple(np.minimum(np.maximum(ends, 0), self.size))

    def longest(self) -> int:
        """At most."""
        return min(self.size, -((self.first - self.last) // self.scale))

    def containing_each(self) -> _Intervals:
        """For each position, the run of intervals that it lies in."""
        beyond = self.scale + self.step - 1
        return _Intervals(self.size, self.count, self.scale, beyond - self.last, beyond - self.first, self.step)


@functools.lru_cache(64)
def _few_ends(intervals: _Intervals) -> tuple[Array, Array]:
    return intervals.ends(np.arange(intervals.count))


def _sum_into(target: Array, source: Array, starts: Array, stops: Array) -> None:
    """Both are (before, axis, after)."""
    longest = int((stops - starts).max(initial=0))
    if type(source) is np.ndarray and longest * source.shape[2] > _PIECE:
        for number, (start, stop) in enumerate(zip(starts, stops)):
            copy_into(target[:, number], sums(source[:, start:stop], (1,)))
        return
    positions = starts + np.arange(longest)[:, None]
    beyond = positions >= stops
    # NumPy is quick over a long innermost axis, so the longer of the two goes there.
    if by_interval := longest > len(starts):
        positions, beyond = positions.T, beyond.T
    unused = [np.asarray(index, like=source) for index in beyond.nonzero()]
    positions = np.asarray(np.where(beyond, 0, positions), like=source)
    for rows in slabs(source, each=positions.size * source.shape[2]):
        terms = source[rows].take(positions, 1)
        terms[:, unused[0], unused[1]] = 0
        terms.sum(2 if by_interval else 1, out=target[rows])


def _sum_intervals(x: Array, axis: int, intervals: _Intervals) -> Array:
    result = empty(x, *x.shape[:axis], intervals.count, *x.shape[axis + 1 :])
    source, target = around(x, axis), around(result, axis)
    step = max(1, _PIECE // max(1, intervals.longest() * source.shape[2]))
    if step >= intervals.count or type(x) is not np.ndarray:
        ends = _few_ends(intervals) if intervals.count <= _FEW else intervals.ends(np.arange(intervals.count))
        _sum_into(target, source, *ends)
        return result
    for (band,) in blocks((intervals.count,), step):
        starts, stops = intervals.ends(np.arange(*band.indices(intervals.count)))
        # `take` would copy all of a source that is not in row-major order, for each band.
        _sum_into(target[:, band], source[:, starts[0] : stops[-1]], starts - starts[0], stops - starts[0])
    return result


_interval_sums: Op = Op(
    "avg_pool",
    _sum_intervals,
    x=lambda g, axis, intervals: _interval_sums(g, axis, intervals.containing_each()),
    linear=True,
    cost=lambda x, axis, intervals: (
        30_000 + 3 * x.size * max(1, intervals.longest() * intervals.count // max(1, intervals.size))
    ),
)


def _average(
    input: Tensor, intervals: Sequence[_Intervals], divisor: int | None, counted: Sequence[_Intervals]
) -> Tensor:
    """Without a `divisor`, each sum is divided by the area of its `counted` intervals."""
    total: Tensor = widened(input)
    for axis, each in enumerate(intervals, input._data.ndim - len(intervals)):
        total = _interval_sums(total, axis, each)
    divisors = np.asarray(divisor or _areas(counted, total._data.dtype), total._data.dtype, like=total._data)
    return cast(total / wrap(divisors, total._device), input._data.dtype)


def _lengths(intervals: _Intervals) -> Array:
    if intervals.count > _FEW:
        return blockwise(lambda numbers: np.subtract(*intervals.ends(numbers)[::-1]), counting(intervals.count))
    starts, stops = _few_ends(intervals)
    return stops - starts


def _areas(intervals: Sequence[_Intervals], dtype: DType) -> Array:
    lengths = [converted(_lengths(each), dtype) for each in intervals]
    return functools.reduce(lambda areas, last: blockwise(np.multiply, areas[..., None], last), lengths)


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
        padded.append(_Intervals(count, length + 2 * pad, step, 0, taps))
        inside.append(_Intervals(count, length, step, -pad, taps - pad))
    return _average(input, inside, divisor, padded if count_include_pad else inside)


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


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of a volume."""
    return _pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool(op: str, spatial: int, input: Tensor, output_size: OutputSize) -> Tensor:
    float_data_of(input, op)
    intervals = [
        _Intervals(count, length, length, 0, length + count - 1, max(count, 1))
        for length, count in adaptive_sizes(op, spatial, input, output_size)
    ]
    return _average(input, intervals, None, intervals)


def adaptive_avg_pool1d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of `output_size` windows that together cover the last dimension."""
    return adaptive_avg_pool("adaptive_avg_pool1d", 1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of a grid of windows that together cover an image. A size of None keeps that dimension's."""
    return adaptive_avg_pool("adaptive_avg_pool2d", 2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of a grid of windows that together cover a volume. A size of None keeps that dimension's."""
    return adaptive_avg_pool("adaptive_avg_pool3d", 3, input, output_size)
