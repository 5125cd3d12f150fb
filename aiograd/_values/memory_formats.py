"""The orders in which a tensor's dimensions can be asked to lie in memory."""

from __future__ import annotations

import enum

from aiograd._values.dtypes import Array, Shape


class memory_format(enum.Enum):
    """What `memory_format=` takes."""

    contiguous_format = "contiguous_format"
    preserve_format = "preserve_format"
    channels_last = "channels_last"
    channels_last_3d = "channels_last_3d"

    def __repr__(self) -> str:
        return f"aiograd.{self.name}"


contiguous_format, preserve_format, channels_last, channels_last_3d = memory_format
DIMENSIONS = {channels_last: 4, channels_last_3d: 5}


def slowest_first(op: str, shape: Shape, chosen: memory_format) -> Shape:
    """The dimensions, from the one with the longest stride."""
    if not isinstance(chosen, memory_format) or chosen is preserve_format:
        raise TypeError(f"{op}: memory_format must be contiguous_format or a channels_last one here, got {chosen!r}")
    if chosen is contiguous_format:
        return tuple(range(len(shape)))
    if len(shape) != DIMENSIONS[chosen]:
        raise RuntimeError(f"{op}: {chosen.name} needs {DIMENSIONS[chosen]} dimensions, got shape {shape}")
    return (0, *range(2, len(shape)), 1)


def has_format(array: Array, chosen: memory_format) -> bool:
    if DIMENSIONS.get(chosen, array.ndim) != array.ndim:
        return False
    return array.transpose(slowest_first("is_contiguous", array.shape, chosen)).flags.c_contiguous  # type: ignore[no-any-return]


def format_of(array: Array) -> memory_format:
    return next((each for each in (contiguous_format, *DIMENSIONS) if has_format(array, each)), contiguous_format)
