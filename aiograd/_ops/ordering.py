"""Extremes, medians and sorting. NaN counts as the largest value in an order, and wins any extreme."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.copying import counting, flat
from aiograd._kernels.lines import best_of, linewise, reduced, scanned
from aiograd._kernels.masking import masked
from aiograd._kernels.selecting import greatest, least
from aiograd._kernels.tiles import LONG, blockwise
from aiograd._ops.choices import maximum, minimum
from aiograd._ops.core.arguments import Dims, as_dims, as_int, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import at_dim, dim_and_length, takes_axis, with_size
from aiograd._ops.core.precision import widened
from aiograd._ops.reductions import keep_dims
from aiograd._ops.scattering import gathering
from aiograd._ops.views import reshape, with_a_dim
from aiograd._values.dtypes import Array, DType, Shape, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


# Elements in a piece of a sort, which takes a tenth of a microsecond for each.
_SORTED = 1 << 16


class Picked(NamedTuple):
    """Elements, and where along a dimension they were."""

    values: Tensor
    indices: Tensor


class Extremes(NamedTuple):
    """The smallest and the largest elements."""

    min: Tensor
    max: Tensor


def _share_among_equals(g: Any, x: Any, out: Any, dims: Shape) -> Any:
    return _shared(g, x, blockwise(lambda x, out: (x == out) | np.isnan(x), x, keep_dims(out, x.shape, dims)), dims)


def _shared(g: Any, x: Any, chosen: Any, dims: Shape) -> Any:
    g = widened(g)  # float16 cannot count past 2048
    counts = _count(chosen, dims, g.dtype)
    return blockwise(masked, blockwise(np.divide, keep_dims(g, x.shape, dims), counts), chosen)


def _counted(mask: Array, dims: Shape, dtype: DType) -> Array:
    return reduced(lambda mask, dims, keepdim: mask.sum(dims, dtype, keepdims=keepdim), np.add, mask, dims, True)


_count = Op("sum", _counted)


def _extreme(name: str, kernel: Callable[[Array, Shape, bool], Array], node: str | None = None) -> Op:
    return Op(name, kernel, node=node, x=_share_among_equals, cost=lambda x, *_: 4 * x.size)


_amax, _max = _extreme("amax", greatest), _extreme("max", greatest, "MaxBackward1")
_amin, _min = _extreme("amin", least), _extreme("min", least, "MinBackward1")


def _nothing_to_pick(op: str, shape: Shape, error: type[Exception] = IndexError) -> Exception:
    return error(f"{op}: shape {shape} has no elements to pick from; name a dimension whose size is not 0")


def _over_dims(op: Op, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    shape = data_of(input, op.name).shape
    dims = as_dims(dim, len(shape), op.name)
    if 0 in shape and not all(shape[axis] for axis in dims):
        raise _nothing_to_pick(op.name, shape, RuntimeError if dim in (None, (), []) else IndexError)
    return op(input, dims, keepdim)


@takes_axis
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The largest element over `dim`, or over everything. Ties share the gradient."""
    return _over_dims(_amax, input, dim, keepdim)


@takes_axis
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The smallest element over `dim`, or over everything. Ties share the gradient."""
    return _over_dims(_amin, input, dim, keepdim)


@takes_axis
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    """`amin` and `amax`."""
    return Extremes(amin(input, dim, keepdim), amax(input, dim, keepdim))


def _first_extreme(name: str) -> Op:
    def kernel(x: Array, dim: int | None, keepdim: bool) -> Array:
        if x.size <= LONG or type(x) is not np.ndarray:
            return getattr(x, name)(dim, keepdims=keepdim).astype(int64, copy=False)
        lines, axis = (flat(x), 0) if dim is None else (x, dim)
        found = best_of(lambda part: getattr(part, name)(axis, keepdims=True), lines, axis, 1, LONG // 2)
        return found.reshape(found.shape if dim is not None else (1,) * x.ndim) if keepdim else found.squeeze(axis)

    return Op(name, kernel)


_argmax, _argmin = _first_extreme("argmax"), _first_extreme("argmin")


def _nonempty_dim(op: str, input: Tensor, dim: int) -> tuple[int, int]:
    axis, length = dim_and_length(input, dim, op)
    if not length:
        raise _nothing_to_pick(op, input._data.shape)
    return axis, length


def _position(op: Op, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    data = data_of(input, op.name)
    if dim is None and not data.size:
        raise _nothing_to_pick(op.name, data.shape)
    axis = None if dim is None else _nonempty_dim(op.name, input, dim)[0]
    return op(input, axis if data.ndim else None, keepdim)


@takes_axis
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest element along `dim`, or in the flattened tensor."""
    return _position(_argmax, input, dim, keepdim)


