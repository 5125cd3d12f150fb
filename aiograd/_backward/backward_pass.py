"""One backward pass: its state machine put to work in lanes, and what it leaves to commit."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from aiograd._atomic import LOCK, publish
from aiograd._backward.gradients import for_user, is_sole_holder, size_of
from aiograd._backward.ledger import Ledger
from aiograd._backward.pass_lane import PassLane
from aiograd._backward.request import Request
from aiograd._backward.sprint import Sprint, leads_only_to
from aiograd._backward.state import PassState
from aiograd._graph.base import TensorBase, wrap
from aiograd._graph.hooks import Hooks
from aiograd._graph.node import Node
from aiograd._graph.saved import Freed, modified_error
from aiograd._scheduler.engine import Engine
from aiograd._scheduler.instruments import Instrument, PassInfo, tell
from aiograd._scheduler.work import Work, current_work
from aiograd._values.devices import CPU, Device
from aiograd._values.dtypes import Array
from aiograd._values.errors import Cancelled
from aiograd._values.memory import copy_to
from aiograd._values.mode import Mode, set_mode
from aiograd._values.quiet import quiet
from aiograd._values.steps import HEAVY, Place, Steps, place_for

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

_ids = itertools.count(1)
_SPENT = Ledger()
_CANCELS = (asyncio.CancelledError, Cancelled, KeyboardInterrupt)
_MOST_ROOTS_TO_SPRINT = 64  # a sprint takes in its roots without a break


def _on_device_of(root: Node, grad: Tensor | None) -> Tensor | None:
    """An implied gradient is made on the host, so that the caller's thread launches nothing."""
    return grad if grad is None or grad._device is root._out_device else wrap(grad._data, root._out_device)


def _to_reach(inputs: Sequence[Node]) -> set[Node]:
    """As in PyTorch, asking for one output of a node calls the hooks of all its outputs, which the node does."""
    owners = [node._as_output()[0] for node in inputs]
    return {*inputs, *(owner for owner in owners if owner._extras is not None and owner._extras.of_outputs)}


@functools.cache
def _unplanned_state(home: Device) -> PassState:
    """Empty, and shared by all passes that have not been planned, since many never are."""
    return PassState(home)


def current_pass() -> Pass | None:
    return _nearest_pass(current_work())


def _nearest_pass(work: Work | None) -> Pass | None:
    while work is not None and not isinstance(work, Pass):
        work = work.parent
    return None if work is None or work.finished else work


