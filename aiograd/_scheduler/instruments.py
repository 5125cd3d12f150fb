"""The interface through which profilers and tracers see passes and other work."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import NamedTuple

from aiograd._values.devices import Device

_log = logging.getLogger("aiograd")


class PassInfo(NamedTuple):
    """A pass, as instruments see it."""

    id: int
    op: str  # the call that started it, such as "backward_async"
    priority: float
    parent_id: int | None


class NodeRun(NamedTuple):
    """One node's run, hooks included. The times are `time.perf_counter()` readings."""

    name: str
    device: Device
    start: float
    end: float
    awaited: bool  # it waited for async user code, so other nodes may overlap it
    completed: bool  # False if the pass failed or was cancelled first


class WorkRun(NamedTuple):
    """An `offload` call, an awaited step or load, or a transaction's commit, with its waits."""

    name: str  # such as "offload forward" or "Adam.step_async"
    device: Device
    start: float
    end: float
    completed: bool


class Instrument:
    """Subclass this and give it to `Engine.add_instrument`.

    The methods run in the middle of passes, on any thread, so they must be quick and thread-safe. An exception
    from one is logged and does not reach the pass.
    """

    def pass_started(self, info: PassInfo) -> None:
        """Called in the context of the code that started the pass."""

    def node_finished(self, info: PassInfo, node: NodeRun) -> None:
        """Called once for each node that was started."""

    def pass_finished(self, info: PassInfo, outcome: str, error: BaseException | None) -> None:
        """`outcome` is "finished", "failed" or "cancelled"."""

    def work_finished(self, work: WorkRun) -> None:
        """Called once for all work that is not a pass."""


def tell(instruments: Iterable[Instrument], event: str, *args: object) -> None:
    for instrument in instruments:
        try:
            getattr(instrument, event)(*args)
        except Exception:
            _log.exception("%r failed in %s", instrument, event)
