"""The parts of `aiograd.linalg` that are a few other ops put together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from aiograd._ops.copies import cat
from aiograd._ops.core.arguments import as_dim, as_int, check_same_dtype, data_of, float_data_of
from aiograd._ops.core.operands import broadcast_shape, takes_axis
from aiograd._ops.linalg.matrices import checked
from aiograd._ops.linalg.norms import matrix_norm
from aiograd._ops.linalg.reporting import inv_ex
from aiograd._ops.linalg.spectra import svdvals
from aiograd._ops.views import with_a_dim

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """The condition number: `matrix_norm` of order `p`, by default 2, times that of the inverse."""
    op, by_spectrum = "linalg.cond", p in (None, 2, -2)
    if p not in (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise RuntimeError(f"{op}: p must be None, 'fro', 'nuc', or 1, 2 or inf with either sign; got {p!r}")
    if not checked(op, A, square=not by_spectrum).size:
        return A.new_zeros(A.shape[:-2])
    if p is None or by_spectrum:
        values = svdvals(A)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    if p == "nuc":
        values = svdvals(A)
        result = values.sum(-1) * values.reciprocal().sum(-1)
    else:
        result = matrix_norm(A, p) * matrix_norm(inv_ex(A).inverse, p)
    return result.masked_fill(result.isnan(), math.inf)


def _cheapest_cuts(sizes: Sequence[int]) -> dict[tuple[int, int], int]:
    """For each run `start:stop` of the matrices, where its last product joins it. Matrix i is sizes[i] by the next."""
    costs, cuts = {(at, at + 1): 0 for at in range(len(sizes) - 1)}, {}
    for length in range(2, len(sizes)):
        for start, stop in zip(range(len(sizes)), range(length, len(sizes))):
            costs[start, stop], cuts[start, stop] = min(
                (costs[start, cut] + costs[cut, stop] + sizes[start] * sizes[cut] * sizes[stop], cut)
                for cut in range(start + 1, stop)
            )
    return cuts


def _chain(tensors: Sequence[Tensor], cuts: dict[tuple[int, int], int], start: int, stop: int) -> Tensor:
    if stop - start == 1:
        return tensors[start]
    return _chain(tensors, cuts, start, cuts[start, stop]).matmul(_chain(tensors, cuts, cuts[start, stop], stop))


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of two or more matrices, in the cheapest order. The first and the last may be vectors."""
    op = "linalg.multi_dot"
    if not isinstance(tensors, Sequence):
        raise TypeError(f"{op}: expected a list or tuple of Tensors, got {type(tensors).__name__}")
    given = [data_of(each, op, "each element").shape for each in tensors]
    if len(given) < 2:
        raise RuntimeError(f"{op}: a product needs at least 2 tensors, got {len(given)}")
    first, *inner, last = given
    shapes = [(1, *first) if len(first) == 1 else first, *inner, (*last, 1) if len(last) == 1 else last]
    if any(len(shape) != 2 for shape in shapes) or any(a[1] != b[0] for a, b in pairwise(shapes)):
        raise RuntimeError(
            f"{op}: shapes {given} cannot be multiplied; each must have as many columns as the next has rows, "
            "and only the first and the last may be vectors"
        )
    check_same_dtype(op, **{f"tensor {at}": each for at, each in enumerate(tensors)})
    return _chain(tensors, _cheapest_cuts([shapes[0][0], *(shape[1] for shape in shapes)]), 0, len(shapes))


@takes_axis
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The inner products of the vectors along `dim`. The two broadcast."""
    op = "linalg.vecdot"
    shape = broadcast_shape(op, float_data_of(x, op, "x").shape, data_of(y, op, "y").shape)
    check_same_dtype(op, x=x, y=y)
    return (x * y).sum(as_dim(dim, len(shape), op))


def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers from 0 to `N - 1` of each element, in a new last dimension. By default the matrices are square."""
    op = "linalg.vander"
    if data_of(x, op, "x").dtype.kind == "b":
        raise RuntimeError(f"{op}: x is a bool tensor; convert it with .long()")
    column = with_a_dim(x).unsqueeze(-1)
    if (count := column.shape[-2] if N is None else as_int(N, op, "N")) < 2:
        raise RuntimeError(f"{op}: N, by default the length of x, must be 2 or more; got {count}")
    powers = column.expand(*column.shape[:-1], count - 1).cumprod(-1)
    return cat([powers.new_ones(column.shape), powers], -1)
