"""Reading and writing along one dimension by an index tensor, and by a mask."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.copying import copied, copy_into, flat, zeros
from aiograd._kernels.masking import dropped
from aiograd._kernels.selecting import count_true, gathered, put_at, range_of
from aiograd._kernels.tiles import blockwise
from aiograd._ops import indexing
from aiograd._ops.checks import checked
from aiograd._ops.choices import check_mask
from aiograd._ops.copies import as_scalar
from aiograd._ops.core.arguments import as_dim, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import broadcast_shape, dim_and_length, takes_axis, with_size
from aiograd._ops.core.promotion import Operand, cast
from aiograd._ops.scattering import gather_op, scatter_op, scatter_product, scatter_reduced
from aiograd._ops.views import broadcast, reshape, shaped, view, with_a_dim
from aiograd._values.dtypes import Array, Number, Shape, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _check_range(index: Array, op: str, first: int, size: int, error: type[Exception]) -> None:
    low, high = range_of(index)
    if low < first or high >= size:
        raise error(
            f"{op}: index {low if low < first else high} is out of bounds for a dimension of size {size}; "
            f"use indices from {first} to {size - 1}"
        )


def _checked_index(op: str, index: Tensor, size: int, error: type[Exception], *, from_end: bool = False) -> Tensor:
    """The index as int64. With `from_end` it may be negative."""
    data = data_of(index, op, "index")
    if data.size:
        if data.dtype.kind != "i":
            raise RuntimeError(f"{op}: index must have dtype int64 or int32, got {data.dtype}; use .long()")
        index = checked(index, _check_range, op, -size if from_end else 0, size, error)
    return cast(index, int64)


def _counted_from_start(index: Array, size: int) -> Array:
    return blockwise(lambda index: index + (index < 0) * size, index)


_from_start = Op("take_along_dim", _counted_from_start)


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
    axis, places = _elementwise_index("gather", input, dim, index)
    return shaped(gather_op(with_a_dim(input), axis, places), index._data.shape)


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
    indices = _from_start(_checked_index(op, indices, shape[axis], RuntimeError, from_end=True), shape[axis])
    expanded = broadcast(input, with_size(common, axis, shape[axis]))
    return gather_op(expanded, axis, broadcast(indices, with_size(common, axis, index_shape[axis])))


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at those positions of the flattened tensor."""
    index = _checked_index("take", index, data_of(input, "take").size, IndexError, from_end=True)
    return indexing.take(reshape(input, -1), (True,), index)


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with `source` written, or with `accumulate` added, at those positions of the flattened tensor."""
    index = _checked_index("put", index, data_of(input, "put").size, IndexError, from_end=True)
    if data_of(source, "put", "source").size != index._data.size:
        raise IndexError(f"put: source has {source._data.size} elements for {index._data.size} indices; give one each")
    check_same_dtype("put", input=input, source=source)
    written = indexing.put(reshape(input, -1), reshape(source, -1), bool(accumulate), (True,), reshape(index, -1))
    return shaped(written, input._data.shape)


def scatter_arguments(op: str, input: Tensor, dim: int, index: Tensor, src: Any) -> tuple[Tensor, Tensor, int, Tensor]:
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


def scatter_source(src: Operand | None, value: Number | None, reduce: str | None) -> Any:
    if (src is None) == (value is None):
        raise TypeError("scatter: pass either src, a tensor, or value, a number")
    if reduce not in (None, "add", "multiply"):
        raise RuntimeError(f"scatter: reduce must be 'add' or 'multiply', got {reduce!r}; scatter_reduce has others")
    return value if src is None else src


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
    target, values, axis, index = scatter_arguments("scatter", input, dim, index, scatter_source(src, value, reduce))
    if reduce == "multiply":
        return shaped(scatter_product(target, values, axis, index), input._data.shape)
    return shaped(scatter_op(target, values, reduce == "add", axis, index), input._data.shape)


@takes_axis
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter` that adds, once for each time that a place is named."""
    data_of(src, "scatter_add", "src")
    target, values, axis, index = scatter_arguments("scatter_add", input, dim, index, src)
    return shaped(scatter_op(target, values, True, axis, index), input._data.shape)


def check_reduction(src: Tensor, reduce: str) -> None:
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise RuntimeError(f"scatter_reduce: reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', got {reduce!r}")
    data_of(src, "scatter_reduce", "src")


