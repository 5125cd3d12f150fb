"""Finding and counting elements. The results are integers or bools, so nothing here has a gradient."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from aiograd._kernels.copying import copied
from aiograd._kernels.selecting import positions, range_of
from aiograd._kernels.tiles import BLOCK, blockwise, is_long, spans_of
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.declare import MultiOp, Op
from aiograd._ops.core.operands import promoted_tensors
from aiograd._ops.core.promotion import Operand, cast
from aiograd._values.dtypes import Array, int32, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_nonzero = Op("nonzero", lambda x: positions(x, by_row=True))
_nonzero_by_dim = MultiOp("nonzero", lambda x: list(positions(np.atleast_1d(x))))
# Elements in a piece of a search, each step of which may miss the cache.
_SEARCHED = 1 << 13


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@overload
def nonzero(input: Tensor, *, out: Tensor | None) -> Tensor: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:  # type: ignore[misc]
    """The indices of the elements that are not 0: a row for each, or with `as_tuple` a tensor for each dimension."""
    data_of(input, "nonzero")
    return _nonzero_by_dim(input) if as_tuple else _nonzero(input)


def argwhere(input: Tensor) -> Tensor:
    """A row of indices for each element that is not 0."""
    return nonzero(input)


def _insertion_points(ordered: Array, values: Array, right: bool) -> Array:
    if ordered.ndim == 1:
        ordered = ordered if ordered.flags.c_contiguous else copied(ordered)  # or NumPy copies it for every piece
        side: Any = "right" if right else "left"
        found = blockwise(lambda values: np.searchsorted(ordered, values, side), values, elements=_SEARCHED)
        return found.astype(int64, copy=False)
    if not is_long(values, _SEARCHED):
        return _bisected(ordered, values, right)
    found = np.empty(values.shape, int64)
    for span in spans_of(values.shape, _SEARCHED):
        found[span] = _bisected(ordered[span[:-1]], values[span], right)
    return found


def _bisected(ordered: Array, values: Array, right: bool) -> Array:
    """Batches are bisected together, a bit of the answer at a time."""
    length = ordered.shape[-1]
    found = np.zeros_like(values, int64)
    for bit in reversed(range(length.bit_length())):
        trial = found + (1 << bit)
        pivot = np.take_along_axis(ordered, np.minimum(trial, length) - 1, -1)
        found = np.where((trial <= length) & ~(pivot > values if right else pivot >= values), trial, found)
    return found


_searchsorted = Op("searchsorted", _insertion_points)


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in the last dimension of `sorted_sequence` to keep it in order."""
    shape = data_of(sorted_sequence, "searchsorted", "sorted_sequence").shape
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side must be 'left' or 'right' and agree with right={right}, got {side!r}")
    if sorter is not None:
        if data_of(sorter, "searchsorted", "sorter").shape != shape:
            raise RuntimeError(
                f"searchsorted: sorter must have the sequence's shape {shape}, got {sorter._data.shape}; "
                "pass the sequence's argsort()"
            )
        sorted_sequence = sorted_sequence.take_along_dim(sorter, -1)
    ordered, values = promoted_tensors("searchsorted", sorted_sequence, input)
    if len(shape) != 1 and (not shape or shape[:-1] != values._data.shape[:-1]):
        raise RuntimeError(
            f"searchsorted: a sequence of shape {shape} does not fit values of shape {values._data.shape}; "
            "it must have one dimension, or differ from them only in its last"
        )
    return cast(_searchsorted(ordered, values, right or side == "right"), int32 if out_int32 else int64)


def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """The index of the interval between `boundaries` that each value falls in."""
    shape = data_of(boundaries, "bucketize", "boundaries").shape
    if len(shape) != 1:
        raise RuntimeError(f"bucketize: boundaries must be a vector, got shape {shape}; for a batch, use searchsorted")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def _occurs(x: Array, y: Array, invert: bool) -> Array:
    if not is_long(x, _SEARCHED) and not is_long(y, _SEARCHED):
        return np.isin(x, y, invert=invert)
    # NumPy compares with each of a few, and makes a table of close integers. Otherwise it would hold the GIL.
    low, high = range_of(y) if y.size and y.dtype.kind != "f" else (0, math.inf)
    if y.size <= 32 or (y.size <= BLOCK and float(high) - float(low) <= BLOCK):
        return blockwise(lambda x: np.isin(x, y, invert=invert), x, elements=4 * BLOCK)
    ordered = np.sort(y, None)

    def by_searching(x: Array) -> Array:
        return (ordered.take(ordered.searchsorted(x), mode="clip") == x) != invert

    return blockwise(by_searching, x, elements=_SEARCHED)


_isin = Op("isin", _occurs)


def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Which of `elements` occur in `test_elements`."""
    return _isin(*promoted_tensors("isin", elements, test_elements), invert)
