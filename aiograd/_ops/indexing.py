"""`x[key]` and `x[key] = value`.

Integers, slices, None and `...` are applied first, and give a view. Index tensors are then applied to that view
together, and give a copy. That is PyTorch's order; NumPy's differs when an integer and an index array are apart.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase, wrap
from aiograd._kernels.adding_at import add_at
from aiograd._kernels.copying import apart_from, copied, copy_into, zeros
from aiograd._kernels.selecting import Selection, gathered, may_be_long, put_at
from aiograd._kernels.selecting import take_rows as take_rows
from aiograd._ops.checks import CheckingOp
from aiograd._ops.copies import as_source, overwrite
from aiograd._ops.core.arguments import as_dim, as_int, check_broadcasts, check_same_dtype, data_of
from aiograd._ops.core.conversion import check_castable, to_array
from aiograd._ops.core.declare import Op
from aiograd._ops.core.inplace import check_writable, goes_through_ops, update, write_in_place
from aiograd._ops.core.operands import at_dim, dim_and_length
from aiograd._ops.core.promotion import cast
from aiograd._ops.core.transfer import move
from aiograd._ops.core.view_link import ViewOp
from aiograd._ops.views import view
from aiograd._values.dtypes import Array, Shape, int64
from aiograd._values.memory import is_gpu, is_host, write_array
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_ALL = slice(None)
_QUICKER_TO_READ = 1 << 12  # elements, up to which reading them is the quickest check of a key


def _embed(values: Array, shape: Shape, key: tuple[Any, ...]) -> Array:
    result = zeros(values, shape)
    copy_into(result[key], values)
    return result


def _slicing(name: str) -> ViewOp:
    return ViewOp(name, lambda x, key: x[key], x=lambda g, x_shape, key: embed(g, x_shape, key))


# Zeros of `shape` with `values` at `key`, which is a basic index that ends in `...`.
embed: Op = Op("slice_backward", _embed, values=lambda g, key: _slice(g, key), linear=True)
_slice: ViewOp = _slicing("slice")
_select = _slicing("select")


def _key(pattern: tuple[bool, ...], indices: Sequence[Array]) -> tuple[Any, ...]:
    """`pattern` says, entry by entry, whether the key has the next index array or a full slice."""
    remaining = iter(indices)
    return tuple(next(remaining) if is_index else _ALL for is_index in pattern)


def _scatter_into_zeros(values: Array, shape: Shape, pattern: tuple[bool, ...], *indices: Array) -> Array:
    result = zeros(values, shape)
    add_at(result, _key(pattern, indices), values, is_zero=True)
    return result


def _gather(x: Array, pattern: tuple[bool, ...], *indices: Array) -> Array:
    if pattern == (True,) and indices[0].dtype.kind != "b" and indices[0].ndim:
        return take_rows(x, indices[0])
    result = gathered(x, _key(pattern, indices))
    return result if any(index.ndim for index in indices) else result.copy()


def _gather_checked(x: Array, pattern: tuple[bool, ...], *indices: Array) -> Array:
    if is_gpu(x):  # NumPy checks index arrays itself, but on a GPU they would wrap around
        Selection(x, _key(pattern, indices)).check_range()
    return _gather(x, pattern, *indices)


def _most_selected(x: Array, pattern: tuple[bool, ...], indices: Sequence[Array]) -> int:
    if any(index.dtype.kind == "b" for index in indices):
        return int(x.size)
    slices = math.prod(size for size, is_index in zip(x.shape, pattern) if is_index)
    count = indices[0].size if len(indices) == 1 else math.prod(np.broadcast_shapes(*(i.shape for i in indices)))
    return int(count * x.size // max(slices, 1))


def _taking(kernel: Callable[..., Array]) -> Op:
    return Op(
        "index",
        kernel,
        x=lambda g, x_shape, pattern, indices: scatter_into_zeros(g, x_shape, pattern, *indices),
        linear=True,
        cost=lambda x, pattern, *indices: x.size + 8 * _most_selected(x, pattern, indices),
    )


take: Op = _taking(_gather)
_take_checked = _taking(_gather_checked)
scatter_into_zeros: Op = Op(
    "index_backward",
    _scatter_into_zeros,
    values=lambda g, pattern, indices: take(g, pattern, *indices),
    linear=True,
    cost=lambda values, shape, *_: 8 * values.size + math.prod(shape),
)


def _put(x: Array, values: Array, accumulate: bool, pattern: tuple[bool, ...], *indices: Array) -> Array:
    result = copied(x)
    (add_at if accumulate else put_at)(result, _key(pattern, indices), values)
    return result


def _selected_shape(x: Array, pattern: tuple[bool, ...], *indices: Array) -> Shape:
    key = _key(pattern, indices)
    if is_host(x) and not may_be_long(x, key, _QUICKER_TO_READ):
        return _gather(x, pattern, *indices).shape  # type: ignore[no-any-return]
    selection = Selection(x, key)
    selection.check_range()
    return selection.shape


def _check_put(op: str, x: Array, values: Array, pattern: tuple[bool, ...], indices: Sequence[Array]) -> None:
    """What the values of the indices can make wrong: their range, and through a mask, how many places there are."""
    check_broadcasts(op, "the source", values.shape, take.run_kernel([x, pattern, *indices], _selected_shape))


def _put_checked(
    x: Array, values: Array, op: str, accumulate: bool, pattern: tuple[bool, ...], *indices: Array
) -> Array:
    _check_put(op, x, values, pattern, indices)
    return _put(x, values, accumulate, pattern, *indices)


def _putting(kind: type[Op], kernel: Callable[..., Array]) -> Op:
    return kind(
        "index_put",
        kernel,
        x=lambda g, accumulate, pattern, indices: g if accumulate else put(g, 0, False, pattern, *indices),
        values=lambda g, pattern, indices: take(g, pattern, *indices),
        linear=True,
        cost=lambda x, values, *rest: x.size + 8 * max(getattr(each, "size", 0) for each in (values, *rest)),
    )


put: Op = _putting(Op, _put)
_put_for_user = _putting(CheckingOp, _put_checked)


def _is_other_array(entry: Any) -> bool:
    return hasattr(entry, "__array__") and hasattr(entry, "__len__") and not isinstance(entry, np.generic)


def _as_index(entry: Any) -> Array:
    """The array of a sequence, a column or another library's array."""
    if type(entry) is list and entry and type(entry[0]) is int and (index := np.array(entry)).dtype.kind == "i":
        return index
    try:
        index = to_array("index", entry)
        check_castable("index", index, int64)  # a column of integers with a null comes as floats
    except (TypeError, ValueError, RuntimeError) as error:
        raise IndexError(*error.args) from None
    return index if index.size or isinstance(entry, np.ndarray) or index.dtype.kind != "f" else index.astype(int64)


