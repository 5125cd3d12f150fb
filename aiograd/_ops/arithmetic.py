"""Elementwise arithmetic on several operands."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.masking import dropped
from aiograd._ops.copies import zeros_of
from aiograd._ops.core.arguments import check_same_dtype, data_of
from aiograd._ops.core.operands import promoted_tensors
from aiograd._ops.core.pointwise import PointwiseFunction, pointwise
from aiograd._ops.core.precision import in_float32, widened
from aiograd._ops.core.promotion import OPERAND_TYPES, Operand, cast, promote
from aiograd._values.dtypes import Array, Number, common_dtype, float64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _scaled(op: str, input: Any, other: Any, alpha: Number) -> tuple[Any, Any]:
    input, other = promote(op, input, other)
    dtype = (input if isinstance(input, TensorBase) else other)._data.dtype
    if dtype.kind != "f" and isinstance(alpha, float):
        raise RuntimeError(f"{op}: alpha must be an integer for {dtype} operands, got {alpha}; use .float() first")
    return input, other * (bool(alpha) if dtype.kind == "b" else alpha)


_add = pointwise("add", np.add, x=lambda g: g, y=lambda g: g)


def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`."""
    return _add(input, other) if alpha == 1 else _add(*_scaled("add", input, other, alpha))


_sub = pointwise("sub", np.subtract, x=lambda g: g, y=lambda g: -g)


def _refuse_bools(*operands: Any) -> None:
    if all(isinstance(each, bool) or getattr(each, "dtype", None) == np.bool_ for each in operands):
        raise RuntimeError("sub: bools cannot be subtracted; use a ^ b or a & ~b, or convert with .long()") from None


