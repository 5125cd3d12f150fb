"""Elementwise choices between operands: by a mask, or by which is larger."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

import numpy as np

from aiograd._kernels.masking import at_least, at_most, chosen, dropped, masked
from aiograd._kernels.tiles import blockwise
from aiograd._ops.copies import as_scalar
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import broadcast_shape
from aiograd._ops.core.pointwise import pointwise
from aiograd._ops.core.promotion import Operand, promote
from aiograd._ops.searching import nonzero

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _choosing(name: str) -> Op:
    return Op(
        name,
        lambda condition, x, y: blockwise(chosen, condition, x, y),
        x=lambda g, condition: blockwise(masked, g, condition),
        y=lambda g, condition: blockwise(dropped, g, condition),
        linear=True,
    )


_where, masked_fill_op = _choosing("where"), _choosing("masked_fill")


def check_mask(mask: object, op: str, argument: str = "mask") -> None:
    dtype = data_of(mask, op, argument).dtype
    if dtype.kind != "b":
        raise RuntimeError(f"{op}: {argument} must be a bool tensor, got {dtype}; compare it, or use .bool()")


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand, *, out: Tensor | None) -> Tensor: ...
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:  # type: ignore[misc]
    """`input` where `condition` holds, else `other`. With `condition` alone, the indices at which it holds."""
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    check_mask(condition, "where", "condition")
    return _where(condition, *promote("where", input, other))


def where_method(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where `condition` holds, else `other`."""
    return where(condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`value`, a number or a 0-d tensor, where `mask` holds, else `input`."""
    check_mask(mask, "masked_fill")
    if data_of(input, "masked_fill").shape != mask._data.shape:
        broadcast_shape("masked_fill", input._data.shape, mask._data.shape)
    return masked_fill_op(mask, as_scalar("masked_fill", value, input), input)


def _unless_beaten(g: Any, beaten: Any, tied: Any) -> Any:
    return dropped(np.where(tied, g / 2, g), beaten)


_maximum = pointwise(
    "maximum",
    np.maximum,
    x=lambda g, x, y: _unless_beaten(g, x < y, x == y),
    y=lambda g, x, y: _unless_beaten(g, y < x, x == y),
)


def maximum(input: Operand, other: Operand) -> Tensor:
    """The larger operand, or NaN if either is. A tie splits the gradient."""
    return _maximum(input, other)


_minimum = pointwise(
    "minimum",
    np.minimum,
    x=lambda g, x, y: _unless_beaten(g, x > y, x == y),
    y=lambda g, x, y: _unless_beaten(g, y > x, x == y),
)


def minimum(input: Operand, other: Operand) -> Tensor:
    """The smaller operand, or NaN if either is. A tie splits the gradient."""
    return _minimum(input, other)


def fmax(input: Tensor, other: Tensor) -> Tensor:
    """The larger operand, passing over NaN."""
    return where((input >= other) | (other != other), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    """The smaller operand, passing over NaN."""
    return where((input <= other) | (other != other), input, other)


_clamp_min = pointwise("clamp_min", at_least, x=lambda g, x, y: masked(g, x >= y), y=lambda g, x, y: masked(g, x < y))


def _bound(op: str, input: Tensor, bound: Any) -> Any:
    """An integer beyond the tensor's dtype would wrap around, so it is brought to the dtype's limit."""
    dtype = data_of(input, op).dtype
    if dtype.kind not in "iu" or not isinstance(bound, int | np.integer):
        return bound
    return min(max(int(bound), np.iinfo(dtype).min), np.iinfo(dtype).max)


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Raise what is below `min` to it."""
    return _clamp_min(input, _bound("clamp_min", input, min))


_clamp_max = pointwise("clamp_max", at_most, x=lambda g, x, y: masked(g, x <= y), y=lambda g, x, y: masked(g, x > y))


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Lower what is above `max` to it."""
    return _clamp_max(input, _bound("clamp_max", input, max))


_clamp = pointwise(
    "clamp",
    lambda x, y, z: at_most(at_least(x, y), z),
    node="ClampBackward1",
    x=lambda g, x, y, z: masked(g, (x >= y) & (x <= z)),
    y=lambda g, x, y, z: masked(g, (x < y) & (y < z)),
    z=lambda g, x, y, z: masked(g, (x > z) | (z < y)),
)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit each element to [min, max]. An element exactly on a bound keeps its gradient."""
    min, max = _bound("clamp", input, min), _bound("clamp", input, max)
    if min is not None:
        return _clamp_min(input, min) if max is None else _clamp(input, min, max)
    if max is None:
        raise RuntimeError("clamp: min and max are both None; pass at least one")
    return _clamp_max(input, max)
