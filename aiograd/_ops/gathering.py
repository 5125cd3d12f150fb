"""Reading and writing along one dimension by an index tensor, and by a mask."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._base import TensorBase
from aiograd._dtypes import Array, Number, Shape, int64
from aiograd._memory import combine_at, extremes
from aiograd._ops import indexing
from aiograd._ops.choices import check_mask
from aiograd._ops.copies import as_scalar
from aiograd._ops.core.arguments import as_dim, check_same_dtype, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.promotion import Operand, cast
from aiograd._ops.operands import broadcast_shape, dim_and_length, takes_axis, with_size
from aiograd._ops.views import broadcast, reshape, view

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _positions(index: Array) -> list[Array]:
    """For each dimension of `index`, where along it each element is."""
    last = index.ndim - 1
    return [np.arange(size, like=index).reshape(size, *(1,) * (last - axis)) for axis, size in enumerate(index.shape)]


def _along(x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """The key that has `index` in one dimension of `x`, and each element's own position in the others.

    The index has as many dimensions as `x`, or lacks that one.
    """
    key = _positions(index)
    key[dim : dim + (index.ndim == x.ndim)] = [index]
    return tuple(key)


def _ungathered(values: Array, shape: Shape, dim: int, index: Array) -> Array:
    result = np.zeros_like(values, shape=shape, order="C")
    indexing.add_at(result, _along(result, dim, index), values)
    return result


def gathering(name: str) -> Op:
    """An op `(x, dim, index)` that gathers without checks, for tensors of at least one dimension."""
    return Op(
        name,
        lambda x, dim, index: x[_along(x, dim, index)],
        x=lambda g, x_shape, dim, index: _ungather(g, x_shape, dim, index),
        linear=True,
        cost=lambda x, dim, index: x.size + 8 * index.size,
    )


_gather: Op = gathering("gather")
_ungather: Op = Op(
    "gather_backward",
    _ungathered,
    values=lambda g, dim, index: _gather(g, dim, index),
    linear=True,
    cost=lambda values, shape, *_: 8 * values.size + math.prod(shape),
)


def _scattered(x: Array, values: Array, accumulate: bool, dim: int, index: Array) -> Array:
    result = x.copy()
    if accumulate:
        indexing.add_at(result, _along(result, dim, index), values)
    else:
        result[_along(result, dim, index)] = values
    return result


_scatter: Op = Op(
    "scatter",
    _scattered,
    x=lambda g, accumulate, dim, index: g if accumulate else _scatter(g, 0, False, dim, index),
    values=lambda g, dim, index: _gather(g, dim, index),
    linear=True,
    cost=lambda x, values, accumulate, dim, index: x.size + 8 * index.size,
)


def _checked_index(op: str, index: Tensor, size: int, error: type[Exception], *, from_end: bool = False) -> Tensor:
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
    return cast(index, int64)


def with_a_dim(tensor: Tensor) -> Tensor:
    return tensor if tensor._data.ndim else view(tensor, 1)


def _shaped(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor._data.shape == shape else reshape(tensor, shape)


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
    return _shaped(_gather(with_a_dim(input), axis, checked), index._data.shape)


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
    return _gather(expanded, axis, broadcast(indices, with_size(common, axis, index_shape[axis])))


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at those positions of the flattened tensor."""
    checked = _checked_index("take", index, data_of(input, "take").size, IndexError, from_end=True)
    return indexing.take(reshape(input, -1), (True,), checked)


def scatter_arguments(op: str, input: Tensor, dim: int, index: Tensor, src: Any) -> tuple[Tensor, Tensor, int, Tensor]:
    """The target with at least one dimension; values of the index's shape, or 0-d; the dimension; the index."""
    axis, index = _elementwise_index(op, input, dim, index)
    if not isinstance(src, TensorBase):
        return with_a_dim(input), as_scalar(op, src, input), axis, index
    check_same_dtype(op, input, src)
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
    target, values, axis, index = scatter_arguments("scatter", input, dim, index, value if src is None else src)
    if reduce == "multiply":
        return _shaped(_scatter_product(target, values, axis, index), input._data.shape)
    return _shaped(_scatter(target, values, reduce == "add", axis, index), input._data.shape)


