"""Version counters, which tell that memory has been written to, and keep its writers apart."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter, is_
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from aiograd._atomic.lock import LOCK
from aiograd._atomic.publishing import Action, open_writes, publish
from aiograd._values.dtypes import Array

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


array_of, version_of, _begun_of = attrgetter("_data"), attrgetter("_writes"), attrgetter("begun")


class Version:
    """Shared by all tensors on one piece of memory.

    A reader notes `ended` first and compares it with `begun` last. They are equal only if no write overlapped that
    whole span, whichever thread made it. While the two counts differ, only the thread `writer` may write.
    """

    # Class-level defaults, because every op makes one of these and few are ever written to.
    begun = ended = writer = 0
    aliased = False  # something besides the first tensor may refer to the memory
    stepped = False  # a step has moved the parameter that was on it to other memory
    parameters: list[Any] | None = None  # weak references to the Parameters that may be on it

    def settled(self) -> int:
        """What `begun` is, unless another thread writes now or later."""
        return self.begun and (self.begun if self.writer == get_ident() else self.ended)

    def is_busy(self) -> bool:
        """Whether another thread is in the middle of a write."""
        return self.settled() != self.begun


class _InferenceVersion(Version):
    """Inference tensors count no writes, so the read that saving needs is what refuses them."""

    @property
    def ended(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "an inference tensor has no version counter, so it cannot be saved for backward; "
            "use its .clone(), made outside inference_mode"
        )


INFERENCE: Version = _InferenceVersion()


class Seen(NamedTuple):
    """A tensor's memory at one moment, to tell later whether it has been replaced or written to."""

    tensor: Tensor
    array: Array
    writes: Version
    settled: int

    @classmethod
    def now(cls, tensor: Tensor) -> Seen:
        with LOCK:
            writes = tensor._writes
            return cls(tensor, tensor._data, writes, writes.begun and writes.settled())

    def is_current(self) -> bool:
        tensor, array, writes, settled = self
        return tensor._data is array and tensor._writes is writes and writes.begun == settled

    def is_unwritten(self) -> bool:
        return self.writes.begun == self.settled


class AllSeen:
    """`Seen` for many tensors, in columns: a step reads five for each parameter, and here no Python runs for each."""

    __slots__ = ("arrays", "counts", "tensors", "versions")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.arrays: list[Array] = []
        self.versions: list[Version] = []
        self.counts: list[int] = []

    def add(self, tensors: Collection[Tensor]) -> list[Array]:
        with LOCK:
            arrays, versions = [*map(array_of, tensors)], [*map(version_of, tensors)]
            self.counts += map(Version.settled if open_writes else _begun_of, versions)
        self.tensors += tensors
        self.arrays += arrays
        self.versions += versions
        return arrays

    def are_current(self) -> bool:
        is_same = all(map(is_, map(array_of, self.tensors), self.arrays))
        return is_same and [*map(version_of, self.tensors)] == self.versions and self.are_unwritten()

    def are_unwritten(self) -> bool:
        return [*map(_begun_of, self.versions)] == self.counts


def _tally(versions: Iterable[Version]) -> dict[Version, int]:
    times: dict[Version, int] = {}
    for version in versions:
        if version is not INFERENCE:
            times[version] = times.get(version, 0) + 1
    return times


def _advancing(count: str, times: dict[Version, int]) -> list[Action]:
    return [(setattr, version, count, getattr(version, count) + times[version]) for version in times]


def counting_writes(actions: list[Action], written: Iterable[Version]) -> list[Action]:
    """The actions, between those that begin and end a write on each of the versions, none of which may be busy."""
    times = _tally(written)
    return [*_advancing("begun", times), *actions, *_advancing("ended", times)]


def try_write(
    tensors: Sequence[Tensor], action: Callable[..., object], counted: list[Version], read: Iterable[Seen] = ()
) -> bool:
    """Run `action` on the tensors' arrays as one write to each, outside the lock, and add the versions to `counted`.

    False, with nothing done, if another thread is writing to one, or something that was `read` has moved. Not a
    context manager, whose exit Ctrl-C can skip: a write that never ended would hold up every later one.
    """
    key, thread = object(), get_ident()
    try:
        with LOCK:
            versions, arrays = [each._writes for each in tensors], [each._data for each in tensors]
            if any(map(Version.is_busy, versions)) or not all(map(Seen.is_current, read)):
                return False
            times = _tally(versions)
            for version in times:
                version.writer = thread
            publish([*_advancing("begun", times), (open_writes.__setitem__, key, (times, thread))])
        counted += versions
        action(*arrays)
    finally:
        try:
            _end(key)
        except BaseException:
            _end(key)
            raise
    return True


def _end(key: object) -> None:
    """Without the lock, which somebody who waits for this write may hold."""
    if key in open_writes:
        publish([*_advancing("ended", open_writes[key][0]), (open_writes.pop, key)])


def _end_writes_of_lost_threads() -> None:
    """They would never end in a forked child."""
    for key, (_, thread) in open_writes.copy().items():
        if thread != get_ident():
            _end(key)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_writes_of_lost_threads)
