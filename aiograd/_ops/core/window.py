"""Where a view lies in its base, as strides. Any chain of view ops comes down to one such window."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from aiograd._kernels.adding_at import combine_at
from aiograd._kernels.copying import copied, copy_into, counting, zeros
from aiograd._ops.core.declare import Op
from aiograd._values.dtypes import Array, Shape
from aiograd._values.memory import address, strided


class Window(NamedTuple):
    """Strides and offsets count elements; offsets are from the lowest address that the base touches."""

    span: int
    base_shape: Shape
    base_strides: Shape
    base_offset: int
    shape: Shape
    strides: Shape
    offset: int


def window_of(base: Array, view: Array) -> Window:
    base_strides, strides = (tuple(step // base.itemsize for step in array.strides) for array in (base, view))
    if may_overlap(base.shape, base_strides):
        raise RuntimeError(
            f"a view's history cannot be rebuilt after an inplace write, because its base (shape {base.shape}, "
            f"strides {base_strides}) has elements that share memory; take the view of base.clone()"
        )
    reaches = [(size - 1) * step for size, step in zip(base.shape, base_strides)] if base.size else []
    base_offset = -sum(reach for reach in reaches if reach < 0)
    offset = base_offset + (address(view) - address(base)) // base.itemsize if view.size else 0
    return Window(sum(map(abs, reaches)) + 1, base.shape, base_strides, base_offset, view.shape, strides, offset)


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """Whether two indices may name the same element. Strides count elements."""
    reach = 0
    for step, size in sorted((abs(step), size) for step, size in zip(strides, shape) if size > 1):
        if step <= reach:
            return 0 not in shape
        reach += step * (size - 1)
    return False


def has_repeats(array: Array) -> bool:
    return not array.flags.forc and may_overlap(array.shape, tuple(step // array.itemsize for step in array.strides))


def is_laid_out_as_base(array: Array, window: Window) -> bool:
    strides = tuple([step // array.itemsize for step in array.strides])
    is_alike = array.shape == window.base_shape and strides == window.base_strides
    return is_alike and bool(array.size) and not window.base_offset


def look_through(base: Array, window: Window) -> Array:
    """The window on an array that is laid out as the base, without a copy."""
    memory = base.reshape(-1) if base.flags.c_contiguous else strided(base, (window.span,), [base.itemsize])
    return _view_in(memory, window)


def _frames(like: Array, window: Window) -> tuple[Array, Array]:
    """Zeros laid out like the base, and the window on them."""
    memory = zeros(like, (window.span,))
    return _strided(memory, window.base_offset, window.base_shape, window.base_strides), _view_in(memory, window)


def _view_in(memory: Array, window: Window) -> Array:
    return _strided(memory, window.offset, window.shape, window.strides)


def _strided(memory: Array, offset: int, shape: Shape, strides: Shape) -> Array:
    steps = [step * memory.itemsize for step in strides]
    if type(memory) is np.ndarray and 0 not in shape:  # several times quicker, and it checks the bounds
        return np.ndarray(shape, memory.dtype, memory, offset * memory.itemsize, steps)
    return strided(memory[offset:], shape, steps)


def _read(base: Array, window: Window) -> Array:
    if base.flags.c_contiguous and is_laid_out_as_base(base, window):
        return copied(look_through(base, window))
    frame, view = _frames(base, window)
    copy_into(frame, base)
    return copied(view)


def _scatter(values: Array, window: Window) -> Array:
    if not may_overlap(window.shape, window.strides):
        frame, view = _frames(values, window)
        copy_into(view, values)
        return frame
    memory = zeros(values, (window.span,))
    combine_at(np.add, memory, (_view_in(counting(window.span, memory), window),), values)
    return _strided(memory, window.base_offset, window.base_shape, window.base_strides)


def _write(base: Array, values: Array, window: Window) -> Array:
    frame, view = _frames(base, window)
    copy_into(frame, base)
    copy_into(view, values)
    return frame


read_window: Op = Op("as_strided", _read, base=lambda g, window: scatter_window(g, window), linear=True)
scatter_window: Op = Op("as_strided_scatter", _scatter, values=lambda g, window: read_window(g, window), linear=True)
write_window: Op = Op(
    "as_strided_scatter",
    _write,
    base=lambda g, window: write_window(g, 0, window),
    values=lambda g, window: read_window(g, window),
    linear=True,
)
