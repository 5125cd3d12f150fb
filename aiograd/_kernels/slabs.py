"""Cuts along the first axis, for kernels that treat each row or sample by itself."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from aiograd._kernels.blocks import new_like
from aiograd._kernels.tiles import BLOCK, blocks
from aiograd._values.dtypes import Array

_WHOLE = (slice(None),)


def slabs(x: Array, elements: int = 2 * BLOCK, *, each: int | None = None) -> Iterable[slice]:
    """Slices of `x` that stay in the cache, with a cancel check before each. A GPU gets the whole.

    Args:
        each: the elements that one entry of the first axis stands for, if not those that it holds.
    """
    total = x.size if each is None else len(x) * each
    if total <= elements or type(x) is not np.ndarray:
        return _WHOLE
    return (rows for (rows,) in blocks((len(x),), max(1, elements * len(x) // total)))


def around(x: Array, axis: int) -> Array:
    """`x` as (all that comes before `axis`, `axis`, all that comes after)."""
    shape = x.shape or (1,)
    return x.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def empty(like: Array, *shape: int) -> Array:
    """A row-major array with the dtype of `like`, in the same kind of memory."""
    return new_like(like, shape)


def zeros(like: Array, *shape: int) -> Array:
    """`empty`, filled with zeros."""
    return new_like(like, shape, zeroed=True)
