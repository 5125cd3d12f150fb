"""Adapters for NumPy's functions that reshape, join, split and index."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from aiograd._graph.base import TensorBase, values_of, wrap
from aiograd._ops import copies, gathering, rearranging, reductions, strided_views, views
from aiograd._ops.core.arguments import as_dim
from aiograd._ops.core.conversion import is_column, to_array
from aiograd._ops.core.operands import at_dim, with_size
from aiograd._tensor.numpy_dispatch import ADAPTERS, WITHOUT_GRADIENT, as_tensors, implements
from aiograd._values.memory import compute, on_host

WITHOUT_GRADIENT.update(
    (np.array2string, np.array_repr, np.array_str, np.can_cast, np.diag_indices_from, np.empty_like, np.imag),
    (np.may_share_memory, np.ndim, np.ones_like, np.result_type, np.shape, np.shares_memory, np.size, np.zeros_like),
    (np.tril_indices_from, np.triu_indices_from),
)


def _plain(index: Any) -> Any:
    if isinstance(index, np.ndarray) or is_column(index):
        return to_array("NumPy", index)
    return on_host(values_of(index)) if isinstance(index, TensorBase) else index


def _shaped_like(tensor: Any) -> Any:
    """For NumPy to work out a shape from."""
    return np.broadcast_to(0, tensor._data.shape)


def _on_several(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: op(*as_tensors(*arrays))


def _on_sequence(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tup: op(as_tensors(*tup))


def _triangle(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, k=0: op(m.expand(len(m), -1) if m.ndim == 1 else m, k)


def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    return list(views.tensor_split(as_tensors(ary)[0], np.asarray(_plain(indices_or_sections)).tolist(), axis))


def _splitting(axis: int) -> Callable[..., Any]:
    return lambda ary, indices_or_sections: _split(ary, indices_or_sections, 0 if np.ndim(ary) == axis == 1 else axis)


ADAPTERS.update(
    {
        np.shape: lambda a: a._data.shape,
        np.ravel: lambda a: views.ravel(a),
        np.transpose: lambda a, axes=None: a.T if axes is None else views.permute(a, tuple(axes)),
        np.matrix_transpose: lambda x: x.mT,
        np.swapaxes: lambda a, axis1, axis2: views.transpose(a, axis1, axis2),
        np.moveaxis: lambda a, source, destination: views.movedim(a, source, destination),
        np.expand_dims: lambda a, axis: views.view(a, np.expand_dims(_shaped_like(a), axis).shape),
        np.squeeze: lambda a, axis=None: views.view(a, np.squeeze(_shaped_like(a), axis).shape),
        np.broadcast_to: lambda array, shape: views.broadcast(array, np.broadcast_to(_shaped_like(array), shape).shape),
        np.broadcast_arrays: _on_several(views.broadcast_tensors),
        np.atleast_1d: _on_several(rearranging.atleast_1d),
        np.atleast_2d: _on_several(rearranging.atleast_2d),
        np.atleast_3d: _on_several(rearranging.atleast_3d),
        np.stack: lambda arrays, axis=0: copies.stack(as_tensors(*arrays), axis),
        np.hstack: _on_sequence(rearranging.hstack),
        np.vstack: _on_sequence(rearranging.vstack),
        np.dstack: _on_sequence(rearranging.dstack),
        np.column_stack: _on_sequence(rearranging.column_stack),
        np.append: lambda arr, values, axis=None: np.concatenate((arr, values), axis),
        np.array_split: _array_split,
        np.vsplit: _splitting(0),
        np.hsplit: _splitting(1),
        np.dsplit: _splitting(2),
        np.flip: lambda m, axis=None: rearranging.flip(m, tuple(range(m.ndim)) if axis is None else axis),
        np.flipud: lambda m: rearranging.flipud(m),
        np.fliplr: lambda m: rearranging.fliplr(m),
        np.rot90: lambda m, k=1, axes=(0, 1): rearranging.rot90(m, k, axes),
        np.tile: lambda A, reps: rearranging.tile(as_tensors(A)[0], np.asarray(_plain(reps)).tolist()),
        np.tril: _triangle(rearranging.tril),
        np.triu: _triangle(rearranging.triu),
        np.diag: lambda v, k=0: strided_views.diag(v, k),
        np.diagflat: lambda v, k=0: strided_views.diagflat(v, k),
        np.diagonal: lambda a, offset=0, axis1=0, axis2=1: strided_views.diagonal(a, offset, axis1, axis2),
        np.trace: lambda a, offset=0, axis1=0, axis2=1: reductions.sum(
            strided_views.diagonal(a, offset, axis1, axis2), -1
        ),
    }
)


def _filling(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, *args, **kwargs: wrap(compute(function, a._data, *args, **kwargs), a._device)


ADAPTERS.update({function: _filling(function) for function in (np.zeros_like, np.ones_like)})


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return copies.copy_(np.zeros_like(a, dtype, shape=shape), as_tensors(fill_value, a)[0])


@implements(np.reshape)
def _reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Any:
    shape = newshape if shape is None else shape
    if order == "F":
        return views.reshape(a.T, np.atleast_1d(shape).tolist()[::-1]).T
    return views.reshape(a, shape) if order == "C" else NotImplemented


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0) -> Any:
    parts = as_tensors(*arrays)
    return copies.cat([part.reshape(-1) for part in parts] if axis is None else parts, axis or 0)


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if not np.ndim(indices_or_sections) and (size := np.shape(ary)[axis]) % indices_or_sections:
        raise ValueError(f"np.split: {size} is not {indices_or_sections} equal parts; use np.array_split")
    return _array_split(ary, indices_or_sections, axis)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return rearranging.roll(a, int(np.sum(shift)))
    shifts, axes = (each.reshape(-1).tolist() for each in np.broadcast_arrays(shift, axis))
    return rearranging.roll(a, shifts, axes)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a, repeats = as_tensors(a, repeats)
    return rearranging.repeat_interleave(a, repeats, axis)


def _by_positions(a: Any, axis: int | None, choose: Callable[[Any], Any]) -> Any:
    """Let a NumPy function pick from the positions along an axis, and take the elements that are there."""
    a, axis = (a.reshape(-1), 0) if axis is None else (a, as_dim(axis, a.ndim, "NumPy"))
    return a[at_dim(axis, np.asarray(choose(np.arange(a.shape[axis]))))]


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: Any = "raise") -> Any:
    if isinstance(indices, TensorBase) and indices.ndim and indices.dtype.kind == "i" and mode == "raise":  # type: ignore[attr-defined]
        return a.reshape(-1)[indices] if axis is None else a[at_dim(as_dim(axis, a.ndim, "NumPy"), indices)]
    taken = _by_positions(a, axis, lambda positions: np.take(positions, _plain(indices), mode=mode))
    return taken if np.ndim(indices) else taken.clone()


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    return _by_positions(as_tensors(arr)[0], axis, lambda positions: np.delete(positions, _plain(obj)))


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, indices = as_tensors(arr, indices)
    return gathering.take_along_dim(arr, indices, axis)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or isinstance(pad_width, dict):
        return NotImplemented
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    fillers = as_tensors(constant_values, array)[0].to(array.dtype).expand(array.ndim, 2)
    for axis, width in enumerate(widths):
        if mode == "constant":
            before, after = (fillers[axis, end].expand(with_size(array.shape, axis, width[end])) for end in (0, 1))
            array = copies.cat([before, array, after], axis)
        else:
            array = _by_positions(array, axis, partial(np.pad, pad_width=width, mode=mode))
    return array


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> Any:
    grids = rearranging.meshgrid([vector.reshape(-1) for vector in as_tensors(*xi)], indexing=indexing)
    return tuple(map(copies.clone, grids))
