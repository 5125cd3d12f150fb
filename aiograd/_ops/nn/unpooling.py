"""Putting the maxima that pooling found back in their places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aiograd._kernels.selecting import range_of
from aiograd._ops.checks import checked
from aiograd._ops.core.arguments import as_ints, data_of
from aiograd._ops.nn.windows import Sizes, per_dimension, spatial_size
from aiograd._ops.scattering import scatter_op
from aiograd._ops.views import reshape
from aiograd._values.dtypes import Array, Shape, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _check_places(indices: Array, op: str, size: Shape) -> None:
    low, high = range_of(indices) if indices.size else (0, 0)
    if low < 0 or high >= math.prod(size):
        raise RuntimeError(
            f"{op}: index {low if low < 0 else high} is outside an output of size {size}; "
            "pass the size of the tensor that was pooled as output_size"
        )


def _output_size(
    op: str, counts: Shape, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, asked: Sequence[int] | None
) -> Shape:
    spatial = len(counts)
    kernel = per_dimension(op, "kernel_size", kernel_size, spatial, 1)
    steps = kernel if stride is None else per_dimension(op, "stride", stride, spatial, 1)
    pads = per_dimension(op, "padding", padding, spatial, 0)
    usual = tuple((n - 1) * step + taps - 2 * pad for n, step, taps, pad in zip(counts, steps, kernel, pads))
    size = usual if asked is None else as_ints((asked,), op, "output_size")
    size = size[2:] if len(size) == spatial + 2 else size
    if len(size) != spatial or any(abs(got - near) >= step for got, near, step in zip(size, usual, steps)):
        raise ValueError(f"{op}: output_size must differ from {usual} by less than the stride, {steps}; got {asked}")
    if min(size) < 1:
        raise RuntimeError(f"{op}: the output would have a size of {size}; use less padding than {pads}")
    return size


def _unpool(
    spatial: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    output_size: Sequence[int] | None,
) -> Tensor:
    op = f"max_unpool{spatial}d"
    counts, places = spatial_size(op, input, spatial), data_of(indices, op, "indices")
    if places.dtype != int64 or places.shape != input._data.shape:
        raise RuntimeError(
            f"{op}: indices must be int64 of the input's shape, {input._data.shape}, as pooling returns them; "
            f"got {places.dtype} of shape {places.shape}"
        )
    size, leading = _output_size(op, counts, kernel_size, stride, padding, output_size), places.shape[:-spatial]
    rows = math.prod(leading), math.prod(counts)
    indices = reshape(checked(indices, _check_places, op, size), rows)
    planes = scatter_op(input.new_zeros(rows[0], math.prod(size)), reshape(input, rows), False, 1, indices)
    return reshape(planes, (*leading, *size))


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros of the size that `max_pool1d` was given, with `input` at the `indices` that it returned."""
    return _unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros of the size that `max_pool2d` was given, with `input` at the `indices` that it returned."""
    return _unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros of the size that `max_pool3d` was given, with `input` at the `indices` that it returned."""
    return _unpool(3, input, indices, kernel_size, stride, padding, output_size)
