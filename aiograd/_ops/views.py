"""Ops that show the same memory in another shape or order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._graph.base import requires_grad
from aiograd._kernels.copying import copied
from aiograd._kernels.tiles import LONG
from aiograd._ops.copies import concatenate, contiguous
from aiograd._ops.core.arguments import as_dim, as_dims, as_int, as_ints, data_of
from aiograd._ops.core.operands import at_dim, broadcast_shape, matrices_of, takes_axis, with_size
from aiograd._ops.core.view_link import DetachOp, MultiViewOp, ViewOp
from aiograd._values.dtypes import Array, DType, Shape, as_dtype
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

Sizes = int | Sequence[int]


def _reshaped_back(g: Any, x_shape: Shape) -> Any:
    if type(g) is np.ndarray and g.size > LONG and not _can_view(g, x_shape):
        g = copied(g)  # in pieces, which NumPy's own copy would not be
    return g.reshape(x_shape)


def _reshaping(name: str, node: str | None = None) -> ViewOp:
    return ViewOp(name, lambda x, shape: x.reshape(shape), node=node, x=_reshaped_back)


_view, _squeeze, _unsqueeze = _reshaping("view"), _reshaping("squeeze"), _reshaping("unsqueeze")


def _resolve_shape(op: str, old: Shape, sizes: tuple[Any, ...]) -> Shape:
    shape = asked = as_ints(sizes, op, "shape")
    count = math.prod(old)
    if -1 in shape and (known := -math.prod(shape)) > 0:
        at = shape.index(-1)
        shape = (*shape[:at], count // known, *shape[at + 1 :])
    if math.prod(shape) != count or (shape and min(shape) < 0):
        raise RuntimeError(
            f"{op}: shape {asked} is invalid for shape {old}; the sizes must multiply to "
            f"{count}, and one of them may be -1 if the others decide it"
        )
    return shape


def _can_view(data: Array, shape: Shape) -> bool:
    """Whether each run of dimensions that is contiguous in itself maps onto whole dimensions of `shape`."""
    if data.flags.c_contiguous:
        return True
    dims = [(size, step) for size, step in zip(data.shape, data.strides) if size != 1]
    boundaries, elements = set(itertools.accumulate(shape, lambda a, b: a * b)), 1
    for (size, step), (next_size, next_step) in itertools.pairwise(dims):
        elements *= size
        if step != next_size * next_step and elements not in boundaries:
            return False
    return True


def view(input: Tensor, *shape: Sizes | DType, size: Sequence[int] | None = None) -> Tensor:
    """The same memory with another shape (`reshape` may copy), or read as another dtype, without history."""
    data = data_of(input, "view")
    if len(shape) == 1 and hasattr(shape[0], "kind"):  # a dtype, or what stands for one
        return _reinterpreted(input, as_dtype(shape[0], "view"))  # type: ignore[arg-type]
    resolved = _resolve_shape("view", data.shape, shape if size is None else (size,))
    if not _can_view(data, resolved):
        raise RuntimeError(
            f"view: a tensor of shape {data.shape} with these strides cannot be seen as shape {resolved} without a "
            "copy; use .reshape(...)"
        )
    return _view(input, resolved)


_reinterpret = DetachOp("view", lambda x, dtype: x.view(dtype))


def _reinterpreted(input: Tensor, dtype: DType) -> Tensor:
    if dtype == input.dtype:
        return _view(input, input._data.shape)
    if dtype.kind == "f" and current_mode().records and requires_grad(input):
        raise RuntimeError(f"view: reading {input.dtype} bits as {dtype} has no gradient; use .to(dtype) or .detach()")
    return _reinterpret(input, dtype)


def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`input.view(other.shape)`."""
    return view(input, data_of(other, "view_as", "other").shape)


def reshape(input: Tensor, *sizes: Sizes, shape: Sequence[int] | None = None) -> Tensor:
    """The same elements with another shape: a view if the strides allow it, else a copy."""
    data = data_of(input, "reshape")
    resolved = _resolve_shape("reshape", data.shape, sizes if shape is None else (shape,))
    return _view(input if _can_view(data, resolved) else contiguous(input), resolved)


