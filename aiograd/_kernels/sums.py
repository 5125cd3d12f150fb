"""Sums and maxima of arrays. NumPy's own are slow to start, slow on short rows, and inexact down long columns."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from aiograd._kernels.copying import converted
from aiograd._kernels.lines import reduced
from aiograd._kernels.tiles import BLOCK, LONG, blocks
from aiograd._values.dtypes import Array, Shape, float16, float32, float64
from aiograd._values.memory import is_host

# Elements up to which a product with ones is quickest, and no version of OpenBLAS wakes its threads for it.
_FEW = 9_000
# Up to this length, adding in order is as exact as NumPy's adding in pairs.
_SHORT = 256
_ONES = {dtype: np.ones(_SHORT, dtype) for dtype in (float32, float64)}
# Terms that may be added one after the other. In float32, so many lose two digits at worst.
MOST_IN_ORDER = 2048
_add_along: Any = np.add.reduce  # what the method calls, but through a wrapper in Python


def sums(x: Array, dims: Shape, keepdim: bool = False) -> Array:
    """In the dtype of `x`. NumPy adds in pairs only along neighbours in memory, so other long axes are halved here."""
    own = x.dtype
    dtype = float32 if own is float32 or own == float16 else own
    if type(x) is not np.ndarray:
        total = x.sum(dims, dtype, keepdims=keepdim)
    elif x.size > LONG:
        total = reduced(_wide_sums, np.add, x, dims, keepdim)
    elif dims == (x.ndim - 1,) != (0,) and 0 < x.shape[-1] <= _SHORT and own in _ONES and x.flags.c_contiguous:
        return row_sums(x.reshape(-1, x.shape[-1])).reshape(x.shape[:-1] + (1,) * bool(keepdim))
    elif x.size <= MOST_IN_ORDER or dtype != float32 or (len(dims) == x.ndim and x.flags.forc):
        total = _add_along(x, dims, dtype, None, keepdim)
    else:
        total = _sums_by_halves(x, dims, [axis for axis in dims if abs(x.strides[axis]) != x.itemsize], keepdim)
    return total if dtype is own else converted(total, own)


def _wide_sums(x: Array, dims: Shape, keepdim: bool) -> Array:
    return sums(x.astype(float32) if x.dtype == float16 else x, dims, keepdim)


def _sums_by_halves(x: Array, dims: Shape, in_order: list[int], keepdim: bool) -> Array:
    if math.prod([x.shape[axis] for axis in in_order]) <= MOST_IN_ORDER:
        return _add_along(x, dims, float32, None, keepdim)
    axis = max(in_order, key=x.shape.__getitem__)
    before, half = (slice(None),) * axis, x.shape[axis] // 2
    first, second = x[(*before, slice(half))], x[(*before, slice(half, None))]
    return _sums_by_halves(first, dims, in_order, keepdim) + _sums_by_halves(second, dims, in_order, keepdim)


def row_sums(matrix: Array) -> Array:
    width = matrix.shape[1]
    if type(matrix) is not np.ndarray or width > _SHORT or (ones := _ONES.get(matrix.dtype)) is None:
        return sums(matrix, (1,))
    return matrix.dot(ones[:width]) if matrix.size <= _FEW else np.einsum("ij->i", matrix)


def row_peaks(matrix: Array) -> Array:
    """The largest element of each row; NaN if there is one."""
    if type(matrix) is not np.ndarray or matrix.shape[1] > _SHORT or len(matrix) < 32 or not matrix.flags.c_contiguous:
        return matrix.max(1)
    return matrix.take(np.arange(0, matrix.size, matrix.shape[1]) + matrix.argmax(1))


def column_sums(matrix: Array) -> Array:
    """Of a Tensor too."""
    if type(matrix) is not np.ndarray:
        return matrix.sum(0)
    if matrix.size > _FEW or len(matrix) > _SHORT or (ones := _ONES.get(matrix.dtype)) is None:
        return sums(matrix, (0,))
    return ones[: len(matrix)].dot(matrix)


# Standard deviations from 0, beyond which the rounding error of a mean shows in the deviations from it.
FAR_FROM_ZERO = 16


def may_hold(condition: Array) -> bool:
    """Whether it holds anywhere; a GPU is not asked, which would mean a wait, nor is code that is being compiled."""
    return not is_host(condition) or bool(condition.any())


_SHORT_DOT = 9_000  # up to here, BLAS keeps one on the calling thread


def sum_of_squares(x: Array) -> float:
    """Infinite if a square is, in the array's own dtype or, for float16, in float32."""
    flat, total = x.ravel("K") if type(x) is np.ndarray else x.ravel(), 0.0
    if flat.size <= _SHORT_DOT and x.itemsize > 2:
        return float(flat.dot(flat))
    for piece in blocks(flat.shape, 2 * BLOCK) if type(x) is np.ndarray else [...]:
        part = flat[piece].astype(float32) if x.itemsize == 2 else flat[piece]
        total += float(np.einsum("i,i->", part, part))  # not `dot`, which may wake BLAS's threads
    return total
