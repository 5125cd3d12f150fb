"""Gives an instruction's result the form that the later ones were recorded with. Traced arrays come this way too."""

from __future__ import annotations

import numpy as np

from aiograd._capture.program import Deviation
from aiograd._graph.gradients import fitted
from aiograd._kernels.copying import copy_into
from aiograd._values.dtypes import Array, DType, Shape
from aiograd._values.memory import as_array, strided


def lie_alike(shape: Shape, one: Shape, other: Shape) -> bool:
    """Whether two arrays' strides differ only where that means nothing."""
    return one == other or 0 in shape or all([size == 1 or a == b for size, a, b in zip(shape, one, other)])


def relaid(array: Array, shape: Shape, strides: Shape) -> Array:
    """A copy with these strides."""
    reaches = [(size - 1) * step // array.itemsize for size, step in zip(shape, strides)]
    memory = np.empty_like(array, shape=(sum(map(abs, reaches)) + 1,))
    result = strided(memory[-sum([reach for reach in reaches if reach < 0]) :], shape, strides)
    once = (*[slice(None) if step else slice(1) for step in strides], ...)
    copy_into(result[once], array[once])
    return result


def as_recorded(shape: Shape, strides: Shape, array: Array) -> Array:
    if array.shape != shape:
        raise Deviation("makes a tensor whose shape depends on values")
    return as_array(array) if lie_alike(shape, array.strides, strides) else relaid(array, shape, strides)


def fit(shape: Shape, dtype: DType, grad: Array) -> Array:
    return grad if grad.shape == shape and grad.dtype is dtype else fitted(grad, shape, dtype)
