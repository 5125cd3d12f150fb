"""Choices between elements, for kernels and rules.

`np.where` branches on each element, which on an unpredictable mask takes as long as twenty other operations. So on
large host arrays these work on the bits of numbers, which is just as exact, also for infinities and NaN.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aiograd._kernels.tiles import blockwise

_BITS = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}
_MANY = 1024  # elements


def masked(values: Any, keep: Any) -> Any:
    """`values` where `keep` holds, else 0."""
    if type(values) is np.ndarray and values.size >= _MANY:
        return (values.view(_BITS[values.itemsize]) * keep).view(values.dtype)
    return np.where(keep, values, 0)


def dropped(values: Any, drop: Any) -> Any:
    """`masked` with the opposite mask, so that a comparison with NaN keeps its value."""
    if type(values) is np.ndarray and values.size >= _MANY:
        return masked(values, ~drop)
    return np.where(drop, 0, values)


def chosen(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` holds, else `y`."""
    if type(condition) is not np.ndarray or condition.size < 2 * _MANY:
        return np.where(condition, x, y)
    dtype = np.result_type(x, y)
    x, y = (np.asarray(each, dtype).view(_BITS[dtype.itemsize]) for each in (x, y))
    if not (y.ndim or y):
        return (x * condition).view(dtype)
    result = (x ^ y) * condition
    result ^= y
    return result.view(dtype)


def triangle(height: int, width: int, offset: int, lower: bool) -> Any:
    """On the host: the mask of what `tril`, or `triu`, keeps."""
    dtype = np.min_scalar_type(-2 * (height + width) - 1)  # narrow integers compare several times quicker
    diagonal = np.arange(height, dtype=dtype)[:, None] + min(max(offset, -height), width)
    return blockwise(np.less_equal if lower else np.greater_equal, np.arange(width, dtype=dtype), diagonal)


def at_least(x: Any, y: Any, *, out: Any = None) -> Any:
    """For kernels: `np.maximum`, which is slow with a number. `clip` is quicker, but costs more to call."""
    if type(y) is float and type(x) is np.ndarray and x.size > 4 * _MANY:
        return x.clip(y, np.inf, out)
    return np.maximum(x, y, out=out)


def at_most(x: Any, y: Any, *, out: Any = None) -> Any:
    """For kernels: `np.minimum`, in the same way."""
    if type(y) is float and type(x) is np.ndarray and x.size > 4 * _MANY:
        return x.clip(-np.inf, y, out)
    return np.minimum(x, y, out=out)