class Pass(Work):
    is_pass = True
    lanes: list[PassLane]  # type: ignore[assignment]

    instruments: tuple[Instrument, ...] = ()
    captured: dict[Node, Array | None] | None = None  # what `grad` will return
    sprint: Sprint | None = None
    plans_first = False  # for whoever must know the whole graph before any of it runs
    planned = False
    outcome = "running"
    result: Any = None
    _done_in_closed_lanes = 0

    def __init__(self, request: Request, engine: Engine, *, blocking: bool) -> None:
        home = request.roots[0]._out_device if request.roots else CPU
        self.state = _unplanned_state(home)
        Work.__init__(self, engine, home, request.priority)
        self.id = next(_ids)
        self.request = request
        self.blocking = blocking
        mode = self.mode
        self.as_tensors = as_tensors = request.create_graph or mode.transforms
        self.step_by_step = as_tensors or mode.anomaly
        if as_tensors and mode.saved_hooks is not None:
            self.least_place = Place.USER_THREAD  # any rule may call the pack hook
        self.freed = None if request.retain_graph else Freed()
        self.ledger = Ledger(request.create_graph)
        if not request.accumulates:
            self.captured = dict.fromkeys(request.inputs or ())
        self.scratch: dict[object, Any] = {}  # for hooks and nodes that keep something per pass

    def _make_lane(self, device: Device) -> PassLane:
        return PassLane(self, self.state.devices[device])

    @property
    def done(self) -> int:
        return self._done_in_closed_lanes or sum(lane.done for lane in self.lanes)

    def enter(self, loop: asyncio.AbstractEventLoop | None, instead_of: Work | None = None) -> None:
        """Become known to the engine, which may refuse, and to the enclosing work."""
        if instead_of is None:
            self.engine._enter(self, loop, self.request.op, exempt=self.request.is_prepared)
        else:
            self.engine._replace(instead_of, self)
        self.join_parent()
        self.instruments = self.engine._instruments
        if self.instruments:
            self.step_by_step = True
            outer = self.enclosing_pass()
            self.info = PassInfo(self.id, self.request.op, self.priority, None if outer is None else outer.id)
            tell(self.instruments, "pass_started", self.info)

    def leave(self, error: BaseException | None) -> None:
        self.outcome = "finished" if error is None else "cancelled" if isinstance(error, _CANCELS) else "failed"
        if self.freed is not None:
            self.freed.outcome = self.outcome
        self.engine._leave(self, self.outcome)
        if self.instruments:
            tell(self.instruments, "pass_finished", self.info, self.outcome, error)

    def enclosing_pass(self) -> Pass | None:
        return _nearest_pass(self.parent)

    def calls_hooks(self, hooks: Hooks | None) -> bool:
        """Whether this pass reaches the node that has these tensor hooks."""
        if Hooks not in self.scratch:
            self.scratch[Hooks] = {node._ensure_extras().tensor_hooks for node in self.state.with_extras}
        return hooks in self.scratch[Hooks]

    def user_mode(self) -> Mode:
        grad = self.request.create_graph
        return self.mode.replace(
            grad=grad,
            inference=False,
            watched=True,
            interpreters=tuple(each for each in self.mode.interpreters if each.follows_passes),
        )

    def kernel_context(self) -> contextvars.Context:
        if not self.as_tensors:
            return quiet()
        context = self.user_context()
        for variable, value in quiet().items():
            context.run(variable.set, value)
        context.run(set_mode, self.user_mode().replace(watched=False))
        return context

    def start(self) -> Steps[None]:
        """Sprint as far as that goes, and plan the rest."""
        request, home = self.request, self.lanes[0]
        for root in request.roots:
            if root._out_device.is_cuda:
                yield Place.KERNEL_THREAD
                request.grads = list(map(_on_device_of, request.roots, request.grads))
                break
        # From here on only the pass holds the graph, so one that the caller has dropped is freed as the pass goes.
        roots, request.roots, root = request.roots, [], None  # type: ignore[assignment]
        grads = [grad if self.as_tensors or grad is None else grad._data for grad in request.grads]
        request.grads = []
        if not (self.plans_first or self.step_by_step or len(roots) > _MOST_ROOTS_TO_SPRINT) and (
            request.inputs is None or leads_only_to(request.inputs, roots)
        ):
            sprint = self.sprint = Sprint(home.device)
            going = sprint.start(roots, grads)
            del roots, grads
            at_leaf = self.ledger.accumulate if self.captured is None else self.captured.__setitem__
            try:
                yield from sprint.run(self.freed, at_leaf) if going else ()
            except Exception as error:
                self.fail(error, sprint.node)
                return
            if sprint.is_over():
                return
            roots, grads = sprint.take_frontier()
        wanted = None if request.inputs is None else _to_reach(request.inputs)
        options = {"split_by_device": not self.blocking, "deterministic": self.engine.deterministic}
        self.state = PassState(home.device, wanted, **options)
        home.state = self.state.home
        for _ in self.state.plan(roots, grads):
            yield Place.LOOP
        self.planned = True
        if len(self.state.devices) > 1:
            self.lanes = [*self.lanes, *map(self._make_lane, list(self.state.devices)[1:])]
            self.wake()

    def release(self, node: Node) -> None:
        if self.freed is not None:
            node._release(self.freed)

    def result_cost(self) -> int:
        captured, cost = self.captured or {}, 0
        for node in captured:
            if node._out_device.is_cuda or cost > HEAVY:
                return 2 * HEAVY
            cost += 1_000 if is_sole_holder(captured, node) else 1_000 + size_of(captured[node])
        return cost

    def collect_result(self) -> Steps[None]:
        """Give each gradient that `grad` returns memory of its own."""
        captured, request = self.captured, self.request
        if captured is None or request.inputs is None or request.make_result is None:
            return
        results: dict[Node, Tensor | None] = {}
        for node in list(captured):
            if is_sole_holder(captured, node):
                results[node] = wrap(captured.pop(node), node._out_device)
            elif captured[node] is None or isinstance(captured[node], TensorBase):
                results[node] = captured.pop(node)
            else:
                yield Place.KERNEL_THREAD if node._out_device.is_cuda else place_for(size_of(captured[node]))
                results[node] = wrap(copy_to(captured.pop(node), node._out_device), node._out_device)
            yield Place.LOOP
        self.result = request.make_result([results[node] for node in request.inputs])

    def try_commit(self, budget: float) -> bool:
        """Publish every `.grad`, unless the pass is halted or more than `budget` of sums is left to do."""
        return self.kernel_context().run(self._try_commit, budget)

    def _try_commit(self, budget: float) -> bool:
        given = {} if self.as_tensors else self.request.given
        for writes in given:
            if writes.begun != given[writes]:
                raise modified_error(self.request.op, "the gradient that it was given", writes, given[writes])
        with LOCK:
            actions = None if self.halted else self.ledger.commit.actions(budget, given)
            if actions is None:
                return False
            actions.append((setattr, self, "committed", True))
            publish(actions)
        return True

    def hand_over(self, outer: Ledger) -> None:
        """Leave the commit, and all that follows it, to somebody else."""
        withdraw = self.ledger.commit.withdraw
        self.result = [for_user(withdraw(leaf), leaf._device) for leaf in self.request.withheld]
        self.ledger.hand_over(outer)

    def discard(self) -> Iterator[None]:
        self.request.roots, self.request.grads, self.result = [], [], None
        self.captured = None
        yield from super().discard()
        if self.sprint is not None:
            yield from self.sprint.discard()
        yield from self.state.discard()
        yield from self.ledger.commit.discard()

    def finish(self) -> None:
        if self.planned:
            self._done_in_closed_lanes = self.done
        # A GraphTask or a stray task's context may keep this object for long.
        self.ledger, self.scratch, self.result = _SPENT, {}, None
        request = self.request
        request.inputs = request.make_result = request.hand_over_to = self.state.wanted = None
        request.withheld = ()
        self.state.with_extras.clear()
        super().finish()
