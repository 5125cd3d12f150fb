"""The `reduction` argument that every loss takes."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from aiograd._ops.reductions import mean, sum

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_REDUCTIONS = ("mean", "sum", "none")


def as_reduction(op: str, reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    """The reduction asked for. The two older flags, if given, win."""
    if size_average is not None or reduce is not None:
        averages, reduces = (flag is None or flag for flag in (size_average, reduce))
        reduction = "none" if not reduces else "mean" if averages else "sum"
        warnings.warn(f"{op}: size_average and reduce are outdated; pass reduction={reduction!r}", stacklevel=3)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else mean(losses) if reduction == "mean" else sum(losses)
