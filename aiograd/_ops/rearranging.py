"""Copies with the elements moved, repeated or joined."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import TensorBase
from aiograd._kernels.copying import copied, copy_into, counting
from aiograd._kernels.lines import scanned
from aiograd._kernels.masking import masked, triangle
from aiograd._kernels.selecting import range_of
from aiograd._kernels.tiles import blockwise, is_long
from aiograd._ops.copies import cat, clone
from aiograd._ops.core.arguments import as_dim, as_dims, as_int, as_ints, data_of
from aiograd._ops.core.declare import Op
from aiograd._ops.core.operands import matrices_of, takes_axis, with_size
from aiograd._ops.factories import arange
from aiograd._ops.gathering import index_select
from aiograd._ops.views import Sizes, broadcast, broadcast_tensors, reshape, transpose, unsqueeze, view
from aiograd._values.dtypes import Array, Shape, int64

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_flip: Op = Op("flip", lambda x, dims: copied(np.flip(x, dims)), x=lambda g, dims: _flip(g, dims), linear=True)


def flip(input: Tensor, *order: Sizes, dims: Sizes | None = None) -> Tensor:
    """A copy, reversed along `dims`."""
    named = as_ints(order if dims is None else (dims,), "flip", "dims")
    ndim = data_of(input, "flip").ndim
    return _flip(input, as_dims(named, ndim, "flip") if named else ())


def flipud(input: Tensor) -> Tensor:
    """A copy, reversed along the first dimension."""
    if not data_of(input, "flipud").ndim:
        raise RuntimeError("flipud: a 0-d tensor has no dimension to reverse; use .unsqueeze(0) first")
    return flip(input, 0)


def fliplr(input: Tensor) -> Tensor:
    """A copy, reversed along the second dimension."""
    matrices_of(input, "fliplr")
    return flip(input, 1)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy, turned `k` quarters from the first of `dims` toward the second."""
    if len(as_dims(dims, matrices_of(input, "rot90").ndim, "rot90")) != 2 or len(dims) != 2:
        raise RuntimeError(f"rot90: dims must name the two dimensions of a plane, got {dims}")
    quarters = as_int(k, "rot90", "k") % 4
    flipped = flip(input, ((), dims[1], dims, dims[0])[quarters])
    return transpose(flipped, *dims) if quarters % 2 else flipped


def _rolled(x: Array, shifts: Shape, dims: Shape) -> Array:
    if not is_long(x):
        return np.roll(x, shifts, dims)
    moves = []  # for each axis: where its two parts go, and where they come from
    for axis, size in enumerate(x.shape):
        shift = sum(shift for shift, dim in zip(shifts, dims) if dim == axis) % size
        head, tail = (slice(shift, None), slice(size - shift)), (slice(shift), slice(size - shift, None))
        moves.append([head, tail] if shift else [head])
    result = np.empty_like(x)
    for parts in itertools.product(*moves):
        new, old = zip(*parts)
        copy_into(result[new], x[old])
    return result


_roll: Op = Op(
    "roll",
    _rolled,
    x=lambda g, shifts, dims: _roll(g, tuple(-shift for shift in shifts), dims),
    linear=True,
)


