"""`target[key] += values`, once for each time that an element is named. `np.add.at` alone is slow at it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiograd._kernels.blocks import new_like
from aiograd._kernels.copying import converted, copy_into
from aiograd._kernels.selecting import SCATTERED, Key, Selection, may_be_long, take_rows
from aiograd._kernels.sums import sums
from aiograd._kernels.tiles import blocks
from aiograd._values.dtypes import Array, float16, float32
from aiograd._values.interrupt import check_between_tiles, check_cancelled
from aiograd._values.memory import gpu_ufunc, is_gpu, is_symbolic

_WORTH_MOVING_ROWS = 1 << 16  # elements
_NARROWEST_ROW = 16
_PIECE = 1 << 16
_WORTH_PICKING = 8  # times more elements in a target than are added to it
# Elements. `ufunc.at` holds the GIL, and but for one flat index takes a tenth of a microsecond for each.
_AT_ONCE = 1 << 15


def is_half(target: Array) -> bool:
    return target.itemsize == 2 and bool(target.dtype == float16)


def add_in_float32(add: Callable[[Array, Array], object], target: Array, key: Key, values: Any) -> None:
    """`add(target, values)`, which changes only `target[key]`, with one rounding. float16 cannot count past 2048."""
    values = converted(values, float32) if hasattr(values, "dtype") else values
    named = sum([entry.size for entry in key if not isinstance(entry, slice)]) + getattr(values, "size", 1)
    if type(target) is np.ndarray and _WORTH_PICKING * named < target.size:
        wide = np.empty(target.shape, float32)  # whose other pages are never touched
        wide[key] = target[key]
        add(wide, values)
        target[key] = wide[key]
    else:
        add(wide := converted(target, float32), values)
        copy_into(target, wide)


def combine_at(ufunc: np.ufunc, target: Array, key: Key, values: Any) -> None:
    """`ufunc.at`. The target must share no memory with the rest."""
    if is_gpu(target):
        # A GPU has no narrow atomics.
        wide = target if target.itemsize >= 4 else target.astype(np.float32 if target.dtype.kind == "f" else np.int32)
        gpu_ufunc(ufunc).at(wide, key, values)
        if wide is not target:
            target[...] = wide
    elif ufunc is np.add and is_half(target):
        add_in_float32(lambda wide, values: combine_at(ufunc, wide, key, values), target, key, values)
    elif may_be_long(target, key, elements := SCATTERED if target.ndim == 1 and key[0].ndim == 1 else _AT_ONCE):
        selection = Selection(target, key)
        values = np.broadcast_to(values, selection.shape)
        for part, part_key, place in selection.pieces(elements):
            check_cancelled()
            ufunc.at(part, part_key, values[place])
    else:
        ufunc.at(target, key, values)
        check_cancelled()  # which lets go of the GIL, if this was a piece of more


def add_at(target: Array, key: Key, values: Array, *, is_zero: bool = False) -> None:
    """As `combine_at`, with the indices in range. `is_zero` promises that `target` holds only zeros."""
    if is_half(target):
        return add_in_float32(lambda wide, values: add_at(wide, key, values, is_zero=is_zero), target, key, values)
    if is_symbolic(target):  # native code is quick at it
        return np.add.at(target, key, values)
    # Wide rows are cut further on, where it is known which of them meet.
    width = math.prod(target.shape[len(key) :]) if target.size > _PIECE or values.size > _PIECE else 1
    elements = _PIECE * width if width >= _NARROWEST_ROW and key[-1].dtype.kind == "i" else SCATTERED
    if not may_be_long(target, key, elements):
        _add_at(target, key, values, is_zero)
        return
    selection = Selection(target, key)
    values = np.broadcast_to(values, selection.shape)
    for part, part_key, place in selection.pieces(elements):
        _add_at(part, part_key, values[place], is_zero)
        is_zero = False


def _add_at(target: Array, key: Key, values: Array, is_zero: bool) -> None:
    kinds = ["slice" if isinstance(entry, slice) else entry.dtype.kind for entry in key]
    if kinds == ["b"]:
        target[key] += values  # a mask names no element twice
    elif set(kinds) == {"i"} and target.ndim > 1 and target.size and target.flags.c_contiguous:
        named, rest = target.shape[: len(key)], target.shape[len(key) :]
        rows = key[0] % named[0]
        for index, size in zip(key[1:], named[1:]):
            rows = rows * size + index % size
        shape, width = (*rows.shape, *rest), math.prod(rest)
        if np.shape(values) != shape or not values.flags.c_contiguous:
            values = copy_into(new_like(target, shape), values)
        _add_rows(target.reshape(-1, width), rows.reshape(-1), values.reshape(-1, width), is_zero)
    elif set(kinds[:-1]) == {"slice"} and kinds[-1] == "i" and key[-1].size and target.flags.c_contiguous:
        # Each of the leading slices becomes an index too.
        leading = target.shape[: len(key) - 1]
        starts = np.arange(math.prod(leading), like=target).reshape(*leading, *(1,) * key[-1].ndim)
        merged = target.reshape(math.prod(target.shape[: len(key)]), *target.shape[len(key) :], 1)
        length, values = target.shape[len(leading)], np.asarray(values, like=target)
        _add_at(merged, (starts * length + key[-1] % length,), values[..., None], is_zero)
    else:
        combine_at(np.add, target, key, values)


def _add_rows(target: Array, rows: Array, values: Array, is_zero: bool) -> None:
    count, width = values.shape
    if type(target) is not np.ndarray or values.size < _WORTH_MOVING_ROWS or width < _NARROWEST_ROW:
        # `np.add.at` has a fast loop only for flat indices.
        positions = rows if width == 1 else (rows[:, None] * width + np.arange(width, like=rows)).reshape(-1)
        combine_at(np.add, target.reshape(-1), (positions,), values.reshape(-1))
        return
    if width > _PIECE:
        for row in np.unique(rows):
            mentions = np.flatnonzero(rows == row)
            for (part,) in blocks((width,), _PIECE):
                added = values[mentions[0], part] if len(mentions) == 1 else sums(values[mentions, part], (0,))
                target[row, part] += added
        return
    if is_zero and values.dtype is target.dtype:
        # `put` goes in order, so of a row's mentions the last stays, here and in the target.
        mentions, last = np.arange(count), np.empty(len(target), np.intp)
        last.put(rows, mentions)
        overwritten = (last.take(rows) != mentions).nonzero()[0]
        if 2 * len(overwritten) <= count:
            for piece in blocks(rows.shape, 16 * _PIECE // width):
                _put_rows(target, rows[piece], values[piece])
            _add_rows(target, rows.take(overwritten), take_rows(values, overwritten), False)
            return
    _add_rows_in_rounds(target, rows, values, is_zero)


def _put_rows(target: Array, rows: Array, values: Array) -> None:
    """`target[rows] = values`. NumPy is several times quicker when it takes each row for one element."""
    row = np.dtype((np.void, values.shape[1] * values.itemsize))
    target.view(row).put(rows, values.view(row))


def _add_rows_in_rounds(target: Array, rows: Array, values: Array, is_zero: bool) -> None:
    """Moving whole rows is many times quicker. Round n adds each row's nth mention, so none comes twice in a round."""
    count, width = values.shape
    shift = count.bit_length()
    keys = np.sort(rows << shift | np.arange(count))  # a stable sort, by the quickest means
    sources, ordered = keys & ((1 << shift) - 1), keys >> shift
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    mentions = np.diff(starts, append=count)
    commonest_first = np.argsort(-mentions)
    for piece in blocks(starts.shape, max(1, _PIECE // width)):
        first, left = starts[commonest_first[piece]], mentions[commonest_first[piece]]
        totals = values.take(sources[first], 0).astype(target.dtype, copy=False)
        # The commonest rows are summed one by one, as many of them as makes for the fewest calls.
        alone = int((np.arange(len(left) + 1) + np.append(left, 1)).argmin())
        for row in range(alone):
            check_between_tiles()
            totals[row] += sums(take_rows(values, sources[first[row] + 1 : first[row] + left[row]]), (0,))
        for done in range(1, left[alone:].max(initial=1)):
            check_between_tiles()
            active = slice(alone, np.count_nonzero(left > done))
            totals[active] += values.take(sources[first[active] + done], 0)
        if not is_zero:
            totals += target.take(ordered[first], 0)
        _put_rows(target, ordered[first], totals)
