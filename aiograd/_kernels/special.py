"""Special functions on float arrays, which NumPy lacks. Results have the input's shape and dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from aiograd._kernels.tiles import blockwise
from aiograd._values.dtypes import Array, DType, float32, float64

# Elements. Larger temporaries go back to the operating system when freed, and faulting them in again is slow.
_PIECE = 4096
_POINTS_PER_UNIT = 256
_WINITZKI = 0.147  # the one constant in his approximation of erf
# By (complement, dtype): the range outside which the result no longer changes, and the degree that the dtype needs.
_EXPANSIONS = {
    (False, float32): (-4, 4, 3),
    (False, float64): (-6, 6, 5),
    (True, float32): (-4, 11, 4),
    (True, float64): (-6, 28, 9),
}


@cache
def _taylor_table(complement: bool, dtype: DType) -> Array:
    """Row n has the nth Taylor coefficient of erf or erfc at each point of the grid."""
    low, high, degree = _EXPANSIONS[complement, dtype]
    grid = np.arange(low * _POINTS_PER_UNIT, high * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    with np.errstate(under="ignore"):
        rows = [np.array(list(map(math.erfc if complement else math.erf, grid.tolist())))]
        rows.append((-2 if complement else 2) / math.sqrt(math.pi) * np.exp(-grid * grid))
        for n in range(degree - 1):  # both solve f'' = -2 x f'
            rows.append(-2 * ((n + 1) * grid * rows[-1] + n * rows[-2]) / ((n + 1) * (n + 2)))
        return np.array(rows, dtype)


def _error_function(x: Array, complement: bool) -> Array:
    dtype = float64 if x.dtype == float64 else float32
    low, high, _ = _EXPANSIONS[complement, dtype]
    offset = x.reshape(-1).astype(dtype, copy=False).clip(low, high)
    nearest = np.fmax(offset, low)  # a NaN gets a valid index, and stays in the offset
    nearest *= _POINTS_PER_UNIT
    index = np.rint(nearest, out=nearest).astype(np.intp)
    index -= low * _POINTS_PER_UNIT
    nearest *= 1 / _POINTS_PER_UNIT
    offset -= nearest
    del nearest
    *lower, highest = np.asarray(_taylor_table(complement, dtype), like=offset)
    result = highest.take(index)
    for row in reversed(lower):
        result *= offset
        result += row.take(index)
    return result.astype(x.dtype, copy=False).reshape(x.shape)


def erf(x: Array) -> Array:
    return blockwise(_error_function, x, False, elements=_PIECE)


def erfc(x: Array) -> Array:
    return blockwise(_error_function, x, True, elements=_PIECE)


def _inverse_error_function(x: Array) -> Array:
    """Newton's method on `log(erfc)`. It starts from Winitzki's approximation, which has nearly three digits."""
    size = np.abs(x.astype(float64))
    target, depth = np.log1p(-size), -np.log1p(-size * size) / _WINITZKI
    offset = 2 / (math.pi * _WINITZKI) - depth * (_WINITZKI / 2)
    root = np.sqrt(depth / (np.sqrt(offset * offset + depth) + offset))
    for _ in range(3 if x.dtype == float64 else 2):
        tail = erfc(root)
        logarithm = np.where(root < 0.5, np.log1p(-erf(root)), np.log(tail))
        root = root + (logarithm - target) * tail * np.exp(root * root) * (math.sqrt(math.pi) / 2)
    return np.copysign(np.where(size == 1, np.inf, root), x).astype(x.dtype)


def erfinv(x: Array) -> Array:
    return blockwise(_inverse_error_function, x)


# The Bernoulli numbers B(2), B(4)... of the asymptotic series, which reach float64's precision from `_SHIFT` on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_SHIFT = 12


def polynomial(coefficients: Sequence[float], x: Any) -> Any:
    """The lowest power comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _hurwitz_zeta(s: int, x: Any) -> Any:
    """The sum of `(x + k) ** -s` over k from 0, for x >= 0. For s = 1, where that diverges, `-digamma(x)`."""
    shift = _SHIFT + s
    far = x + shift
    terms = [b * math.perm(s + 2 * j, 2 * j + 1) / math.factorial(2 * j + 2) for j, b in enumerate(_BERNOULLI)]
    total = -np.log(far) if s == 1 else far ** (1 - s) / (s - 1)
    total = total + far**-s * (0.5 + polynomial(terms, 1 / (far * far)) / far)
    for k in reversed(range(1, shift)):
        total = total + (x + k) ** -s
    return total + x**-s  # adding 0 would lose the sign of -0.0


def _cotangent_derivative(order: int) -> list[float]:
    """That derivative of `pi * cot(pi * x)`, as a polynomial in `cot(pi * x)`."""
    coefficients = [0, math.pi]
    for _ in range(order):
        slope = [power * coefficient for power, coefficient in enumerate(coefficients)][1:]
        coefficients = [-math.pi * (a + b) for a, b in zip([*slope, 0, 0], [0, 0, *slope])]
    return coefficients


