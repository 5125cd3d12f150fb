"""The supported dtypes, and PyTorch's rules for promoting them."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = DType | type | str
# Host or CUDA memory; in a derivative rule under create_graph, a Tensor.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = bool | int | float

bool_: DType = np.dtype("bool")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

FLOATS = frozenset({float16, float32, float64})
_CANONICAL = {dtype: dtype for dtype in (bool_, uint8, uint16, uint32, uint64, int8, int16, int32, int64, *FLOATS)}
_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2}
_default_float = float32


def get_default_dtype() -> DType:
    """The dtype that Python floats and the float factories get."""
    return _default_float


def set_default_dtype(dtype: DTypeLike) -> None:
    """Set, for the whole process, the dtype that Python floats and the float factories get."""
    global _default_float
    chosen = as_dtype(dtype, "set_default_dtype")
    if chosen not in FLOATS:
        raise TypeError(f"set_default_dtype: {chosen} is not a float dtype; pass float16, float32 or float64")
    _default_float = chosen


def as_dtype(dtype: DTypeLike, op: str) -> DType:
    """The supported, native-endian dtype that `dtype` names."""
    try:
        named = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"{op}: {dtype!r} is not a dtype; pass one such as aiograd.float32") from None
    found = _CANONICAL.get(named if named.isnative else named.newbyteorder("="))
    if found is not None:
        return found
    if named.kind == "c":
        raise TypeError(f"{op}: complex data ({named}) is not supported; keep real and imaginary parts in two tensors")
    raise TypeError(f"{op}: a tensor cannot hold dtype {named}; convert the data to bool, integers or float16/32/64")


def dtype_of_number(number: Number) -> DType:
    if isinstance(number, bool):
        return bool_
    return int64 if isinstance(number, int) else _default_float


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    return _CATEGORY[dtype.kind]


def can_cast(from_: DType, to: DType) -> bool:
    """Whether a result of one dtype may be written into a tensor of another."""
    return category(from_) <= category(to)


def promote_types(type1: DType, type2: DType) -> DType:
    """The dtype of a result from two tensors. Unlike in NumPy, an integer never widens a float."""
    if category(type1) != category(type2):
        return max(type1, type2, key=category)
    promoted = np.promote_types(type1, type2)
    if category(promoted) != category(type1):
        raise RuntimeError(f"no integer dtype holds both {type1} and {type2}; cast one of them with .to(dtype)")
    return promoted


def common_dtype(*operands: Array | Number) -> DType:
    """Arrays with dimensions decide; 0-d arrays, then numbers, count only where their category is higher."""
    by_rank: list[DType | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, int | float):
            rank, dtype = 2, dtype_of_number(operand)
        else:
            rank, dtype = (0 if operand.ndim else 1), operand.dtype
        known = by_rank[rank]
        by_rank[rank] = dtype if known is None else promote_types(known, dtype)
    return max((dtype for dtype in by_rank if dtype is not None), key=category)
