"""Looking up rows of a table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._kernels.masking import dropped
from aiograd._ops.copies import detach
from aiograd._ops.core.arguments import as_int, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.promotion import cast
from aiograd._ops.indexing import scatter_into_zeros, setitem, take, take_rows
from aiograd._ops.linalg.norms import vector_norm
from aiograd._ops.nn.labels import all_below
from aiograd._ops.views import reshape
from aiograd._values.dtypes import int32, int64
from aiograd._values.memory import extremes

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


_frequencies = Op("bincount", lambda indices: np.bincount(indices.reshape(-1), minlength=1)[indices])


def _lookup_rule(g: Any, table_shape: Any, indices: Any, padding: int | None, by_frequency: bool) -> Any:
    if padding is not None:
        g = dropped(g, (indices == padding)[..., None])
    if by_frequency:
        g = g / cast(_frequencies(indices), g.dtype)[..., None]
    return scatter_into_zeros(g, table_shape, (True,), indices)


_lookup = Op(
    "embedding",
    lambda table, indices, padding, by_frequency: take_rows(table, indices),
    table=_lookup_rule,
    cost=lambda table, indices, *_: table.size + 4 * indices.size * table.shape[1],
)


def _limit_norms(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    indices = reshape(indices, -1)
    rows = take(table, (True,), indices)
    norms = vector_norm(rows, norm_type, 1, True)
    too_long = norms[:, 0] > max_norm
    # The 1e-7 is PyTorch's, and keeps rounding from leaving a row just over the limit.
    setitem(table, indices[too_long], rows[too_long] * (max_norm / (norms[too_long] + 1e-7)))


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
    """
    op = "embedding"
    indices, table = data_of(input, op), data_of(weight, op, "weight")
    if table.ndim != 2:
        raise RuntimeError(f"{op}: weight must have the shape (rows, width), got {table.shape}; input comes first")
    if indices.dtype not in (int64, int32):
        raise RuntimeError(f"{op}: input must hold int64 or int32 indices, got {indices.dtype}; use .long()")
    if sparse:
        raise NotImplementedError(f"{op}: there are no sparse tensors, so no sparse gradients; pass sparse=False")
    count, input = len(table), cast(input, int64)
    if not all_below(input._data, count):
        low, high = extremes(indices)
        raise IndexError(f"{op}: index out of range; input runs from {low} to {high}, but weight has {count} rows")
    if padding_idx is not None:
        if not -count <= as_int(padding_idx, op, "padding_idx") < count:
            raise AssertionError(f"{op}: padding_idx must name one of the {count} rows of weight, got {padding_idx}")
        padding_idx %= count
    if max_norm is not None:
        _limit_norms(detach(weight), input, max_norm, norm_type)
    return _lookup(weight, input, padding_idx, scale_grad_by_freq)
