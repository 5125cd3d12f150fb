"""One backward pass, as the work that a driver runs and that hooks and Functions find themselves inside."""

from __future__ import annotations

import contextvars
import itertools
import traceback
from collections.abc import Coroutine, Iterator
from typing import Any

from aiograd._atomic import LOCK, publish
from aiograd._backward.ledger import Ledger
from aiograd._backward.participants import settle
from aiograd._backward.request import Request
from aiograd._backward.sprint import Sprint
from aiograd._backward.state import PassState
from aiograd._graph.base import grad_holder_for
from aiograd._graph.hooks import Hooks
from aiograd._graph.node import Node, name_of
from aiograd._graph.saved import Freed, modified_error
from aiograd._scheduler import Instrument, PassInfo, Work, add_note, current_work, tell
from aiograd._values.devices import CPU
from aiograd._values.dtypes import Array
from aiograd._values.mode import Mode, set_mode
from aiograd._values.quiet import quiet
from aiograd._values.routines import HEAVY, Place

_ids = itertools.count(1)
_EMPTY = Ledger()


def current_pass() -> Pass | None:
    return _nearest_pass(current_work())


def _nearest_pass(work: Work | None) -> Pass | None:
    while work is not None and not isinstance(work, Pass):
        work = work.parent
    return None if work is None or work.finished else work


class Pass(Work):
    """Until `committed`, all that it would change is in its `ledger`, and is dropped if it stops.

    Its gradients in flight are first in `sprint`, and then, if it needs a plan, in `state`. They are bare arrays,
    unless `as_tensors`.
    """

    is_pass = True
    committed = False
    ledger = _EMPTY
    freed: Freed | None = None
    sprint: Sprint | None = None
    state: PassState | None = None
    captured: dict[Node, Array | None] | None = None  # what `grad` will return

    def __init__(self, request: Request) -> None:
        Work.__init__(self, request.op, request.roots[0]._out_device if request.roots else CPU, request.priority)
        self.id = next(_ids)
        self.request = request
        self.as_tensors = request.create_graph or self.mode.transforms
        if self.as_tensors and self.mode.saved_hooks is not None:
            self.least_place = Place.USER_THREAD  # any rule may call the pack hook
        elif self.mode.interpreters and any(each.hides(x) for each in self.mode.interpreters for x in request.grads):
            self.least_place = Place.KERNEL_THREAD  # a node's cost is that of one example
        self._holder_of = grad_holder_for(self.mode)
        if request.prepared is not None:
            self.ledger, self.is_exempt = request.prepared, True

    def set_up(self) -> None:
        """The part of starting that need not be in the caller's first turn of the loop."""
        request = self.request
        self.freed = None if request.retain_graph else Freed()
        self.ledger = request.prepared or Ledger(request.create_graph, self._holder_of)
        self.scratch: dict[object, Any] = {}  # for hooks and nodes that keep something per pass

    def report_start(self, instruments: tuple[Instrument, ...]) -> None:
        outer = self.enclosing_pass()
        self.info = PassInfo(self.id, self.op, self.priority, None if outer is None else outer.id)
        tell(instruments, "pass_started", self.info)

    def report_end(self, error: BaseException | None) -> None:
        tell(self.instruments, "pass_finished", self.info, self.outcome, error)

    def enclosing_pass(self) -> Pass | None:
        return _nearest_pass(self.parent)

    def runs_nodes_in_full(self) -> bool:
        """Whether even a built-in node without hooks needs a routine."""
        return bool(self.as_tensors or self.mode.anomaly or self.instruments)

    def calls_hooks(self, hooks: Hooks | None) -> bool:
        """Whether this pass reaches the node that has these tensor hooks."""
        if Hooks not in self.scratch:
            assert self.state is not None
            self.scratch[Hooks] = {node._ensure_extras().tensor_hooks for node in self.state.with_extras}
        return hooks in self.scratch[Hooks]

    def user_mode(self) -> Mode:
        following = tuple([each for each in self.mode.interpreters if each.follows_passes])
        return self.mode.replace(grad=self.request.create_graph, inference=False, watched=True, interpreters=following)

    def kernel_context(self) -> contextvars.Context:
        if not self.as_tensors:
            return quiet()
        context = self.user_context()
        for variable, value in quiet().items():
            context.run(variable.set, value)
        context.run(set_mode, self.user_mode().replace(watched=False))
        return context

    def try_commit(self) -> bool:
        """Publish every `.grad`, unless the pass is halted or heavy sums are left to do."""
        return self.kernel_context().run(self._try_commit)

    def _try_commit(self) -> bool:
        given = {} if self.as_tensors else self.request.given
        for writes in given:
            if writes.begun != given[writes]:
                raise modified_error(self.op, "the gradient that it was given", writes, given[writes])
        with LOCK:
            actions = None if self.halted else self.ledger.commit.actions(HEAVY, given)
            if actions is not None:
                publish([*actions, (setattr, self, "committed", True)])
        return self.committed

    def annotate(self, error: BaseException, subject: Node | None) -> None:
        """Say where the error arose: on itself, or on the first error if there has been one."""
        first, where = self.error, "" if subject is None else f" in {name_of(subject)}"
        if first is error and subject is not None:
            add_note(error, f"raised{where} during a backward pass")
            extras = subject._as_output()[0]._extras
            if extras is not None and extras.call_site is not None:
                add_note(error, f"{name_of(subject)} was made by this forward call:\n{extras.call_site}")
        elif first is not None and first is not error:
            add_note(
                first, f"the same pass later failed{where} with {traceback.format_exception_only(error)[0].strip()}"
            )

    def discard(self) -> Iterator[None]:
        self.request.roots, self.request.grads, self.captured = [], [], None
        for holder in self.sprint, self.state, self.ledger.commit:
            if holder is not None:
                yield from holder.discard()

    def clean_up(self) -> Coroutine[Any, Any, None] | None:
        return self.tell_outcome() if self.ledger.participants else None

    def tell_outcome(self) -> Coroutine[Any, Any, None]:
        """It takes the participants from the ledger, so that each hears one outcome, once."""
        participants, self.ledger.participants = self.ledger.participants, {}
        return settle(list(participants.values()), "commit" if self.committed else "abort")

    def finish(self, error: BaseException | None) -> None:
        Work.finish(self, error)
        if self.freed is not None:
            self.freed.outcome = self.outcome
        request, self.ledger, self.scratch = self.request, _EMPTY, {}
        del self._holder_of
        request.inputs = request.make_result = request.hand_over_to = request.prepared = None
        request.withheld = ()
        if self.state is not None:
            self.state.wanted = None
            self.state.with_extras.clear()
