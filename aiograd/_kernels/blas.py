"""Matrix products of arrays: small ones kept off BLAS's threads, and large ones in tiles that can be cancelled.

Every product of ours goes through here, which is also what keeps it apart from a fork. How one is cut depends only
on the shapes, the dtype and whether a watch is set. One that is cheap enough for the loop is never tiled.
"""

from __future__ import annotations

import math

import numpy as np

from aiograd._kernels.blocks import SMALLEST, host_array
from aiograd._kernels.forks import between_forks
from aiograd._kernels.tiles import blocks
from aiograd._values.dtypes import Array, DType, Shape, float16, float32, float64
from aiograd._values.interrupt import check_between_tiles, check_cancelled, this_thread
from aiograd._values.routines import HEAVY

# All in multiply-adds.
TILE = 1 << 28  # a few milliseconds
_ONE_THREAD = (1 << 19) - 1  # up to here, OpenBLAS keeps a product of two matrices on the calling thread
_ONE_THREAD_VECTOR = 460_799  # and one of a matrix and a vector
# Up to here every version does: for any product, and for one that is neither with a vector nor `a @ a.T`.
_NEVER_SHARED, _NEVER_SHARED_GENERAL = 9_000, 1 << 18
_SMALL = 1 << 20  # up to here, a product may run on the loop
_FEW_HALVES = 2_000  # up to here, converting float16 costs more than BLAS gains
# So that a cancel spares most of a middling float16 product too, at the price of converting its operands more often.
# BLAS keeps such a tile on one thread. Many that it shared out would each wait for a core on a busy machine.
_FINE_TILE = 15 << 19
# How many BLAS does in the time that it takes:
_PER_ELEMENT = 16  # for one element of an elementwise op
_PER_MOVE = 64  # to move an element to or from main memory
_PER_HALF = 256  # to convert one to or from float16
_WITHOUT_BLAS = 200  # for one multiply-add of integers, out of the cache
_PER_MATRIX = 1024  # to start on a matrix of a batch

# NumPy keeps the GIL during a product or a routine of `np.linalg` that has no more results than this.
MOST_RESULTS_WITH_GIL = 500


def product_cost(multiply_adds: int, first: Array, second: Array) -> float:
    moved = max(first.size, second.size)
    if first.itemsize == 2:  # the operands are converted, and so are the results, which are fewer than the work
        moved = 8 * moved + multiply_adds // 2
    return max(multiply_adds / _PER_ELEMENT, moved, HEAVY + 1 if multiply_adds > _SMALL else 0)


def matrix_product_cost(a: Array, b: Array) -> float:
    """The cost of `product(a, b)`."""
    if a.ndim == b.ndim == 2:
        return product_cost(a.size * b.shape[1], a, b)
    count = math.prod(_batch_of(a, b))
    return product_cost(count * math.prod(a.shape[-2:]) * b.shape[-1], a, b) + count * _PER_MATRIX / _PER_ELEMENT


def product(a: Array, b: Array) -> Array:
    """`a @ b`, for arrays or Tensors of at least two dimensions."""
    if not type(a) is type(b) is np.ndarray:
        return a @ b
    if a.dtype is not b.dtype:
        dtype = np.promote_types(a.dtype, b.dtype)
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    columns, most = b.shape[-1], _SMALL if a.itemsize != 2 else _FEW_HALVES
    if (work := a.size * columns) <= most and a.ndim == b.ndim == 2:
        # `dot` starts quicker than `@`, but takes a lone 0 times anything for 0, even NaN.
        if work <= _ONE_THREAD and a.size != 1 != b.size:
            if work <= _NEVER_SHARED:
                return a.dot(b)
            rows = len(a)
            result = host_array((rows, columns), a.dtype) if rows * columns * a.itemsize >= SMALLEST else None
            if work <= _NEVER_SHARED_GENERAL and 1 < rows != columns > 1:
                return a.dot(b, result)
            if not _would_be_shared(a, b):
                return between_forks(a.dot, b, result)
        if len(b) > 1:
            return between_forks(_on_this_thread, a, b)
    batch, (rows, inner) = _batch_of(a, b), a.shape[-2:]
    each, results = rows * inner * columns, math.prod(batch) * rows * columns
    if each > _NEVER_SHARED and results * inner <= _SMALL and inner > 1 and _would_be_shared(a, b):
        return between_forks(_in_unshared_pieces, host_array((*batch, rows, columns), a.dtype), a, b)
    if a.dtype.char in "fd" and a.size + b.size <= _SMALL:
        most = TILE // 16  # as for a tile of attention, which would feel the cost of planning
    if results * inner <= most and results * a.itemsize <= SMALLEST and (inner > 1 or a.size <= 16):
        return a @ b if each <= _NEVER_SHARED else between_forks(np.matmul, a, b)
    return product_into(host_array((*batch, rows, columns), a.dtype), a, b)


