"""Keeps code on the arrays that it first read, whatever steps land while it runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from aiograd._atomic import Version
from aiograd._graph.base import OwnRef, own_memory
from aiograd._graph.saved import modified_error
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Interpreter, Memory, Write
from aiograd._values.mode import change_mode, current_mode, interpreting

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

T = TypeVar("T")


class Pin(OwnRef):
    """A tensor and, while that lives, the memory that it had."""

    __slots__ = ("array", "is_split", "settled", "version")
    array: Array
    version: Version
    settled: int  # the version's count then, less the pinned code's own writes
    is_split: bool  # the code has had to write to newer memory than it read, so no one array is what it used

    def forget(self) -> None:
        self.array = None

    def holds(self, tensor: Tensor) -> bool:
        """Not once the tensor has changed its shape or dtype, or a commit has swapped the array of a `.grad`."""
        array, pinned = tensor._data, self.array
        if array is pinned:
            return True
        if tensor._writes is self.version:
            return self.version.begun == self.settled
        return array.shape == pinned.shape and array.dtype == pinned.dtype and type(array) is type(pinned)


class Pins(Interpreter):
    """A pinned tensor stands for the same memory until the code under this gives it other memory itself.

    Writes in place are not hidden, but `expected` tells somebody else's from the code's own.

    Args:
        grows: pin every tensor as it is first used.
    """

    def __init__(self, earlier: Pins | None = None, *, grows: bool = True) -> None:
        self._pins: dict[int, Pin] = {} if earlier is None else earlier._living()
        self._grows = grows
        self.own_writes: dict[Version, int] = {}

    def run(self, function: Callable[..., T], *args: Any) -> T:
        with interpreting(self):
            return function(*args)

    def resumed(self) -> Pins:
        """For code that goes on much later. It is spared the steps since, and sees what was assigned to `.data`."""
        later = Pins(grows=False)
        for pin in self._pins.copy().values():
            if (tensor := pin()) is not None and (tensor._writes is pin.version or pin.version.stepped):
                later._pins[id(tensor)] = pin
        return later

    def enter(self) -> None:
        """For the rest of a context that is about to run one call of user code."""
        change_mode(interpreters=(*current_mode().interpreters, self))

    def close(self, _: object = None) -> None:
        """Let go. A task that was started under this inherits it, and must not read old weights for ever."""
        self._pins, self._grows = {}, False

    def close_with(self, owner: object) -> None:
        self._owner = weakref.ref(owner, self.close)

    def add(self, tensor: Tensor, memory: Memory) -> Pin:
        pin = self._pins[id(tensor)] = Pin(tensor, Pin.forget)
        pin.array, pin.version = _, version = memory
        pin.settled, pin.is_split = version.settled() - self.own_writes.get(version, 0), False
        return pin

    def find(self, tensor: Tensor) -> Pin | None:
        pin = self._pins.get(id(tensor))
        return pin if pin is not None and pin() is tensor else None

    def expected(self, pin: Pin) -> int:
        """What `begun` is if nobody else has written since the pinning."""
        return -1 if pin.is_split else pin.settled + self.own_writes.get(pin.version, 0)

    def check_unwritten(self, tensor: Tensor, op: str) -> None:
        """Raise if somebody else has written to a pinned tensor."""
        if (pin := self.find(tensor)) is not None and pin.version.begun != self.expected(pin):
            raise modified_error(op, f"an input of shape {tensor._data.shape}", pin.version, self.expected(pin))

    def _living(self) -> dict[int, Pin]:
        return {key: pin for key, pin in self._pins.copy().items() if pin() is not None}

    def operand(self, proceed: Callable[[Tensor], Memory], tensor: Tensor) -> Memory:
        pin = self._pins.get(id(tensor))
        if pin is not None and pin() is tensor:
            return (pin.array, pin.version) if pin.holds(tensor) else proceed(tensor)
        memory = proceed(tensor)
        if self._grows:
            self.add(tensor, memory)
        return memory

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        targets = write.targets
        try:
            proceed(write)
        finally:
            for version in write.counted:
                self.own_writes[version] = self.own_writes.get(version, 0) + 1
        self.follow(targets, write)

    def follow(self, targets: Sequence[Tensor], write: Write) -> None:
        """After a write, each target stands for the memory that holds what was written."""
        for target, written in zip(targets, write.targets):
            if (pin := self.find(target)) is not None and pin.version not in write.counted:
                self.add(target, own_memory(written)).is_split = bool(write.counted)
