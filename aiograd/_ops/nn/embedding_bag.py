"""Looking up bags of rows of a table, and reducing each bag to one row."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np

from aiograd._kernels.adding_at import add_at, combine_at
from aiograd._kernels.copying import counting
from aiograd._kernels.selecting import take_rows
from aiograd._kernels.slabs import zeros
from aiograd._kernels.tiles import blockwise
from aiograd._ops.copies import cat
from aiograd._ops.core.arguments import check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.factories import arange
from aiograd._ops.gathering import gather
from aiograd._ops.indexing import scatter_into_zeros
from aiograd._ops.nn.embedding import checked_padding, embedding
from aiograd._ops.views import reshape
from aiograd._values.dtypes import Array, int32, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_OP = "embedding_bag"


def _assign_bags(indices: Array, offsets: Array, count: int, padding: int | None) -> Array:
    """The bag of each index; `count` for one that is in none."""
    if offsets.size and (offsets[0] != 0 or offsets[-1] > len(indices) or (offsets[1:] < offsets[:-1]).any()):
        raise ValueError(
            f"offsets must start at 0, never fall, and end at most at the input's length, {len(indices)}; "
            f"they run from {int(offsets[0])} to {int(offsets[-1])}"
        )

    def bag_of(position: Array, index: Array) -> Array:
        bag = np.searchsorted(offsets, position, "right") - 1
        return np.where((bag < 0) | (index == (-1 if padding is None else padding)), count, bag)

    return blockwise(bag_of, counting(len(indices), indices), indices)


def _count_members(bags: Array, count: int) -> Array:
    sizes = zeros(bags, count + 1)
    add_at(sizes, (bags,), np.broadcast_to(np.ones_like(bags, shape=()), bags.shape))
    return np.maximum(sizes[:, None], 1)


def _first_peaks(rows: Array, bags: Array, count: int) -> Array:
    """For each bag and column, the first of the rows with the largest value; `len(rows)` for an empty bag."""
    peaks = np.full_like(rows, -np.inf, shape=(count + 1, rows.shape[1]))
    combine_at(np.maximum, peaks, (bags,), rows)
    positions, none = counting(len(rows), bags)[:, None], len(rows)
    candidates = blockwise(
        lambda x, peak, at: np.where((x == peak) | (x != x), at, none), rows, take_rows(peaks, bags), positions
    )
    first = np.full_like(bags, none, shape=peaks.shape)
    combine_at(np.minimum, first, (bags,), candidates)
    return first[:count]


_bags, _sizes, _winners = Op(_OP, _assign_bags), Op(_OP, _count_members), Op(_OP, _first_peaks)


def _checked_offsets(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """Where each bag starts in the flattened input, and how many there are."""
    shape = data_of(input, _OP).shape
    if len(shape) == 2 and offsets is None:
        return arange(shape[0], device=input._device) * shape[1], shape[0]
    if len(shape) != 1 or offsets is None:
        raise ValueError(
            f"{_OP}: input of shape {shape} came {'without' if offsets is None else 'with'} offsets; "
            "pass a matrix of equal bags alone, or a vector with the offsets at which its bags start"
        )
    starts = data_of(offsets, _OP, "offsets")
    if starts.ndim != 1 or starts.dtype not in (int64, int32) or (include_last_offset and not starts.size):
        raise ValueError(
            f"{_OP}: offsets must be a vector of int64 or int32, got {starts.dtype} of shape {starts.shape}"
        )
    return offsets, starts.size - bool(include_last_offset)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of each bag of rows of `weight`. An empty bag gives zeros.

    Args:
        input: a bag of indices in each row, or a vector of all bags' indices.
        offsets: for a vector, where each bag starts; with `include_last_offset`, also where the last one ends.
        per_sample_weights: a factor for each index, with mode "sum".
        padding_idx: an index that is in no bag.
    """
    if data_of(input, _OP).dtype.kind == "f" and data_of(weight, _OP, "weight").dtype == int64:
        warnings.warn(f"{_OP}: the order (weight, input) is outdated; pass input first", stacklevel=2)
        input, weight = weight, input
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{_OP}: mode must be 'sum', 'mean' or 'max', got {mode!r}")
    padding_idx = checked_padding(_OP, input, weight, padding_idx, scale_grad_by_freq, sparse)
    offsets, count = _checked_offsets(input, offsets, include_last_offset)
    if per_sample_weights is not None:
        if mode != "sum":
            raise NotImplementedError(f"{_OP}: per_sample_weights needs mode='sum', got {mode!r}")
        if (given := data_of(per_sample_weights, _OP, "per_sample_weights").shape) != input._data.shape:
            raise ValueError(f"{_OP}: per_sample_weights must have the input's shape, {input._data.shape}; got {given}")
        check_same_dtype(_OP, weight=weight, per_sample_weights=per_sample_weights)
    indices = reshape(input, -1)
    bags = _bags(indices, offsets, count, padding_idx)  # first, so that `max_norm` writes nothing for bad offsets
    rows = widened(embedding(indices, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse))
    if mode == "max":
        return cast(gather(cat([rows, rows.new_zeros(1, rows.shape[1])]), 0, _winners(rows, bags, count)), weight.dtype)
    if per_sample_weights is not None:
        rows = rows * reshape(per_sample_weights, (-1, 1))
    totals = scatter_into_zeros(rows, (count + 1, rows.shape[1]), (True,), bags)
    return cast((totals / _sizes(bags, count) if mode == "mean" else totals)[:count].clone(), weight.dtype)
