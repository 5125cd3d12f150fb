"""`FloatTensor` and its kin: each makes tensors of one dtype, and `isinstance` tells them by it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._ops import factories
from aiograd._tensor.values import Size, same_values
from aiograd._values import dtypes
from aiograd._values.devices import DeviceLike
from aiograd._values.dtypes import DType

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def construct(op: str, args: tuple[Any, ...], dtype: DType, device: DeviceLike | None = None) -> Tensor:
    """Integers or a `Size` are sizes, of a tensor with unset values; a tensor gives a view; anything else is data."""
    if args and all(type(arg) in (int, Size) or isinstance(arg, np.integer) for arg in args):
        return factories.empty(*args, dtype=dtype, device=device)
    if len(args) > 1:
        found = ", ".join(type(arg).__name__ for arg in args)
        raise TypeError(f"{op}: got ({found}); pass the data as one argument, or sizes as integers")
    data = args[0] if args else []
    if not isinstance(data, TensorBase):
        return factories.tensor(data, dtype=dtype, device=device)
    if data._data.dtype != dtype:
        raise TypeError(
            f"{op}: expected a tensor of {dtype}, got one of {data._data.dtype}; convert it with .to(dtype)"
        )
    return same_values(data).to(device=device)


class TypedConstructor(type):
    """The type of `FloatTensor` and its kin, which make and recognise tensors of one dtype."""

    dtype: DType

    def __call__(cls, *args: Any, device: DeviceLike | None = None) -> Tensor:
        return construct(cls.__name__, args, cls.dtype, device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TensorBase) and instance._data.dtype == cls.dtype


_BY_NAME: dict[str, TypedConstructor] = {}


def _typed(kind: str, dtype: DType) -> TypedConstructor:
    members = {"dtype": dtype, "__module__": "aiograd", "__doc__": f"Makes {dtype} tensors from data or sizes."}
    made = _BY_NAME[f"aiograd.{kind}Tensor"] = TypedConstructor(f"{kind}Tensor", (), members)
    return made


BoolTensor = _typed("Bool", dtypes.bool_)
ByteTensor = _typed("Byte", dtypes.uint8)
CharTensor = _typed("Char", dtypes.int8)
ShortTensor = _typed("Short", dtypes.int16)
IntTensor = _typed("Int", dtypes.int32)
LongTensor = _typed("Long", dtypes.int64)
HalfTensor = _typed("Half", dtypes.float16)
FloatTensor = _typed("Float", dtypes.float32)
DoubleTensor = _typed("Double", dtypes.float64)


def convert_type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The tensor with a dtype, or as a type such as `FloatTensor`; without an argument, the name of its type."""
    if dtype is None:
        return next((name for name, kind in _BY_NAME.items() if isinstance(input, kind)), input.dtype.name)
    if dtype is TensorBase._result_class:
        return input.to(dtype=dtypes.get_default_dtype())
    named = _BY_NAME.get(dtype.replace("torch.", "aiograd."), dtype) if isinstance(dtype, str) else dtype
    return input.to(dtype=named.dtype if isinstance(named, TypedConstructor) else named)