@takes_axis
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter` that combines what meets in a place by "sum", "prod", "mean", "amax" or "amin"."""
    check_reduction(src, reduce)
    arguments = scatter_arguments("scatter_reduce", input, dim, index, src)
    return shaped(scatter_reduced(*arguments, reduce, include_self), input._data.shape)


def slice_index(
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
    selected = indexing.take(with_a_dim(input), *slice_index("index_select", input, dim, index))
    return selected if input._data.ndim else reshape(selected, ())


def slices_to_write(op: str, input: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[tuple[bool, ...], Tensor]:
    """`slice_index`, with `source` checked to fit."""
    pattern, index = slice_index(op, input, dim, index)
    expected = with_size(input._data.shape, len(pattern) - 1, index._data.size)
    if (data_of(source, op, "source").shape or (1,)) != expected:
        raise RuntimeError(f"{op}: source must have shape {expected}, a slice for each index; got {source._data.shape}")
    check_same_dtype(op, input=input, source=source)
    return pattern, index


def _write_slices(op: str, input: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    key = slices_to_write(op, input, dim, index, source)
    return shaped(indexing.put(with_a_dim(input), source, accumulate, *key), input._data.shape)


def scaled(source: Tensor, alpha: Number) -> Tensor:
    return source if alpha == 1 else cast(source * alpha, data_of(source, "index_add", "source").dtype)


@takes_axis
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """A copy with `alpha` times each slice of `source` added to the slice that `index` names."""
    return _write_slices("index_add", input, dim, index, scaled(source, alpha), True)


@takes_axis
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy with each slice of `source` written to the slice that `index` names."""
    return _write_slices("index_copy", input, dim, index, source, False)


@takes_axis
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`index_add` that combines the slices which meet by "prod", "mean", "amax" or "amin"."""
    if reduce not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(f"index_reduce: reduce must be 'prod', 'mean', 'amax' or 'amin', got {reduce!r}")
    pattern, index = slices_to_write("index_reduce", input, dim, index, source)
    axis, values = len(pattern) - 1, with_a_dim(source)
    places = broadcast(reshape(index, with_size((1,) * values.ndim, axis, len(index))), values._data.shape)
    return shaped(scatter_reduced(with_a_dim(input), values, axis, places, reduce, include_self), input._data.shape)


@takes_axis
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """A copy with the slices that `index` names set to `value`, a number or a 0-d tensor."""
    pattern, index = slice_index("index_fill", input, dim, index, from_end=True)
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


def places_to_fill(source: Array, mask: Array) -> int:
    """For kernels: how many the mask names, if `source` has enough for them."""
    if source.size < (needed := count_true(mask)):
        raise RuntimeError(
            f"masked_scatter: the mask names {needed} places, but source has only {source.size} elements"
        )
    return needed


def unpack_into(target: Array, source: Array, mask: Array) -> Array:
    put_at(target, (mask,), flat(source)[: places_to_fill(source, mask)])
    return target


def _packed(x: Array, shape: Shape, mask: Array) -> Array:
    """The elements at which `mask` holds, then zeros."""
    result, selected = zeros(x, shape), gathered(x, (mask,))
    copy_into(result.reshape(-1)[: selected.size], selected)
    return result


_masked_scatter: Op = Op(
    "masked_scatter",
    lambda x, source, mask: unpack_into(copied(x), source, mask),
    node="IndexPutBackward0",
    x=lambda g, mask: blockwise(dropped, g, mask),
    source=lambda g, source_shape, mask: _pack(g, source_shape, mask),
    linear=True,
    cost=lambda x, source, mask: 8 * x.size + source.size,
)
_pack: Op = Op(
    "masked_scatter_backward",
    _packed,
    x=lambda g, mask: _masked_scatter(np.zeros_like(mask, g.dtype), g, mask),
    linear=True,
    cost=lambda x, shape, mask: 8 * x.size + math.prod(shape),
)


def masked_scatter_arguments(input: Tensor, mask: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    input, mask = _with_mask("masked_scatter", input, mask)
    data_of(source, "masked_scatter", "source")
    check_same_dtype("masked_scatter", input=input, source=source)
    return input, source, mask


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy with the first elements of `source` written, in order, where `mask` holds."""
    return _masked_scatter(*masked_scatter_arguments(input, mask, source))
