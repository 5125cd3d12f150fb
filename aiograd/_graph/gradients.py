"""What happens to a gradient between nodes: it is fitted to its edge, added to another, or shown to user code.

A gradient is a bare array, or a Tensor when the pass is itself being recorded.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._atomic import other_holders
from aiograd._graph.base import TensorBase, wrap
from aiograd._graph.node import Node, name_of
from aiograd._kernels.blocks import SMALLEST, host_array, owns_its_memory
from aiograd._kernels.copying import converted, copied
from aiograd._kernels.row_sparse import RowSparse
from aiograd._kernels.sums import column_sums, sums
from aiograd._kernels.tiles import LONG, blockwise, spans
from aiograd._values.devices import Device
from aiograd._values.dtypes import Array, DType, Shape
from aiograd._values.memory import as_array, current

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_WORTH_REUSING = 2048  # elements; below this a new array is quicker than finding out who holds the old one


def conform(grad: Array, edge: Node, producer: Node, index: int) -> Array:
    """Undo broadcasting and promotion, so that `grad` has the shape and dtype that `edge` takes."""
    result = fitted(grad, edge._out_shape, edge._out_dtype)
    if result is None:
        raise RuntimeError(
            f"{name_of(producer)} returned an invalid gradient at index {index}: its shape is {tuple(grad.shape)}, "
            f"but that input has shape {edge._out_shape}. Return a gradient of the input's shape."
        )
    return result


def fitted(grad: Array, shape: Shape | None, dtype: DType | None) -> Array | None:
    """None if `shape` does not broadcast to that of `grad`."""
    if shape is not None and len(shape) == 1 and grad.shape[1:] == shape:  # as for a bias
        grad = column_sums(grad)
    elif shape is not None and grad.shape != shape:
        added = grad.ndim - len(shape)
        stretched = [axis for axis, size in enumerate(shape, added) if axis < 0 or size != grad.shape[axis]]
        if added < 0 or any([shape[axis - added] != 1 for axis in stretched]):
            return None
        axes = (*range(added), *stretched)
        grad = (sums(grad, axes) if type(grad) is np.ndarray else grad.sum(axes)).reshape(shape)
    if dtype is not None and grad.dtype != dtype:
        grad = grad.to(dtype) if isinstance(grad, TensorBase) else converted(grad, dtype)  # type: ignore[attr-defined]
    return grad


def _added_into(out: Array, total: Array, grad: Array) -> Array:
    if out.size <= LONG:
        return np.add(total, grad, out)
    for span in spans(out, LONG):
        np.add(total[span], grad[span], out[span])
    return out


def add(total: Array, grad: Array) -> Array:
    """The sum, in new memory. Every sum of two gradients is this, or `add_to`."""
    is_large = type(total) is type(grad) is np.ndarray and total.nbytes >= SMALLEST
    if is_large and total.flags.c_contiguous and total.dtype is grad.dtype:
        return _added_into(host_array(total.shape, total.dtype), total, grad)
    return blockwise(np.add, total, grad) if is_large else total + grad


def add_to(held: dict[Any, Array], key: object, grad: Array) -> Array:
    """Take `held[key]` out and return it plus `grad`, in its own memory if nobody else can see that."""
    if type(grad) is not np.ndarray or grad.size < _WORTH_REUSING:
        return held.pop(key) + grad
    if held[key].dtype is grad.dtype and is_sole_holder(held, key):
        return _added_into(total := held.pop(key), total, grad)
    return add(held.pop(key), grad)


def is_sole_holder(holder: dict[Any, Array], key: object) -> bool:
    """Whether `holder[key]` is a whole, writable array that nothing else refers to."""
    if other_holders(holder, key):
        return False
    array = holder[key]
    return type(array) is np.ndarray and array.flags.writeable and (array.base is None or owns_its_memory(array))


def for_user(grad: Array | None, device: Device) -> Tensor | None:
    """The Tensor that a hook or Function is given."""
    if grad is None or isinstance(grad, TensorBase):
        return grad  # type: ignore[return-value]
    grad = as_array(grad)
    if 0 in grad.strides:  # a broadcast, which user code could not write to
        with current(device):
            grad = copied(grad)
    return wrap(grad, device)


def from_user(grad: Tensor | None, as_tensors: bool, edge: Node | None) -> Array | None:
    """What user code has given as the gradient for an edge."""
    if grad is not None and not (edge is None or edge._takes_rows) and type(grad._data) is RowSparse:
        grad = grad.to_dense()
    return grad if as_tensors or grad is None else grad._data


def size_of(grad: Array | None) -> int:
    if type(grad) is RowSparse:
        return grad.values.size  # type: ignore[no-any-return]
    return 0 if grad is None or grad.shape is None else math.prod(grad.shape)
