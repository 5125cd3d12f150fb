"""Max pooling. A node keeps only which place of each window won, in a byte where that is enough."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.lib import stride_tricks

from aiograd._kernels.copying import converted, copied, copy_into
from aiograd._kernels.slabs import empty, reshaped
from aiograd._kernels.tiles import BLOCK
from aiograd._ops.core.declare import Op
from aiograd._ops.nn.windows import Sizes, Windows, pooling_windows
from aiograd._values.dtypes import Array, Shape, float16, float32, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_MOST_TAPS_IN_TURN = 48  # in a larger kernel, `argmax` makes up for what it costs to start


def _planes(x: Array, windows: Windows) -> Array:
    """Batch and channels as one axis."""
    leading = x.ndim - len(windows.kernel)
    return reshaped(x, (math.prod(x.shape[:leading]), *x.shape[leading:]))


def _pieces(planes: Array, windows: Windows, positions: int) -> Iterable[tuple[tuple[slice, ...], Windows]]:
    if type(planes) is not np.ndarray or len(planes) * math.prod(windows.count) <= positions:
        return [((slice(None),), windows)]
    return windows.pieces(len(planes), positions)


def _row_major(coordinates: list[Array], size: Shape) -> Array:
    """The flat index of every combination of coordinates, which come as one vector a dimension."""
    steps = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    return functools.reduce(np.add.outer, [values * step for values, step in zip(coordinates, steps)])


def _starts(windows: Windows) -> list[Array]:
    return [np.arange(count) * step - before for _, step, _, before, count in zip(*windows)]


def _first_inside(windows: Windows) -> list[Array]:
    """For each dimension and window, the first place in the kernel that is past the leading padding."""
    return [np.maximum(-(start // gap), 0) for start, gap in zip(_starts(windows), windows.dilation)]


def _tap_by_tap(best: Array, winner: Array, frame: Array, windows: Windows) -> None:
    taps = windows.taps()
    best[...] = frame[next(taps)]
    for place, tap in enumerate(taps, 1):
        rival = frame[tap].copy()  # one strided pass, so that the rest are contiguous
        np.maximum(winner, (rival > best) * winner.dtype.type(place), out=winner)
        np.maximum(best, rival, out=best)


def _window_by_window(best: Array, winner: Array, frame: Array, windows: Windows) -> None:
    steps = [
        step * bytes for each in (windows.stride, windows.dilation) for step, bytes in zip(each, frame.strides[1:])
    ]
    views = stride_tricks.as_strided(frame, (*best.shape, *windows.kernel), (frame.strides[0], *steps))
    candidates = views.reshape(*best.shape, math.prod(windows.kernel))
    candidates.max(-1, out=best)
    np.maximum(winner, candidates.argmax(-1).astype(winner.dtype), out=winner)


def _maxima(x: Array, windows: Windows) -> tuple[Array, Array]:
    """The first maximum of a window wins, or else its last NaN; padding never does."""
    planes, taps = _planes(x, windows), math.prod(windows.kernel)
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    result = empty(x, len(planes), *windows.count)
    winners = np.empty_like(result, np.min_scalar_type(taps - 1))
    search = _window_by_window if taps > _MOST_TAPS_IN_TURN and type(x) is np.ndarray else _tap_by_tap
    known = None
    for span, part in _pieces(planes, windows, BLOCK if search is _tap_by_tap else 4 * BLOCK // taps):
        if part is not known:
            known, first = part, np.asarray(_row_major(_first_inside(part), part.kernel), winners.dtype, like=x)
        frame, best, winner = part.frame(planes[span[0]], lowest), result[span], winners[span]
        winner[...] = first
        search(best, winner, frame, part)
        if np.isnan(best).any():
            for place, tap in enumerate(part.taps()):
                winner[np.isnan(frame[tap])] = place
    shape = (*x.shape[: x.ndim - len(windows.count)], *windows.count)
    return result.reshape(shape), winners.reshape(shape)


def _locator(like: Array, size: Shape, windows: Windows) -> Callable[[Array], Array]:
    """A function from the winning places to flat indices into their planes."""
    offsets = _row_major([np.arange(taps) * gap for taps, gap in zip(windows.kernel, windows.dilation)], size)
    offsets, corners = np.asarray(offsets.ravel(), like=like), np.asarray(_row_major(_starts(windows), size), like=like)
    return lambda winners: offsets.take(winners) + corners


def _located(planes: Array, winners: Array, windows: Windows) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """For each piece: its span, and the flat index of each winner in its plane."""
    winners, known = _planes(winners, windows), None
    for span, part in _pieces(planes, windows, BLOCK // 2):
        if part is not known:
            known, locate = part, _locator(planes, planes.shape[1:], part)
        yield span, locate(winners[span])


def _each_piece(planes: Array, winners: Array, windows: Windows) -> Iterator[tuple[tuple[slice, ...], Array, Array]]:
    """For each piece of row-major planes: its span, its planes as one vector, and each winner's index in that."""
    for span, indices in _located(planes, winners, windows):
        part = planes[span[0]]
        by_plane = indices.reshape(len(part), math.prod(indices.shape[1:]))
        by_plane += np.arange(len(part), like=planes)[:, None] * math.prod(part.shape[1:])
        yield span, part.reshape(-1), indices