@takes_axis
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter` that adds, once for each time that a place is named."""
    data_of(src, "scatter_add", "src")
    target, values, axis, index = scatter_arguments("scatter_add", input, dim, index, src)
    return _shaped(_scatter(target, values, True, axis, index), input._data.shape)


def _ranks(x: Array, dim: int, index: Array) -> Array:
    """For each entry of the index, how many earlier entries name the same place."""
    order = np.argsort(index, dim, kind="stable")
    position = np.broadcast_to(_positions(index)[dim], index.shape)
    first = np.full_like(x, index.shape[dim], int64)
    combine_at(np.minimum, first, _along(x, dim, np.take_along_axis(index, order, dim)), position)
    return np.argsort(order, dim) - first[_along(x, dim, index)]


_rank = Op("scatter_reduce", _ranks)


def _scatter_product(target: Tensor, values: Tensor, dim: int, index: Tensor) -> Tensor:
    """The factors of each place are laid out along a new dimension, so that `prod` deals with zeros."""
    ranks, shape = _rank(target, dim, index), target._data.shape
    depth = int(ranks.max()) + 1 if ranks._data.size else 1
    ones = target.new_ones(with_size(shape, dim, shape[dim] * depth))
    factors = reshape(
        _scatter(ones, values, False, dim, index * depth + ranks), with_size(shape, dim, shape[dim], depth)
    )
    return target * factors.prod(dim + 1, dtype=target.dtype)


def _winners_share(g: Any, needs: Any, x: Any, values: Any, out: Any, keeps_x: Any, dim: int, index: Any) -> Any:
    x_wins, value_wins = (x == out) & keeps_x, values == _gather(out, dim, index)
    share = g / np.maximum(_scatter(cast(x_wins, g.dtype), cast(value_wins, g.dtype), True, dim, index), 1)
    return np.where(x_wins, share, 0), np.where(value_wins, _gather(share, dim, index), 0)


def _extremes(x: Array, values: Array, keeps_x: Array, ufunc: Any, dim: int, index: Array) -> Array:
    result = np.where(keeps_x, x, _scattered(x, values, False, dim, index))
    combine_at(ufunc, result, _along(result, dim, index), values)
    return result


_scatter_extreme = Op(
    "scatter_reduce",
    _extremes,
    inputs=("x", "values"),
    backward=_winners_share,
    cost=lambda x, y, *_: 32 * y.size + x.size,
)


@takes_axis
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter` that combines what meets in a place by "sum", "prod", "mean", "amax" or "amin"."""
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise RuntimeError(f"scatter_reduce: reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', got {reduce!r}")
    data_of(src, "scatter_reduce", "src")
    target, values, axis, index = scatter_arguments("scatter_reduce", input, dim, index, src)
    counts = _ungather(index.new_ones(index.shape), target._data.shape, axis, index)
    keeps_self = (counts == 0) | include_self
    if reduce in ("amax", "amin"):
        result = _scatter_extreme(
            target, values, keeps_self, np.maximum if reduce == "amax" else np.minimum, axis, index
        )
    elif reduce == "prod":
        result = _scatter_product(target.masked_fill(~keeps_self, 1), values, axis, index)
    else:
        result = _scatter(target.masked_fill(~keeps_self, 0), values, True, axis, index)
    if reduce == "mean":
        divisor = cast(counts + keeps_self, result.dtype)
        result = result / divisor if result.dtype.kind == "f" else result // divisor
    return _shaped(result, input._data.shape)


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
    check_same_dtype(op, input, source)
    return _shaped(indexing.put(target, source, accumulate, pattern, index), input._data.shape)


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
    check_same_dtype("masked_scatter", input, source)
    if available < needed:
        raise RuntimeError(f"masked_scatter: the mask names {needed} places, but source has only {available} elements")
    return indexing.put(input, reshape(source, -1)[:needed], False, (True,), mask)