def _polygamma(x: Array, order: int) -> Array:
    wide = x.astype(float64)
    negative = wide < 0
    result = (-1) ** (order + 1) * float(math.factorial(order))
    result = result * _hurwitz_zeta(order + 1, np.where(negative, 1 - wide, wide))
    if negative.any():
        fraction = wide - np.rint(wide)
        reflected = (-1) ** order * result - polynomial(_cotangent_derivative(order), 1 / np.tan(np.pi * fraction))
        at_pole = np.inf if order % 2 else np.nan  # the two sides of a pole agree only at odd orders
        result = np.where(negative, np.where(fraction == 0, at_pole, reflected), result)
    return result.astype(x.dtype)


def polygamma(x: Array, order: int) -> Array:
    """That derivative of the digamma function."""
    return blockwise(_polygamma, x, order)


@cache
def _lgamma_series_at_two() -> list[float]:
    return [0.0, 1 - np.euler_gamma, *((-1) ** k * _hurwitz_zeta(k, 2.0) / k for k in range(2, 28))]


def _lgamma_of_positive(x: Array) -> Array:
    terms = [b / ((2 * j + 1) * (2 * j + 2)) for j, b in enumerate(_BERNOULLI)]
    stirling = (x - 0.5) * (np.log(x) - 1) + (math.log(2 * math.pi) - 1) / 2 + polynomial(terms, 1 / (x * x)) / x
    # Small arguments are stepped to within 1/2 of 2, so that the zeros at 1 and 2 lose no digits.
    whole = np.rint(x)
    factors = np.ones_like(x)
    for k in range(1, _SHIFT - 1):
        factors = factors * np.where(whole - k >= 2, x - k, 1)
    steps = np.where(whole >= 2, np.log(factors), -np.log(x) - np.where(whole == 0, np.log1p(x), 0))
    return np.where(x < _SHIFT, polynomial(_lgamma_series_at_two(), x - whole) + steps, stirling)


def _lgamma(x: Array) -> Array:
    wide = x.astype(float64)
    result = _lgamma_of_positive(np.abs(wide))
    if (wide < 0).any():
        sine = np.sin(np.pi * (wide - np.rint(wide)))
        reflected = math.log(math.pi) - np.log(np.abs(sine)) - np.log(-wide) - result
        result = np.where(wide < 0, reflected, result)
    return np.where(np.isinf(wide), np.inf, result).astype(x.dtype)


def lgamma(x: Array) -> Array:
    return blockwise(_lgamma, x)


def _sinc(x: Array, order: int) -> Array:
    wide = x.astype(float64)
    whole, angle = np.rint(wide), np.pi * wide
    reduced, sign = np.pi * (wide - whole), 1 - 2 * (whole % 2)  # exact, so that the zeros lose no digits
    sine = sign * np.sin(reduced)
    result = np.where(wide == 0, 1, sine / angle)
    if order:
        waves = (sine, sign * np.cos(reduced))
        for k in range(1, order + 1):  # `angle * result` is the sine, differentiated k times
            result = ((-1) ** (k // 2) * waves[k % 2] - k * result) / angle
        powers = range(order % 2, 30 + 2 * order, 2)  # near 0 that cancels, and Taylor's series takes over
        terms = [(-1) ** ((j + order) // 2) / (math.factorial(j) * (j + order + 1)) for j in powers]
        series = polynomial(terms, angle * angle) * angle ** (order % 2)
        result = np.where(np.abs(angle) < 1 + order / 2, series, result) * math.pi**order
    return result.astype(x.dtype)


def sinc(x: Array, order: int) -> Array:
    """That derivative of `sin(pi * x) / (pi * x)`."""
    return blockwise(_sinc, x, order)


# From here on Hankel's expansion has float64's precision. Below, the power series has it.
_HANKEL_FROM = 20


@cache
def _bessel_terms(order: int) -> tuple[list[float], list[float]]:
    hankel = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 30):
        hankel.append(hankel[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    return [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)], hankel


def _bessel(x: Array, order: int, scaled: bool) -> Array:
    size, (series, hankel) = np.abs(x.astype(float64)), _bessel_terms(order)
    near, far = polynomial(series, size * size / 4) * (size / 2) ** order, polynomial(hankel, 1 / size) / np.sqrt(size)
    if scaled:
        near = near * np.exp(-size)
    else:
        half = np.exp(size / 2)  # the whole would overflow before the result does
        far = np.where(np.isinf(size), np.inf, far * half * half)
    result = np.where(size < _HANKEL_FROM, near, far)
    return (np.copysign(result, x) if order % 2 else result).astype(x.dtype)


def bessel(x: Array, order: int, scaled: bool) -> Array:
    """The modified Bessel function of the first kind, of a small order; if `scaled`, times `exp(-abs(x))`."""
    return blockwise(_bessel, x, order, scaled)
