"""Cuts along the first axis, for kernels that treat each row or sample by itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from aiograd._kernels import copying
from aiograd._kernels.blocks import new_like
from aiograd._kernels.tiles import BLOCK, LONG, blocks, spans, spans_of
from aiograd._values.dtypes import Array, Shape

_WHOLE = (slice(None),)


def slabs(x: Array, elements: int = 2 * BLOCK, *, each: int | None = None) -> Iterable[slice]:
    """Slices of `x` that stay in the cache, with a cancel check before each. A GPU gets the whole.

    Args:
        each: the elements that one entry of the first axis stands for, if not those that it holds.
    """
    total = x.size if each is None else len(x) * each
    if total <= elements or type(x) is not np.ndarray:
        return _WHOLE
    return (rows for (rows,) in blocks((len(x),), max(1, elements * len(x) // total)))


def batchwise(function: Callable[..., Any], batch: Shape, count: int, *operands: Any) -> Any:
    """A function that treats each entry of a batch by itself, computed for about `count` entries at a time.

    The arrays among its operands and its results, also in a tuple or list, have the batch as their leading
    dimensions. Tensors and a GPU's arrays get one call.
    """
    if math.prod(batch) <= max(count, 1) or not _has_host_array(operands):
        return function(*operands)
    results: list[Any] = []
    for span in spans_of(batch, max(count, 1)):
        given = function(*_cut(operands, span))
        pieces = given if (several := isinstance(given, tuple | list)) else [given]
        results = results or [None if x is None else empty(x, *batch, *x.shape[len(batch) :]) for x in pieces]
        for result, piece in zip(results, pieces):
            if result is not None:
                result[span] = piece
    return tuple(results) if several else results[0]


def _has_host_array(value: Any) -> bool:
    return any(map(_has_host_array, value)) if type(value) in (tuple, list) else type(value) is np.ndarray


def _cut(value: Any, span: tuple[slice, ...]) -> Any:
    if type(value) in (tuple, list):
        return tuple([_cut(item, span) for item in value])
    return value[span] if type(value) is np.ndarray else value


def into(out: Array, ufunc: np.ufunc, *operands: Any) -> Array:
    """`ufunc(*operands, out=out)`, in pieces if even a slab is long. An operand may be `out` itself."""
    if out.size <= LONG or type(out) is not np.ndarray:
        return ufunc(*operands, out)
    whole = [np.broadcast_to(x, out.shape) if type(x) is np.ndarray else x for x in operands]
    for span in spans(out, LONG // 8 if out.itemsize == 2 else LONG // 2):
        ufunc(*_cut(whole, span), out[span])
    return out


def reshaped(x: Array, shape: Shape) -> Array:
    """`x.reshape(shape)`, of a Tensor too. A long copy that this needs goes in pieces."""
    if type(x) is np.ndarray and x.size > LONG and not x.flags.c_contiguous and any(x.strides):
        x = x if x.squeeze().shape == tuple([size for size in shape if size != 1]) else copying.copied(x)
    return x.reshape(shape)


def around(x: Array, axis: int) -> Array:
    """`x` as (all that comes before `axis`, `axis`, all that comes after)."""
    shape = x.shape or (1,)
    return reshaped(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))


def empty(like: Array, *shape: int) -> Array:
    """A row-major array with the dtype of `like`, in the same kind of memory."""
    return new_like(like, shape)


def zeros(like: Array, *shape: int) -> Array:
    """`empty`, filled with zeros."""
    return copying.zeros(like, shape)