def _scatter_to_winners(values: Array, winners: Array, shape: Shape, windows: Windows) -> Array:
    overlapping = any((taps - 1) * gap >= step for taps, step, gap, _, _ in zip(*windows))
    if overlapping and values.dtype == float16:
        return converted(_scatter_to_winners(converted(values, float32), winners, shape, windows), float16)
    result, values = empty(values, *shape), _planes(values, windows)
    for span, flat, indices in _each_piece(_planes(result, windows), winners, windows):
        if not any(part.start for part in span[1:]):  # the first piece of these planes
            copy_into(flat, 0)
        if overlapping:
            np.add.at(flat, indices.reshape(-1), values[span].reshape(-1))
        else:
            flat[indices.reshape(-1)] = values[span].reshape(-1)
    return result


def _gather_winners(x: Array, winners: Array, windows: Windows) -> Array:
    result, x = empty(x, *winners.shape), x if x.flags.c_contiguous else copied(x)
    for span, flat, indices in _each_piece(_planes(x, windows), winners, windows):
        _planes(result, windows)[span] = flat.take(indices)
    return result


def _winning_indices(x: Array, windows: Windows) -> Array:
    winners = _maxima(x, windows)[1]
    result = np.empty_like(winners, int64)
    for span, indices in _located(_planes(x, windows), winners, windows):
        _planes(result, windows)[span] = indices
    return result


def _to_winners_rule(g: Any, winners: Array, x_shape: Shape, windows: Windows) -> Any:
    return _to_winners(g, winners, x_shape, windows)


def _cost(x: Array, *_: Any) -> float:
    return 2 * x.size + 30_000  # type: ignore[no-any-return]


_max_pool = Op(
    "max_pool", _maxima, node="MaxPool2DWithIndicesBackward0", keeps=("winners",), x=_to_winners_rule, cost=_cost
)
_from_winners = Op("max_pool", _gather_winners, x=_to_winners_rule, linear=True, cost=_cost)
_to_winners: Op = Op(
    "max_pool_backward",
    _scatter_to_winners,
    values=lambda g, winners, windows: _from_winners(g, winners, windows),
    linear=True,
    cost=lambda values, winners, *_: 8 * values.size,
)
_indices = Op("max_pool", _winning_indices)


def max_over(op: str, input: Tensor, windows: Windows, return_indices: bool) -> tuple[Tensor, Tensor | None]:
    """The maxima, and if asked for, their flat indices."""
    if input._data.dtype.kind == "b":
        raise RuntimeError(f"{op}: input must hold numbers, got bool; convert it with .float()")
    return _max_pool(input, windows), _indices(input, windows) if return_indices else None


def _pool(spatial: int, input: Tensor, return_indices: bool, *geometry: Any) -> Tensor | tuple[Tensor, Tensor]:
    op = f"max_pool{spatial}d"
    windows = pooling_windows(op, spatial, input, *geometry)
    for length, gap, pad in zip(input._data.shape[-spatial:], windows.dilation, windows.before):
        if pad and -pad % gap >= length:
            raise RuntimeError(f"{op}: with dilation {gap} and padding {pad}, a window misses a size of {length}")
    result, indices = max_over(op, input, windows, return_indices)
    return result if indices is None else (result, indices)


# fmt: off
@overload
def max_pool1d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = ..., padding: Sizes = ...,
               dilation: Sizes = ..., ceil_mode: bool = ..., return_indices: Literal[False] = ...) -> Tensor: ...
@overload
def max_pool1d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = ..., padding: Sizes = ...,
               dilation: Sizes = ..., ceil_mode: bool = ..., return_indices: bool = ...) -> Any: ...
# fmt: on
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each window along the last dimension; with `return_indices`, also where it is."""
    return _pool(1, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


# fmt: off
@overload
def max_pool2d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = ..., padding: Sizes = ...,
               dilation: Sizes = ..., ceil_mode: bool = ..., return_indices: Literal[False] = ...) -> Tensor: ...
@overload
def max_pool2d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = ..., padding: Sizes = ...,
               dilation: Sizes = ..., ceil_mode: bool = ..., return_indices: bool = ...) -> Any: ...
# fmt: on
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each window of an image; with `return_indices`, also its flat index in that image."""
    return _pool(2, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


# fmt: off
@overload
def max_pool3d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = ..., padding: Sizes = ...,
               dilation: Sizes = ..., ceil_mode: bool = ..., return_indices: Literal[False] = ...) -> Tensor: ...
@overload
def max_pool3d(input: Tensor, kernel_size: Sizes, stride: Sizes | None = ..., padding: Sizes = ...,
               dilation: Sizes = ..., ceil_mode: bool = ..., return_indices: bool = ...) -> Any: ...
# fmt: on
def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each window of a volume; with `return_indices`, also its flat index in that volume."""
    return _pool(3, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)
