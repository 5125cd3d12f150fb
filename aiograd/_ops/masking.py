"""Zeroing parts of a gradient, for rules."""

from __future__ import annotations

from typing import Any

import numpy as np

_BITS = {2: np.int16, 4: np.int32, 8: np.int64}
_WORTH_AVOIDING_BRANCHES = 1024  # elements


def masked(values: Any, keep: Any) -> Any:
    """`values` where `keep` holds, else 0, even where they are infinite or NaN, which `values * keep` gets wrong."""
    if type(values) is np.ndarray and values.size >= _WORTH_AVOIDING_BRANCHES:
        # `np.where` branches on each element, and a mask is unpredictable. A float's bits times 0 or 1 are exact.
        return (values.view(_BITS[values.itemsize]) * keep).view(values.dtype)
    return np.where(keep, values, 0)


def dropped(values: Any, drop: Any) -> Any:
    """`masked` with the opposite mask, so that a comparison with NaN keeps its value."""
    if type(values) is np.ndarray and values.size >= _WORTH_AVOIDING_BRANCHES:
        return masked(values, ~drop)
    return np.where(drop, 0, values)
