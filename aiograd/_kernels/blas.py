"""Matrix products of arrays: small ones kept off BLAS's threads, and large ones in tiles that can be cancelled."""

from __future__ import annotations

import numpy as np

from aiograd._kernels.blocks import SMALLEST, host_array
from aiograd._kernels.tiles import blocks
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import check_between_tiles, this_thread
from aiograd._values.steps import HEAVY

# All in multiply-adds.
TILE = 1 << 28  # a few milliseconds
_ONE_THREAD = (1 << 19) - 1  # up to here, OpenBLAS stays on the calling thread
_SMALL = 1 << 20  # up to here, a product may run on the loop
# How many BLAS does in the time that an elementwise op takes for one element. It has no float16 or narrow integers.
_PER_ELEMENT, _PER_ELEMENT_WITHOUT_BLAS = 16, 0.2


def product_cost(multiply_adds: int, first: Array, second: Array) -> float:
    if first.itemsize < 4:
        return multiply_adds / _PER_ELEMENT_WITHOUT_BLAS
    return max(multiply_adds / _PER_ELEMENT, first.size, second.size, HEAVY + 1 if multiply_adds > _SMALL else 0)


def product(a: Array, b: Array) -> Array:
    """`a @ b`, for arrays or Tensors of at least two dimensions. Tiled only where a cancel can arrive."""
    if not type(a) is type(b) is np.ndarray or a.dtype is not b.dtype:
        return a @ b
    columns = b.shape[-1]
    work = a.size * columns
    if a.ndim == b.ndim == 2:
        is_large = len(a) * columns * a.itemsize >= SMALLEST
        # `dot` starts quicker than `@`, but takes a lone 0 times anything for 0, even NaN.
        if work <= _ONE_THREAD and a.size != 1 != b.size:
            return a.dot(b, host_array((len(a), columns), a.dtype)) if is_large else a.dot(b)
        if work <= _SMALL and len(b) > 1:
            return _on_this_thread(a, b, 2 if work <= 2 * _ONE_THREAD else 4, is_large)
        if (this_thread.watch is None or work <= 2 * TILE) and len(b) > 1:
            return np.matmul(a, b, host_array((len(a), columns), a.dtype)) if is_large else a @ b
    rows, inner = a.shape[-2:]
    if inner == 1 and a.size > 16:
        return _outer_products(a, b)
    results = max(a.size * columns, b.size * rows) // (inner or 1)  # at least
    if results * a.itemsize < SMALLEST and results * inner <= TILE:
        return a @ b
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = host_array((*batch, rows, columns), a.dtype)
    if this_thread.watch is None or result.size * inner <= 2 * TILE:
        return np.matmul(a, b, out=result)
    a, b = np.broadcast_to(a, (*batch, rows, inner)), np.broadcast_to(b, (*batch, inner, columns))
    for block in blocks(batch, max(1, TILE // (rows * inner * columns))):
        _product_into(result[block], a[block], b[block])
    return result


def _on_this_thread(a: Array, b: Array, pieces: int, is_large: bool) -> Array:
    """A small product, as a batch of pieces that BLAS will not share out.

    Waking its threads gains a few microseconds at best, and holds the loop for 10 ms or more when cores are busy.
    """
    (rows, inner), columns = a.shape, b.shape[1]
    if not (rows % pieces or is_large or (pieces > 2 and columns > rows)):
        return (a.reshape(pieces, -1, inner) @ b).reshape(rows, columns)
    result = host_array((rows, columns), a.dtype)
    if columns > rows:
        step = -(-columns // pieces)
        for start in range(0, columns, step):
            np.matmul(a, b[:, start : start + step], result[:, start : start + step])
    else:
        step = -(-rows // pieces)
        for start in range(0, rows, step):
            a[start : start + step].dot(b, result[start : start + step])
    return result


def _outer_products(a: Array, b: Array) -> Array:
    """As for a batch of one sample. `matmul` would not call BLAS, and take ten times as long."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    result, a, b = host_array(shape, a.dtype), np.broadcast_to(a, (*shape[:-1], 1)), np.broadcast_to(b, shape)
    for rows in blocks(shape[:-1], max(1, TILE // 64 // max(1, shape[-1]))):
        np.einsum("...i,...j->...j", a[rows], b[rows], out=result[rows])
    return result


def _product_into(result: Array, a: Array, b: Array) -> None:
    """Halve the longest side until a piece is small enough, which keeps tiles near cubes, where BLAS is fastest."""
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if rows * inner * columns <= TILE:
        check_between_tiles()
        np.matmul(a, b, out=result)
    elif inner > 4 * max(rows, columns):
        half, rest = inner // 2, np.empty_like(result)
        _product_into(result, a[..., :half], b[..., :half, :])
        _product_into(rest, a[..., half:], b[..., half:, :])
        result += rest
    elif rows >= columns:
        for part in (slice(rows // 2), slice(rows // 2, None)):
            _product_into(result[..., part, :], a[..., part, :], b)
    else:
        for part in (slice(columns // 2), slice(columns // 2, None)):
            _product_into(result[..., part], a, b[..., part])
