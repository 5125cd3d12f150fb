"""Reading and writing along one dimension by an index tensor, and by a mask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._ops import indexing
from aiograd._ops.choices import check_mask
from aiograd._ops.copies import as_scalar
from aiograd._ops.core.arguments import as_dim, check_same_dtype, data_of
from aiograd._ops.core.operands import broadcast_shape, dim_and_length, takes_axis, with_size
from aiograd._ops.core.precision import widened
from aiograd._ops.core.promotion import Operand, cast
from aiograd._ops.scattering import gather_op, scatter_extreme, scatter_op, scatter_product
from aiograd._ops.views import broadcast, reshape, shaped, view, with_a_dim
from aiograd._values.dtypes import Number, int64
from aiograd._values.memory import extremes

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _checked_index(op: str, index: Tensor, size: int, error: type[Exception], *, from_end: bool = False) -> Tensor:
    """The index as int64, counted from the start."""
    data = data_of(index, op, "index")
    if data.size:
        if data.dtype.kind != "i":
            raise RuntimeError(f"{op}: index must have dtype int64 or int32, got {data.dtype}; use .long()")
        first, (low, high) = -size if from_end else 0, map(int, extremes(data))
        if low < first or high >= size:
            raise error(
                f"{op}: index {low if low < first else high} is out of bounds for a dimension of size {size}; "
                f"use indices from {first} to {size - 1}"
            )
        if low < 0:
            return cast(index, int64) % size
    return cast(index, int64)


def _elementwise_index(op: str, input: Tensor, dim: int, index: Tensor) -> tuple[int, Tensor]:
    """The dimension and index of a gather or scatter, which names one element for each of its own."""
    axis, length = dim_and_length(input, dim, op)
    index, shape = with_a_dim(_checked_index(op, index, length, RuntimeError)), input._data.shape or (1,)
    if not index._data.size:
        return axis, reshape(index, (0,) * len(shape))
    if index._data.ndim != len(shape) or any(map(int.__gt__, with_size(index._data.shape, axis, 0), shape)):
        raise RuntimeError(
            f"{op}: index of shape {index._data.shape} does not fit input of shape {input._data.shape}; it needs as "
            f"many dimensions, and may be larger only in dimension {axis}"
        )
    return axis, index


@takes_axis
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For `dim` 0, `out[i][j] = input[index[i][j]][j]`, and so on. The gradient is always dense."""
    axis, checked = _elementwise_index("gather", input, dim, index)
    return shaped(gather_op(with_a_dim(input), axis, checked), index._data.shape)


@takes_axis
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other dimensions broadcast. Without `dim`, both tensors are flattened first."""
    op = "take_along_dim"
    shape, index_shape = data_of(input, op).shape, data_of(indices, op, "indices").shape
    if dim is None:
        return take_along_dim(reshape(input, -1), reshape(indices, -1), 0)
    if len(shape) != len(index_shape) or not shape:
        raise RuntimeError(f"{op}: shapes {shape} and {index_shape} must have the same number of dimensions, 1 or more")
    axis = as_dim(dim, len(shape), op)
    common = broadcast_shape(op, with_size(shape, axis, 1), with_size(index_shape, axis, 1))
    indices = _checked_index(op, indices, shape[axis], RuntimeError, from_end=True)
    expanded = broadcast(input, with_size(common, axis, shape[axis]))
    return gather_op(expanded, axis, broadcast(indices, with_size(common, axis, index_shape[axis])))


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at those positions of the flattened tensor."""
    checked = _checked_index("take", index, data_of(input, "take").size, IndexError, from_end=True)
    return indexing.take(reshape(input, -1), (True,), checked)


def _scatter_arguments(op: str, input: Tensor, dim: int, index: Tensor, src: Any) -> tuple[Tensor, Tensor, int, Tensor]:
    """The target with at least one dimension; values of the index's shape, or 0-d; the dimension; the index."""
    axis, index = _elementwise_index(op, input, dim, index)
    if not isinstance(src, TensorBase):
        return with_a_dim(input), as_scalar(op, src, input), axis, index
    check_same_dtype(op, input=input, src=src)
    values, shape = with_a_dim(src), index._data.shape  # type: ignore[arg-type]
    if not index._data.size:
        values = reshape(reshape(values, -1)[:0], shape)
    elif values._data.ndim != len(shape) or any(map(int.__gt__, shape, values._data.shape)):
        raise RuntimeError(
            f"{op}: index of shape {shape} does not fit src of shape {src._data.shape}; "
            "it needs as many dimensions, and may be larger in none"
        )
    return with_a_dim(input), values if values._data.shape == shape else values[tuple(map(slice, shape))], axis, index


