"""Kernels that work along some axes of a large array, in pieces: reductions, scans, and any function of a line.

The cuts depend only on the array's shape and strides, so a result is the same whether or not it can be cancelled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from aiograd._kernels.copying import copy_into
from aiograd._kernels.tiles import LONG, is_long, spans
from aiograd._values.dtypes import Array, DType, Shape
from aiograd._values.interrupt import check_cancelled

_ALL = slice(None)
# Elements. NumPy holds the GIL for a scan of a few lines, however long they are.
_SCANNED = 1 << 17


def _whole_in(span: tuple[slice, ...], dims: Shape) -> tuple[slice, ...]:
    return tuple([_ALL if axis in dims else part for axis, part in enumerate(span)])


def _with_length(shape: Shape, dims: Shape, length: int) -> Shape:
    return tuple([length if axis in dims else size for axis, size in enumerate(shape)])


def reduced(function: Callable[..., Array], merge: np.ufunc, x: Array, dims: Shape, keepdim: bool) -> Array:
    """`function(x, dims, keepdim)`, a reduction whose results for two parts of a line `merge` makes into one."""
    if x.size <= LONG or type(x) is not np.ndarray:
        return function(x, dims, keepdim)
    result: Any = None
    for span in spans(x, LONG // 2):
        piece = function(x[span], dims, True)
        if result is None:
            result = np.empty_like(x, piece.dtype, shape=_with_length(x.shape, dims, 1))
        place = result[_whole_in(span, dims)]
        if any(span[axis].start for axis in dims):
            merge(place, piece, out=place)
        else:
            place[...] = piece
    return result if keepdim else result.squeeze(dims)


def scanned(ufunc: np.ufunc, x: Array, dim: int, dtype: DType, stored: DType | None = None) -> Array:
    """`ufunc.accumulate` in `dtype`. The result is rounded to `stored`, by default the dtype of `x`."""
    stored = stored or x.dtype
    if type(x) is not np.ndarray:
        return _scanned_on_gpu(ufunc, x.astype(dtype), dim).astype(stored, copy=False)
    if x.size <= _SCANNED:
        return ufunc.accumulate(x, dim, dtype).astype(stored, copy=False)
    result, carried = np.empty_like(x, stored), np.empty(_with_length(x.shape, (dim,), 1), dtype)
    before = (_ALL,) * dim
    for span in spans(x, _SCANNED):
        check_cancelled()
        piece, place, carry = x[span], result[span], carried[_whole_in(span, (dim,))]
        if span[dim].start:
            piece = piece.astype(dtype)
            ufunc(carry, first := piece[(*before, slice(1))], out=first)
        if piece.shape[dim] > 1:
            piece = ufunc.accumulate(piece, dim, dtype, place if dtype == stored else None)
        if piece is not place:
            place[...] = piece
        if span[dim] != _ALL:
            carry[...] = piece[(*before, slice(-1, None))]
    return result


def _scanned_on_gpu(ufunc: np.ufunc, x: Array, dim: int) -> Array:
    """CuPy scans only sums and products, so for the others the reach is doubled. It may write to `x`."""
    if ufunc in (np.add, np.multiply):
        return (np.cumsum if ufunc is np.add else np.cumprod)(x, dim, x.dtype)
    lines, reach = np.moveaxis(x, dim, 0), 1
    while reach < len(lines):
        lines[reach:] = ufunc(lines[:-reach], lines[reach:])
        reach *= 2
    return x


def linewise(function: Callable[[Array], Array], x: Array, dim: int, elements: int) -> Array:
    """A function that treats each line along `dim` by itself, and gives a line of any one length for it."""
    if not is_long(x, max(elements, x.shape[dim])):
        return function(x)
    result: Any = None
    for span in spans(x, elements, whole=(dim,)):
        piece = function(x[span])
        if result is None:
            result = np.empty(_with_length(x.shape, (dim,), piece.shape[dim]), piece.dtype)
        copy_into(result[span], piece)
    return result


def best_of(find: Callable[[Array], Array], x: Array, dim: int, count: int, elements: int) -> Array:
    """`linewise` for the indices of each line's `count` best elements. Long lines are cut too: the best of a line
    are the best among those of its stretches."""
    stretch = max(elements, 8 * count)
    if x.shape[dim] <= stretch or type(x) is not np.ndarray:
        return linewise(find, x, dim, elements)

    def in_stretches(line: Array) -> Array:
        flat, shape = line.reshape(-1), _with_length(line.shape, (dim,), -1)
        found = [find(flat[part].reshape(shape)).reshape(-1) + part.start for (part,) in spans(flat, stretch)]
        finalists = np.sort(np.concatenate(found))
        return finalists[best_of(find, flat[finalists].reshape(shape), dim, count, elements)]

    return linewise(in_stretches, x, dim, elements) if x.size else find(x)
