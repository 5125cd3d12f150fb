"""The range check on class labels and embedding indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiograd._kernels.selecting import range_of
from aiograd._kernels.tiles import LONG
from aiograd._ops.core.declare import Op
from aiograd._values.dtypes import Array, uint64


class LabelledOp(Op):
    """An op whose kernel checks its labels, and words the `IndexError` itself."""

    def kernel_error(self, error: Exception, values: Sequence[Any]) -> Exception:
        return error if isinstance(error, IndexError) else super().kernel_error(error, values)


def all_below(labels: Array, count: int) -> bool:
    """For kernels: whether every int64 label is in `range(count)`. As unsigned, the negative ones are the largest."""
    if type(labels) is not np.ndarray:
        return bool((labels.view(uint64) < count).all())
    if labels.size > LONG:
        return bool(range_of(labels.view(uint64))[1] < count)
    unsigned = labels.view(uint64).ravel()
    return not labels.size or int(unsigned[unsigned.argmax()]) < count  # `argmax` starts quicker than `max`
