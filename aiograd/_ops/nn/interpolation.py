"""Resizing, one dimension after the other. Along each, an output is a weighted sum of a few neighbouring inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiograd._kernels import blas
from aiograd._kernels.adding_at import add_at
from aiograd._kernels.slabs import around, empty, zeros
from aiograd._kernels.tiles import BLOCK, blocks, spans_of
from aiograd._ops.copies import clone
from aiograd._ops.core.arguments import as_ints, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.nn.average_pooling import adaptive_avg_pool
from aiograd._ops.nn.windows import Sizes
from aiograd._values.dtypes import Array, DType, Shape, float32

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_OP = "interpolate"
_ANY_RANK = ("nearest", "nearest-exact", "area")
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}
_RADII = {"linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2, "lanczos": 3}  # in inputs, on each side
_PIECE = 4 * BLOCK  # elements
_TILE = 64  # inputs or outputs of a matrix; a larger one would be mostly zeros
_FEW_LINES = 32  # for fewer, making a matrix costs more than it saves; a long axis needs many matrices
_ALL = slice(None)


def cubic_near(distance: Any, sharpness: float) -> Any:
    """Keys's cubic filter at a distance of up to 1, for arrays or Tensors."""
    return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1


def cubic_far(distance: Any, sharpness: float) -> Any:
    """The same from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * sharpness


def neighbour_weights(fraction: Any, cubic: bool) -> dict[int, Any]:
    """For a point that far past an input: the weights of the inputs around it, by their offsets from that one."""
    if not cubic:
        return {0: 1 - fraction, 1: fraction}
    near = {0: cubic_near(fraction, -0.75), 1: cubic_near(1 - fraction, -0.75)}
    return {-1: cubic_far(1 + fraction, -0.75), **near, 2: cubic_far(2 - fraction, -0.75)}


class _Resizing(NamedTuple):
    """Of one dimension, from `size` inputs to `count` outputs, which lie `spacing` inputs apart."""

    size: int
    count: int  # type: ignore[assignment]
    spacing: float
    mode: str
    align_corners: bool
    antialias: bool

    def radius(self) -> float:
        return _RADII.get(self.mode, 0.5) * (max(self.spacing, 1) if self.antialias else 1)

    def taps(self) -> int:
        """How many inputs an output has, at most."""
        return min(2 * math.ceil(self.radius()) + 1, self.size) if self.antialias else int(2 * self.radius())

    def terms(self, start: int, stop: int, dtype: DType) -> tuple[Array, Array]:
        """Host arrays with a row for each of those outputs: which inputs it has, and their weights."""
        # In the data's own precision, as in PyTorch, since rounding decides between two neighbours.
        numbers, spacing = np.arange(start, stop, dtype=dtype)[:, None], dtype.type(self.spacing)
        if self.mode not in _RADII:
            points = (numbers + 0.5 * (self.mode == "nearest-exact")) * spacing
            return np.minimum(points.astype(float32).astype(np.intp), self.size - 1), np.ones_like(numbers)
        if self.antialias:
            return self._filtered((numbers + 0.5) * spacing)
        points, cubic = numbers * spacing if self.align_corners else (numbers + 0.5) * spacing - 0.5, self.radius() > 1
        points = points if cubic else np.maximum(points, 0)
        before = np.minimum(np.floor(points), self.size - 1)
        weights = neighbour_weights(np.minimum(points - before, 1), cubic)
        return (before.astype(np.intp) + list(weights)).clip(0, self.size - 1), np.hstack(list(weights.values()))

    def _filtered(self, centers: Array) -> tuple[Array, Array]:
        """Shrinking widens the filter, so that every input counts."""
        inputs = np.maximum(centers - self.radius() + 0.5, 0).astype(np.intp) + np.arange(self.taps())
        distance = np.abs(inputs.astype(centers.dtype) - centers + 0.5) / max(self.spacing, 1)
        if self.mode == "lanczos":
            weights = np.sinc(distance) * np.sinc(distance / 3)
        elif self.mode == "bicubic":
            weights = np.where(distance < 1, cubic_near(distance, -0.5), cubic_far(distance, -0.5))
        else:
            weights = 1 - distance
        weights = np.where((distance < _RADII[self.mode]) & (inputs < self.size), weights, 0)
        return np.minimum(inputs, self.size - 1), weights / weights.sum(1, keepdims=True)


@functools.lru_cache(64)
def _matrix(resizing: _Resizing, start: int, stop: int, dtype: DType, by_input: bool) -> tuple[slice, Array]:
    """The run of inputs that those outputs have, and a matrix of the weights, with a row for each output or input."""
    inputs, weights = resizing.terms(start, stop, dtype)
    run = slice(int(inputs.min()), int(inputs.max()) + 1)
    matrix, outputs = np.zeros((stop - start, run.stop - run.start), dtype), np.arange(stop - start)
    for places, values in zip(inputs.T, weights.T):  # at an edge, one input is named several times
        matrix[outputs, places - run.start] += values
    return run, matrix.T.copy() if by_input else matrix


def _spans(lines: Array, each: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cuts of (before, axis, after) that leave the axis whole, for `each` elements of work on a line."""
    before, _, after = lines.shape
    if type(lines) is not np.ndarray:
        yield _ALL, _ALL, _ALL
        return
    for first, last in spans_of((before, after), max(1, _PIECE // each)):
        yield first, _ALL, last


def _by_products(target: Array, source: Array, resizing: _Resizing, transposed: bool) -> bool:
    """Whether it was done. It is not where a value is not finite, which the matrices' zeros would spread."""
    count, (before, _, after) = resizing.count, source.shape
    step, by_input = max(1, int(_TILE / max(resizing.spacing, 1))), transposed != (after == 1)
    is_worth_it = before * after >= _FEW_LINES * min(-(-count // step), 8)
    if type(source) is not np.ndarray or not is_worth_it or max(resizing.taps(), resizing.spacing) > _TILE:
        return False
    for span in _spans(source, min(max(resizing.size, count), 4 * _TILE)):
        given, results = source[span], target[span]
        for (band,) in blocks((count,), step):
            run, matrix = _matrix(resizing, band.start, min(band.stop, count), source.dtype, by_input)
            values, out = (given[:, band], results[:, run]) if transposed else (given[:, run], results[:, band])
            product = empty(out, *out.shape) if transposed and step < count else out  # neighbouring runs overlap
            if after == 1:
                blas.product_into(product[..., 0], values[..., 0], matrix)
            else:
                blas.product_into(product, matrix, values)
            if not np.isfinite(values if values.size < product.size else product).all():
                return False
            if product is not out:
                out += product
    return True


def _bands(like: Array, resizing: _Resizing) -> Iterator[tuple[slice, slice, Array, Array]]:
    """Runs of outputs, each with the run of its inputs, and with its terms, counted from there."""
    step = max(1, BLOCK // resizing.taps()) if type(like) is np.ndarray else resizing.count
    dtype = like.dtype if like.dtype.kind == "f" else float32
    for (band,) in blocks((resizing.count,), step):
        inputs, weights = resizing.terms(band.start, min(band.stop, resizing.count), dtype)
        run = slice(int(inputs.min()), int(inputs.max()) + 1)
        yield band, run, np.asarray(inputs - run.start, like=like), np.asarray(weights[..., None], like=like)


def _weighted(values: Array, weights: Array, resizing: _Resizing) -> Array:
    # An antialiasing filter's rows are filled up with zeros, which stand for no term at all.
    return np.where(weights == 0, 0, values * weights) if resizing.antialias else values * weights


def _resized(x: Array, axis: int, resizing: _Resizing) -> Array:
    result = empty(x, *x.shape[:axis], resizing.count, *x.shape[axis + 1 :])
    source, target, is_nearest = around(x, axis), around(result, axis), resizing.mode not in _RADII
    if not is_nearest and _by_products(target, source, resizing, False):
        return result
    for band, run, inputs, weights in _bands(x, resizing):
        for span in _spans(source, max(inputs.size, run.stop - run.start)):
            values, out = source[span][:, run], target[span][:, band]
            if not is_nearest:
                out[...] = _weighted(values.take(inputs, 1), weights, resizing).sum(2)
            elif type(x) is np.ndarray:
                values.take(inputs[:, 0], 1, out, "clip")  # in the default mode, NumPy writes to a copy of `out`
            else:
                out[...] = values.take(inputs[:, 0], 1)
    return result


def _spread(x: Array, axis: int, resizing: _Resizing) -> Array:
    """The transpose of `_resized`."""
    shape, source = (*x.shape[:axis], resizing.size, *x.shape[axis + 1 :]), around(x, axis)
    if _by_products(around(result := zeros(x, *shape), axis), source, resizing, True):
        return result
    target = around(result := zeros(x, *shape), axis)
    for band, run, inputs, weights in _bands(x, resizing):
        for span in _spans(source, max(inputs.size, run.stop - run.start)):
            out = target[span][:, run]
            total = zeros(out, *out.shape)
            add_at(total, (_ALL, inputs), _weighted(source[span][:, band, None], weights, resizing))
            out += total
    return result


def _cost(x: Array, axis: int, resizing: _Resizing) -> float:
    return 30_000 + 2 * x.size // x.shape[axis] * (resizing.size + resizing.count * resizing.taps())  # type: ignore[no-any-return]


_resize: Op = Op(_OP, _resized, x=lambda g, axis, resizing: _resize_back(g, axis, resizing), linear=True, cost=_cost)
_resize_back: Op = Op(
    "interpolate_backward", _spread, x=lambda g, axis, resizing: _resize(g, axis, resizing), linear=True, cost=_cost
)


def _check_mode(shape: Shape, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode in _ANY_RANK and align_corners is not None:
        raise ValueError(f"{_OP}: align_corners has no meaning for mode {mode!r}; leave it out")
    if antialias and (_RANKS.get(mode) != 2 or len(shape) != 4):
        raise ValueError(
            f"{_OP}: antialias needs a batch of images and mode 'bilinear', 'bicubic' or 'lanczos'; "
            f"got shape {shape} and {mode!r}"
        )
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(f"{_OP}: mode 'lanczos' needs antialias=True, and corners that are not aligned")
    if len(shape) not in (3, 4, 5):
        raise NotImplementedError(f"{_OP}: input must be (batch, channels) and 1 to 3 more dimensions, got {shape}")
    if mode not in (modes := [*_ANY_RANK, *(name for name, rank in _RANKS.items() if rank == len(shape) - 2)]):
        raise NotImplementedError(f"{_OP}: for input of shape {shape}, mode must be one of {modes}; got {mode!r}")


def _for_each(argument: str, value: Any, shape: Shape) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * (len(shape) - 2)
    if len(values) != len(shape) - 2:
        raise ValueError(
            f"{_OP}: {argument} must be one number, or one for each dimension of {shape} after the batch and the "
            f"channels; got {value}"
        )
    return values


def _resizings(
    size: Shape, counts: Shape, factors: Sequence[float] | None, mode: str, align_corners: bool, antialias: bool
) -> Iterator[tuple[int, _Resizing]]:
    """Each axis that changes. Where a factor gives a size that a simpler one gives too, PyTorch's choice is kept."""
    is_small_image = mode == "nearest" and len(size) == 2 and sum(counts) <= 128
    for at, (length, count) in enumerate(zip(size, counts)):
        if align_corners:
            spacing = (length - 1) / (count - 1) if count > 1 else 0.0
        elif factors is None or (is_small_image and count in (length, 2 * length)):
            spacing = length / count
        else:
            spacing = 1 / factors[at]
        if count != length or (spacing != 1 and not antialias and _RADII.get(mode) != 1):
            yield at + 2, _Resizing(length, count, spacing, mode, align_corners, antialias)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the one to three dimensions after the batch and the channels, to `size` or by `scale_factor`.

    Args:
        mode: "nearest", "nearest-exact" or "area"; "linear", "bilinear" or "trilinear"; for images also "bicubic",
            and with `antialias` "lanczos".
        align_corners: the centres of the outermost elements stay in place, rather than their outer edges.
        recompute_scale_factor: sample by the ratio of the sizes, which are rounded down, and not by `scale_factor`.
        antialias: when an image shrinks, average over all that an output covers.
    """
    shape, dtype = data_of(input, _OP).shape, input._data.dtype
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{_OP}: pass either size or scale_factor; got size={size} and scale_factor={scale_factor}")
    _check_mode(shape, mode, align_corners, antialias)
    if size is None:
        factors = [float(factor) for factor in _for_each("scale_factor", scale_factor, shape)]
        counts = tuple(math.floor(length * factor) for length, factor in zip(shape[2:], factors))
    elif recompute_scale_factor:
        raise ValueError(f"{_OP}: recompute_scale_factor needs a scale_factor, but size was given; leave it out")
    else:
        factors, counts = None, as_ints((_for_each("size", size, shape),), _OP)
    if min(*shape[1:], *counts) < 1:
        raise RuntimeError(f"{_OP}: cannot resize shape {shape} to a size of {counts}; only the batch may be empty")
    if mode == "area":
        return adaptive_avg_pool(_OP, len(counts), input, counts)
    rounds = mode in _RADII and dtype == np.uint8
    if mode in _RADII and not rounds:
        float_data_of(input, _OP)
    result = cast(input, float32) if rounds else widened(input)
    factors = None if recompute_scale_factor else factors
    steps = list(_resizings(shape[2:], counts, factors, mode, bool(align_corners), bool(antialias)))
    # The last axis is the slowest to work along, so its turn comes while the data is small.
    for axis, resizing in reversed(steps) if math.prod(counts) > math.prod(shape[2:]) else steps:
        result = _resize(result, axis, resizing)
    return cast((result + 0.5).clamp(0, 255) if rounds else result, dtype) if steps else clone(input)