@takes_axis
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """For `dim` 0, a copy with `out[index[i][j]][j] = src[i][j]`; `reduce` may be "add" or "multiply"."""
    if (src is None) == (value is None):
        raise TypeError("scatter: pass either src, a tensor, or value, a number")
    if reduce not in (None, "add", "multiply"):
        raise RuntimeError(f"scatter: reduce must be 'add' or 'multiply', got {reduce!r}; scatter_reduce has others")
    target, values, axis, index = _scatter_arguments("scatter", input, dim, index, value if src is None else src)
    if reduce == "multiply":
        return shaped(scatter_product(target, values, axis, index), input._data.shape)
    return shaped(scatter_op(target, values, reduce == "add", axis, index), input._data.shape)


@takes_axis
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter` that adds, once for each time that a place is named."""
    data_of(src, "scatter_add", "src")
    target, values, axis, index = _scatter_arguments("scatter_add", input, dim, index, src)
    return shaped(scatter_op(target, values, True, axis, index), input._data.shape)


@takes_axis
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter` that combines what meets in a place by "sum", "prod", "mean", "amax" or "amin"."""
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise RuntimeError(f"scatter_reduce: reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', got {reduce!r}")
    data_of(src, "scatter_reduce", "src")
    target, values, axis, index = _scatter_arguments("scatter_reduce", input, dim, index, src)
    keeps_self = index.new_ones(target._data.shape, dtype=bool)
    if not include_self:
        keeps_self = scatter_op(keeps_self, False, False, axis, index)
    if reduce in ("amax", "amin"):
        ufunc = np.maximum if reduce == "amax" else np.minimum
        result = scatter_extreme(target, values, keeps_self, ufunc, axis, index)
    elif reduce == "prod":
        result = scatter_product(target.masked_fill(~keeps_self, 1), values, axis, index)
    else:
        result = scatter_op(widened(target).masked_fill(~keeps_self, 0), widened(values), True, axis, index)
    if reduce == "mean":
        counts = scatter_op(cast(keeps_self, int64), index.new_ones(()), True, axis, index)
        result = result / counts if result.dtype.kind == "f" else result // counts
    return shaped(cast(result, input.dtype), input._data.shape)


def _slice_index(
    op: str, input: Tensor, dim: int, index: Tensor, *, from_end: bool = False
) -> tuple[tuple[bool, ...], Tensor]:
    """The pattern and index that name whole slices along `dim`."""
    axis, length = dim_and_length(input, dim, op)
    if data_of(index, op, "index").ndim > 1:
        raise IndexError(f"{op}: index must be a vector, got shape {index._data.shape}; flatten it, or use gather")
    return (*(False,) * axis, True), with_a_dim(_checked_index(op, index, length, IndexError, from_end=from_end))


@takes_axis
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that the vector `index` names."""
    selected = indexing.take(with_a_dim(input), *_slice_index("index_select", input, dim, index))
    return selected if input._data.ndim else reshape(selected, ())


def _write_slices(op: str, input: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    pattern, index = _slice_index(op, input, dim, index)
    target = with_a_dim(input)
    expected = with_size(target._data.shape, len(pattern) - 1, index._data.size)
    if (data_of(source, op, "source").shape or (1,)) != expected:
        raise RuntimeError(f"{op}: source must have shape {expected}, a slice for each index; got {source._data.shape}")
    check_same_dtype(op, input=input, source=source)
    return shaped(indexing.put(target, source, accumulate, pattern, index), input._data.shape)


@takes_axis
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """A copy with `alpha` times each slice of `source` added to the slice that `index` names."""
    if alpha != 1:
        source = cast(source * alpha, data_of(source, "index_add", "source").dtype)
    return _write_slices("index_add", input, dim, index, source, True)


@takes_axis
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy with each slice of `source` written to the slice that `index` names."""
    return _write_slices("index_copy", input, dim, index, source, False)


@takes_axis
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """A copy with the slices that `index` names set to `value`, a number or a 0-d tensor."""
    pattern, index = _slice_index("index_fill", input, dim, index, from_end=True)
    shape, axis = input._data.shape, len(pattern) - 1
    # Through a mask, so that a slice which is named twice counts once in the gradient of `value`.
    named = indexing.put(index.new_zeros(shape[axis] if shape else 1, dtype=bool), True, False, (True,), index)
    mask = view(named, with_size((1,) * len(shape), axis, -1) if shape else ())
    return input.masked_fill(mask, as_scalar("index_fill", value, input))


def _with_mask(op: str, input: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    check_mask(mask, op)
    shape = broadcast_shape(op, data_of(input, op).shape, mask._data.shape)
    return broadcast(input, shape), broadcast(mask, shape)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements at which `mask` holds. The two broadcast."""
    input, mask = _with_mask("masked_select", input, mask)
    return indexing.take(input, (True,), mask)


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy with the first elements of `source` written, in order, where `mask` holds."""
    input, mask = _with_mask("masked_scatter", input, mask)
    available, needed = data_of(source, "masked_scatter", "source").size, int(mask.sum())
    check_same_dtype("masked_scatter", input=input, source=source)
    if available < needed:
        raise RuntimeError(f"masked_scatter: the mask names {needed} places, but source has only {available} elements")
    return indexing.put(input, reshape(source, -1)[:needed], False, (True,), mask)
