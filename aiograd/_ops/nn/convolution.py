"""Convolution, as matrix products with the input's windows laid out as columns.

The convolution and its two gradients are each linear in both operands, and the derivatives of each are the other two.
The columns are many times larger than the input, so they are made a piece at a time and never saved.
A transposed convolution is the input's gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels import blas
from aiograd._kernels.copying import copy_into
from aiograd._kernels.lines import reduced
from aiograd._kernels.slabs import empty, into, reshaped, zeros
from aiograd._ops.core.arguments import as_int, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import WideOp
from aiograd._ops.nn.columns import add_columns, columns_of, staggered
from aiograd._ops.nn.windows import Sizes, Windows, per_dimension, slide, spatial_size
from aiograd._ops.views import reshape, squeeze, unsqueeze
from aiograd._values.dtypes import Array, Shape
from aiograd._values.memory import is_gpu, is_host, is_symbolic

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_HOST_PIECE, _DEVICE_PIECE = 1 << 20, 1 << 26  # elements
_MOST_TRACED_PIECES = 16
_LARGE_PRODUCT = 1 << 22  # multiply-adds
_WIDE = 128  # rows or columns, from which on BLAS has nearly its full speed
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


def _columns(x: Array, groups: int, windows: Windows) -> Array:
    """(groups, channels * taps, samples * positions)."""
    rows = x.shape[1] // groups * math.prod(windows.kernel)
    return columns_of(x, windows).reshape(groups, rows, len(x) * math.prod(windows.count))


def _as_own_columns(images: Array, size: Shape, weight: Array, groups: int, windows: Windows) -> Array | None:
    """(samples, channels, positions), where each window is one element and a sample is worth a product of its own."""
    positions = math.prod(windows.count)
    if type(images) is not np.ndarray or groups > 1 or weight.size * positions < _LARGE_PRODUCT:
        return None
    if max(windows.kernel + windows.stride) > 1 or any(windows.before) or size != windows.count:
        return None
    pays = images.flags.c_contiguous and (len(images) == 1 or positions >= _WIDE)
    return images.reshape(*images.shape[:2], positions) if pays else None


def _filtered(filters: Array, columns: Array) -> Array:
    """Their product."""
    (groups, rows, inner), width = filters.shape, columns.shape[2]
    if rows * inner * width < _LARGE_PRODUCT or not type(filters) is type(columns) is np.ndarray:
        return blas.product(filters, columns)
    return blas.product_into(staggered(columns, groups * rows, width).reshape(groups, rows, width), filters, columns)


def _by_channel(images: Array, groups: int) -> Array:
    """(groups, channels, samples * positions)."""
    if len(images) == 1:
        return _grouped(images[0], groups)
    moved = empty(images, images.shape[1], len(images), *images.shape[2:])
    moved[...] = images.swapaxes(0, 1)
    return _grouped(moved, groups)


class _Layered(NamedTuple):
    """A volume's convolution as that of each of its layers, with further filters for the taps across layers.

    What those give is added into the layers that the taps belong to. With 3x3x3 taps, that moves 9 + 3 copies of the
    data in place of 27 + 1, for the same number of multiplications.
    """

    within: Windows  # on the input
    across: Windows  # on the output, with the taps in reverse

    @staticmethod
    def of(x: Array, size: Shape, weight_shape: Shape, groups: int, windows: Windows) -> _Layered | None:
        """None where it would not pay."""
        if len(size) != 3 or is_gpu(x):  # compiled code takes it too, so that NaN meets the same padding
            return None
        (taps, step, gap, pad, layers), count = next(zip(*windows)), (size[0], *windows.count[1:])
        saves_copies = taps > 1 and weight_shape[0] < groups * math.prod(weight_shape[1:]) // taps
        if step > 1 or not saves_copies or 2 * size[0] > 3 * layers:
            return None
        within = windows._replace(kernel=(1, *windows.kernel[1:]), before=(0, *windows.before[1:]), count=count)
        return _Layered(within, Windows((taps, 1, 1), (1, 1, 1), (gap, 1, 1), ((taps - 1) * gap - pad, 0, 0), count))

    @staticmethod
    def by_tap(weight: Array) -> Array:
        """A view of the weight with the filters for one layer: (filters, taps across, channels, height, width)."""
        return weight[:, :, ::-1].swapaxes(1, 2)

    def pieces(self, samples: int, filters: Array) -> Iterator[tuple[slice, Windows, Windows]]:
        column = len(filters) * sum(filters.shape[1:])
        for span, within in self.within.pieces(samples, _HOST_PIECE // column):
            yield span[0], within, self.across.part(span)


def _convolve(x: Array, weight: Array, bias: Array | None, groups: int, windows: Windows) -> Array:
    result = empty(x, len(x), len(weight), *windows.count)
    if (columns := _as_own_columns(x, x.shape[2:], weight, groups, windows)) is not None:
        values = result.reshape(len(x), len(weight), columns.shape[2])
        blas.product_into(values, _grouped(weight, 1), columns)
        if bias is not None:
            into(values, np.add, values, bias[:, None])
        return result
    if layered := _Layered.of(x, x.shape[2:], weight.shape, groups, windows):
        copy_into(result, 0 if bias is None else bias[:, None, None, None])
        filters = _grouped(layered.by_tap(weight), groups, 2)
        for samples, within, across in layered.pieces(len(x), filters):
            add_columns(result[samples], _filtered(filters, _columns(x[samples], groups, within)), across)
        return result
    filters = _grouped(weight, groups)
    for index, part in _pieces(x, weight.shape, groups, windows):
        target = result[index].swapaxes(0, 1)
        values = _filtered(filters, _columns(x[index[0]], groups, part))
        if bias is not None:
            values += _grouped(bias, groups)
        target[...] = values.reshape(target.shape)
    return result


def _convolve_transposed(grad: Array, weight: Array, shape: Shape, groups: int, windows: Windows) -> Array:
    if (columns := _as_own_columns(grad, shape[2:], weight, groups, windows)) is not None:
        result = empty(grad, *shape[:2], columns.shape[2])
        return blas.product_into(result, _grouped(weight, 1).swapaxes(1, 2), columns).reshape(shape)
    result = zeros(grad, *shape)
    if layered := _Layered.of(grad, shape[2:], weight.shape, groups, windows):
        filters = _grouped(layered.by_tap(weight), groups, 2).swapaxes(1, 2)
        for samples, within, across in layered.pieces(len(grad), filters):
            add_columns(result[samples], _filtered(filters, _columns(grad[samples], groups, across)), within)
        return result
    filters = _grouped(weight, groups).swapaxes(1, 2)
    for index, part in _pieces(grad, weight.shape, groups, windows):
        add_columns(result[index[0]], _filtered(filters, _by_channel(grad[index], groups)), part)
    return result


def _add_correlation(filters: Array, columns: Array, grad: Array) -> None:
    if filters.shape[1] < _WIDE:  # BLAS is quicker with the longer side on the left, which pays for the transposing
        into(filters, np.add, filters, blas.product(columns, grad.swapaxes(1, 2)).swapaxes(1, 2))
    else:
        into(filters, np.add, filters, blas.product(grad, columns.swapaxes(1, 2)))


def _correlate(grad: Array, x: Array, shape: Shape, groups: int, windows: Windows) -> Array:
    result = zeros(grad, *shape)
    if layered := _Layered.of(x, x.shape[2:], shape, groups, windows):
        totals = zeros(grad, *layered.by_tap(result).shape)
        filters = _grouped(totals, groups, 2)
        for samples, within, across in layered.pieces(len(x), filters):
            _add_correlation(filters, _columns(x[samples], groups, within), _columns(grad[samples], groups, across))
        copy_into(layered.by_tap(result), totals)
        return result
    filters = _grouped(result, groups)
    for index, part in _pieces(x, shape, groups, windows):
        _add_correlation(filters, _columns(x[index[0]], groups, part), _by_channel(grad[index], groups))
    return result


def _transposed_fused(
    g: Array, needs: Any, grad: Array, weight: Array, weight_shape: Shape, groups: int, windows: Windows
) -> list[Array | None]:
    """Both gradients of a transposed convolution are products with the same columns."""
    if not (needs[0] and needs[1]) or _Layered.of(g, g.shape[2:], weight_shape, groups, windows):
        return [
            _convolve(g, weight, None, groups, windows) if needs[0] else None,
            _correlate(grad, g, weight_shape, groups, windows) if needs[1] else None,
        ]
    grad_grad, weight_grad = empty(g, *grad.shape), zeros(g, *weight_shape)
    filters, totals = _grouped(weight, groups), _grouped(weight_grad, groups)
    for index, part in _pieces(g, weight_shape, groups, windows):
        columns, target = _columns(g[index[0]], groups, part), grad_grad[index].swapaxes(0, 1)
        target[...] = _filtered(filters, columns).reshape(target.shape)
        _add_correlation(totals, columns, _by_channel(grad[index], groups))
    return [grad_grad, weight_grad]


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
_input_grad: Op = WideOp(
    "convolution_input_grad",
    _convolve_transposed,
    grad=lambda g, weight, groups, windows: _convolution(g, weight, None, groups, windows),
    weight=lambda g, grad, weight_shape, groups, windows: _weight_grad(grad, g, weight_shape, groups, windows),
    fused=_transposed_fused,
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


def _check_weights(
    op: str, spatial: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool = False
) -> None:
    shape, channels = data_of(weight, op, "weight").shape, input._data.shape[-spatial - 1]
    if groups < 1:
        raise RuntimeError(f"{op}: groups must be positive, got {groups}")
    fits = len(shape) == spatial + 2 and 0 not in (shape[0], *shape[2:]) and not shape[0] % groups
    if not fits or channels != (shape[0] if transposed else shape[1] * groups):
        sizes = f"a multiple of groups, the input's {channels} channels / groups"
        if transposed:
            sizes = f"the input's {channels} channels, which groups must divide, output channels / groups"
        raise RuntimeError(
            f"{op}: weight of shape {shape} does not fit input of shape {input._data.shape} with groups={groups}; "
            f"it must be ({sizes}, {spatial} kernel sizes)"
        )
    outputs = (shape[1] * groups if transposed else shape[0],)
    if bias is not None and data_of(bias, op, "bias").shape != outputs:
        raise RuntimeError(f"{op}: bias must have one value an output channel, shape {outputs}, got {bias.shape}")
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


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters of shape (out channels, channels / groups, depth, height, width) through a batch of volumes."""
    return _conv(3, input, weight, bias, stride, padding, dilation, groups)