def roll(input: Tensor, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    """A copy, shifted around along `dims`, or as if flattened."""
    shape = data_of(input, "roll").shape
    steps, named = as_ints((shifts,), "roll", "shifts"), () if dims is None else as_ints((dims,), "roll", "dims")
    if len(steps) != (len(named) or 1):
        raise RuntimeError(f"roll: shifts {steps} and dims {named} must pair up; without dims, give one shift")
    if named and not shape:
        raise IndexError(f"roll: a 0-d tensor has no dimension {named[0]}; leave dims out")
    axes = tuple(as_dim(dim, len(shape), "roll") for dim in named)
    return _roll(input, steps, axes) if axes else reshape(_roll(reshape(input, -1), steps, (0,)), shape)


def repeat(input: Tensor, *sizes: Sizes, repeats: Sequence[int] | None = None) -> Tensor:
    """A copy, repeated as a whole so many times along each dimension; more counts add leading dimensions."""
    shape = data_of(input, "repeat").shape
    counts = as_ints(sizes if repeats is None else (repeats,), "repeat", "repeats")
    if len(counts) < len(shape) or min(counts, default=0) < 0:
        raise RuntimeError(f"repeat: shape {shape} needs a count of 0 or more for each dimension, got {counts}")
    shape = (1,) * (len(counts) - len(shape)) + shape
    spaced = view(input, [each for size in shape for each in (1, size)])
    repeated = broadcast(spaced, tuple(each for pair in zip(counts, shape) for each in pair))
    return reshape(clone(repeated), [count * size for count, size in zip(counts, shape)])


def tile(input: Tensor, *sizes: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    """`repeat`, where missing leading counts are 1."""
    counts = as_ints(sizes if dims is None else (dims,), "tile", "dims")
    return repeat(input, (1,) * (data_of(input, "tile").ndim - len(counts)) + counts)


def _bad_counts(counts: Array, length: int) -> Exception:
    return RuntimeError(
        f"repeat_interleave: repeats must be one integer or {length} of them, none negative; "
        f"got {counts.dtype} of shape {counts.shape}"
    )


def _check_total(total: int, output_size: int | None) -> None:
    if output_size not in (None, total):
        raise RuntimeError(f"repeat_interleave: output_size is {output_size}, but the repeats add up to {total}")


def _each_repeated(counts: Array, output_size: int | None) -> Array:
    if counts.size and range_of(counts)[0] < 0:
        raise _bad_counts(counts, counts.size)
    ends = scanned(np.add, counts, 0, int64, int64)
    _check_total(total := int(ends[-1]) if ends.size else 0, output_size)
    return blockwise(lambda at: np.searchsorted(ends, at, "right"), counting(total, ends)).astype(int64, copy=False)


_repeated_positions = Op("repeat_interleave", _each_repeated)


def _checked_counts(repeats: Any, length: int) -> Any:
    """One count for all slices, as an int, or a vector with one for each."""
    if isinstance(repeats, TensorBase) and (repeats._data.size != 1 or repeats._data.ndim > 1):
        if repeats._data.dtype.kind != "i" or repeats._data.shape != (length,):
            raise _bad_counts(repeats._data, length)
        return repeats
    if (count := as_int(repeats, "repeat_interleave", "repeats")) < 0:
        raise RuntimeError(f"repeat_interleave: repeats cannot be negative, got {count}")
    return count


@takes_axis
def repeat_interleave(
    input: Tensor, repeats: int | Tensor | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each slice along `dim`, or each element. Given only counts, repeat each one's index."""
    op = "repeat_interleave"
    data = data_of(input, op)
    if repeats is None:
        input, repeats = arange(data.size, device=input._device), input
    if dim is None or not data.ndim:
        input = reshape(input, -1)
    shape, axis = input._data.shape, as_dim(dim or 0, input._data.ndim, op)
    counts = _checked_counts(repeats, shape[axis])
    if not isinstance(counts, int):
        return index_select(input, axis, _repeated_positions(counts, output_size))
    _check_total(shape[axis] * counts, output_size)
    repeated = broadcast(unsqueeze(input, axis + 1), with_size(shape, axis, shape[axis], counts))
    return reshape(clone(repeated), with_size(shape, axis, shape[axis] * counts))


def _triangle(x: Array, offset: int, lower: bool) -> Array:
    if not is_long(x):
        return (np.tril if lower else np.triu)(x, offset)
    return blockwise(masked, x, triangle(x.shape[-2], x.shape[-1], offset, lower))


_tril: Op = Op("tril", lambda x, offset: _triangle(x, offset, True), x=lambda g, offset: _tril(g, offset), linear=True)
_triu: Op = Op("triu", lambda x, offset: _triangle(x, offset, False), x=lambda g, offset: _triu(g, offset), linear=True)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Matrices with zeros above a diagonal."""
    matrices_of(input, "tril")
    return _tril(input, as_int(diagonal, "tril", "diagonal"))


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Matrices with zeros below a diagonal."""
    matrices_of(input, "triu")
    return _triu(input, as_int(diagonal, "triu", "diagonal"))


def _listed(tensors: tuple[Any, ...]) -> Sequence[Tensor]:
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors


def _with_ndim(tensor: Tensor, ndim: int, op: str) -> Tensor:
    shape = data_of(tensor, op, "each element").shape
    if len(shape) >= ndim:
        return tensor
    return view(tensor, (*(1, 1, *shape)[-2:], 1) if ndim == 3 else (1, 1, *shape)[-ndim:])


def _all_with_ndim(tensors: Sequence[Tensor], ndim: int, op: str) -> list[Tensor]:
    if not len(tensors):
        raise RuntimeError(f"{op}: the list of tensors is empty; pass at least one")
    return [_with_ndim(tensor, ndim, op) for tensor in tensors]


def _at_least(ndim: int, tensors: tuple[Any, ...]) -> Any:
    results = tuple(_with_ndim(tensor, ndim, f"atleast_{ndim}d") for tensor in _listed(tensors))
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], TensorBase) else results


def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least one dimension."""
    return _at_least(1, tensors)


def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least two dimensions; a vector becomes a row."""
    return _at_least(2, tensors)


def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least three dimensions; a matrix gains a last one."""
    return _at_least(3, tensors)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension, or vectors end to end."""
    parts = _all_with_ndim(tensors, 1, "hstack")
    return cat(parts, 1 if parts[0]._data.ndim > 1 else 0)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension, with vectors as rows."""
    return cat(_all_with_ndim(tensors, 2, "vstack"), 0)


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the third dimension."""
    return cat(_all_with_ndim(tensors, 3, "dstack"), 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension, with vectors as columns."""
    parts = _all_with_ndim(tensors, 1, "column_stack")
    return cat([part if part._data.ndim > 1 else unsqueeze(part, 1) for part in parts], 1)


def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with the given ones along its diagonal, and zeros elsewhere."""
    blocks = _all_with_ndim(tensors, 2, "block_diag")
    if any(block._data.ndim > 2 for block in blocks):
        shapes = [block._data.shape for block in blocks]
        raise RuntimeError(f"block_diag: expected tensors of at most 2 dimensions, got shapes {shapes}")
    rows, before, after = [], 0, sum(block._data.shape[1] for block in blocks)
    for block in blocks:
        height, width = block._data.shape
        after -= width
        rows.append(cat([block.new_zeros(height, before), block, block.new_zeros(height, after)], 1))
        before += width
    return cat(rows)


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = "ij") -> tuple[Tensor, ...]:
    """Coordinate grids, as views of the vectors. With `indexing="xy"` the first two dimensions are swapped."""
    vectors = _listed(tensors)
    shapes = [data_of(vector, "meshgrid", "each element").shape for vector in vectors]
    if indexing not in (None, "ij", "xy") or max(map(len, shapes), default=2) > 1:
        raise RuntimeError(
            f"meshgrid: expected vectors and indexing 'ij' or 'xy', got shapes {shapes} and {indexing!r}"
        )
    axes = [1 - axis if indexing == "xy" and axis < 2 <= len(vectors) else axis for axis in range(len(vectors))]
    ones = (1,) * len(vectors)
    return broadcast_tensors(*(view(each, with_size(ones, axis, each._data.size)) for each, axis in zip(vectors, axes)))