def _as_entry(entry: Any, x: Tensor) -> Any:
    """One entry of a key, as an int, a slice, None, `...` or an index Tensor."""
    if entry is None or entry is ... or type(entry) is int:
        return entry
    if isinstance(entry, slice):
        if entry.step is not None and entry.step <= 0:
            raise ValueError(f"index: a slice's step must be positive, got {entry.step}; use flip to reverse")
        return entry
    if isinstance(entry, TensorBase):
        index = entry._data
    elif type(entry) is np.ndarray or isinstance(entry, bool | np.bool_):
        index = np.array(entry)
    elif (isinstance(entry, Sequence | np.ndarray) and not isinstance(entry, str)) or _is_other_array(entry):
        index = _as_index(entry)
    elif hasattr(entry, "__index__"):
        return operator.index(entry)
    else:
        raise IndexError(f"index: cannot index with {entry!r}; use integers, slices, None, ..., or an index tensor")
    if index.dtype.kind not in "biu":
        raise IndexError(f"index: an index tensor must hold integers or bools, got {index.dtype}; use .long()")
    if not index.ndim and index.dtype.kind != "b":
        if current_mode().hider_of(entry):  # under vmap, where it has no one value
            return cast(move(entry, x._device), int64)
        return operator.index(entry if isinstance(entry, TensorBase) else index)  # type: ignore[arg-type]
    tensor = move(entry, x._device) if isinstance(entry, TensorBase) else wrap(index, x._device)  # type: ignore[arg-type]
    # PyTorch reads a uint8 tensor as a mask.
    is_mask = index.dtype.kind == "b" or (index.dtype == np.uint8 and isinstance(entry, TensorBase))
    return cast(tensor, np.dtype(bool) if is_mask else int64)


