"""Both sides of a commit that spans processes: joining a pass, and holding gradients back for somebody else's."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

from aiograd._engine.backward_pass import Pass, Request, current_pass
from aiograd._engine.ledger import Ledger
from aiograd._engine.participants import Participant, settle, tell_all
from aiograd._engine.run import drive, open_pass
from aiograd._lock import LOCK
from aiograd._tensor import Tensor
from aiograd._tensor.requests import backward_request

P = TypeVar("P", bound=Participant)


def running_pass(op: str) -> Pass:
    run = current_pass()
    if run is None:
        raise RuntimeError(f"{op}: no backward pass is running here; call it from a hook or a backward")
    return run


def join_pass(key: Hashable, make_participant: Callable[[], P]) -> P:
    """From inside a pass: take part in its commit. Within one pass, the same `key` gives the same participant."""
    participants = running_pass("join_pass").ledger.participants
    with LOCK:
        if key not in participants:
            participants[key] = make_participant()
        return cast(P, participants[key])


class PassOptions(NamedTuple):
    """How the running pass was called."""

    accumulates: bool  # False under `grad`
    has_inputs: bool
    retain_graph: bool
    create_graph: bool
    priority: float


def pass_options() -> PassOptions:
    request = running_pass("pass_options").request
    has_inputs = request.inputs is not None
    return PassOptions(request.accumulates, has_inputs, request.retain_graph, request.create_graph, request.priority)


class Transaction:
    """Passes that commit together, later, or not at all. It is a `Participant` itself, and tells its own in turn."""

    def __init__(self) -> None:
        self._ledger = Ledger()

    async def backward(
        self,
        roots: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        *,
        returning: Sequence[Tensor] = (),
        retain_graph: bool = False,
        priority: float = 0,
    ) -> list[Tensor | None]:
        """Run a pass and stage its gradients, except those of the leaves in `returning`, which are returned."""
        request = backward_request("backward_async", roots, grads, retain_graph, False, None, priority)
        request.hand_over_to, request.withheld = self._ledger, returning
        return await drive(open_pass(request))  # type: ignore[no-any-return]

    async def prepare(self) -> None:
        await tell_all(self._ledger.participants.values(), "prepare")

    async def commit(self) -> None:
        """Write all that is staged. Committing again writes only what has been staged since."""
        driver = open_pass(Request("commit", [], [], None, True, False, False, is_prepared=True))
        cast(Pass, driver.work).ledger, self._ledger = self._ledger, Ledger()
        await drive(driver)

    async def abort(self) -> None:
        ledger, self._ledger = self._ledger, Ledger()
        await settle(ledger.participants.values(), "abort")
