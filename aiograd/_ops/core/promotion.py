"""Bring an op's operands to one dtype, by PyTorch's rules. Casts are recorded, so rules see one dtype too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from aiograd._graph.base import TensorBase, wrap
from aiograd._kernels.copying import converted
from aiograd._ops.core.arguments import common_device, got_instead
from aiograd._ops.core.conversion import is_column, to_array, unmasked
from aiograd._ops.core.declare import Op
from aiograd._values.dtypes import Array, DType, Number, as_dtype, common_dtype, get_default_dtype
from aiograd._values.naming import is_pytorch_tensor

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

Operand: TypeAlias = "Tensor | Number | np.ndarray[Any, Any] | np.generic"
NUMPY_OPERAND_TYPES = (TensorBase, int, float, complex, np.ndarray, np.generic)


class _ForeignType(type):
    """Recognises the types of libraries that are never imported here."""

    def __instancecheck__(cls, value: object) -> bool:
        return is_column(value) or is_pytorch_tensor(value)


class _Foreign(metaclass=_ForeignType):
    """A column, which an operator converts, or a PyTorch tensor, which it refuses by name."""


OPERAND_TYPES = (*NUMPY_OPERAND_TYPES, _Foreign)

_convert = Op("to", converted, node="ToCopyBackward0", x=lambda g: g, linear=True)


def cast(tensor: Array, dtype: DType) -> Tensor:
    """A Tensor or, in a rule, an array with the given dtype; itself if it has it already."""
    return tensor if tensor.dtype == dtype else _convert(tensor, dtype)


def promote(op: str, *operands: Any, to_float: bool = False, exact_numbers: bool = False) -> list[Any]:
    """Tensors of one dtype, and Python numbers that fit it. At least one of the results is a Tensor.

    Args:
        to_float: integers and bools become the default float dtype.
        exact_numbers: leave an integer that the dtype cannot hold as it is, for comparing, rather than wrap it.
    """
    first = operands[0]
    if isinstance(first, TensorBase) and first._data.dtype.kind == "f":
        dtype, floats = first._data.dtype, [float(each) if type(each) is int else each for each in operands]
        if all(
            [type(each) is float or (isinstance(each, TensorBase) and each._data.dtype is dtype) for each in floats]
        ):
            return floats
    values = [_as_tensor_or_number(op, operand, operands) for operand in operands]
    dtype = common_dtype(*(value._data if isinstance(value, TensorBase) else value for value in values))
    if to_float and dtype.kind != "f":
        dtype = get_default_dtype()
    promoted = [
        cast(value, dtype) if isinstance(value, TensorBase) else _fit_number(value, dtype, exact_numbers)
        for value in values
    ]
    if not any(isinstance(value, TensorBase) for value in promoted):
        promoted[0] = wrap(np.asarray(promoted[0], dtype), common_device(op, ()))
    return promoted


def _as_tensor_or_number(op: str, operand: Any, others: tuple[Any, ...]) -> Any:
    if isinstance(operand, TensorBase) or type(operand) in (float, int, bool):
        return operand
    if not isinstance(operand, NUMPY_OPERAND_TYPES):
        if is_column(operand):
            return wrap(to_array(op, operand), common_device(op, others))
        raise TypeError(f"{op}: expected a Tensor or a number, {got_instead(operand)}")
    array = unmasked(op, np.asanyarray(operand))
    if array.dtype.kind == "O":
        array = to_array(op, array)
    dtype = as_dtype(array.dtype, op)
    if not isinstance(operand, np.ndarray):
        return array.item()
    # A copy, since a write to the caller's array would go unnoticed by a node that saved it.
    return wrap(converted(array, dtype), common_device(op, others))


def _fit_number(number: Number, dtype: DType, exact: bool) -> Number:
    if dtype.kind == "f":
        return float(number)
    if dtype.kind == "b" or exact or not -(2**63) <= number < 2**63:
        return number
    return np.asarray(number).astype(dtype).item()  # type: ignore[no-any-return]