def shaped(tensor: Tensor, shape: Shape) -> Tensor:
    """`reshape`, which adds no node if the tensor has that shape already."""
    return tensor if tensor._data.shape == shape else reshape(tensor, shape)


def with_a_dim(tensor: Tensor) -> Tensor:
    """A 0-d tensor as a vector; any other as it is."""
    return tensor if tensor._data.ndim else view(tensor, 1)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`input.reshape(other.shape)`."""
    return reshape(input, data_of(other, "reshape_as", "other").shape)


def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector."""
    return _view(contiguous(input), (input._data.size,))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dimension into several. One of the sizes may be -1."""
    axis, length = _axis_to_cut(input, dim, "unflatten")
    if not sizes:
        raise RuntimeError("unflatten: sizes is empty; pass at least one, or use squeeze")
    return _view(input, with_size(input._data.shape, axis, *_resolve_shape("unflatten", (length,), (sizes,))))


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim` into one."""
    shape = data_of(input, "flatten").shape
    start, end = as_dim(start_dim, len(shape), "flatten"), as_dim(end_dim, len(shape), "flatten")
    if start > end:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}; swap them")
    if start == end and shape:
        return input
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@takes_axis
def squeeze(input: Tensor, *dims: Sizes, dim: Sizes | None = None) -> Tensor:
    """Drop dimensions of size 1: all of them, or those among `dim`."""
    shape = data_of(input, "squeeze").shape
    given = dims if dim is None else (dim,)
    named = as_ints(given, "squeeze", "dim")
    axes = () if given and not named else as_dims(named, len(shape), "squeeze")
    return _squeeze(input, tuple(size for axis, size in enumerate(shape) if size != 1 or axis not in axes))


@takes_axis
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    shape = data_of(input, "unsqueeze").shape
    at = as_dim(dim, len(shape) + 1, "unsqueeze")
    return _unsqueeze(input, (*shape[:at], 1, *shape[at:]))


def _permuting(name: str) -> ViewOp:
    return ViewOp(name, lambda x, axes: x.transpose(axes), x=lambda g, axes: _permute(g, _inverse(axes)))


def _inverse(axes: Shape) -> Shape:
    return tuple(map(axes.index, range(len(axes))))


_permute, _transpose, _t = _permuting("permute"), _permuting("transpose"), _permuting("t")


