"""Checks on arguments that several layers share."""

from __future__ import annotations

from aiograd._dtypes import Array, Shape, uint64
from aiograd._memory import extremes, is_host
from aiograd._ops.core.arguments import data_of


def all_below(labels: Array, count: int) -> bool:
    """Whether every int64 label is in `range(count)`. As unsigned, the negative ones are the largest."""
    if not is_host(labels):
        return not labels.size or bool(extremes(labels.view(uint64))[1] < count)
    unsigned = labels.view(uint64).ravel()
    return not labels.size or int(unsigned[unsigned.argmax()]) < count  # `argmax` starts quicker than `max`


def data_broadcasting_to(tensor: object, wanted: Shape, op: str, argument: str) -> Array:
    """The array of an argument that must broadcast to a shape without widening it."""
    data = data_of(tensor, op, argument)
    if data.ndim > len(wanted) or any(size not in (1, full) for size, full in zip(data.shape[::-1], wanted[::-1])):
        raise RuntimeError(f"{op}: {argument} of shape {data.shape} does not broadcast to {wanted}; reshape it")
    return data
