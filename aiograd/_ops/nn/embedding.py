"""Looking up rows of a table."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase, edge_of
from aiograd._kernels.adding_at import add_at
from aiograd._kernels.copying import copied, counting, flat
from aiograd._kernels.masking import dropped
from aiograd._kernels.row_sparse import RowSparse
from aiograd._kernels.selecting import positions, range_of, take_rows
from aiograd._kernels.slabs import zeros
from aiograd._kernels.tiles import blockwise
from aiograd._ops.core.arguments import as_int, common_device, data_of, float_data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.inplace import check_writable, write_in_place
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import cast
from aiograd._ops.indexing import scatter_into_zeros
from aiograd._ops.nn.labels import LabelledOp, all_below
from aiograd._values.dtypes import Array, int32, int64
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _check_indices(table: Array, indices: Array, *_: Any) -> None:
    if not all_below(indices, len(table)):
        low, high = range_of(indices)
        raise IndexError(
            f"embedding: index out of range; input runs from {low} to {high}, but weight has {len(table)} rows"
        )


def _look_up(table: Array, indices: Array, padding: int | None, by_frequency: bool) -> Array:
    _check_indices(table, indices)
    return take_rows(table, indices)


def _count_mentions(indices: Array, rows: int) -> Array:
    counts = zeros(indices, rows)
    add_at(counts, (indices,), np.broadcast_to(np.ones_like(indices, shape=()), indices.shape))
    return take_rows(counts, indices)


_frequencies = Op("bincount", _count_mentions)


def _lookup_rule(g: Any, table_shape: Any, indices: Any, padding: int | None, by_frequency: bool) -> Any:
    if padding is not None:
        g = blockwise(lambda g, index: dropped(g, index == padding), g, indices[..., None])
    if by_frequency:
        counts = _frequencies(indices, table_shape[0])[..., None]
        g = blockwise(lambda g, count: g / cast(count, g.dtype), widened(g), counts)
    return scatter_into_zeros(g, table_shape, (True,), indices)


_lookup = LabelledOp(
    "embedding",
    _look_up,
    table=_lookup_rule,
    linear=True,  # so a tangent is looked up like the table, the padding row's too
    cost=lambda table, indices, *_: table.size + 4 * indices.size * table.shape[1],
)


def _rows_rule(g: Any, table_shape: Any, indices: Any, padding: int | None, by_frequency: bool) -> Any:
    if isinstance(g, TensorBase):  # a gradient that is itself recorded is dense
        return _lookup_rule(g, table_shape, indices, padding, by_frequency)
    rows, values = indices.reshape(-1), flat(g).reshape(indices.size, table_shape[1])
    if padding is None:
        return RowSparse(table_shape, copied(rows), copied(values))
    kept = positions(blockwise(np.not_equal, rows, padding))[0]
    return RowSparse(table_shape, take_rows(rows, kept), take_rows(values, kept))


_sparse_lookup = LabelledOp(
    "embedding",
    _look_up,
    table=_rows_rule,
    linear=True,
    cost=lambda table, indices, *_: 4 * indices.size * table.shape[1],
)
_lookup.looks_up_rows = _sparse_lookup.looks_up_rows = _sparse_lookup.gives_rows = True


def _limit_norms(table: Array, indices: Array, max_norm: float, norm_type: float) -> None:
    indices = indices.reshape(-1)
    rows = take_rows(table, indices)
    norms = np.linalg.norm(widened(rows), norm_type, 1).astype(rows.dtype)
    too_long = norms > max_norm
    # The 1e-7 is PyTorch's, and keeps rounding from leaving a row just over the limit.
    table[indices[too_long]] = rows[too_long] * (max_norm / (norms[too_long, None] + 1e-7))


def _with_limited_norms(rows: Array, max_norm: float, norm_type: float) -> Array:
    table = copied(flat(rows)).reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    _limit_norms(table, counting(len(table), table), max_norm, norm_type)
    return table.reshape(rows.shape)


_limited = Op("embedding", _with_limited_norms, rows=lambda g: g)


def checked_padding(
    op: str, input: Tensor, weight: Tensor, padding_idx: int | None, scale_grad_by_freq: bool, sparse: bool
) -> int | None:
    """Check the arguments of a lookup, and count `padding_idx` from the first row."""
    indices, table = data_of(input, op), data_of(weight, op, "weight")
    if table.ndim != 2:
        raise RuntimeError(f"{op}: weight must have the shape (rows, width), got {table.shape}; input comes first")
    if indices.dtype not in (int64, int32):
        raise RuntimeError(f"{op}: input must hold int64 or int32 indices, got {indices.dtype}; use .long()")
    if sparse and (scale_grad_by_freq or weight._device.is_cuda):
        other = "scale_grad_by_freq=True" if scale_grad_by_freq else f"a weight on {weight._device}"
        raise NotImplementedError(f"{op}: sparse gradients do not go with {other}; pass sparse=False")
    if padding_idx is None:
        return None
    count, padding = len(table), as_int(padding_idx, op, "padding_idx")
    if not -count <= padding < count:
        raise AssertionError(f"{op}: padding_idx must name one of the {count} rows of weight, got {padding_idx}")
    return padding % count


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of `weight` for each index in `input`.

    Args:
        padding_idx: a row that gets no gradient.
        max_norm: first scale down, in `weight` itself, each of these rows whose `norm_type`-norm is above this.
        scale_grad_by_freq: divide each row's gradient by how often it was looked up.
        sparse: the gradient of `weight`, if that is a leaf, holds only the rows that were looked up.
    """
    op = "embedding"
    padding_idx = checked_padding(op, input, weight, padding_idx, scale_grad_by_freq, sparse)
    input = cast(input, int64)
    if max_norm is not None:
        float_data_of(weight, op, "weight")
        check_writable(op, weight, False)
        common_device(op, [weight, input])
        write_in_place(op, (weight,), _limit_norms, input, float(max_norm), float(norm_type), check=_check_indices)
    edge = edge_of(weight) if sparse and current_mode().records else None
    lookup = _sparse_lookup if edge is not None and edge._takes_rows else _lookup
    rows = lookup(weight, input, padding_idx, scale_grad_by_freq)
    if max_norm is not None and id(weight) in (current_mode().replaced or ()):  # the write missed a snapshot's table
        return _limited(rows, float(max_norm), float(norm_type))
    return rows
