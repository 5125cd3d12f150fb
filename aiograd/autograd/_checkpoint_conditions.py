"""What both kinds of checkpoint need to run a function again as it first ran."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from aiograd._atomic.version import INFERENCE, Version
from aiograd._graph.base import edge_of, requires_grad, wrap
from aiograd._graph.saved import modified_error
from aiograd._ops.core.generator import DrawRecorder, DrawReplayer
from aiograd._tensor import Tensor
from aiograd._values.dtypes import Array
from aiograd._values.mode import changed_mode, current_mode


class _Read(NamedTuple):
    tensor: weakref.ref[Tensor]
    array: Array
    version: Version
    expected: int


class Conditions:
    """What a function met the first time and must meet again: its random draws, and the arrays of what it read."""

    def __init__(self, replay_draws: bool) -> None:
        self._draws = DrawRecorder(current_mode().draws) if replay_draws else None
        self._reads: dict[int, _Read] = {}
        self.read_a_differentiable = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, this = current_mode(), weakref.ref(self)

        def forget(key: int, _: object) -> None:
            if (conditions := this()) is not None:
                conditions._reads.pop(key, None)

        def note(tensor: Tensor) -> Tensor:
            used = tensor if outer.substitute is None else outer.substitute(tensor)
            key, writes, conditions = id(tensor), used._writes, this()
            if conditions is not None and key not in conditions._reads and writes is not INFERENCE:
                conditions.read_a_differentiable |= requires_grad(tensor)
                # Forgotten when the tensor dies, which is how intermediate results drop out.
                reference = weakref.ref(tensor, partial(forget, key))
                conditions._reads[key] = _Read(reference, used._data, writes, writes.ended)
            return used

        own_writes: list[Version] = []
        with changed_mode(substitute=note, draws=self._draws or outer.draws, own_writes=own_writes):
            yield
        if outer.own_writes is not None:
            outer.own_writes.extend(own_writes)
        # What the function itself writes to, such as running statistics, cannot be held to its first value.
        self._reads = {key: read for key, read in self._reads.copy().items() if read.version not in own_writes}

    @contextmanager
    def replaying(self) -> Iterator[None]:
        reads, used = self._reads, []

        def as_first_read(tensor: Tensor) -> Tensor:
            read = reads.get(id(tensor))
            if read is None or read.tensor() is not tensor:
                return tensor
            used.append(read)
            # Always a stand-in, since the tensor's array may be replaced at any moment.
            stand_in, level = wrap(read.array, tensor._device, edge_of(tensor), read.version), current_mode().dual_level
            if level is not None:
                level.attach(stand_in, level.tangent_of(tensor))
            return stand_in

        draws = None if self._draws is None else DrawReplayer(self._draws)
        try:
            with changed_mode(grad=True, substitute=as_first_read, draws=draws):
                yield
        finally:
            for read in used:
                if read.version.begun != read.expected:
                    what = f"a tensor of shape {read.array.shape} that its function reads"
                    raise modified_error("checkpoint", what, read.version, read.expected)