def product_into(result: Array, a: Array, b: Array) -> Array:
    """For host arrays of one dtype."""
    (*batch, rows, columns), inner, is_watched = result.shape, a.shape[-1], this_thread.watch is not None
    effort, tile = _effort(rows, inner, columns, a.dtype), TILE
    total = effort * math.prod(batch)
    if is_watched and result.size * inner > _SMALL:
        check_between_tiles()
        if a.dtype == float16 and total <= TILE:
            tile = min(TILE, _FINE_TILE)
    # float16 is always tiled, so that its float32 copies stay small.
    if total <= 2 * tile or not (is_watched or a.dtype == float16):
        _tile_into(result, a, b)
        return result
    a, b = np.broadcast_to(a, (*batch, rows, inner)), np.broadcast_to(b, (*batch, inner, columns))
    for block in blocks(tuple(batch), max(1, tile // effort)):
        _halving(result[block], a[block], b[block], tile)
    return result


def vector_product(a: Array, b: Array) -> Array:
    """`a @ b`, for arrays or Tensors of which one is a vector, and the other a vector or a matrix."""
    if not type(a) is type(b) is np.ndarray:
        return a @ b
    if (size := a.size + b.size) <= (_NEVER_SHARED if a.itemsize != 2 else _FEW_HALVES):
        return a @ b
    if size <= _ONE_THREAD_VECTOR and a.itemsize != 2 and a.ndim != b.ndim and min(a.shape + b.shape) > 1:
        return between_forks(np.matmul, a, b)
    result = product(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return result.reshape(a.shape[:-1] + b.shape[1:])


def row_products(a: Array, b: Array) -> Array:
    """The dot product of each row of one host matrix with the same row of another."""
    if a.shape[1] > _NEVER_SHARED and float64 in (a.dtype, b.dtype):
        return np.einsum("ij,ij->i", a, b)
    return between_forks(np.vecdot, a, b)


def _batch_of(a: Array, b: Array) -> Shape:
    first, second = a.shape[:-2], b.shape[:-2]
    return first if first == second else np.broadcast_shapes(first, second)


def _effort(rows: int, inner: int, columns: int, dtype: DType) -> int:
    """How long one product takes, in multiply-adds of BLAS. A thin one waits for memory."""
    work, elements = rows * inner * columns, rows * inner + inner * columns + rows * columns
    if dtype.kind != "f":
        work *= _WITHOUT_BLAS
    return max(work, elements * (_PER_HALF if dtype == float16 else _PER_MOVE) + _PER_MATRIX)


def _would_be_shared(a: Array, b: Array) -> bool:
    """Whether OpenBLAS might wake its threads for each of the products. Each of its routines has its own threshold."""
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if a.dtype.char not in "fd" or (work := rows * inner * columns) <= _NEVER_SHARED:
        return False
    if rows == columns == 1:
        return bool(a.dtype == float64)
    return bool(work > (_ONE_THREAD_VECTOR if 1 in (rows, columns) else _ONE_THREAD)) or _is_own_transpose(a, b)


def _is_own_transpose(a: Array, b: Array) -> bool:
    """For `a @ a.T`, NumPy calls the routine for symmetric results."""
    return bool(a.shape[-2] == b.shape[-1] and a.strides[-2:] == b.strides[:-3:-1] and np.may_share_memory(a, b))


def _on_this_thread(a: Array, b: Array) -> Array:
    """A small product of two matrices, in pieces that BLAS will not share out.

    Waking its threads gains a few microseconds at best, and holds the loop for 10 ms or more when cores are busy.
    """
    (rows, inner), columns = a.shape, b.shape[1]
    pieces = 2 if a.size * columns <= 2 * _ONE_THREAD else 4
    is_even = rows > pieces and columns > 1 and not rows % pieces
    if is_even and not (rows * columns * a.itemsize >= SMALLEST or (pieces > 2 and columns > rows)):
        return (a.reshape(pieces, -1, inner) @ b).reshape(rows, columns)
    return _in_unshared_pieces(host_array((rows, columns), a.dtype), a, b)


def _in_unshared_pieces(result: Array, a: Array, b: Array) -> Array:
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if not _would_be_shared(a, b):
        np.matmul(a, b, result)
    elif rows == columns == 1:
        np.einsum("...ik,...kj->...ij", a, b, out=result)
    elif inner > 4 * max(rows, columns) and not _is_own_transpose(a, b):  # whose halves would be so again
        half = inner // 2
        _in_unshared_pieces(result, a[..., :half], b[..., :half, :])
        result += _in_unshared_pieces(np.empty_like(result), a[..., half:], b[..., half:, :])
    elif rows >= columns:
        for part in (slice(rows // 2), slice(rows // 2, None)):
            _in_unshared_pieces(result[..., part, :], a[..., part, :], b)
    else:
        for part in (slice(columns // 2), slice(columns // 2, None)):
            _in_unshared_pieces(result[..., part], a, b[..., part])
    return result


def _tile_into(result: Array, a: Array, b: Array) -> None:
    if a.dtype == float16:
        result[...] = product(a.astype(float32), b.astype(float32))
    elif a.shape[-1] == 1 and a.size > 16:  # `matmul` calls BLAS only from an inner size of 2, and is ten times slower
        padded = [np.concatenate([x, np.zeros_like(x)], axis) for x, axis in ((a, -1), (b, -2))]
        between_forks(_in_unshared_pieces, result, *padded)
    else:
        between_forks(np.matmul, a, b, result)


def _halving(result: Array, a: Array, b: Array, tile: int) -> None:
    """Halve the longest side until a piece is small enough, which keeps tiles near cubes, where BLAS is fastest."""
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if _effort(rows, inner, columns, a.dtype) <= tile:
        (check_between_tiles if result.size > MOST_RESULTS_WITH_GIL else check_cancelled)()
        _tile_into(result, a, b)
    elif inner > 4 * max(rows, columns) and rows * columns <= _SMALL:
        half = inner // 2
        first, second = np.empty((2, *result.shape), float32 if result.dtype == float16 else result.dtype)
        _halving(first, a[..., :half], b[..., :half, :], tile)
        _halving(second, a[..., half:], b[..., half:, :], tile)
        np.add(first, second, result)
    elif rows >= columns:
        for part in (slice(rows // 2), slice(rows // 2, None)):
            _halving(result[..., part, :], a[..., part, :], b, tile)
    else:
        for part in (slice(columns // 2), slice(columns // 2, None)):
            _halving(result[..., part], a, b[..., part], tile)
