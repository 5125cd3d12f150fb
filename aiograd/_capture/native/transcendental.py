"""Exponentials and logarithms as vector code, where the C library would take one element a call.

Each reduces its argument to a short range and sums a Taylor series there. They are within four units in the last
place, and have NumPy's infinities, NaNs, signed zeros and subnormals.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from aiograd._capture.native.ir import Vector, integer_like

# In two parts, of which the first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))
_SATURATED = 40  # beyond this, 1 is lost beside the exponential, even in float64


def _series(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The lowest power comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _bits(x: Vector) -> Vector:
    return x.converted("bitcast", integer_like(x.dtype))


def _power_of_two(exponent: Vector, like: Vector) -> Vector:
    facts = np.finfo(like.dtype)
    return (exponent + (facts.maxexp - 1)).binary("shl", facts.nmant).converted("bitcast", like.dtype)


def _split(x: Vector) -> tuple[Vector, Vector]:
    """The integer n and the small p for which `exp(x)` is `2 ** n * (1 + p)`."""
    shifter = 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # adding it rounds to an integer, which is then in the low bits
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), shifter)
    whole = shifted - shifter
    rest = whole.intrinsic("fmuladd", -_LN2_LOW, whole.intrinsic("fmuladd", -_LN2_HIGH, x))
    terms = [1 / math.factorial(power) for power in range(2, 8 if x.dtype.itemsize == 4 else 14)]
    return _bits(shifted) - _bits(x.like(shifter)), (rest * rest).intrinsic("fmuladd", _series(rest, terms), rest)


def _at_most(x: Vector, limit: float) -> Vector:
    return x.compare("gt", limit).choose(limit, x)


def exp(x: Vector) -> Vector:
    facts = np.finfo(x.dtype)
    # Chosen and not computed, since CPUs take a hundred times as long over a product that underflows.
    vanishes = x.compare("lt", (facts.minexp - facts.nmant - 1) * math.log(2))
    exponent, rest = _split(_at_most(vanishes.choose(0, x), (facts.maxexp + 1) * math.log(2)))
    half = exponent.binary("ashr", 1)  # in two factors, so that neither leaves the normal range
    return vanishes.choose(0, (rest + 1) * _power_of_two(half, x) * _power_of_two(exponent - half, x))


def _bounded_expm1(x: Vector) -> Vector:
    exponent, rest = _split(_at_most(x, _SATURATED))
    scale = _power_of_two(exponent, x)
    return scale.intrinsic("fmuladd", rest, scale - 1)


def expm1(x: Vector) -> Vector:
    near = _bounded_expm1(x.compare("lt", -_SATURATED).choose(-_SATURATED, x))
    return x.compare("eq", 0).choose(x, x.compare("gt", _SATURATED).choose(exp(x), near))


def tanh(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    grown = _bounded_expm1(size + size)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    facts = np.finfo(x.dtype)
    is_tiny = x.compare("lt", facts.smallest_normal)
    # Counted from the root of a half, the exponent leaves a factor that is as near to 1 as can be.
    bits = _bits(is_tiny.choose(x * 2.0**facts.nmant, x))
    exponent = (bits - _bits(x.like(math.sqrt(0.5)))).binary("ashr", facts.nmant)
    excess = (bits - exponent.binary("shl", facts.nmant)).converted("bitcast", x.dtype) - 1
    whole = exponent.converted("sitofp", x.dtype) - is_tiny.choose(x.like(facts.nmant), 0)
    # log(1 + f) is 2 atanh(s) for s = f / (2 + f), and 2 s is f - s f.
    ratio = excess / (excess + 2)
    square = ratio * ratio
    tail = square * _series(square, [2 / (2 * k + 1) for k in range(1, 5 if x.dtype.itemsize == 4 else 11)])
    small = whole.intrinsic("fmuladd", _LN2_LOW, excess - ratio * (excess - tail))
    result = x.compare("lt", math.inf).choose(whole.intrinsic("fmuladd", _LN2_HIGH, small), x)
    return x.compare("eq", 0).choose(-math.inf, x.compare("lt", 0).choose(math.nan, result))


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    # The quotient makes up for what adding 1 has rounded away.
    result = log(rounded) * x.compare("lt", math.inf).choose(x / (rounded - 1), 1)
    return rounded.compare("eq", 1).choose(x, x.compare("eq", -math.inf).choose(math.nan, result))
