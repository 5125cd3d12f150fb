"""Views made by choosing strides: diagonals, sliding windows, and any that the user names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from aiograd._graph.base import link_of, state_of
from aiograd._kernels.copying import copy_into, zeros
from aiograd._kernels.tiles import LONG, is_long, spans
from aiograd._ops.core.arguments import as_dim, as_int, as_ints, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import at_dim, dim_and_length, matrices_of, with_size
from aiograd._ops.core.precision import WideOp
from aiograd._ops.core.view_link import ViewOp
from aiograd._ops.core.window import look_through, scatter_window, window_of
from aiograd._ops.views import with_a_dim
from aiograd._values.dtypes import Array, Number, Shape
from aiograd._values.memory import strided

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _diagonal_of(x: Array, offset: int, dim1: int, dim2: int) -> Array:
    result = x.diagonal(offset, dim1, dim2)
    if type(x) is np.ndarray and x.flags.writeable:
        result.flags.writeable = True
    return result


def _on_diagonal(values: Array, shape: Shape, offset: int, dim1: int, dim2: int) -> Array:
    result = zeros(values, shape)
    copy_into(_diagonal_of(result, offset, dim1, dim2), values)
    return result


_diagonal: ViewOp = ViewOp(
    "diagonal", _diagonal_of, x=lambda g, x_shape, offset, dim1, dim2: embed_diagonal(g, x_shape, offset, dim1, dim2)
)
embed_diagonal: Op = Op(
    "diag_embed", _on_diagonal, values=lambda g, offset, dim1, dim2: _diagonal(g, offset, dim1, dim2), linear=True
)


def _plane(op: str, ndim: int, dim1: int, dim2: int) -> tuple[int, int]:
    first, second = as_dim(dim1, ndim, op), as_dim(dim2, ndim, op)
    if first == second:
        raise RuntimeError(f"{op}: dim1={dim1} and dim2={dim2} are the same dimension; name two different ones")
    return first, second


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view without `dim1` and `dim2`, whose last dimension runs along their diagonal, `offset` above the main one."""
    plane = _plane("diagonal", data_of(input, "diagonal").ndim, dim1, dim2)
    return _diagonal(input, as_int(offset, "diagonal", "offset"), *plane)


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices of zeros, in `dim1` and `dim2`, with the last dimension of `input` on a diagonal."""
    if not data_of(input, "diag_embed").ndim:
        raise IndexError("diag_embed: a 0-d tensor has no dimension to put on a diagonal; use .unsqueeze(0) first")
    *batch, length = input._data.shape
    plane, offset = _plane("diag_embed", len(batch) + 2, dim1, dim2), as_int(offset, "diag_embed", "offset")
    for axis in sorted(plane):
        batch.insert(axis, length + abs(offset))
    return embed_diagonal(input, tuple(batch), offset, *plane)


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix with the vector on a diagonal, or a copy of a matrix's diagonal."""
    shape = data_of(input, "diag").shape
    if len(shape) not in (1, 2):
        raise RuntimeError(f"diag: expected a vector or a matrix, got shape {shape}; use diag_embed or diagonal")
    offset = as_int(diagonal, "diag", "diagonal")
    return diag_embed(input, offset) if len(shape) == 1 else _diagonal(input, offset, 0, 1).clone()


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """A matrix with the flattened tensor on a diagonal."""
    data_of(input, "diagflat")
    return diag_embed(input.reshape(-1), offset)


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if data_of(input, "trace").ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, got shape {input._data.shape}; for a batch, sum its diagonal()")
    return diagonal(input).sum()


def _sliding(x: Array, dim: int, size: int, step: int) -> Array:
    shape = (*with_size(x.shape, dim, (x.shape[dim] - size) // step + 1), size)
    return strided(x, shape, (*with_size(x.strides, dim, x.strides[dim] * step), x.strides[dim]))


def _overlap_added(values: Array, shape: Shape, dim: int, size: int, step: int) -> Array:
    result = zeros(values, shape)
    windows, count = _sliding(result, dim, size, step), values.shape[dim]
    # Windows that do not overlap are added at once, as are places within a step; take whichever needs fewer rounds.
    rounds = -(-size // step)
    if count < rounds:
        parts = [at_dim(dim, window) for window in range(count)]
    else:
        parts = [(..., slice(start, start + step)) for start in range(0, size, step)]
    for part in parts:
        target, added = windows[part], values[part]
        for span in spans(target, LONG // 2) if is_long(values) else [...]:
            target[span] += added[span]
    return result


_unfold: ViewOp = ViewOp("unfold", _sliding, x=lambda g, x_shape, dim, size, step: _fold(g, x_shape, dim, size, step))
_fold: Op = WideOp(
    "unfold_backward", _overlap_added, values=lambda g, dim, size, step: _unfold(g, dim, size, step), linear=True
)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of `size` that start every `step` along `dimension`; they run along a new last one."""
    axis, length = dim_and_length(input, dimension, "unfold")
    size, step = as_ints((size, step), "unfold", "size and step")
    if not 0 <= size <= length or step <= 0:
        raise RuntimeError(
            f"unfold: size must be from 0 to {length} and step positive, got size {size} and step {step}"
        )
    return _unfold(input, axis, size, step) if input._data.ndim else with_a_dim(input)[:size]


_as_strided = ViewOp(
    "as_strided",
    look_through,
    base=lambda g, window: scatter_window(g, window),
    cost=lambda base, window: base.size + 16 * math.prod(window.shape),
)


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view with any shape, strides and offset, counted in elements, of the memory of the tensor's base."""
    data, link = data_of(input, "as_strided"), link_of(input)
    follows_base = link and link.is_current(input) and not link.restriction and not state_of(input).requires_grad
    base = link.base if link and follows_base else input
    whole = window_of(base._data, data)
    shape, strides = as_ints((size,), "as_strided"), as_ints((stride,), "as_strided", "stride")
    offset = whole.offset if storage_offset is None else as_int(storage_offset, "as_strided", "storage_offset")
    if len(shape) != len(strides) or min(*shape, *strides, offset, 0) < 0:
        raise RuntimeError(
            f"as_strided: size {shape} and stride {strides} must be equally long and, like the offset {offset}, "
            "not negative"
        )
    if whole.base_offset or whole.span > max(base._data.size, 1):
        raise RuntimeError("as_strided: this tensor's memory has gaps or runs backward; use its .contiguous()")
    needed = offset + sum((length - 1) * step for length, step in zip(shape, strides)) + 1
    if 0 not in shape and needed > base._data.size:
        raise RuntimeError(
            f"as_strided: size {shape}, stride {strides} and offset {offset} reach over {needed} elements, "
            f"but the memory has {base._data.size}"
        )
    result = _as_strided(base, whole._replace(shape=shape, strides=strides, offset=offset))
    if link is not None and (made := link_of(result)) is not None:  # the tangent may be the input's own
        made.tangent_base = input if link.tangent_base is None else link.tangent_base
    return result


def fill_diagonal_(input: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    """Set the main diagonal. With `wrap`, in a tall matrix it starts again after one row."""
    shape = matrices_of(input, "fill_diagonal_").shape
    if len(shape) > 2 and len(set(shape)) > 1:
        raise RuntimeError(f"fill_diagonal_: with more than 2 dimensions all sizes must be equal, got shape {shape}")
    rows = np.arange(shape[0] if wrap else min(shape))
    rows = rows[rows % (shape[1] + 1) < shape[1]]
    input[(rows, *[rows % (shape[1] + 1)] * (len(shape) - 1))] = fill_value
    return input