@takes_axis
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor."""
    return _position(_argmin, input, dim, keepdim)


_PICKERS = {
    name: gathering(name)
    for name in ("max", "min", "median", "nanmedian", "mode", "kthvalue", "sort", "topk", "cummax", "cummin")
}


def _pick(op: str, input: Tensor, axis: int, find: Op, *args: Any) -> Picked:
    """The elements at the indices that `find(input, axis, *args)` gives."""
    source = with_a_dim(input)
    indices = find(source, axis, *args)
    values = _PICKERS[op](source, axis, indices)
    if source is input or not indices._data.size:
        return Picked(values, indices)
    return Picked(reshape(values, ()), reshape(indices, ()))


@overload
def max(input: Tensor) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Picked: ...
@overload
def max(input: Tensor, other: Tensor, /) -> Tensor: ...
@overload
def max(input: Tensor, *args: Any, out: Any, **kwargs: Any) -> Any: ...
@takes_axis  # type: ignore[misc]
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The largest element; with `dim`, the first largest along it and its index; with a tensor, `maximum`."""
    if other is not None or isinstance(dim, TensorBase):
        return maximum(input, dim if other is None else other)
    if dim is None:
        return _over_dims(_max, input, None, keepdim)
    return _pick("max", input, _nonempty_dim("max", input, dim)[0], _argmax, keepdim)