def _conv_transpose(
    spatial: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    op = f"conv_transpose{spatial}d"
    count, groups = spatial_size(op, input, spatial), as_int(groups, op, "groups")
    _check_weights(op, spatial, input, weight, bias, groups, True)
    steps, gaps = per_dimension(op, "stride", stride, spatial, 1), per_dimension(op, "dilation", dilation, spatial, 1)
    pads = per_dimension(op, "padding", padding, spatial, 0)
    extras = per_dimension(op, "output_padding", output_padding, spatial, 0)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, steps, gaps)):
        raise RuntimeError(f"{op}: output_padding {extras} must be less than stride {steps} or dilation {gaps}")
    windows = Windows(weight._data.shape[2:], steps, gaps, pads, count)
    size = tuple(span - 2 * pad + extra for span, pad, extra in zip(windows.span(), pads, extras))
    if min(size) < 1:
        raise RuntimeError(f"{op}: an input of size {count} would give a size of {size}; use less padding than {pads}")
    is_batch = input._data.ndim == weight._data.ndim
    batch = input if is_batch else unsqueeze(input, 0)
    result = _input_grad(batch, weight, (len(batch), weight._data.shape[1] * groups, *size), groups, windows)
    if bias is not None:
        result = result + reshape(bias, (len(bias), *(1,) * spatial))
    return result if is_batch else squeeze(result, 0)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv1d`, with a weight of shape (channels, out channels / groups, size)."""
    return _conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, with a weight of shape (channels, out channels / groups, height, width)."""
    return _conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv3d`, with a weight of shape (channels, out channels / groups, 3 sizes)."""
    return _conv_transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
