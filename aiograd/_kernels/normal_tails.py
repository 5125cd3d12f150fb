"""The normal distribution function and its kin, with their relative precision kept far into the tails."""

from __future__ import annotations

import math

import numpy as np

from aiograd._kernels.special import erfc, erfinv, polynomial
from aiograd._values.dtypes import Array, float64

_ROOT_HALF = math.sqrt(0.5)
_ASYMPTOTIC_FROM = 12
_OVERFLOWS_AT = -27
_TAIL = 0.05  # a probability below which `2 * p - 1` has lost too much of it


def _asymptotic_erfcx(x: Array, order: int) -> Array:
    """The series in odd powers of `1 / x`, differentiated term by term."""
    terms, term = [], (-1) ** order / math.sqrt(math.pi)
    for k in range(14 + order):
        terms.append(term * math.perm(2 * k + order, order))
        term *= -(k + 0.5)
    return polynomial(terms, 1 / (x * x)) * (1 / x) ** (order + 1)


def erfcx(x: Array, order: int) -> Array:
    """That derivative of `exp(x * x) * erfc(x)`."""
    wide = x.astype(float64)
    near = np.maximum(wide, _OVERFLOWS_AT)
    head = np.rint(near * 2**16) / 2**16  # whose square is exact; `exp` would magnify a rounding
    result = np.exp(head * head) * np.exp((near - head) * (near + head)) * erfc(near)
    added = -2 / math.sqrt(math.pi)
    for k in range(1, order + 1):
        result, added = 2 * near * result + added, 2 * k * result
    return np.where(wide < _ASYMPTOTIC_FROM, result, _asymptotic_erfcx(wide, order)).astype(x.dtype)


def ndtr(x: Array) -> Array:
    return (erfc(x.astype(float64) * -_ROOT_HALF) / 2).astype(x.dtype)


def log_ndtr(x: Array) -> Array:
    wide = x.astype(float64)
    below = np.log(erfcx(wide * -_ROOT_HALF, 0) / 2) - wide / 2 * wide
    return np.where(wide < 0, below, np.log1p(-ndtr(-wide))).astype(x.dtype)


def log_ndtr_slope(x: Array) -> Array:
    """The density over the distribution function."""
    return (math.sqrt(2 / math.pi) / erfcx(x.astype(float64) * -_ROOT_HALF, 0)).astype(x.dtype)


def ndtri(x: Array) -> Array:
    """In the tails, Newton's method on `log_ndtr`, from the first terms of its asymptotic inverse."""
    wide = x.astype(float64)
    tail = np.minimum(wide, 1 - wide)
    target = np.log(tail)
    root = -np.sqrt(-2 * target - np.log(-4 * math.pi * target))
    for _ in range(4):
        scaled = erfcx(root * -_ROOT_HALF, 0)
        root = root - (np.log(scaled / 2) - root * root / 2 - target) * scaled * math.sqrt(math.pi / 2)
    outer = np.copysign(np.where(tail == 0, np.inf, root), wide - 0.5)
    return np.where(tail < _TAIL, outer, erfinv(2 * wide - 1) * math.sqrt(2)).astype(x.dtype)