@overload
def min(input: Tensor) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Picked: ...
@overload
def min(input: Tensor, other: Tensor, /) -> Tensor: ...
@overload
def min(input: Tensor, *args: Any, out: Any, **kwargs: Any) -> Any: ...
@takes_axis  # type: ignore[misc]
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The smallest element; with `dim`, the first smallest along it and its index; with a tensor, `minimum`."""
    if other is not None or isinstance(dim, TensorBase):
        return minimum(input, dim if other is None else other)
    if dim is None:
        return _over_dims(_min, input, None, keepdim)
    return _pick("min", input, _nonempty_dim("min", input, dim)[0], _argmin, keepdim)


def _order(x: Array, dim: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, dim, kind="stable").astype(int64, copy=False)
    # Negating would misplace NaN and fail on unsigned integers; sorting the reverse keeps ties in order.
    return blockwise(np.subtract, x.shape[dim] - 1, np.flip(_order(np.flip(x, dim), dim, False), dim))


_argsort = Op("argsort", lambda x, dim, descending: linewise(lambda x: _order(x, dim, descending), x, dim, _SORTED))


@takes_axis
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """The indices that sort along `dim`. Ties keep their order, whatever `stable` says."""
    axis = dim_and_length(input, dim, "argsort")[0]
    return _argsort(input, axis, descending) if input._data.ndim else _argmax(input, None, False)


@takes_axis
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Picked:
    """The elements in order along `dim`, and their indices. Ties keep their order, whatever `stable` says."""
    return _pick("sort", input, dim_and_length(input, dim, "sort")[0], _argsort, descending)


def _top(x: Array, dim: int, k: int, largest: bool) -> Array:
    length = x.shape[dim]
    if not k or length < builtins.max(4 * k, 64):
        return _order(x, dim, largest)[at_dim(dim, slice(k))].copy()
    parted = np.argpartition(x, length - k if largest else k - 1, dim)
    chosen = np.sort(parted[at_dim(dim, slice(length - k, None) if largest else slice(k))], dim)
    return np.take_along_axis(chosen, _order(np.take_along_axis(x, chosen, dim), dim, largest), dim).astype(int64)


_argtop = Op("topk", lambda x, dim, k, largest: best_of(lambda x: _top(x, dim, k, largest), x, dim, k, _SORTED))


@takes_axis
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    """The `k` largest or smallest elements along `dim`, in order, and their indices."""
    axis, length = dim_and_length(input, dim, "topk")
    if not 0 <= as_int(k, "topk", "k") <= length:
        raise RuntimeError(f"topk: k must be from 0 to the dimension's size, {length}; got {k}")
    return _pick("topk", input, axis, _argtop, int(k), largest)


def _equal(x: Array, value: Array) -> Array:
    """As in an order, where NaN ties with NaN."""
    return (x == value) | (np.isnan(x) & np.isnan(value))


def _rank_in_lines(x: Array, dim: int, rank: int, nan_wins: bool) -> Array:
    """The index that `_order` has at `rank`. Sorting values and looking one up is many times quicker than that."""
    ordered = np.sort(x, dim)
    value = ordered[at_dim(dim, slice(rank, rank + 1))]
    earlier_equals = _counted(blockwise(_equal, ordered[at_dim(dim, slice(rank))], value), (dim,), int64)
    equals_so_far = scanned(np.add, blockwise(_equal, x, value), dim, int64, int64)
    index = blockwise(np.greater, equals_so_far, earlier_equals).argmax(dim, keepdims=True)
    if not nan_wins:
        return index
    is_nan = blockwise(np.isnan, x)
    return np.where(is_nan.any(dim, keepdims=True), is_nan.argmax(dim, keepdims=True), index)


def _ranked(x: Array, dim: int, rank: int, nan_wins: bool, keepdim: bool) -> Array:
    index = linewise(lambda x: _rank_in_lines(x, dim, rank, nan_wins), x, dim, _SORTED)
    return index if keepdim else index.squeeze(dim)


_argrank = Op("kthvalue", _ranked)


@takes_axis
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    """The `k`th smallest element along `dim`, counting from 1, and its index."""
    axis, length = _nonempty_dim("kthvalue", input, dim)
    if not 1 <= as_int(k, "kthvalue", "k") <= length:
        raise RuntimeError(f"kthvalue: k must be from 1 to the dimension's size, {length}; got {k}")
    return _pick("kthvalue", input, axis, _argrank, int(k) - 1, False, keepdim)


def _middle(x: Array, dims: Shape) -> Array:
    if not x.size:
        return np.full_like(x, np.nan, shape=())
    ordered = np.sort(x.reshape(-1))
    return np.where(np.isnan(ordered[-1]), ordered[-1], ordered[(x.size - 1) // 2])


_median = Op("median", _middle, x=_share_among_equals, cost=lambda x, dims: 4 * x.size)


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> Picked: ...
@overload
def median(input: Tensor, *args: Any, out: Any, **kwargs: Any) -> Any: ...
@takes_axis  # type: ignore[misc]
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two; with `dim`, along it and with its index."""
    if dim is None:
        return _median(input, tuple(range(data_of(input, "median").ndim)))
    axis, length = _nonempty_dim("median", input, dim)
    return _pick("median", input, axis, _argrank, (length - 1) // 2, True, keepdim)


def _middle_number(x: Array) -> Array:
    if not x.size:
        return np.full_like(x, np.nan, shape=())
    ordered = np.sort(x.reshape(-1))
    return ordered[_middle_rank(ordered, 0)].reshape(())


def _middle_rank(x: Array, dim: int) -> Array:
    """Among the elements that are not NaN."""
    return np.maximum(_counted(blockwise(np.equal, x, x), (dim,), int64) - 1, 0) // 2


_nanmedian = Op(
    "nanmedian",
    _middle_number,
    x=lambda g, x, out: _shared(g, x, blockwise(_equal, x, out), tuple(range(x.ndim))),
    cost=lambda x: 4 * x.size,
)


def _finding_by_rank(name: str, rank_of: Callable[[Array, int], Array]) -> Op:
    """An op that gives the index of the element at the rank that `rank_of` picks in each sorted line."""

    def in_lines(x: Array, dim: int) -> Array:
        order = _order(x, dim, False)
        return np.take_along_axis(order, rank_of(np.take_along_axis(x, order, dim), dim), dim)

    def kernel(x: Array, dim: int, keepdim: bool) -> Array:
        index = linewise(lambda x: in_lines(x, dim), x, dim, _SORTED)
        return index if keepdim else index.squeeze(dim)

    return Op(name, kernel)


def _end_of_longest_run(ordered: Array, dim: int) -> Array:
    positions = counting(ordered.shape[dim], ordered).reshape(with_size((1,) * ordered.ndim, dim, ordered.shape[dim]))
    starts = positions * (ordered != np.roll(ordered, 1, dim))
    return (positions - scanned(np.maximum, starts, dim, int64)).argmax(dim, keepdims=True)


_argmiddle, _argmode = _finding_by_rank("nanmedian", _middle_rank), _finding_by_rank("mode", _end_of_longest_run)


@overload
def nanmedian(input: Tensor) -> Tensor: ...
@overload
def nanmedian(input: Tensor, dim: int, keepdim: bool = False) -> Picked: ...
@overload
def nanmedian(input: Tensor, *args: Any, out: Any, **kwargs: Any) -> Any: ...
@takes_axis  # type: ignore[misc]
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of the elements that are not NaN; NaN if there are none."""
    if dim is None:
        data_of(input, "nanmedian")
        return _nanmedian(input)
    return _pick("nanmedian", input, _nonempty_dim("nanmedian", input, dim)[0], _argmiddle, keepdim)


@takes_axis
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Picked:
    """The most frequent element along `dim`, or the smallest of several, and the last index at which it is."""
    return _pick("mode", input, _nonempty_dim("mode", input, dim)[0], _argmode, keepdim)


def _best_so_far(x: Array, dim: int, better: np.ufunc) -> Array:
    positions = counting(x.shape[dim], x).reshape(with_size((1,) * x.ndim, dim, x.shape[dim]))
    leads = blockwise(lambda x, best, at: at * _equal(x, best), x, scanned(better, x, dim, x.dtype), positions)
    return scanned(np.maximum, leads, dim, int64)


_argbest = Op("cummax", _best_so_far)


@takes_axis
def cummax(input: Tensor, dim: int) -> Picked:
    """The running maximum along `dim`, and the last index at which it was reached."""
    return _pick("cummax", input, dim_and_length(input, dim, "cummax")[0], _argbest, np.maximum)


@takes_axis
def cummin(input: Tensor, dim: int) -> Picked:
    """The running minimum along `dim`, and the last index at which it was reached."""
    return _pick("cummin", input, dim_and_length(input, dim, "cummin")[0], _argbest, np.minimum)
