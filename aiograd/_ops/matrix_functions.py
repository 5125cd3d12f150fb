"""The top-level forms of linear algebra, where they differ from those of `aiograd.linalg`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from aiograd._ops.core.arguments import data_of
from aiograd._ops.linalg.cross import cross as cross_along
from aiograd._ops.linalg.determinants import slogdet
from aiograd._ops.linalg.matrices import checked
from aiograd._ops.linalg.solving import inv
from aiograd._ops.linalg.spectra import pinv

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def inverse(input: Tensor) -> Tensor:
    """`linalg.inv`."""
    return inv(input)


def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`."""
    return pinv(input, rcond)


def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant; NaN where that is negative."""
    checked("logdet", input, square=True, argument="input")
    sign, logarithm = slogdet(input)
    return logarithm.masked_fill(sign < 0, math.nan)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, by default the first dimension of size 3."""
    shape = data_of(input, "cross").shape
    return cross_along(input, other, dim=dim if dim is not None else shape.index(3) if 3 in shape else -1)
