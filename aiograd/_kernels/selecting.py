"""Reading and writing `x[key]` in pieces, for a key of index arrays, masks and whole slices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from aiograd._kernels.blocks import SMALLEST, host_array
from aiograd._kernels.copying import copy_into
from aiograd._kernels.lines import reduced
from aiograd._kernels.tiles import LONG, blockwise, is_long, spans, spans_of
from aiograd._values.dtypes import Array, Shape, int64
from aiograd._values.memory import extremes

Key: TypeAlias = tuple[Any, ...]
_ALL = slice(None)
# Elements in a piece. Each may miss the cache, or be the first to touch a page.
SCATTERED = 1 << 17


def least(x: Array, dims: Shape, keepdim: bool) -> Array:
    return reduced(lambda x, dims, keepdim: x.min(dims, keepdims=keepdim), np.minimum, x, dims, keepdim)


def greatest(x: Array, dims: Shape, keepdim: bool) -> Array:
    return reduced(lambda x, dims, keepdim: x.max(dims, keepdims=keepdim), np.maximum, x, dims, keepdim)


def range_of(x: Array) -> tuple[Any, Any]:
    """The least and the greatest element, on the host. NaN if there is one."""
    if type(x) is np.ndarray and x.size <= SCATTERED and x.flags.c_contiguous:  # these start up sooner than `min`
        elements = x.ravel()
        return elements[elements.argmin()], elements[elements.argmax()]
    if not is_long(x):
        return extremes(x)
    dims = tuple(range(x.ndim))
    return least(x, dims, False)[()], greatest(x, dims, False)[()]


def count_true(mask: Array) -> int:
    if not is_long(mask):
        return int(np.count_nonzero(mask))
    return sum(int(np.count_nonzero(mask[span])) for span in spans(mask, LONG))


def positions(x: Array, *, by_row: bool = False) -> Array:
    """Where `x` is not 0, as int64: a row for each dimension, or with `by_row` for each element."""
    if not is_long(x, SCATTERED):
        return np.argwhere(x).astype(int64, order="C") if by_row else np.stack(x.nonzero()).astype(int64, copy=False)
    mask = x if x.dtype.kind == "b" else blockwise(np.not_equal, x, 0)
    count, done = count_true(mask), 0
    result = np.empty((count, x.ndim) if by_row else (x.ndim, count), int64)
    for span in spans_of(x.shape, SCATTERED):
        for row, part, own in zip(result.T if by_row else result, span, mask[span].nonzero()):
            np.add(own, part.start or 0, out=row[done : done + len(own)])
        done += len(own)
    return result


class Selection:
    """What `x[key]` names. Making one checks the key as NumPy does, but for the range of its indices."""

    def __init__(self, x: Array, key: Key) -> None:
        self.x = x
        self.shape: Shape
        if len(key) == 1 and key[0].dtype.kind == "b" and key[0].shape == x.shape:
            self.mask, self.shape = key[0], (count_true(key[0]),)
            return
        self.mask, self.x, self.key = None, *_without_masks(x, key)
        self.axes = [axis for axis, entry in enumerate(self.key) if type(entry) is not slice]
        shapes = {self.key[axis].shape for axis in self.axes}
        try:
            self.index_shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        except ValueError:
            x[key]  # NumPy says which do not broadcast
            raise
        # The indices' dimensions take the place of those that they name, or if those are apart, come first.
        self.at = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        others = [size for axis, size in enumerate(self.x.shape) if axis not in self.axes]
        self.shape = (*others[: self.at], *self.index_shape, *others[self.at :])

    def check_range(self) -> None:
        if self.mask is not None or 0 in self.index_shape:
            return
        for axis in self.axes:
            size, (low, high) = self.x.shape[axis], range_of(self.key[axis])
            if low < -size or high >= size:
                raise IndexError(
                    f"index {low if low < -size else high} is out of bounds for axis {axis} with size {size}"
                )

    def pieces(self, elements: int) -> Iterator[tuple[Array, Key, Key]]:
        """In row-major order: a part of `x`, a key into it, and the place of that in the whole selection."""
        if self.mask is not None:
            done = 0
            for span in spans_of(self.mask.shape, elements):
                yield self.x[span], (self.mask[span],), (slice(done, done := done + count_true(self.mask[span])),)
            return
        indices = {axis: np.broadcast_to(self.key[axis], self.index_shape) for axis in self.axes}
        end = self.at + len(self.index_shape)
        for span in spans_of(self.shape, elements):
            others = iter(span[: self.at] + span[end:])
            part = self.x[tuple([_ALL if axis in indices else next(others) for axis in range(self.x.ndim)])]
            key = [indices[axis][span[self.at : end]] if axis in indices else _ALL for axis in range(len(self.key))]
            yield part, tuple(key), span


def _without_masks(x: Array, key: Key) -> tuple[Array, Key]:
    """A view of `x`, and a key into it with the same meaning, that has an entry for each dimension that it uses."""
    entries: list[Any] = []
    whole = x
    for entry in key:
        axis = len(entries)
        if type(entry) is slice or entry.dtype.kind != "b":
            entries.append(entry)
        elif not entry.ndim:
            x = np.expand_dims(x, axis)
            entries.append(positions(entry.reshape(1))[0])
        else:
            if entry.shape != x.shape[axis : axis + entry.ndim]:
                whole[key]  # NumPy says how the mask does not fit
            entries.extend(positions(entry))
    return x, tuple(entries)


def may_be_long(x: Array, key: Key, elements: int) -> bool:
    """A quick bound, which spares small selections the making of a `Selection`."""
    most, axis, shape = x.size, 0, None
    for entry in key:
        if type(entry) is slice:
            axis += 1
        elif entry.dtype.kind == "b":
            axis += entry.ndim
        else:
            most = (most if entry.shape == shape else most * entry.size) // (x.shape[axis] or 1)
            axis, shape = axis + 1, entry.shape
    return most > elements and type(x) is np.ndarray


def take_rows(x: Array, rows: Array) -> Array:
    """`x[rows]`."""
    if type(x) is not np.ndarray or not x.size or rows.size * x.nbytes // len(x) < SMALLEST:
        # Unless they are in row-major order, NumPy's `take` first copies all rows.
        return x.take(rows, 0) if x.flags.c_contiguous or type(x) is not np.ndarray else x[rows]
    low, high = range_of(rows)
    if low < -len(x) or high >= len(x):
        return x[rows]
    result, width = host_array(rows.shape + x.shape[1:], x.dtype), x.size // len(x)
    if width > LONG:
        for at in np.ndindex(rows.shape):
            copy_into(result[at], x[rows[at]])
        return result
    if not x.flags.c_contiguous:
        return _gathered(Selection(x, (rows,)), result)
    # To check the indices itself, NumPy would make a second copy.
    if rows.size <= SCATTERED and result.size <= LONG:
        return x.take(rows, 0, result, "wrap")
    for span in spans_of(rows.shape, min(SCATTERED, LONG // width)):
        x.take(rows[span], 0, result[span], "wrap")
    return result


def _gathered(selection: Selection, result: Array) -> Array:
    for part, key, place in selection.pieces(SCATTERED):
        result[place] = part[key]
    return result


def gathered(x: Array, key: Key) -> Array:
    """`x[key]`."""
    if may_be_long(x, key, SCATTERED) and 0 not in (selection := Selection(x, key)).shape:
        return _gathered(selection, host_array(selection.shape, x.dtype))
    return x[key]


def put_at(target: Array, key: Key, values: Any) -> None:
    """`target[key] = values`. The two must not share memory."""
    if not may_be_long(target, key, SCATTERED):
        target[key] = values
        return
    selection = Selection(target, key)
    spread = np.broadcast_to(values, selection.shape)
    for part, part_key, place in selection.pieces(SCATTERED):
        part[part_key] = spread[place] if np.ndim(values) else values
