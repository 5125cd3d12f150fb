"""`FloatTensor` and its kin: each makes tensors of one dtype, and `isinstance` tells them by it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aiograd import _dtypes
from aiograd._base import TensorBase
from aiograd._dtypes import DType
from aiograd._ops import factories
from aiograd._tensor.values import Size

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def construct(args: tuple[Any, ...], dtype: DType) -> Tensor:
    """Integers or a `Size` are sizes, of a tensor with unset values; anything else is data."""
    if args and all(type(arg) in (int, Size) for arg in args):
        return factories.empty(*args, dtype=dtype)
    return factories.tensor(args[0] if args else [], dtype=dtype)


class TypedConstructor(type):
    dtype: DType

    def __call__(cls, *args: Any) -> Tensor:
        return construct(args, cls.dtype)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TensorBase) and instance._data.dtype == cls.dtype


BY_NAME: dict[str, TypedConstructor] = {}


def _typed(kind: str, dtype: DType) -> TypedConstructor:
    members = {"dtype": dtype, "__module__": "aiograd", "__doc__": f"Makes {dtype} tensors from data or sizes."}
    made = BY_NAME[f"aiograd.{kind}Tensor"] = TypedConstructor(f"{kind}Tensor", (), members)
    return made


BoolTensor = _typed("Bool", _dtypes.bool_)
ByteTensor = _typed("Byte", _dtypes.uint8)
CharTensor = _typed("Char", _dtypes.int8)
ShortTensor = _typed("Short", _dtypes.int16)
IntTensor = _typed("Int", _dtypes.int32)
LongTensor = _typed("Long", _dtypes.int64)
HalfTensor = _typed("Half", _dtypes.float16)
FloatTensor = _typed("Float", _dtypes.float32)
DoubleTensor = _typed("Double", _dtypes.float64)


def convert_type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The tensor with a dtype, or as a type such as `FloatTensor`; without an argument, the name of its type."""
    if dtype is None:
        return next((name for name, kind in BY_NAME.items() if isinstance(input, kind)), input.dtype.name)
    named = BY_NAME.get(dtype.replace("torch.", "aiograd."), dtype) if isinstance(dtype, str) else dtype
    return input.to(dtype=named.dtype if isinstance(named, TypedConstructor) else named)
