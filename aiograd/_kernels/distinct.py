"""The distinct elements or slices of an array. `np.unique` holds the GIL for much of its work."""

from __future__ import annotations

import numpy as np

from aiograd._kernels.copying import copied, flat, joined
from aiograd._kernels.lines import reduced, scanned
from aiograd._kernels.selecting import positions, put_at, take_rows
from aiograd._kernels.tiles import blockwise, is_long
from aiograd._values.dtypes import Array, int64

_FEW = 1 << 13  # elements, for which NumPy is quicker


def _runs(differs: Array) -> tuple[Array, Array, Array]:
    """From whether each entry differs from the next: whether each begins a run, where the runs begin, their lengths."""
    begins = joined(0, [np.ones(1, bool), differs])
    (starts,) = positions(begins)
    return begins, starts, blockwise(np.subtract, joined(0, [starts[1:], np.full(1, begins.size, int64)]), starts)


def _sorted_rows(rows: Array) -> tuple[Array, Array]:
    """The order of the rows, and whether each then differs from the next. Often a few columns settle both."""
    columns = 2
    while True:
        order = np.lexsort(rows[:, :columns].T[::-1])
        ordered = take_rows(rows[:, :columns], order)
        unequal = blockwise(np.not_equal, ordered[1:], ordered[:-1])
        differs = reduced(lambda x, dims, keepdim: x.any(dims, keepdims=keepdim), np.logical_or, unequal, (1,), False)
        if columns >= rows.shape[1] or differs.all():
            return order, differs
        columns *= 8


def distinct(x: Array, dim: int | None) -> list[Array]:
    """Where each distinct element, or slice along `dim`, first occurs; which each one of `x` is; and their counts."""
    shape = x.shape if dim is None else x.shape[dim]
    if not is_long(x, _FEW):
        _, first, inverse, counts = np.unique(x, True, True, True, dim, equal_nan=False)
        return [each.astype(int64) for each in (first, inverse.reshape(shape), counts)]
    if dim is None:
        elements = flat(x)
        ordered = take_rows(elements, order := np.argsort(elements, kind="stable"))
        differs = blockwise(np.not_equal, ordered[1:], ordered[:-1])
    else:
        order, differs = _sorted_rows(copied(np.moveaxis(x, dim, 0)).reshape(shape, -1))
    begins, starts, counts = _runs(differs)
    inverse = np.empty(shape, int64)
    put_at(inverse.reshape(-1), (order,), blockwise(np.subtract, scanned(np.add, begins, 0, int64, int64), 1))
    return [take_rows(order, starts).astype(int64, copy=False), inverse, counts]


def tallied(x: Array) -> tuple[Array, Array]:
    """The distinct integers and their counts, which needs no slow sort of indices."""
    if not is_long(x, _FEW):
        values, counts = np.unique(x, return_counts=True)
        return values, counts.astype(int64)
    ordered = np.sort(flat(x))
    _, starts, counts = _runs(blockwise(np.not_equal, ordered[1:], ordered[:-1]))
    return take_rows(ordered, starts), counts
