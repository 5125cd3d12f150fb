"""Copies, conversions and fills. Where someone may cancel them, large ones go in pieces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from aiograd._kernels.blocks import SMALLEST, host_array, new_like
from aiograd._kernels.tiles import LONG, blocks, spans
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array, DType, Shape, int64
from aiograd._values.interrupt import this_thread
from aiograd._values.memory import copy_to, is_host

# Elements. Rounding to a tiny float16 takes a tenth of a microsecond.
_SLOW_PIECE = LONG // 8


def _is_watched(x: Array) -> bool:
    return type(x) is np.ndarray and this_thread.watch is not None


def copy_into(target: Array, values: Any) -> Array:
    """`target[...] = values`, for a new `target`, as a cancel leaves it half written."""
    elements = _SLOW_PIECE if target.itemsize == 2 else LONG
    if target.size <= elements or not _is_watched(target):
        target[...] = values
        return target
    values = np.broadcast_to(values, target.shape)
    for span in spans(target, elements):
        target[span] = values[span]
    return target


def copied(x: Array, order: Literal["C", "K"] = "C") -> Array:
    return copy_into(np.empty_like(x, order=order), x) if x.size > _SLOW_PIECE and _is_watched(x) else x.copy(order)


def copied_to(x: Array, device: Device) -> Array:
    """A copy in the memory of `device`."""
    return copied(x, "K") if type(x) is np.ndarray and not device._off_host else copy_to(x, device)


def converted(x: Array, dtype: DType) -> Array:
    """`x.astype(dtype)`."""
    return copy_into(np.empty_like(x, dtype), x) if x.size > _SLOW_PIECE and _is_watched(x) else x.astype(dtype)


def apart_from(target: Array, x: Any) -> Any:
    """`x`, or a copy of it if a write to `target` might change it."""
    return x.copy() if type(x) is type(target) and np.may_share_memory(target, x) else x


def flat(x: Array) -> Array:
    """`x.reshape(-1)`, which is a copy unless the strides allow a view."""
    return (copied(x) if x.ndim > 1 and not x.flags.c_contiguous else x).reshape(-1)


def zeros(like: Array, shape: Shape) -> Array:
    """Row-major, with the dtype of `like` and in the same kind of memory."""
    if this_thread.watch is None or not is_host(like) or math.prod(shape) <= LONG:
        return new_like(like, shape, zeroed=True)
    result = new_like(like, shape)
    memory = result.reshape(-1).view(np.uint8)  # bytes are filled quickest
    for (part,) in blocks(memory.shape, LONG * like.itemsize):
        memory[part] = 0
    return result


def counting(count: int, like: Array = None) -> Array:
    """`np.arange(count)` as int64: on the host, or in the kind of memory that `like` has."""
    if like is not None and type(like) is not np.ndarray:
        return np.arange(count, dtype=int64, like=like)
    if count <= LONG or this_thread.watch is None:
        return np.arange(count, dtype=int64)
    result, first = np.empty(count, int64), np.arange(LONG // 16, dtype=int64)
    for (part,) in blocks((count,), len(first)):
        np.add(first[: count - part.start], part.start, out=result[part])
    return result


def joined(dim: int, parts: Sequence[Array]) -> Array:
    """`np.concatenate` of arrays that have one dtype."""
    first = parts[0]
    if type(first) is not np.ndarray or sum([part.nbytes for part in parts]) < SMALLEST:
        return np.concatenate(parts, dim)
    before, after = first.shape[:dim], first.shape[dim + 1 :]
    lengths = [part.shape[dim] for part in parts if part.ndim > dim]
    result = host_array((*before, sum(lengths), *after), first.dtype)
    if (
        result.size <= LONG
        or not _is_watched(result)
        or [part.shape for part in parts] != [(*before, length, *after) for length in lengths]
    ):
        return np.concatenate(parts, dim, result)  # which also says what does not fit
    ends = np.cumsum(lengths)
    for span in spans(result, LONG):
        start, stop, _ = span[dim].indices(result.shape[dim])
        pieces = []
        for at in range(ends.searchsorted(start, "right"), ends.searchsorted(min(stop, ends[-1])) + 1):
            offset = ends[at] - lengths[at]
            pieces.append(parts[at][(*span[:dim], slice(max(start - offset, 0), stop - offset), *span[dim + 1 :])])
        np.concatenate(pieces, dim, result[span])
    return result
