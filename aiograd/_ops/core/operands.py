"""Argument handling that several op families share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from aiograd._graph.base import TensorBase, wrap
from aiograd._ops.core.arguments import as_dim, data_of
from aiograd._ops.core.promotion import promote
from aiograd._values.dtypes import Array, DType, Shape
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def takes_axis(function: F) -> F:
    """Let a function take `axis=` for `dim=` and `keepdims=` for `keepdim=`."""

    @functools.wraps(function)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        for synonym, name in _NUMPY_KEYWORDS.items():
            if synonym in kwargs:
                if name in kwargs:
                    raise TypeError(f"{function.__name__}: got both {name} and its synonym {synonym}; pass one")
                kwargs[name] = kwargs.pop(synonym)
        return function(*args, **kwargs)

    return renaming  # type: ignore[return-value]


def promoted_tensors(op: str, *operands: Any, to_float: bool = False) -> list[Tensor]:
    """`promote`, with numbers as 0-d tensors. For ops whose rules would give a bare number the wrong dtype."""
    values = promote(op, *operands, to_float=to_float)
    like = next(value for value in values if isinstance(value, TensorBase))
    return [
        value if isinstance(value, TensorBase) else wrap(_scalar(value, like._data.dtype), like._device)  # type: ignore[misc]
        for value in values
    ]


def _scalar(number: Any, dtype: DType) -> Array:
    return quiet().run(np.full, (), number, dtype)


def matrices_of(tensor: object, op: str) -> Array:
    """The array of an argument that must be a matrix or a batch of them."""
    data = data_of(tensor, op)
    if data.ndim < 2:
        raise RuntimeError(f"{op}: expected at least 2 dimensions, got shape {data.shape}; use .unsqueeze(0)")
    return data


def dim_and_length(tensor: object, dim: int, op: str) -> tuple[int, int]:
    """A dimension counted from 0, and its size. A 0-d tensor counts as one element long."""
    shape = data_of(tensor, op).shape
    axis = as_dim(dim, len(shape), op)
    return axis, shape[axis] if shape else 1


def at_dim(dim: int, entry: Any) -> tuple[Any, ...]:
    """The key that applies `entry` to one dimension. It gives an array even where no dimension is left."""
    return (*(slice(None),) * dim, entry, ...)


def with_size(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`shape` with one dimension replaced by any number of others."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def count_over(shape: Shape, dims: Shape) -> int:
    """How many elements a reduction over `dims` makes into one."""
    return math.prod([shape[axis] for axis in dims])


def broadcast_shape(op: str, *shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise RuntimeError(
            f"{op}: shapes {' and '.join(map(str, shapes))} do not broadcast; from the right, sizes must match or be 1"
        ) from None
