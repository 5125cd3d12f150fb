"""Convolution, as matrix products with the input's windows laid out as columns.

The convolution and its two gradients are each linear in both operands, and the derivatives of each are the other two.
The columns are many times larger than the input, so they are made a piece at a time and never saved.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels import blas
from aiograd._kernels.lines import reduced
from aiograd._kernels.slabs import empty, into, reshaped, zeros
from aiograd._ops.core.arguments import as_int, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import WideOp
from aiograd._ops.nn.windows import FEW_TAPS, Sizes, Windows, per_dimension, slide, spatial_size
from aiograd._ops.views import squeeze, unsqueeze
from aiograd._values.dtypes import Array, Shape
from aiograd._values.memory import is_host, is_symbolic

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_HOST_PIECE, _DEVICE_PIECE = 1 << 20, 1 << 26  # elements
_MOST_TRACED_PIECES = 16
_ALL = slice(None)


def _pieces(x: Array, weight_shape: Shape, groups: int, windows: Windows) -> Iterator[tuple[Any, Windows]]:
    """Runs of samples or parts of a large one: an index into the output, and the windows for it."""
    column = max(1, groups * math.prod(weight_shape[1:]) + weight_shape[0])
    elements = _HOST_PIECE if type(x) is np.ndarray else _DEVICE_PIECE
    if is_symbolic(x):  # each piece adds to the length of its program
        elements = max(_HOST_PIECE // 2, len(x) * math.prod(windows.count) * column // _MOST_TRACED_PIECES)
    positions = elements // column
    for (samples, *place), part in windows.pieces(len(x), positions):
        yield (samples, _ALL, *place), part


def _grouped(array: Array, groups: int, rows: int = 1) -> Array:
    """A matrix a group. The first `rows` axes become its rows, and are shared out among the groups."""
    return reshaped(array, (groups, math.prod(array.shape[:rows]) // groups, math.prod(array.shape[rows:])))


class _Shift(NamedTuple):
    """One tap, where windows and data have rows of one length: a single run of the flattened data."""

    in_data: slice
    in_windows: slice
    padding: list[tuple[Any, ...]]  # the windows in which the tap is outside the data, so that the run wraps around


@functools.lru_cache(256)
def _shifts(windows: Windows, size: Shape) -> list[_Shift] | None:
    """NumPy moves one long run several times faster than its rows one by one. None if the rows do not line up."""
    if max(windows.stride) > 1 or windows.count[1:] != size[1:] or math.prod(windows.kernel) > FEW_TAPS:
        return None
    shifts = []
    for tap in itertools.product(*[range(-pad, n * gap - pad, gap) for n, _, gap, pad, _ in zip(*windows)]):
        distance = sum(offset * math.prod(size[axis + 1 :]) for axis, offset in enumerate(tap))
        start = max(-distance, 0)
        stop = max(start, min(math.prod(windows.count), math.prod(size) - distance))
        padding = [
            (_ALL, _ALL, *(_ALL,) * axis, outside)
            for axis, offset in enumerate(tap)
            for outside in (slice(max(-offset, 0)), slice(max(size[axis] - offset, 0), None))
            if range(windows.count[axis])[outside]
        ]
        shifts.append(_Shift(slice(start + distance, stop + distance), slice(start, stop), padding))
    return shifts


def _flat(images: Array) -> Array:
    return images.reshape(*images.shape[:2], math.prod(images.shape[2:]))


def _columns(x: Array, groups: int, windows: Windows) -> Array:
    """(groups, channels * taps, samples * positions), so that every copy moves whole rows of the input."""
    columns = empty(x, x.shape[1], math.prod(windows.kernel), len(x), *windows.count)
    if shifts := _shifts(windows, x.shape[2:]):
        source = _flat(x).swapaxes(0, 1)
        for column, (in_data, in_windows, padding) in zip(columns.swapaxes(0, 1), shifts):
            _flat(column)[..., in_windows] = source[..., in_data]
            for outside in padding:
                column[outside] = 0
    else:
        frame = windows.frame(x.swapaxes(0, 1), 0)
        for column, tap in zip(columns.swapaxes(0, 1), windows.taps()):
            column[...] = frame[tap]
    return _grouped(columns, groups, 2)


def _add_columns(x: Array, columns: Array, windows: Windows) -> None:
    """The transpose of `_columns`. It uses the columns up."""
    by_tap = columns.reshape(x.shape[1], math.prod(windows.kernel), len(x), *windows.count).swapaxes(0, 1)
    if shifts := _shifts(windows, x.shape[2:]):
        target = _flat(x).swapaxes(0, 1)
        for column, (in_data, in_windows, padding) in zip(by_tap, shifts):
            for outside in padding:
                column[outside] = 0
            target[..., in_data] += _flat(column)[..., in_windows]
    else:
        frame = zeros(x, x.shape[1], len(x), *windows.span())
        for column, tap in zip(by_tap, windows.taps()):
            frame[tap] += column
        covered, in_frame = windows.overlap(x.shape[2:])
        x.swapaxes(0, 1)[covered] += frame[in_frame]


def _by_channel(images: Array, groups: int) -> Array:
    """(groups, channels, samples * positions)."""
    if len(images) == 1:
        return _grouped(images[0], groups)
    moved = empty(images, images.shape[1], len(images), *images.shape[2:])
    moved[...] = images.swapaxes(0, 1)
    return _grouped(moved, groups)


def _convolve(x: Array, weight: Array, bias: Array | None, groups: int, windows: Windows) -> Array:
    result, filters = empty(x, len(x), len(weight), *windows.count), _grouped(weight, groups)
    for index, part in _pieces(x, weight.shape, groups, windows):
        target = result[index].swapaxes(0, 1)
        values = blas.product(filters, _columns(x[index[0]], groups, part))
        if bias is not None:
            values += _grouped(bias, groups)
        target[...] = values.reshape(target.shape)
    return result


def _convolve_transposed(grad: Array, weight: Array, shape: Shape, groups: int, windows: Windows) -> Array:
    result, filters = zeros(grad, *shape), _grouped(weight, groups).swapaxes(1, 2)
    for index, part in _pieces(grad, weight.shape, groups, windows):
        _add_columns(result[index[0]], blas.product(filters, _by_channel(grad[index], groups)), part)
    return result


def _correlate(grad: Array, x: Array, shape: Shape, groups: int, windows: Windows) -> Array:
    result = zeros(grad, *shape)
    filters = _grouped(result, groups)
    for index, part in _pieces(x, shape, groups, windows):
        # Transposed, because BLAS is quicker with the longer side on the left.
        sums = blas.product(_columns(x[index[0]], groups, part), _by_channel(grad[index], groups).swapaxes(1, 2))
        into(filters, np.add, filters, sums.swapaxes(1, 2))
    return result


def _bias_rule(g: Any) -> Any:
    dims = (0, *range(2, g.ndim))
    return (
        reduced(lambda g, dims, keep: g.sum(dims, keepdims=keep), np.add, g, dims, False) if is_host(g) else g.sum(dims)
    )


def _cost(x: Array, weight_shape: Shape, groups: int, windows: Windows) -> float:
    positions = len(x) * math.prod(windows.count)
    copied = positions * groups * math.prod(weight_shape[1:])
    return (
        blas.product_cost(2 * positions * math.prod(weight_shape), x, x)
        + 2 * copied
        + 3_000 * math.prod(windows.kernel)
    )


_convolution: Op = WideOp(
    "convolution",
    _convolve,
    x=lambda g, weight, x_shape, groups, windows: _input_grad(g, weight, x_shape, groups, windows),
    weight=lambda g, x, weight_shape, groups, windows: _weight_grad(g, x, weight_shape, groups, windows),
    bias=_bias_rule,
    cost=lambda x, weight, bias, groups, windows: _cost(x, weight.shape, groups, windows),
)
_input_grad: Op = Op(
    "convolution_input_grad",
    _convolve_transposed,
    grad=lambda g, weight, groups, windows: _convolution(g, weight, None, groups, windows),
    weight=lambda g, grad, weight_shape, groups, windows: _weight_grad(grad, g, weight_shape, groups, windows),
    cost=lambda grad, weight, shape, groups, windows: _cost(grad, weight.shape, groups, windows),
)
_weight_grad: Op = Op(
    "convolution_weight_grad",
    _correlate,
    grad=lambda g, x, groups, windows: _convolution(x, g, None, groups, windows),
    x=lambda g, grad, x_shape, groups, windows: _input_grad(grad, g, x_shape, groups, windows),
    cost=lambda grad, x, shape, groups, windows: _cost(x, shape, groups, windows),
)


def _windows(op: str, size: Shape, kernel: Shape, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Windows:
    steps = per_dimension(op, "stride", stride, len(size), 1)
    gaps = per_dimension(op, "dilation", dilation, len(size), 1)
    if not isinstance(padding, str):
        return slide(op, size, kernel, steps, gaps, per_dimension(op, "padding", padding, len(size), 0))
    if padding == "valid":
        return slide(op, size, kernel, steps, gaps, (0,) * len(size))
    if padding != "same":
        raise RuntimeError(f"{op}: padding must be 'valid', 'same' or integers, got {padding!r}")
    if max(steps) > 1:
        raise RuntimeError(f"{op}: padding='same' needs a stride of 1, got {stride}; give the padding as integers")
    return Windows(kernel, steps, gaps, tuple((taps - 1) * gap // 2 for taps, gap in zip(kernel, gaps)), size)


def _check_weights(op: str, spatial: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    shape, channels = data_of(weight, op, "weight").shape, input._data.shape[-spatial - 1]
    if groups < 1:
        raise RuntimeError(f"{op}: groups must be positive, got {groups}")
    if len(shape) != spatial + 2 or 0 in (shape[0], *shape[2:]) or shape[0] % groups or shape[1] * groups != channels:
        raise RuntimeError(
            f"{op}: weight of shape {shape} does not fit input of shape {input._data.shape} with groups={groups}; "
            f"it must be (a multiple of groups, the input's {channels} channels / groups, {spatial} kernel sizes)"
        )
    if bias is not None and data_of(bias, op, "bias").shape != shape[:1]:
        raise RuntimeError(f"{op}: bias must have one value an output channel, shape {shape[:1]}, got {bias.shape}")
    check_same_dtype(op, input=input, weight=weight, bias=bias)


def _conv(
    spatial: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    op = f"conv{spatial}d"
    size = spatial_size(op, input, spatial)
    _check_weights(op, spatial, input, weight, bias, as_int(groups, op, "groups"))
    windows = _windows(op, size, weight._data.shape[2:], stride, padding, dilation)
    if input._data.ndim == weight._data.ndim:
        return _convolution(input, weight, bias, groups, windows)
    return squeeze(_convolution(unsqueeze(input, 0), weight, bias, groups, windows), 0)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters of shape (out channels, channels / groups, size) along a (batch, channels, length) input."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters of shape (out channels, channels / groups, height, width) over a batch of images."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups)
