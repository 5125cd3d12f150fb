"""Large kernels in pieces, with a cancel check between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiograd._dtypes import Array, Shape
from aiograd._interrupt import check_between_tiles, this_thread
from aiograd._memory import HUGE_PAGE, host_array

# Elements. A rule's temporaries of this size stay in the cache and are reused by the allocator.
BLOCK = 1 << 15
# Elements from which a single NumPy call is split, which gains nothing but the chance to cancel.
LARGE = 1 << 20
# Multiply-adds in one piece of a product: a few milliseconds.
PRODUCT_TILE = 1 << 28
# Multiply-adds up to which OpenBLAS stays on the calling thread.
ONE_THREAD = 1 << 18
_MOST_PIECES = 8  # which covers the products that are cheap enough to run on the loop


def blocks(shape: Shape, elements: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into pieces of about so many elements, checking for a cancel before each."""
    axis = next((axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= elements), None)
    if axis is None:
        yield (...,)
        return
    step = max(1, elements // max(1, math.prod(shape[axis + 1 :])))
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        check_between_tiles()
        yield (*outer, slice(start, start + step))


def blockwise(function: Callable[..., Array], *operands: Any, elements: int = BLOCK) -> Array:
    """An elementwise function of arrays and numbers, computed piece by piece."""
    arrays = [operand for operand in operands if type(operand) is np.ndarray]
    if not arrays or max(array.size for array in arrays) <= 2 * elements:
        return function(*operands)
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if 0 in shape:
        return function(*operands)
    cut = [type(operand) is np.ndarray and operand.ndim > 0 for operand in operands]
    operands = tuple(
        np.broadcast_to(operand, shape) if is_cut and operand.shape != shape else operand
        for operand, is_cut in zip(operands, cut)
    )
    result = None
    for block in blocks(shape, elements):
        piece = function(*[operand[block] if is_cut else operand for operand, is_cut in zip(operands, cut)])
        if result is None:
            result = host_array(shape, piece.dtype)
        result[block] = piece
    return result


def product(a: Array, b: Array) -> Array:
    """`a @ b`, for arrays of at least two dimensions. Tiled only where a cancel can arrive, as tiles cost time."""
    work = a.size * b.shape[-1]
    if work <= ONE_THREAD * _MOST_PIECES and b.ndim == a.ndim == 2:
        return a @ b if work <= ONE_THREAD or type(a) is not np.ndarray else _on_this_thread(a, b, work)
    if type(a) is not np.ndarray:
        return a @ b
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if this_thread.watch is None or max(work, b.size * rows) <= 2 * PRODUCT_TILE or inner != b.shape[-2]:
        if b.ndim == a.ndim == 2 and rows * columns * a.itemsize >= HUGE_PAGE:
            return np.matmul(a, b, out=host_array((rows, columns), np.result_type(a, b)))
        return a @ b
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = np.broadcast_to(a, (*batch, rows, inner)), np.broadcast_to(b, (*batch, inner, columns))
    result = host_array((*batch, rows, columns), np.result_type(a, b))
    for block in blocks(batch, max(1, PRODUCT_TILE // (rows * inner * columns))):
        _product_into(result[block], a[block], b[block])
    return result


def _on_this_thread(a: Array, b: Array, work: int) -> Array:
    """A small product, as a batch of pieces that BLAS will not share out.

    Waking its threads gains a few microseconds at best, and holds the loop for 10 ms or more when cores are busy.
    """
    (rows, inner), columns = a.shape, b.shape[1]
    pieces = 1 << ((work - 1) // ONE_THREAD).bit_length()
    if pieces > 2 and columns > rows and not columns % pieces:
        result = np.empty((rows, columns), np.result_type(a, b))
        np.matmul(a, b.reshape(inner, pieces, -1).swapaxes(0, 1), out=result.reshape(rows, pieces, -1).swapaxes(0, 1))
        return result
    if not rows % pieces:
        return (a.reshape(pieces, rows // pieces, inner) @ b).reshape(rows, columns)
    step = -(-rows // pieces)
    return np.concatenate([a[start : start + step] @ b for start in range(0, rows, step)])


def _product_into(result: Array, a: Array, b: Array) -> None:
    """Halve the longest side until a piece is small enough, which keeps tiles near cubes, where BLAS is fastest."""
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if rows * inner * columns <= PRODUCT_TILE:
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
