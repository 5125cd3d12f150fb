"""Parameters on one memory, such as `Parameter(weight.t())`, which a step has to update and move together.

Each version counter lists the Parameters that have been put on its memory. That only says where to look: an entry
may be out of date, or on another part of the memory, so addresses decide.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from aiograd._atomic import INFERENCE, LOCK, Version
from aiograd._graph.base import OwnRef
from aiograd._values.dtypes import Array
from aiograd._values.memory import address, is_host, strided

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


_is_parameter = attrgetter("_is_parameter")


def _parameters_on(version: Version) -> list[OwnRef]:
    return vars(version).setdefault("parameters", [])  # type: ignore[no-any-return]


def note_parameter(tensor: Tensor) -> None:
    """Call it once a tensor, which may be a Parameter, has been put on some memory."""
    if tensor._is_parameter and tensor._writes is not INFERENCE:
        with LOCK:
            listed = _parameters_on(tensor._writes)
            listed.append(OwnRef(tensor))
            if len(listed).bit_count() == 1:  # seldom, since a flat buffer may have thousands
                listed[:] = map(OwnRef, {each: None for each in _alive(listed) if each._writes.parameters is listed})


def _alive(listed: list[OwnRef]) -> list[Tensor]:
    return [tensor for reference in listed if (tensor := reference()) is not None]


def version_beside(version: Version) -> Version:
    """Another counter for the same memory, which does not see the first one's writes."""
    other = Version()
    other.aliased = version.aliased = True
    if version is not INFERENCE:
        other.parameters = _parameters_on(version)
    return other


class Span(NamedTuple):
    """The addresses from an array's first byte to just after its last."""

    start: int
    stop: int

    @classmethod
    def of(cls, array: Array) -> Span:
        reaches, first = [(size - 1) * step for size, step in zip(array.shape, array.strides)], address(array)
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return cls(first + below, first + above + array.itemsize)


def _owner(tensor: Tensor) -> object:
    """The same for all tensors that can overlap, and far quicker to find than an address."""
    if tensor._device._off_host:
        return tensor._device if tensor._device.is_cuda else tensor._writes  # all blanks have the same addresses
    array = tensor._data
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def tied_sets(tensors: Collection[Tensor]) -> Iterator[list[Tensor]]:
    """The sets of two or more that overlap in memory, among these and the Parameters that are on their memory."""
    if not [each for each in tensors if each._writes.aliased or each._data.base is not None]:  # as after a step
        return
    candidates = dict.fromkeys(tensors)
    for listed in {id(each._writes.parameters): each._writes.parameters for each in tensors}.values():
        if listed:
            candidates.update(dict.fromkeys(_alive(listed)))
    by_owner: dict[int, list[Tensor]] = {}
    for tensor in candidates:
        by_owner.setdefault(id(_owner(tensor)), []).append(tensor)
    for neighbours in by_owner.values() if len(by_owner) < len(candidates) else ():
        yield from (tied for tied in _overlapping(neighbours) if len(tied) > 1)


def _overlapping(tensors: list[Tensor]) -> list[list[Tensor]]:
    spans = {tensor: Span.of(tensor._data) for tensor in tensors if tensor._data.size}
    runs: list[list[Tensor]] = []
    reached = 0
    for tensor in sorted(spans, key=spans.__getitem__):
        if spans[tensor].start >= reached:
            runs.append([])
        runs[-1].append(tensor)
        reached = max(reached, spans[tensor].stop)
    return runs


def copied_together(arrays: Sequence[Array]) -> list[Array]:
    """Copies that overlap each other as the arrays do."""
    spans = list(map(Span.of, arrays))
    start, stop = min(span.start for span in spans), max(span.stop for span in spans)
    memory = np.zeros_like(arrays[0], np.uint8, shape=stop - start)
    copies = [_laid_over(memory, address(array) - start, array) for array in arrays]
    for copy, array in zip(copies, arrays):
        copy[...] = array
    return copies


def _laid_over(memory: Array, offset: int, like: Array) -> Array:
    if is_host(memory):
        return np.ndarray(like.shape, like.dtype, memory, offset, like.strides)
    return strided(memory[offset : offset + like.itemsize].view(like.dtype), like.shape, like.strides)


def version_for(tensors: Sequence[Tensor]) -> Version:
    """The counter of the new memory to which a step is moving these tensors."""
    version = Version()
    version.begun = version.ended = tensors[0]._writes.begun + 1
    version.aliased = len(tensors) > 1
    version.parameters = [*map(OwnRef, filter(_is_parameter, tensors))]
    return version