def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`."""
    try:
        return _sub(input, other) if alpha == 1 else _sub(*_scaled("sub", input, other, alpha))
    except TypeError:
        _refuse_bools(input, other)
        raise


def sub_operator(input: Tensor, other: Any) -> Tensor:
    try:
        return _sub.operator(input, other)
    except TypeError:
        _refuse_bools(input, other)
        raise


# For a number on the left of an operator, where the usual ops would take the slow, general path.
_from_number = pointwise("sub", lambda x, y: y - x, node="RsubBackward1", x=lambda g: -g)
_into_number = pointwise("div", lambda x, y: y / x, to_float=True, x=lambda g, x, y: -g * (y / x / x))


def _is_operand(value: object) -> bool:
    return isinstance(value, OPERAND_TYPES)


def rsub_operator(input: Tensor, other: Any) -> Tensor:
    if type(other) is float or type(other) is int:
        return _from_number(input, other)
    return sub(other, input) if _is_operand(other) else NotImplemented


def rdiv_operator(input: Tensor, other: Any) -> Tensor:
    if type(other) is float or type(other) is int:
        return _into_number(input, other)
    return div(other, input) if _is_operand(other) else NotImplemented


def rsub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


_mul = pointwise("mul", np.multiply, x=lambda g, y: g * y, y=lambda g, x: g * x)


def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`."""
    return _mul(input, other)


def _check_divisor(x: Array, y: Array) -> None:
    if y.dtype.kind == "b":
        raise NotImplementedError("bools have no integer division or remainder; convert them with .long()")
    if y.dtype.kind != "f" and x.size and not y.all():
        raise RuntimeError("ZeroDivisionError: an integer tensor was divided by 0; use floats to get inf or NaN")


def _floored(x: Array, y: Array) -> Array:
    _check_divisor(x, y)
    return np.floor_divide(x, y)


def _truncated(x: Array, y: Array) -> Array:
    _check_divisor(x, y)
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


_div = pointwise("div", np.divide, to_float=True, x=lambda g, y: g / y, y=lambda g, x, y: -g * (x / y / y))
_ROUNDED_DIVISIONS = {
    "floor": pointwise("div", _floored, node="DivBackward2", x=zeros_of, y=zeros_of),
    "trunc": pointwise("div", _truncated, node="DivBackward2", x=zeros_of, y=zeros_of),
}


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`; with `rounding_mode` "floor" or "trunc", rounded down or toward 0."""
    if rounding_mode is None:
        return _div(input, other)
    if rounding_mode not in _ROUNDED_DIVISIONS:
        raise RuntimeError(f"div: rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    return _ROUNDED_DIVISIONS[rounding_mode](*promoted_tensors("div", input, other))


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`."""
    return div(input, other, rounding_mode="floor")


def _floor_remainder(x: Array, y: Array) -> Array:
    _check_divisor(x, y)
    return np.remainder(x, y)


_remainder = pointwise("remainder", _floor_remainder, x=lambda g: g, y=lambda g, x, y: -g * (x // y))


def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`, which has the sign of `other`."""
    return _remainder(*promoted_tensors("remainder", input, other))


def _trunc_remainder(x: Array, y: Array) -> Array:
    _check_divisor(x, y)
    return np.fmod(x, y)


_fmod = pointwise("fmod", _trunc_remainder, x=lambda g: g, y=lambda g, x, y: -g * np.trunc(x / y))


def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder that has the sign of `input`."""
    return _fmod(*promoted_tensors("fmod", input, other))


def _float_power(x: Any, y: Any) -> Any:
    if isinstance(y, int | float) and y in (3, -2):  # NumPy's general power is a hundred times slower
        return x * x * x if y == 3 else 1 / (x * x)
    return x**y


def _power(x: Array, y: Any) -> Array:
    if x.dtype.kind == "f":
        return _float_power(x, y)
    if x.dtype.kind == "b":
        return x | np.logical_not(y)
    if isinstance(y, int):
        if y < 0:
            raise RuntimeError(f"pow: integers have no negative powers, got exponent {y}; use .float() first")
        return x**y
    # A negative power of an integer truncates to 0, unless the integer is 1 or -1.
    return x ** np.where(y < 0, y % 2, y) * ((y >= 0) | (np.abs(x) == 1))


def _pow_base_rule(g: Any, x: Any, y: Any) -> Any:
    if isinstance(y, int | float):
        return np.zeros_like(g) if y == 0 else g * (2 * x) if y == 2 else g * (y * _float_power(x, y - 1))
    # The exponent is masked, not the result, so that no order of derivative meets 0 ** -1.
    return g * (y * x ** np.where((y == 0) & (x == 0), 1, y - 1))


def _pow_exponent_rule(g: Any, x: Any, y: Any, out: Any) -> Any:
    return g * (out * np.log(np.where((x == 0) & (y >= 0), 1, x)))


_to_a_number, _to_a_tensor, _of_a_number = (
    pointwise("pow", _power, node=f"PowBackward{form}", x=_pow_base_rule, y=_pow_exponent_rule) for form in range(3)
)


def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    if not isinstance(input, TensorBase):
        return _of_a_number(*promoted_tensors("pow", input, exponent))
    return (_to_a_tensor if isinstance(exponent, TensorBase) else _to_a_number)(input, exponent)


def pow_operator(input: Tensor, exponent: Any) -> Tensor:
    return (_to_a_tensor if isinstance(exponent, TensorBase) else _to_a_number).operator(input, exponent)


def float_power(input: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    """`input ** exponent`, in float64."""
    if not isinstance(input, TensorBase):
        data_of(exponent, "float_power", "input or exponent")
    return pow(*[cast(each, float64) if hasattr(each, "dtype") else each for each in (input, exponent)])


_BEYOND_ANY_EXPONENT = 4096


def _times_power_of_two(x: Array, y: Array) -> Array:
    """The whole part of `y` is applied exactly, so that nothing overflows unless the result does."""
    y = np.clip(y, -_BEYOND_ANY_EXPONENT, _BEYOND_ANY_EXPONENT)
    whole = np.trunc(np.fmax(y, -_BEYOND_ANY_EXPONENT))
    return np.ldexp(x, whole.astype(np.int32)) * np.exp2(y - whole)


_ldexp = pointwise("ldexp", _times_power_of_two, x=lambda g, y: g * np.exp2(y), y=lambda g, out: g * out * math.log(2))


def ldexp(input: Operand, other: Operand) -> Tensor:
    """`input * 2 ** other`."""
    return _ldexp(*promoted_tensors("ldexp", input, other, to_float=True))


def _add_combined(op: str, combine: PointwiseFunction, value: Number, *operands: Tensor) -> Tensor:
    tensors = promoted_tensors(op, *operands)
    dtype, (input, left, right) = tensors[0].dtype, map(widened, tensors)
    scaled = left if value == 1 else _mul(left, value if dtype.kind == "f" else int(value))
    return cast(_add(input, combine(scaled, right)), dtype)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return _add_combined("addcmul", _mul, value, input, tensor1, tensor2)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    if common_dtype(data_of(tensor1, "addcdiv", "tensor1"), data_of(tensor2, "addcdiv", "tensor2")).kind != "f":
        raise RuntimeError(f"addcdiv: cannot divide {tensor1.dtype} by {tensor2.dtype}; convert one with .float()")
    return _add_combined("addcdiv", _div, value, input, tensor1, tensor2)


def _interpolated(x: Array, y: Array, z: Any) -> Array:
    """From the nearer end, so that weights 0 and 1 give the ends exactly."""
    if isinstance(z, float):
        return x + z * (y - x) if abs(z) < 0.5 else y - (1 - z) * (y - x)
    return np.where(np.abs(z) < 0.5, x + z * (y - x), y - (1 - z) * (y - x))


_lerp = pointwise(
    "lerp",
    _interpolated,
    to_float=True,
    x=lambda g, z: g * (1 - z),
    y=lambda g, z: g * z,
    z=lambda g, x, y: g * (y - x),
)


def lerp(input: Tensor, end: Tensor, weight: Tensor | Number) -> Tensor:
    """`input + weight * (end - input)`."""
    data_of(input, "lerp"), data_of(end, "lerp", "end")
    check_same_dtype("lerp", input=input, end=end)
    result = _lerp(widened(input), widened(end), weight)
    return cast(result, input.dtype) if input.dtype.kind == "f" else result


def _over(numerator: Any, denominator: Any) -> Any:
    """A quotient that is 0 where the denominator is, at every order."""
    is_zero = denominator == 0
    return dropped(numerator / np.where(is_zero, 1, denominator), is_zero)


_atan2 = pointwise(
    "atan2",
    np.arctan2,
    x=lambda g, x, y: g * _over(y, x * x + y * y),
    y=lambda g, x, y: g * _over(-x, x * x + y * y),
)


def atan2(input: Operand, other: Operand) -> Tensor:
    """The angle of the point with y = `input` and x = `other`."""
    return in_float32(_atan2, *promoted_tensors("atan2", input, other, to_float=True))


_hypot = pointwise("hypot", np.hypot, x=lambda g, x, out: g * (x / out), y=lambda g, y, out: g * (y / out))


def hypot(input: Operand, other: Operand) -> Tensor:
    """`sqrt(input ** 2 + other ** 2)`, without overflow."""
    return _hypot(*promoted_tensors("hypot", input, other, to_float=True))


def _share(own: Any, other: Any) -> Any:
    """`exp(own) / (exp(own) + exp(other))`, with no overflow at any order."""
    difference = own - other
    return np.exp(-np.logaddexp(0, -difference))


_logaddexp = pointwise(
    "logaddexp", np.logaddexp, x=lambda g, x, y: g * _share(x, y), y=lambda g, x, y: g * _share(y, x)
)


def logaddexp(input: Operand, other: Operand) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    return _logaddexp(*promoted_tensors("logaddexp", input, other, to_float=True))


_logaddexp2 = pointwise(
    "logaddexp2",
    np.logaddexp2,
    x=lambda g, x, y: g * _share((x - y) * math.log(2), 0),
    y=lambda g, x, y: g * _share((y - x) * math.log(2), 0),
)


def logaddexp2(input: Operand, other: Operand) -> Tensor:
    """`log2(2 ** input + 2 ** other)`, without overflow."""
    return _logaddexp2(*promoted_tensors("logaddexp2", input, other, to_float=True))


_xlogy = pointwise(
    "xlogy",
    lambda x, y: dropped(x * np.log(y), (x == 0) & ~np.isnan(y)),
    x=lambda g, x, y: g * np.log(np.where((x == 0) & (y <= 0), 1, y)),
    y=lambda g, x, y: g * (x / y),
)


def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, and 0 where `input` is 0."""
    return _xlogy(*promoted_tensors("xlogy", input, other, to_float=True))


_copysign = pointwise("copysign", np.copysign, x=lambda g, x, out: g * (np.sign(x) * np.sign(out)), y=zeros_of)


def copysign(input: Operand, other: Operand) -> Tensor:
    """The magnitude of `input` with the sign of `other`."""
    return _copysign(*promoted_tensors("copysign", input, other, to_float=True))


_nextafter = pointwise("nextafter", np.nextafter, x=lambda g, x, y: dropped(g, x == y), y=zeros_of)


def nextafter(input: Operand, other: Operand) -> Tensor:
    """The float next to `input` in the direction of `other`."""
    return _nextafter(*promoted_tensors("nextafter", input, other, to_float=True))


add_operator, mul_operator, div_operator = _add.operator, _mul.operator, _div.operator
