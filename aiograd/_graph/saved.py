"""What can happen to a value between being saved in forward and being used in backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from aiograd._atomic.version import Version


class Freed:
    """Stands where a node's saved values were. One per pass, which later fills in how it ended."""

    __slots__ = ("outcome",)

    def __init__(self) -> None:
        self.outcome = "running"

    def error(self, node_name: str) -> RuntimeError:
        culprit = "an earlier pass" if self.outcome == "finished" else f"a {self.outcome} pass"
        return RuntimeError(
            f"{node_name} cannot run a second time: {culprit} freed the tensors that it saved. "
            "Run the forward pass again, or give the earlier backward or grad call retain_graph=True."
        )


class Origin(weakref.ref[Any]):
    """The tensor that a pack hook was given and, while that lives, the array and version counter it had then."""

    __slots__ = ("array", "version")
    array: Any
    version: Version

    def forget(self) -> None:
        self.array = None


class Packed:
    """What a pack hook made of a saved tensor, with the hook that turns it back."""

    __slots__ = ("origin", "payload", "unpack")

    def __init__(self, payload: Any, unpack: Callable[[Any], Any], origin: Origin) -> None:
        self.origin = origin
        self.payload = payload
        self.unpack = unpack


def modified_error(node_name: str, what: str, version: Version, expected: int) -> RuntimeError:
    return RuntimeError(
        f"{node_name} needs {what} as it was in the forward pass, but it has been modified by an inplace operation "
        f"(it is at version {version.begun}; version {expected} was saved). Use the out-of-place op, or write to a "
        ".clone(). To update weights while passes are in flight, use optimizer.step_async()."
    )
