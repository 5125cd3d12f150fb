"""The range check on class labels and embedding indices."""

from __future__ import annotations

from aiograd._values.dtypes import Array, uint64
from aiograd._values.memory import extremes, is_host


def all_below(labels: Array, count: int) -> bool:
    """Whether every int64 label is in `range(count)`. As unsigned, the negative ones are the largest."""
    if not is_host(labels):
        return not labels.size or bool(extremes(labels.view(uint64))[1] < count)
    unsigned = labels.view(uint64).ravel()
    return not labels.size or int(unsigned[unsigned.argmax()]) < count  # `argmax` starts quicker than `max`
