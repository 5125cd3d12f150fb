"""Both sides of a commit that spans processes: joining a pass, and holding gradients back for somebody else's."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

from aiograd._atomic import LOCK, publish
from aiograd._backward import (
    Ledger,
    Participant,
    Pass,
    Request,
    current_pass,
    phases_of,
    run_pass_async,
    settle,
    tell_all,
)
from aiograd._scheduler import LoopDriver, is_own_cancel, run_awaited, run_to_end
from aiograd._tensor import Tensor
from aiograd._tensor.requests import backward_request
from aiograd._values.devices import CPU
from aiograd._values.quiet import quiet
from aiograd._values.routines import HEAVY, Routine, run_here

__all__ = ["PassOptions", "Transaction", "is_own_cancel", "join_pass", "pass_options", "run_to_end", "running_pass"]

P = TypeVar("P", bound=Participant)


def running_pass(op: str) -> Pass:
    running = current_pass()
    if running is None:
        raise RuntimeError(f"{op}: no backward pass is running here; call it from a hook or a backward")
    return running


def join_pass(key: Hashable, make_participant: Callable[[], P]) -> P:
    """From inside a pass: take part in its commit. Within one commit, the same `key` gives the same participant."""
    running = running_pass("join_pass")
    participants = (running.request.hand_over_to or running.ledger).participants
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
        self.committed = False
        self._ledger = Ledger()
        self._state = "open"

    @property
    def participants(self) -> list[Participant]:
        """Those that have joined its passes."""
        return list(self._ledger.participants.values())

    @property
    def is_empty(self) -> bool:
        """Whether a commit would do nothing."""
        ledger = self._ledger
        return not (_cost(ledger) or ledger.participants or ledger.has_user_code())

    def _require(self, op: str, *states: str) -> None:
        if self._state not in states:
            raise RuntimeError(f"{op}: this transaction is {self._state}; start a new one")

    @contextmanager
    def _spoilt_by_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._state = "spoilt by a step that did not finish"
            raise

    async def backward(
        self,
        roots: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        *,
        returning: Sequence[Tensor] = (),
        retain_graph: bool = False,
        priority: float = 0,
    ) -> list[Tensor | None]:
        """Run a pass and stage its gradients, except those of the leaves in `returning`, which are returned.

        If the pass fails, the transaction can only be aborted: its participants may hold a part of that pass.
        """
        self._require("backward", "open")
        request = backward_request("backward_async", roots, grads, retain_graph, False, None, priority)
        request.hand_over_to, request.withheld = self._ledger, returning
        with self._spoilt_by_failure():
            return await run_pass_async(request)  # type: ignore[no-any-return]

    async def prepare(self) -> None:
        """Do the sums now, which also finds a gradient that no longer fits its tensor."""
        self._require("prepare", "open")
        self._state, participants = "prepared", self.participants
        with self._spoilt_by_failure():
            if _cost(self._ledger) > HEAVY:
                await run_awaited("prepare", CPU, 0, _adding_up(self._ledger))
            else:
                quiet().run(run_here, _adding_up(self._ledger), "prepare")
            if participants:
                await tell_all(participants, "prepare")

    async def commit(self) -> None:
        """Write all that is staged, once. After an error, `committed` says whether that came from a later hook."""
        if self.committed:
            return
        self._require("commit", "open", "prepared")
        if self._commit_at_once():
            return
        request = Request("commit", [], [])
        request.prepared = self._ledger
        driver = LoopDriver(committing := Pass(request))
        self._ledger, self._state = Ledger(), "over"
        try:
            await driver.drive(phases_of(committing, driver))
        finally:
            self.committed = committing.committed

    def _commit_at_once(self) -> bool:
        """If only a few arrays are left to swap in, a pass to do it would cost more than the commit."""
        ledger = self._ledger
        if self._state != "prepared" or ledger.participants or ledger.has_user_code() or _cost(ledger) > HEAVY:
            return False
        with LOCK:
            actions = quiet().run(ledger.commit.actions, HEAVY)
            if actions is not None:
                quiet().run(publish, actions)
                self._ledger, self._state, self.committed = Ledger(), "over", True
        return self.committed

    async def abort(self) -> None:
        """Drop all that is staged."""
        participants, self._ledger, self._state = self.participants, Ledger(), "over"
        if participants:
            await settle(participants, "abort")


def _cost(ledger: Ledger) -> int:
    return sum(commit.cost() for commit in (ledger.commit, ledger.commit.adopted) if commit is not None)


def _adding_up(ledger: Ledger) -> Routine[None]:
    yield from ledger.commit.merge_adopted()
    yield from ledger.commit.prepare()