def permute(input: Tensor, *order: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    """Put the dimensions in the given order."""
    ndim = data_of(input, "permute").ndim
    named = as_ints(order if dims is None else (dims,), "permute", "dims")
    axes = tuple(as_dim(dim, ndim, "permute") for dim in named)
    if sorted(axes) != list(range(ndim)):
        raise RuntimeError(f"permute: {named} is not an order of {ndim} dimensions; name each exactly once")
    return _permute(input, axes)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    ndim = data_of(input, "transpose").ndim
    first, second = as_dim(dim0, ndim, "transpose"), as_dim(dim1, ndim, "transpose")
    return _transpose(input, tuple({first: second, second: first}.get(axis, axis) for axis in range(ndim)))


def t(input: Tensor) -> Tensor:
    """The transpose of a tensor of at most two dimensions."""
    data = data_of(input, "t")
    if data.ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, got shape {data.shape}; use transpose or permute")
    return _t(input, tuple(reversed(range(data.ndim))))


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """Swap two dimensions."""
    return transpose(input, axis0, axis1)


def reversed_dims(input: Tensor) -> Tensor:
    """A view with the dimensions reversed."""
    return _permute(input, tuple(reversed(range(input._data.ndim))))


def transposed_matrices(input: Tensor) -> Tensor:
    """A view with the last two dimensions swapped."""
    if input._data.ndim:
        matrices_of(input, "mT")
    return transpose(input, -2 if input._data.ndim else 0, -1)


def movedim(input: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    """Move dimensions to new places; the others keep their order."""
    ndim = data_of(input, "movedim").ndim
    old, new = ([as_dim(dim, ndim, "movedim") for dim in as_ints((dims,), "movedim")] for dims in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise RuntimeError(f"movedim: source {source} and destination {destination} must pair up, with no repeats")
    moved, others = dict(zip(new, old)), (axis for axis in range(ndim) if axis not in old)
    return _permute(input, tuple(moved[axis] if axis in moved else next(others) for axis in range(ndim)))


def _broadcast(x: Array, shape: Shape) -> Array:
    if type(x) is np.ndarray and x.flags.c_contiguous and x.size:
        # Several times quicker than `np.broadcast_to`, which most gradients of a sum go through.
        steps = [0 if size == 1 else step for size, step in zip(x.shape, x.strides)]
        return np.ndarray(shape, x.dtype, x, 0, (0,) * (len(shape) - x.ndim) + tuple(steps))
    result = np.broadcast_to(x, shape)
    if type(x) is np.ndarray and x.flags.writeable:
        result.flags.writeable = True  # a part of it without repeats may be written to
    return result


# For rules too; `shape` must be one that `x` broadcasts to.
broadcast = ViewOp("expand", _broadcast, x=lambda g: g)


def expand(input: Tensor, *sizes: Sizes, size: Sequence[int] | None = None) -> Tensor:
    """Repeat dimensions of size 1, and add leading ones, without copying. A size of -1 keeps a dimension."""
    shape = data_of(input, "expand").shape
    asked = as_ints(sizes if size is None else (size,), "expand")
    added = len(asked) - len(shape)
    kept = tuple(old if new == -1 else new for old, new in zip(shape, asked[max(added, 0) :]))
    target = (*asked[:added], *kept)
    if added < 0 or min(target, default=0) < 0 or any(old not in (1, new) for old, new in zip(shape, kept)):
        raise RuntimeError(f"expand: shape {shape} cannot become {asked}; only dimensions of size 1 can grow")
    return broadcast(input, target)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`input.expand(other.shape)`."""
    return expand(input, data_of(other, "expand_as", "other").shape)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`input.expand(size)`."""
    return expand(input, size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, expanded to one shape."""
    shapes = [data_of(tensor, "broadcast_tensors", "each argument").shape for tensor in tensors]
    shape = broadcast_shape("broadcast_tensors", *shapes)
    return tuple(broadcast(tensor, shape) for tensor in tensors)


def _cut(x: Array, dim: int, sizes: Shape) -> list[Array]:
    before, pieces, start = (slice(None),) * dim, [], 0
    for size in sizes:
        pieces.append(x[(*before, slice(start, start := start + size))])
    return pieces


def _zeros_beside(grads: Sequence[Any], shape: Shape) -> Any:
    return broadcast(np.zeros_like(next(grad for grad in grads if grad is not None), shape=()), shape)


def _rejoin(g: Sequence[Any], x_shape: Shape, dim: int, sizes: Shape) -> Any:
    parts = [_zeros_beside(g, with_size(x_shape, dim, size)) if part is None else part for part, size in zip(g, sizes)]
    return concatenate(dim, *parts)


_split = MultiViewOp("split", _cut, x=_rejoin)


@takes_axis
def split(input: Tensor, split_size_or_sections: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces along `dim`: of one size (the last may be smaller), or of the listed sizes."""
    axis, length = _axis_to_cut(input, dim, "split")
    if type(split_size_or_sections) is not int and isinstance(split_size_or_sections, Sequence):
        sizes = as_ints((split_size_or_sections,), "split")
        if sum(sizes) != length or min(sizes, default=0) < 0:
            raise RuntimeError(f"split: sizes {sizes} must be non-negative and add up to the dimension's {length}")
        return _split(input, axis, sizes)
    size = as_int(split_size_or_sections, "split", "split_size")
    if size < 0 or (size == 0 and length):
        raise RuntimeError(f"split: split_size must be positive for a dimension of size {length}, got {size}")
    return _split(input, axis, _sizes_up_to(size, length) if length else (0,))


def _sizes_up_to(size: int, length: int) -> Shape:
    whole, rest = divmod(length, size)
    return (size,) * whole + ((rest,) if rest else ())


@takes_axis
def split_method(input: Tensor, split_size: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """`aiograd.split`."""
    return split(input, split_size, dim)


@takes_axis
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` equal pieces along `dim`; the last may be smaller."""
    axis, length = _axis_to_cut(input, dim, "chunk")
    if (chunks := as_int(chunks, "chunk", "chunks")) <= 0:
        raise RuntimeError(f"chunk: chunks must be positive, got {chunks}")
    return _split(input, axis, _sizes_up_to(-(-length // chunks), length) if length else (0,) * chunks)


@takes_axis
def tensor_split(input: Tensor, indices_or_sections: Sizes | Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of exactly so many nearly equal pieces along `dim`, or of the pieces between the listed indices."""
    axis, length = _axis_to_cut(input, dim, "tensor_split")
    cuts: Any = indices_or_sections
    cuts = cuts.tolist() if hasattr(cuts, "tolist") else cuts
    if not isinstance(cuts, Sequence):
        if as_int(cuts, "tensor_split", "sections") <= 0:
            raise RuntimeError(f"tensor_split: the number of sections must be positive, got {cuts}")
        size, larger = divmod(length, cuts)
        cuts = [piece * size + min(piece, larger) for piece in range(1, cuts)]
    return tuple(input[at_dim(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts, length]))


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into pieces of the listed sizes."""
    return split(input, as_ints((split_sizes,), "split_with_sizes", "split_sizes"), dim)


def _split_evenly(op: str, input: Tensor, cuts: Sizes | None, indices: Sizes | None, dim: int) -> tuple[Tensor, ...]:
    shape = data_of(input, op).shape
    if (cuts is None) == (indices is None):
        raise TypeError(f"{op}: pass either sections, a number of equal pieces, or indices, a list of where to cut")
    if len(shape) <= dim:
        raise RuntimeError(f"{op}: expected at least {dim + 1} dimensions, got shape {shape}; use tensor_split")
    chosen: Any = indices if cuts is None else cuts
    if not isinstance(chosen, Sequence) and (as_int(chosen, op, "sections") <= 0 or shape[dim] % chosen):
        raise RuntimeError(
            f"{op}: dimension {dim} of shape {shape} does not divide into {chosen} equal pieces; use tensor_split"
        )
    return tensor_split(input, chosen, dim)


def hsplit(input: Tensor, sections: Sizes | None = None, *, indices: Sequence[int] | None = None) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 1, or along a vector. A number of sections must divide it."""
    return _split_evenly("hsplit", input, sections, indices, int(data_of(input, "hsplit").ndim > 1))


def vsplit(input: Tensor, sections: Sizes | None = None, *, indices: Sequence[int] | None = None) -> tuple[Tensor, ...]:
    """`tensor_split` of the rows. A number of sections must divide them."""
    matrices_of(input, "vsplit")
    return _split_evenly("vsplit", input, sections, indices, 0)


def dsplit(input: Tensor, sections: Sizes | None = None, *, indices: Sequence[int] | None = None) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 2. A number of sections must divide it."""
    return _split_evenly("dsplit", input, sections, indices, 2)


def _axis_to_cut(input: Tensor, dim: int, op: str) -> tuple[int, int]:
    shape = data_of(input, op).shape
    if not shape:
        raise RuntimeError(f"{op}: a 0-d tensor has no dimension to cut; use .unsqueeze(0) first")
    axis = as_dim(dim, len(shape), op)
    return axis, shape[axis]


def _restack(g: Sequence[Any], x_shape: Shape, dim: int) -> Any:
    layer = with_size(x_shape, dim, 1)
    return _rejoin([None if part is None else _view(part, layer) for part in g], x_shape, dim, (1,) * len(g))


_unbind = MultiViewOp("unbind", lambda x, dim: tuple(x[at_dim(dim, at)] for at in range(x.shape[dim])), x=_restack)


@takes_axis
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of every slice along `dim`, without that dimension."""
    if not data_of(input, "unbind").ndim:
        raise IndexError("unbind: a 0-d tensor has no dimension to remove; use .item() for its value")
    return _unbind(input, as_dim(dim, input._data.ndim, "unbind"))
