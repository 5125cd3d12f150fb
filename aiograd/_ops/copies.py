"""Ops that copy: clones, conversions, joins, and writing one tensor into another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase, requires_grad, wrap
from aiograd._kernels.copying import copied, copy_into, joined, zeros
from aiograd._kernels.tiles import LONG
from aiograd._ops.core.arguments import as_dim, check_broadcasts, data_of
from aiograd._ops.core.conversion import check_castable, is_column, to_array
from aiograd._ops.core.declare import Op
from aiograd._ops.core.inplace import assign, check_writable, goes_through_ops, write_in_place
from aiograd._ops.core.operands import at_dim, takes_axis, with_size
from aiograd._ops.core.promotion import Operand, cast, promote
from aiograd._ops.core.transfer import move
from aiograd._ops.core.view_link import DetachOp
from aiograd._values import memory_formats as formats
from aiograd._values.dtypes import Array, Shape
from aiograd._values.memory import write_array
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_clone = Op("clone", copied, x=lambda g: g, linear=True)
_detach = DetachOp("detach", lambda x: x)


def clone(input: Tensor, *, memory_format: formats.memory_format = formats.preserve_format) -> Tensor:
    """A copy that gradients flow through."""
    if memory_format is not formats.preserve_format:
        order = formats.slowest_first("clone", data_of(input, "clone").shape, memory_format)
        if memory_format is formats.contiguous_format:
            return _clone(input, "C")
        return _clone(_clone(input.permute(order), "C").movedim(-1, 1), "K")
    return _clone(input, "C" if 0 in data_of(input, "clone").strides else "K")


def contiguous(input: Tensor, memory_format: formats.memory_format = formats.contiguous_format) -> Tensor:
    """The tensor itself if its memory is in that order, by default row-major, else a copy whose memory is."""
    if memory_format is not formats.contiguous_format:
        is_so = formats.has_format(data_of(input, "contiguous"), memory_format)
        return input if is_so else clone(input, memory_format=memory_format)
    return input if data_of(input, "contiguous").flags.c_contiguous else _clone(input, "C")


def detach(input: Tensor) -> Tensor:
    """A tensor on the same memory, with no history. Writes to either are still noticed."""
    data_of(input, "detach")
    return _detach(input)


def _uncat(g: Any, dim: int, tensors_shape: Sequence[Shape]) -> list[Any]:
    ends = itertools.accumulate(shape[dim] for shape in tensors_shape)
    return [g[at_dim(dim, slice(end - shape[dim], end))] for shape, end in zip(tensors_shape, ends)]


concatenate = Op("cat", lambda dim, *tensors: joined(dim, tensors), tensors=_uncat, linear=True)


def _promoted_sequence(tensors: Sequence[Tensor], op: str) -> list[Tensor]:
    if not isinstance(tensors, Sequence):
        raise TypeError(f"{op}: expected a list or tuple of Tensors, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{op}: the list of tensors is empty; pass at least one")
    dtypes = {data_of(tensor, op, "each element").dtype for tensor in tensors}
    return list(tensors) if len(dtypes) == 1 else promote(op, *tensors)


@takes_axis
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension."""
    parts = _promoted_sequence(tensors, "cat")
    dimensions = {part._data.ndim for part in parts}
    if 0 in dimensions:
        raise RuntimeError("cat: a 0-d tensor has no dimension to join along; use stack")
    axis = as_dim(dim, max(dimensions), "cat")
    if len(dimensions) > 1:  # an empty vector joins with anything, which is how people start a growing tensor
        no_slices = with_size(max((part._data.shape for part in parts), key=len), axis, 0)
        parts = [part.reshape(no_slices) if part._data.shape == (0,) else part for part in parts]
    return concatenate(axis, *parts)


def _stacked(dim: int, *tensors: Array) -> Array:
    if tensors[0].size * len(tensors) <= LONG or len({tensor.shape for tensor in tensors}) > 1:
        return np.stack(tensors, dim)
    return joined(dim, [tensor[at_dim(dim, None)] for tensor in tensors])


_stack = Op(
    "stack",
    _stacked,
    tensors=lambda g, dim: [g[at_dim(dim, at)] for at in range(g.shape[dim])],
    linear=True,
)


@takes_axis
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = _promoted_sequence(tensors, "stack")
    return _stack(as_dim(dim, parts[0]._data.ndim + 1, "stack"), *parts)


def zeros_of(g: Any) -> Any:
    """The rule of an argument that the result does not vary with."""
    return zeros(g, g.shape) if type(g) is np.ndarray and g.size > LONG else np.zeros_like(g)


def _filled(x: Array, source: Array) -> Array:
    return copy_into(np.empty_like(x), source)


copy_op = Op("copy_", _filled, node="CopyBackwards", x=zeros_of, source=lambda g: g, linear=True)


def copy_(input: Tensor, other: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite the tensor with `other`, broadcast and converted to fit."""
    return overwrite("copy_", input, other)


def fill_(input: Tensor, value: Operand) -> Tensor:
    """Set every element to a number, or to the value of a 0-d tensor."""
    data_of(input, "fill_")
    return overwrite("fill_", input, as_scalar("fill_", value, input))


def zero_(input: Tensor) -> Tensor:
    """Set every element to 0."""
    return overwrite("zero_", input, 0)


def as_source(op: str, value: Any, target: Tensor) -> Tensor:
    """What is to be written into `target`, as a Tensor. A number goes straight to the target's dtype."""
    if isinstance(value, TensorBase):
        return value  # type: ignore[return-value]
    if isinstance(value, int | float):
        try:
            return wrap(quiet().run(np.asarray, value, target._data.dtype), target._device)
        except (OverflowError, ValueError):
            raise RuntimeError(f"{op}: {value} does not fit dtype {target._data.dtype}; use a wider dtype") from None
    if isinstance(value, list | tuple | np.generic) or is_column(value):
        value = to_array(op, value, floats=np.dtype(float))
    source: Tensor = promote(op, value)[0]
    check_castable(op, source._data, target._data.dtype)
    return source


def as_scalar(op: str, value: Any, target: Tensor) -> Tensor:
    """A number or 0-d tensor that is to fill part of `target`, with its dtype and device."""
    source = as_source(op, value, target)
    if source._data.ndim:
        raise RuntimeError(f"{op}: value must be a number or a 0-d tensor, got shape {source._data.shape}")
    return cast(move(source, target._device), target._data.dtype)


def overwrite(op: str, target: Tensor, value: Any) -> Tensor:
    data = data_of(target, op)
    source = as_source(op, value, target)
    check_broadcasts(op, "the source", source._data.shape, data.shape)
    if data.dtype.kind == "f" and goes_through_ops(target, source):
        result = copy_op(target, cast(move(source, target._device), data.dtype))
        assign(op, target, result, requires_grad(result))
    else:
        check_writable(op, target, False)
        write_in_place(op, (target,), write_array, source)
    return target
