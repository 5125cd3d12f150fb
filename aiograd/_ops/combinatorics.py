"""Every way to choose elements of vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aiograd._graph.base import wrap
from aiograd._ops import indexing
from aiograd._ops.copies import stack
from aiograd._ops.core.arguments import as_int, check_same_dtype, data_of
from aiograd._ops.rearranging import meshgrid
from aiograd._values.dtypes import Array, int64
from aiograd._values.interrupt import check_cancelled

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _length_of(vector: Tensor, op: str) -> int:
    data = data_of(vector, op)
    if data.ndim != 1:
        raise RuntimeError(f"{op}: expected a vector, got shape {data.shape}; flatten it")
    return len(data)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from every vector. One vector is returned as it is."""
    if not [_length_of(each, "cartesian_prod") for each in tensors]:
        raise RuntimeError("cartesian_prod: got no tensors; pass at least one vector")
    check_same_dtype("cartesian_prod", **{f"vector {at}": each for at, each in enumerate(tensors)})
    return tensors[0] if len(tensors) == 1 else stack(meshgrid(*tensors, indexing="ij"), -1).flatten(0, -2)


def _ascending_rows(length: int, width: int, gap: int) -> Array:
    """All rows of indices below `length` that rise by at least `gap`, in order."""
    rows, lowest = np.empty((1, 0), int64), np.zeros(1, int64)
    for later in reversed(range(width)):
        check_cancelled()
        limit = length - later * gap  # which leaves room for the later columns
        counts = np.maximum(limit - lowest, 0)
        column = np.arange(counts.sum()) - (counts.cumsum() - limit).repeat(counts)
        rows, lowest = np.column_stack([rows.repeat(counts, 0), column]), column + gap
    return rows


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` elements of a vector, in the order of `itertools`."""
    length = _length_of(input, "combinations")
    if (r := as_int(r, "combinations", "r")) < 0:
        raise RuntimeError(f"combinations: r counts elements, so it cannot be negative; got {r}")
    if not r:
        return input.new_empty(0)
    return indexing.take(input, (True,), wrap(_ascending_rows(length, r, int(not with_replacement)), input._device))