def _dimensions_used(entry: Any) -> int:
    if isinstance(entry, TensorBase):
        return entry._data.ndim if entry._data.dtype.kind == "b" else 1
    return int(entry is not None and entry is not ...)


def _entries(key: Any) -> Sequence[Any]:
    if isinstance(key, tuple):
        return key
    # As in PyTorch, a short list of anything but numbers stands for a tuple.
    is_short_list = isinstance(key, list) and len(key) < 32
    return key if is_short_list and not all(isinstance(each, int | float | np.generic) for each in key) else (key,)


def _is_integer(entry: Any) -> bool:
    return isinstance(entry, TensorBase) and not entry._data.ndim and entry._data.dtype.kind != "b"


def _split_key(x: Tensor, key: Any) -> tuple[tuple[Any, ...], tuple[bool, ...], list[Tensor]]:
    """The basic part of a key; then the pattern and index tensors for the view that it gives."""
    entries = [_as_entry(entry, x) for entry in _entries(key)]
    spare = x._data.ndim - sum(map(_dimensions_used, entries))
    if spare < 0:
        raise IndexError(f"index: too many indices for a tensor of shape {x._data.shape}; {-spare} must go")
    basic: list[Any] = []
    pattern: list[bool] = []
    indices: list[Any] = []
    for entry in entries:
        if isinstance(entry, TensorBase):
            basic += [_ALL] * _dimensions_used(entry)
            pattern.append(True)
            indices.append(entry)
        elif entry is ...:
            basic += [_ALL] * spare
            pattern += [False] * spare
            spare = 0
        else:
            basic.append(entry)
            pattern += [] if type(entry) is int else [False]
    while pattern and not pattern[-1]:
        pattern.pop()
    are_apart = len(indices) > 1 and not all(pattern[pattern.index(True) :])
    if are_apart and 0 < sum(map(_is_integer, indices)) < len(indices):
        # Indices that are apart put their dimensions first, which a 0-d one, being an integer, must not cause.
        return _split_key(x, tuple([operator.index(each) if _is_integer(each) else each for each in entries]))
    return (*basic, ...), tuple(pattern), indices


def _basic_view(x: Tensor, key: tuple[Any, ...], *, unless_whole: bool) -> Tensor:
    narrowing = [entry for entry in key[:-1] if entry != _ALL]
    if unless_whole and not narrowing:
        return x
    return (_select if narrowing and type(narrowing[-1]) is int else _slice)(x, key)


def _is_plain_slice(entry: Any) -> bool:
    return type(entry) is slice and entry.step is None


def getitem(x: Tensor, key: Any) -> Tensor:
    if type(key) is int and x._data.ndim:
        return _select(x, (key, ...))
    entries = key if type(key) is tuple else (key,)
    if 0 < len(entries) <= x._data.ndim and all(map(_is_plain_slice, entries)):
        return _slice(x, (*entries, ...))
    basic, pattern, indices = _split_key(x, key)
    viewed = _basic_view(x, basic, unless_whole=bool(indices))
    return _take_checked(viewed, pattern, *indices) if indices else viewed


def setitem(x: Tensor, key: Any, value: Any) -> None:
    basic, pattern, indices = _split_key(x, key)
    target = _basic_view(x, basic, unless_whole=bool(indices))
    source = as_source("setitem", value, target)
    if indices:
        source = _fitted(target, source, pattern, indices)
    else:
        source = _without_leading_ones(source, target._data.ndim)
        check_broadcasts("setitem", "the source", source._data.shape, target._data.shape)
    if not goes_through_ops(x, source):
        # Into `x` itself: a step that has just given it other memory would leave the view, and the write, behind.
        check_writable("setitem", target, False)
        _put_directly("setitem", x, source, False, basic, pattern, indices)
    elif indices:
        update("setitem", target, _put_for_user, source, "setitem", False, pattern, *indices)
    else:
        overwrite("setitem", target, source)


