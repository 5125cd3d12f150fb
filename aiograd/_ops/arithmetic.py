"""Elementwise arithmetic on two operands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._dtypes import Number
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.pointwise import pointwise
from aiograd._ops.core.promotion import Operand, promote

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _scaled(value: Any, factor: Number) -> Any:
    return value * factor


_add = pointwise("add", np.add, x=lambda g: g, y=lambda g: g)


def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`."""
    return _add(input, other if alpha == 1 else _scaled(other, alpha))


_sub = pointwise("sub", np.subtract, x=lambda g: g, y=lambda g: -g)


def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`."""
    return _sub(input, other if alpha == 1 else _scaled(other, alpha))


_mul = pointwise("mul", np.multiply, x=lambda g, y: g * y, y=lambda g, x: g * x)


def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`."""
    return _mul(input, other)


_div = pointwise("div", np.divide, to_float=True, x=lambda g, y: g / y, y=lambda g, x, y: -g * (x / y / y))


def div(input: Operand, other: Operand) -> Tensor:
    """`input / other`."""
    return _div(input, other)


def _pow_base_rule(g: Any, x: Any, y: Any) -> Any:
    if isinstance(y, int | float):
        return np.zeros_like(g) if y == 0 else g * (2 * x) if y == 2 else g * (y * x ** (y - 1))
    # The exponent is masked, not the result, so that no order of derivative meets 0 ** -1.
    return g * (y * x ** np.where((y == 0) & (x == 0), 1, y - 1))


def _pow_exponent_rule(g: Any, x: Any, y: Any, out: Any) -> Any:
    return g * (out * np.log(np.where((x == 0) & (y >= 0), 1, x)))


_pow = pointwise("pow", lambda x, y: x**y, x=_pow_base_rule, y=_pow_exponent_rule)


def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    return _pow(input, exponent)


_where = Op(
    "where",
    lambda condition, x, y: np.where(condition, x, y),
    x=lambda g, condition: np.where(condition, g, 0),
    y=lambda g, condition: np.where(condition, 0, g),
    linear=True,
)


def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """`input` where `condition` holds, else `other`."""
    dtype = data_of(condition, "where", "condition").dtype
    if dtype.kind != "b":
        raise RuntimeError(f"where: condition must be a bool tensor, got {dtype}; compare it, or use .bool()")
    return _where(condition, *promote("where", input, other))


add_operator, sub_operator, mul_operator = _add.operator, _sub.operator, _mul.operator
div_operator, pow_operator = _div.operator, _pow.operator
