"""Comparisons, predicates and bitwise logic. None has a gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aiograd._ops.core.arguments import check_same_dtype, data_of
from aiograd._ops.core.pointwise import PointwiseFunction, pointwise
from aiograd._ops.core.promotion import Operand, promote
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_eq = pointwise("eq", np.equal)


def eq(input: Operand, other: Operand) -> Tensor:
    """`input == other`, elementwise."""
    return _eq(input, other)


_ne = pointwise("ne", np.not_equal)


def ne(input: Operand, other: Operand) -> Tensor:
    """`input != other`, elementwise."""
    return _ne(input, other)


_lt = pointwise("lt", np.less)


def lt(input: Operand, other: Operand) -> Tensor:
    """`input < other`, elementwise."""
    return _lt(input, other)


_le = pointwise("le", np.less_equal)


def le(input: Operand, other: Operand) -> Tensor:
    """`input <= other`, elementwise."""
    return _le(input, other)


_gt = pointwise("gt", np.greater)


def gt(input: Operand, other: Operand) -> Tensor:
    """`input > other`, elementwise."""
    return _gt(input, other)


_ge = pointwise("ge", np.greater_equal)


def ge(input: Operand, other: Operand) -> Tensor:
    """`input >= other`, elementwise."""
    return _ge(input, other)


def _on_bits(name: str, op: PointwiseFunction, input: Operand, other: Operand) -> Tensor:
    operands = promote(name, input, other)
    if any(isinstance(each, float) or getattr(each, "dtype", np.dtype(int)).kind == "f" for each in operands):
        raise NotImplementedError(f"{name}: floats have no bitwise logic; compare them first, or use .long()")
    return op(*operands)


_bitwise_and = pointwise("bitwise_and", np.bitwise_and)


def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`, elementwise."""
    return _on_bits("bitwise_and", _bitwise_and, input, other)


_bitwise_or = pointwise("bitwise_or", np.bitwise_or)


def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`, elementwise."""
    return _on_bits("bitwise_or", _bitwise_or, input, other)


_bitwise_xor = pointwise("bitwise_xor", np.bitwise_xor)


def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`, elementwise."""
    return _on_bits("bitwise_xor", _bitwise_xor, input, other)


_bitwise_not = pointwise("bitwise_not", np.invert)


def bitwise_not(input: Tensor) -> Tensor:
    """`~input`, elementwise."""
    if (dtype := data_of(input, "bitwise_not").dtype).kind == "f":
        raise TypeError(f"bitwise_not: {dtype} has no bitwise logic; compare it first, or use logical_not")
    return _bitwise_not(input)


_bitwise_left_shift = pointwise("bitwise_left_shift", np.left_shift)


def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`, elementwise."""
    return _on_bits("bitwise_left_shift", _bitwise_left_shift, input, other)


_bitwise_right_shift = pointwise("bitwise_right_shift", np.right_shift)


def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`, elementwise."""
    return _on_bits("bitwise_right_shift", _bitwise_right_shift, input, other)


_isnan = pointwise("isnan", np.isnan)


def isnan(input: Tensor) -> Tensor:
    """Which elements are NaN."""
    return _isnan(input)


_isinf = pointwise("isinf", np.isinf)


def isinf(input: Tensor) -> Tensor:
    """Which elements are infinite."""
    return _isinf(input)


_isfinite = pointwise("isfinite", np.isfinite)


def isfinite(input: Tensor) -> Tensor:
    """Which elements are neither infinite nor NaN."""
    return _isfinite(input)


_signbit = pointwise("signbit", np.signbit)


def signbit(input: Tensor) -> Tensor:
    """Which elements have their sign bit set, as -0.0 does."""
    return _signbit(input)


_isposinf = pointwise("isposinf", lambda x: x == np.inf)


def isposinf(input: Tensor) -> Tensor:
    """Which elements are positive infinity."""
    return _isposinf(input)


_isneginf = pointwise("isneginf", lambda x: x == -np.inf)


def isneginf(input: Tensor) -> Tensor:
    """Which elements are negative infinity."""
    return _isneginf(input)


_logical_not = pointwise("logical_not", np.logical_not)


def logical_not(input: Tensor) -> Tensor:
    """Which elements are 0."""
    return _logical_not(input)


_logical_and = pointwise("logical_and", np.logical_and)


def logical_and(input: Operand, other: Operand) -> Tensor:
    """Where both operands are not 0."""
    return _logical_and(input, other)


_logical_or = pointwise("logical_or", np.logical_or)


def logical_or(input: Operand, other: Operand) -> Tensor:
    """Where either operand is not 0."""
    return _logical_or(input, other)


_logical_xor = pointwise("logical_xor", np.logical_xor)


def logical_xor(input: Operand, other: Operand) -> Tensor:
    """Where exactly one operand is not 0."""
    return _logical_xor(input, other)


def _close(x: Array, y: Array, rtol: float, atol: float, equal_nan: bool) -> Array:
    return np.isclose(x, y, rtol, atol, equal_nan)


_isclose = pointwise("isclose", _close)


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where `abs(input - other) <= atol + rtol * abs(other)`."""
    data_of(input, "isclose"), data_of(other, "isclose", "other")
    check_same_dtype("isclose", input=input, other=other)
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"isclose: tolerances cannot be negative, got rtol={rtol} and atol={atol}")
    return _isclose(input, other, rtol, atol, equal_nan)


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and values."""
    same_shape = data_of(input, "equal").shape == data_of(other, "equal", "other").shape
    return same_shape and bool(_eq(input, other).all())
