"""The in-place forms of the ops that write by index or mask. With no graph to record, they cost what they write."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.copying import apart_from
from aiograd._kernels.distinct import distinct
from aiograd._ops import gathering, indexing
from aiograd._ops.copies import as_scalar
from aiograd._ops.core.arguments import common_device, data_of
from aiograd._ops.core.inplace import Check, check_writable, goes_through_ops, inplace, write_in_place
from aiograd._ops.core.operands import takes_axis
from aiograd._ops.core.transfer import move
from aiograd._ops.scattering import places_of, scatter_into, scatter_reduced
from aiograd._values.dtypes import Array, Number

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

P = ParamSpec("P")
# How many times larger than the index a table must be for sorting the index to be quicker than copying the table.
_WORTH_SORTING = 32


def _or_directly(
    function: Callable[Concatenate[Tensor, P], Tensor], direct: Callable[..., bool]
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """`inplace(function)`, which first lets `direct` try with the same arguments, if nothing is to be recorded."""
    general = inplace(function)
    direct.__name__ = direct.__qualname__ = general.__name__  # for Python's errors about arguments
    direct = takes_axis(direct)

    @functools.wraps(general)
    def in_place(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if not goes_through_ops(target, *args, *kwargs.values()):
            data_of(target, general.__name__)
            check_writable(general.__name__, target, False)
            if direct(target, *args, **kwargs):
                return target
        return general(target, *args, **kwargs)

    return in_place


def _write(op: str, target: Tensor, kernel: Callable[..., object], *args: Any, check: Check | None = None) -> bool:
    common_device(op, (target, *args))
    args = tuple([move(arg, target._device) if isinstance(arg, TensorBase) else arg for arg in args])  # type: ignore[arg-type]
    write_in_place(op, (target,), kernel, *args, check=check)
    return True


def _into_slices(x: Array, values: Array, accumulate: bool, pattern: tuple[bool, ...], index: Array) -> None:
    indexing.put_into(np.atleast_1d(x), values, accumulate, (...,), pattern, index)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> bool:
    source = gathering.scaled(source, alpha)
    key = gathering.slices_to_write("index_add", input, dim, index, source)
    return _write("index_add_", input, _into_slices, source, True, *key)


def _index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    key = gathering.slices_to_write("index_copy", input, dim, index, source)
    return _write("index_copy_", input, _into_slices, source, False, *key)


def _index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> bool:
    key = gathering.slice_index("index_fill", input, dim, index, from_end=True)
    return _write("index_fill_", input, _into_slices, as_scalar("index_fill", value, input), False, *key)


def _into_elements(x: Array, values: Array, dim: int, index: Array, ufunc: np.ufunc | None) -> None:
    scatter_into(np.atleast_1d(x), apart_from(x, values), ufunc, dim, apart_from(x, index))


def _reduce_into(x: Array, values: Array, dim: int, index: Array, reduce: str, include_self: bool) -> None:
    """The out-of-place computation, on a table of only the elements that are named."""
    places = places_of(x.shape, dim, index).reshape(-1)
    first, inverse, _ = distinct(places, None)
    key = np.unravel_index(places[first], x.shape)
    values = np.broadcast_to(values, index.shape).reshape(-1)
    x[key] = scatter_reduced(x[key], values, 0, inverse, reduce, include_self)


def _reduce(op: str, input: Tensor, values: Tensor, dim: int, index: Tensor, reduce: str, include_self: bool) -> bool:
    is_sparse = _WORTH_SORTING * index._data.size < input._data.size
    return is_sparse and _write(op, input, _reduce_into, values, dim, index, reduce, include_self)


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Number | None = None, reduce: str | None = None
) -> bool:
    source = gathering.scatter_source(src, value, reduce)
    _, values, axis, index = gathering.scatter_arguments("scatter", input, dim, index, source)
    if reduce == "multiply":
        return _reduce("scatter_", input, values, axis, index, "prod", True)
    return _write("scatter_", input, _into_elements, values, axis, index, None if reduce is None else np.add)


def _scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> bool:
    data_of(src, "scatter_add", "src")
    _, *arguments = gathering.scatter_arguments("scatter_add", input, dim, index, src)
    return _write("scatter_add_", input, _into_elements, *arguments, np.add)


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> bool:
    gathering.check_reduction(src, reduce)
    _, values, axis, index = gathering.scatter_arguments("scatter_reduce", input, dim, index, src)
    return _reduce("scatter_reduce_", input, values, axis, index, reduce, include_self)


def _into_masked(x: Array, source: Array, mask: Array) -> None:
    gathering.unpack_into(x, apart_from(x, source), np.broadcast_to(apart_from(x, mask), x.shape))


def _check_masked(x: Array, source: Array, mask: Array) -> None:
    gathering.places_to_fill(source, np.broadcast_to(mask, x.shape))


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> bool:
    fits = gathering.masked_scatter_arguments(input, mask, source)[0]._data.shape == input._data.shape
    return fits and _write("masked_scatter_", input, _into_masked, source, mask, check=_check_masked)


index_add_ = _or_directly(gathering.index_add, _index_add)
index_copy_ = _or_directly(gathering.index_copy, _index_copy)
index_fill_ = _or_directly(gathering.index_fill, _index_fill)
scatter_ = _or_directly(gathering.scatter, _scatter)
scatter_add_ = _or_directly(gathering.scatter_add, _scatter_add)
scatter_reduce_ = _or_directly(gathering.scatter_reduce, _scatter_reduce)
masked_scatter_ = _or_directly(gathering.masked_scatter, _masked_scatter)
