"""Large kernels in pieces, which stay in the cache and have a cancel check between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiograd._kernels.blocks import host_array
from aiograd._values.dtypes import Array, Shape
from aiograd._values.interrupt import check_between_tiles, this_thread

# Elements. A rule's temporaries of this size stay in the cache and are reused by the allocator.
BLOCK = 1 << 15
WORTH_CUTTING = 2 * BLOCK
# Elements in a piece of a single NumPy call, where cutting gains nothing but the chance to cancel.
LONG = 1 << 20
_UFUNC_BLOCK = LONG
# These, and any ufunc on float16, may take tens of nanoseconds for an element.
_SLOW = frozenset(
    (np.arccos, np.arccosh, np.arcsin, np.arcsinh, np.arctan, np.arctan2, np.arctanh, np.cos, np.cosh, np.expm1)
) | {np.hypot, np.log10, np.log1p, np.logaddexp, np.logaddexp2, np.sin, np.sinh, np.tan}
_ALL = slice(None)


def is_long(x: Array, elements: int = LONG) -> bool:
    """Whether to cut up work on an array. A GPU gets the whole."""
    return x.size > elements and type(x) is np.ndarray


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


def spans_of(shape: Shape, elements: int) -> Iterator[tuple[slice, ...]]:
    """`blocks`, with a slice for every axis, so that the pieces keep all dimensions."""
    for block in blocks(shape, elements) if shape else [()]:
        span = [slice(entry, entry + 1) if type(entry) is int else entry for entry in block]
        yield (*span, *(_ALL,) * (len(shape) - len(span)))


def spans(x: Array, elements: int, whole: Shape = ()) -> Iterator[tuple[slice, ...]]:
    """`spans_of` an array, in the order of its memory. The axes in `whole` are not cut."""
    axes = sorted((axis for axis in range(x.ndim) if axis not in whole), key=lambda axis: -abs(x.strides[axis]))
    each = max(1, math.prod([x.shape[axis] for axis in whole]))
    for span in spans_of(tuple([x.shape[axis] for axis in axes]), max(1, elements // each)):
        parts = dict(zip(axes, span))
        yield tuple([parts.get(axis, _ALL) for axis in range(x.ndim)])


def blockwise(function: Callable[..., Array], *operands: Any, elements: int = BLOCK) -> Array:
    """An elementwise function of arrays and numbers, computed piece by piece, and laid out as if it were not."""
    most = 1
    for operand in operands:
        if type(operand) is np.ndarray:
            most *= operand.size
    if most <= 2 * elements:
        return function(*operands)
    arrays = [operand for operand in operands if type(operand) is np.ndarray and operand.ndim]
    whole = arrays[0] if len(arrays) == 1 else np.broadcast(*arrays)
    shape, size = whole.shape, whole.size
    if size <= 2 * elements:
        return function(*operands)
    if is_ufunc := type(function) is np.ufunc:
        elements = _UFUNC_BLOCK // 8 if function in _SLOW or arrays[-1].itemsize == 2 else _UFUNC_BLOCK
    is_whole = is_ufunc and (this_thread.watch is None or size <= 2 * elements)
    in_row_order = all(map(_is_in_row_order, arrays))
    if is_whole and not in_row_order:
        return function(*operands)  # which follows the operands' order in memory
    cut = [type(operand) is np.ndarray and operand.ndim > 0 for operand in operands]
    if not in_row_order and (axes := _common_order(arrays, shape)):
        moved = [np.broadcast_to(x, shape).transpose(axes) if is_cut else x for x, is_cut in zip(operands, cut)]
        return blockwise(function, *moved, elements=BLOCK if is_ufunc else elements).transpose(np.argsort(axes))
    result = None
    if takes_out := is_ufunc or "out" in (function.__kwdefaults__ or ()):
        nothing = [np.empty(0, operand.dtype) if is_cut else operand for operand, is_cut in zip(operands, cut)]
        result = host_array(shape, function(*nothing).dtype)
    if is_whole:
        return function(*operands, out=result)
    operands = tuple(
        np.broadcast_to(operand, shape) if is_cut and operand.shape != shape else operand
        for operand, is_cut in zip(operands, cut)
    )
    for block in blocks(shape, elements):
        parts = [operand[block] if is_cut else operand for operand, is_cut in zip(operands, cut)]
        if result is not None and takes_out:
            function(*parts, out=result[block])
            continue
        piece = function(*parts)
        if result is None:
            result = host_array(shape, piece.dtype)
        result[block] = piece
    return result


def _common_order(arrays: list[Array], shape: Shape) -> list[int] | None:
    """The axes from outermost in memory to innermost, if one array has them all and the others agree."""
    full = next((array for array in arrays if array.shape == shape and min(array.strides) > 0), None)
    if full is None:
        return None
    axes = sorted(range(len(shape)), key=lambda axis: -full.strides[axis])
    return axes if all(_is_in_row_order(np.broadcast_to(array, shape).transpose(axes)) for array in arrays) else None


def _is_in_row_order(array: Array) -> bool:
    if array.flags.c_contiguous:
        return True
    steps = [step for step, size in zip(array.strides, array.shape) if step and size > 1]
    return steps == sorted(steps, reverse=True)
