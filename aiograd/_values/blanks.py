"""The arrays of the `meta` device: a shape, a dtype and strides, over addresses that no memory is ever given to."""

from __future__ import annotations

import math
import mmap
from typing import NoReturn

import numpy as np

from aiograd._values.dtypes import Array, DType, Shape


def blank(shape: Shape, dtype: DType) -> Array:
    """Read-only zeros. The system commits nothing to a private mapping that cannot be written to."""
    size = max(1, math.prod(shape) * dtype.itemsize)
    if size > len(_addresses[0]):
        _addresses[0] = _reserved(2 * size)
    return np.ndarray(shape, dtype, _addresses[0])


def _reserved(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)


_addresses: list[mmap.mmap | bytes] = [b""]  # which all blanks share


def refuse_values(op: str, shape: Shape, kind: type[Exception] = RuntimeError) -> NoReturn:
    raise kind(
        f"{op}: this tensor of shape {shape} is on the meta device, and has no values; give a module some with "
        "load_state_dict(state, assign=True), or with to_empty(device='cpu') and then an initialisation"
    )
