"""Questions about tensors and dtypes, with plain Python answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._ops.core.arguments import as_ints, data_of
from aiograd._ops.core.operands import broadcast_shape
from aiograd._values.dtypes import DType, DTypeLike, Number, Shape, as_dtype, common_dtype, get_default_dtype

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether the object is a Tensor."""
    return isinstance(obj, TensorBase)


def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a float dtype."""
    return bool(data_of(input, "is_floating_point").dtype.kind == "f")


def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex, which no supported dtype is."""
    return bool(data_of(input, "is_complex").dtype.kind == "c")


def is_inference(input: Tensor) -> bool:
    """Whether it was made under `inference_mode`."""
    data_of(input, "is_inference")
    return input.is_inference()


def numel(input: Tensor) -> int:
    """The number of elements."""
    return int(data_of(input, "numel").size)


def result_type(tensor: Tensor | Number, other: Tensor | Number) -> DType:
    """The dtype that arithmetic on the two gives."""
    return common_dtype(*(x if isinstance(x, int | float) else data_of(x, "result_type") for x in (tensor, other)))


class FloatInfo(NamedTuple):
    """The limits of a float dtype."""

    bits: int
    eps: float
    min: float
    max: float
    tiny: float
    smallest_normal: float
    resolution: float
    dtype: str


class IntegerInfo(NamedTuple):
    """The limits of an integer dtype."""

    bits: int
    min: int
    max: int
    dtype: str


def finfo(type: DTypeLike | None = None) -> FloatInfo:
    """The limits of a float dtype, by default of the default one, as Python numbers."""
    dtype = get_default_dtype() if type is None else as_dtype(type, "finfo")
    if dtype.kind != "f":
        raise TypeError(f"finfo: {dtype} is not a float dtype; use iinfo for integers")
    info = np.finfo(dtype)
    eps, largest, tiny = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatInfo(info.bits, eps, -largest, largest, tiny, tiny, 10.0 ** -int(info.precision), dtype.name)


def iinfo(type: DTypeLike) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = as_dtype(type, "iinfo")
    if dtype.kind not in "iu":
        raise TypeError(f"iinfo: {dtype} is not an integer dtype; use finfo for floats")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.min, info.max, dtype.name)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    return broadcast_shape("broadcast_shapes", *(as_ints((shape,), "broadcast_shapes") for shape in shapes))
