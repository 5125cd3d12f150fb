"""What can happen to a value between being saved in forward and being used in backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiograd._atomic import Version
from aiograd._values.routines import UserCall

if TYPE_CHECKING:
    from aiograd._graph.pins import Pins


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


class Packed:
    """What a pack hook made of a saved tensor, with the hook that turns it back. Both hooks run under `pins`."""

    __slots__ = ("__weakref__", "payload", "pins", "unpack")
    payload: Any

    def __init__(self, unpack: Callable[[Any], Any], pins: Pins) -> None:
        self.unpack = unpack
        self.pins = pins

    def fetch(self) -> UserCall:
        """The call of the unpack hook."""
        return UserCall(self.unpack, self.payload, prepare=self.pins.enter)


def modified_error(node_name: str, what: str, version: Version, expected: int) -> RuntimeError:
    return RuntimeError(
        f"{node_name} needs {what} as it was in the forward pass, but it has been modified by an inplace operation "
        f"(it is at version {version.begun}; version {expected} was saved). Use the out-of-place op, or write to a "
        ".clone(). To update weights while passes are in flight, use optimizer.step_async()."
    )
