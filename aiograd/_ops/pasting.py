"""Copies of a tensor in which what some view would show is replaced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aiograd._ops.choices import where
from aiograd._ops.core.arguments import as_dim, as_int, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import at_dim
from aiograd._ops.core.promotion import cast
from aiograd._ops.indexing import embed, select
from aiograd._ops.strided_views import diagonal, embed_diagonal

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def _pasted(op: str, input: Tensor, src: Tensor, part: Tensor, among_zeros: Op, *place: Any) -> Tensor:
    """With no write, so that under `vmap` only `src` need vary."""
    shape, wanted = input._data.shape, part._data.shape
    if data_of(src, op, "src").shape != wanted:
        raise RuntimeError(
            f"{op}: src must have the shape of the part that it replaces, {wanted}; got {src._data.shape}"
        )
    is_replaced = among_zeros(input.new_ones((), dtype=bool).expand(wanted), shape, *place)
    return where(is_replaced, among_zeros(cast(src, input.dtype), shape, *place), input)


def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy with `src` in place of `diagonal(input, offset, dim1, dim2)`."""
    op = "diagonal_scatter"
    plane = [as_dim(dim, data_of(input, op).ndim, op) for dim in (dim1, dim2)]
    return _pasted(op, input, src, diagonal(input, offset, *plane), embed_diagonal, int(offset), *plane)


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in place of `select(input, dim, index)`."""
    op = "select_scatter"
    axis, index = as_dim(dim, data_of(input, op).ndim, op), as_int(index, op, "index")
    return _pasted(op, input, src, select(input, axis, index), embed, at_dim(axis, index))


def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy with `src` in place of the slice `start:end:step` along `dim`."""
    op = "slice_scatter"
    if not data_of(input, op).ndim:
        raise IndexError(f"{op}: a 0-d tensor has no dimension to slice; use .unsqueeze(0) first")
    if as_int(step, op, "step") <= 0:
        raise RuntimeError(f"{op}: step must be positive, got {step}; flip src to reverse it")
    start, end = [None if each is None else as_int(each, op, "start and end") for each in (start, end)]
    key = at_dim(as_dim(dim, input._data.ndim, op), slice(start, end, int(step)))
    return _pasted(op, input, src, input[key], embed, key)