def _without_leading_ones(source: Tensor, ndim: int) -> Tensor:
    shape = source._data.shape
    extra = len(shape) - ndim
    return view(source, shape[extra:]) if extra > 0 and set(shape[:extra]) == {1} else source


def _fitted(target: Tensor, source: Tensor, pattern: tuple[bool, ...], indices: Sequence[Tensor]) -> Tensor:
    """`source` with the target's dtype and device, and no more dimensions than the indices select."""
    if source._data.ndim:
        ndim = max([1 if index._data.dtype.kind == "b" else index._data.ndim for index in indices])
        source = _without_leading_ones(source, ndim + target._data.ndim - sum(map(_dimensions_used, indices)))
    return cast(move(source, target._device), target._data.dtype)


def put_into(
    x: Array, values: Array, accumulate: bool, basic: tuple[Any, ...], pattern: tuple[bool, ...], *indices: Array
) -> None:
    """The kernel of a write in place."""
    if indices:
        key = _key(pattern, [apart_from(x, index) for index in indices])
        (add_at if accumulate else put_at)(x[basic], key, apart_from(x, values))
    else:
        write_array(x[basic], values)


def _put_directly(
    op: str,
    x: Tensor,
    source: Tensor,
    accumulate: bool,
    basic: tuple[Any, ...],
    pattern: tuple[bool, ...],
    indices: Sequence[Tensor],
) -> None:
    def check(x: Array, values: Array, *rest: Any) -> None:
        _check_put(op, x[basic], values, pattern, rest[3:])

    write_in_place(op, (x,), put_into, source, accumulate, basic, pattern, *indices, check=check if indices else None)


def _put_arguments(op: str, input: Tensor, indices: Sequence[Tensor], values: Tensor) -> list[Tensor]:
    data_of(input, op), data_of(values, op, "values")
    check_same_dtype(op, input=input, values=values)
    if not isinstance(indices, Sequence) or not indices:
        raise TypeError(f"{op}: indices must be a tuple of index tensors, got {indices!r}; wrap one as (index,)")
    # An index without dimensions would be read as an integer, and so give a view.
    tensors = [each if data_of(each, op, "each index").ndim else view(each, 1) for each in indices]
    return _split_key(input, tuple(tensors))[2]


def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with `values` written at `[indices]`, or with `accumulate` added there, once for each mention."""
    tensors = _put_arguments("index_put", input, indices, values)
    pattern = (True,) * len(tensors)
    return _put_for_user(input, _fitted(input, values, pattern, tensors), "index_put", accumulate, pattern, *tensors)


def index_put_(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put`, in place."""
    tensors = _put_arguments("index_put_", input, indices, values)
    pattern = (True,) * len(tensors)
    source = _fitted(input, values, pattern, tensors)
    if goes_through_ops(input, source):
        return update("index_put_", input, _put_for_user, source, "index_put_", accumulate, pattern, *tensors)
    check_writable("index_put_", input, False)
    _put_directly("index_put_", input, source, accumulate, (...,), pattern, tensors)
    return input


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of one slice along `dim`, without that dimension."""
    if not data_of(input, "select").ndim:
        raise IndexError("select: a 0-d tensor has no dimension to select from; use .item() for its value")
    return _select(input, at_dim(as_dim(dim, input._data.ndim, "select"), as_int(index, "select", "index")))


def narrow(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    """A view of `length` consecutive slices along `dim`."""
    if not data_of(input, "narrow").ndim:
        raise RuntimeError("narrow: a 0-d tensor has no dimension to narrow; use .unsqueeze(0) first")
    axis, size = dim_and_length(input, dim, "narrow")
    first, length = as_int(start, "narrow", "start"), as_int(length, "narrow", "length")
    if not -size <= first <= size:
        raise IndexError(f"narrow: start {first} is out of range; use one from {-size} to {size}")
    first += size if first < 0 else 0
    if not 0 <= length <= size - first:
        raise RuntimeError(
            f"narrow: from {first} in a dimension of size {size}, length is 0 to {size - first}, not {length}"
        )
    return _slice(input, at_dim(axis, slice(first, first + length)))
