"""Checks on what users pass to ops, with errors that name the op."""

from __future__ import annotations

import operator
from collections.abc import Awaitable, Sequence
from typing import Any, TypeAlias

from aiograd._graph.base import TensorBase
from aiograd._values.devices import CPU, Device
from aiograd._values.dtypes import Array, Shape
from aiograd._values.naming import is_pytorch_tensor, type_name

Dims: TypeAlias = int | Sequence[int] | None


def got_instead(value: object) -> str:
    """The end of an error about something that should have been a Tensor: what it is, and what to do."""
    advice = "await it first" if isinstance(value, Awaitable) else "use aiograd.tensor(...)"
    if is_pytorch_tensor(value):
        advice = "convert it with aiograd.tensor(x.detach().cpu())"
    return f"got {type_name(value)}; {advice}"


def data_of(tensor: object, op: str, argument: str = "input") -> Array:
    """The array of an argument that must be a Tensor."""
    if not isinstance(tensor, TensorBase):
        raise TypeError(f"{op}: {argument} must be a Tensor, {got_instead(tensor)}")
    return tensor._data


def float_data_of(tensor: object, op: str, argument: str = "input") -> Array:
    data = data_of(tensor, op, argument)
    if data.dtype.kind != "f":
        raise RuntimeError(f"{op}: {argument} must have a float dtype, got {data.dtype}; convert it with .float()")
    return data


def check_same_dtype(op: str, **operands: TensorBase | None) -> None:
    """The keywords are the names that the caller knows the operands by."""
    dtypes = {name: tensor._data.dtype for name, tensor in operands.items() if tensor is not None}
    if len(set(dtypes.values())) > 1:
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise RuntimeError(f"{op}: the operands must have the same dtype, but {found}; convert with .to(dtype)")


def check_broadcasts(op: str, argument: str, shape: Shape, target: Shape) -> None:
    """`shape` must broadcast to `target` without widening it."""
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in zip(shape[::-1], target[::-1])):
        raise RuntimeError(
            f"{op}: {argument} of shape {shape} does not broadcast to {target}; "
            "from the right, its sizes must match or be 1"
        )


def as_int(value: Any, op: str, argument: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {argument} must be an integer, got {value!r}") from None


def as_dim(dim: int, ndim: int, op: str) -> int:
    """A dimension counted from 0. A 0-d tensor takes 0 and -1, as if it had one dimension."""
    dim, count = as_int(dim, op, "dim"), ndim or 1
    if not -count <= dim < count:
        raise IndexError(f"{op}: dimension {dim} is out of range; use one from {-count} to {count - 1}")
    return dim % count


def as_dims(dims: Dims, ndim: int, op: str) -> Shape:
    """Sorted NumPy axes. None and an empty sequence mean all; a 0-d tensor has none."""
    if type(dims) is int and -ndim <= dims < ndim:
        return (dims % ndim,)
    if dims is None or (isinstance(dims, Sequence) and not dims):
        return tuple(range(ndim))
    axes = [as_dim(dim, ndim, op) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"{op}: a dimension is repeated in {dims}; name each once")
    return tuple(sorted(axes)) if ndim else ()


def as_ints(values: tuple[Any, ...], op: str, argument: str = "size") -> Shape:
    """The integers of a `*size` parameter, given one by one or as one sequence."""
    if (
        len(values) == 1
        and type(first := values[0]) is not int
        and (type(first) is tuple or isinstance(first, Sequence))
    ):
        values = tuple(first)
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{op}: {argument} must be integers, got {values!r}") from None


def common_device(op: str, operands: Sequence[object]) -> Device:
    """The one device of the operands. A 0-d tensor on `cpu` goes with any."""
    devices = {
        operand._device: None
        for operand in operands
        if isinstance(operand, TensorBase) and (operand._data.ndim or operand._device is not CPU)
    }
    if len(devices) > 1:
        names = " and ".join(map(str, devices))
        raise RuntimeError(f"{op}: the operands are on different devices, {names}; move them to one with .to(device)")
    return next(iter(devices), CPU)
