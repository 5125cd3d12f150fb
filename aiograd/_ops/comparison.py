"""Comparisons, predicates and bitwise logic. None has a gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aiograd._ops.core.pointwise import pointwise
from aiograd._ops.core.promotion import Operand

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


_bitwise_and = pointwise("bitwise_and", np.bitwise_and)


def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`, elementwise."""
    return _bitwise_and(input, other)


_bitwise_or = pointwise("bitwise_or", np.bitwise_or)


def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`, elementwise."""
    return _bitwise_or(input, other)


_bitwise_xor = pointwise("bitwise_xor", np.bitwise_xor)


def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`, elementwise."""
    return _bitwise_xor(input, other)


_bitwise_not = pointwise("bitwise_not", np.invert)


def bitwise_not(input: Tensor) -> Tensor:
    """`~input`, elementwise."""
    return _bitwise_not(input)


_isnan = pointwise("isnan", np.isnan)


def isnan(input: Tensor) -> Tensor:
    """Which elements are NaN."""
    return _isnan(input)
