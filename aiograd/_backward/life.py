"""The life of a pass, written once for both drivers: sprint or plan, run the nodes, commit, call back."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from aiograd._atomic import attempts
from aiograd._backward.backward_pass import Pass
from aiograd._backward.commit import Commit
from aiograd._backward.participants import tell_all
from aiograd._backward.ready_nodes import ReadyNodes
from aiograd._backward.request import Request
from aiograd._backward.sprint import Sprint, can_sprint
from aiograd._backward.state import PassState
from aiograd._graph.base import TensorBase, wrap
from aiograd._graph.gradients import for_user, is_sole_holder, size_of
from aiograd._graph.node import Node
from aiograd._kernels.copying import copied_to
from aiograd._scheduler import BlockingDriver, Driver, Lane, LoopDriver, Phases, async_code_error, with_stack_to_spare
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import check_cancelled
from aiograd._values.routines import HEAVY, Place, Routine, UserCall, is_async, place_for, run_here

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def run_pass_async(request: Request) -> Coroutine[Any, Any, Any]:
    """For the caller to await directly."""
    driver = LoopDriver(backward := Pass(request))
    return driver.drive(phases_of(backward, driver), may_skip_queue=True)


def run_pass(request: Request) -> Any:
    def run() -> Any:
        driver = BlockingDriver(backward := Pass(request))
        return driver.drive(phases_of(backward, driver, plans_first=driver.blocks_a_loop))

    check_cancelled()
    return with_stack_to_spare(run)


def phases_of(backward: Pass, driver: Driver, *, plans_first: bool = False) -> Phases:
    """`plans_first` is for whoever must know the whole graph before any of it runs."""
    backward.set_up()
    request, ledger, commit = backward.request, backward.ledger, backward.ledger.commit
    yield _computing(backward, driver, plans_first)
    if backward.captured is not None:
        yield from _here_unless_heavy(_collecting(backward, backward.captured), _cost_of_collecting(backward.captured))
    if commit.adopted is not None:
        yield commit.merge_adopted()
    if request.hand_over_to is not None:
        yield from _here_unless_heavy(_handing_over(backward), commit.cost())
        return
    if ledger.participants and request.prepared is None:
        yield _preparing_participants(backward)
    if not backward.try_commit():
        with backward.one_at_a_time(Commit):
            for _ in attempts(backward.try_commit, lambda: backward.kernel_context().run(commit.prepare_here)):
                yield commit.prepare()
    if backward.loop is not None and sum(map(size_of, commit.replaced)) > 8 * HEAVY:
        backward.engine._free_aside(backward.device, commit.let_go())
    if ledger.participants:
        yield backward.tell_outcome()
    if ledger.has_user_code():
        yield ledger.after_commit()


def _here_unless_heavy(routine: Routine[None], cost: float) -> Iterator[Routine[None]]:
    if cost > HEAVY:
        yield routine
    else:
        run_here(routine, "backward")


def _computing(backward: Pass, driver: Driver, plans_first: bool) -> Routine[None]:
    """Sprint as far as that goes, and set the rest of the nodes going."""
    request = backward.request
    if not request.accumulates:
        backward.captured = dict.fromkeys(request.inputs or ())
    if any([root._out_device.is_cuda for root in request.roots]):
        yield Place.KERNEL_THREAD
        request.grads = list(map(_on_device_of, request.roots, request.grads))
    # From here on only the pass holds the graph, so one that the caller has dropped is freed as the pass goes.
    roots, request.roots = request.roots, []
    grads = [grad if backward.as_tensors or grad is None else grad._data for grad in request.grads]
    request.grads = []
    if not (plans_first or backward.runs_nodes_in_full()) and can_sprint(roots, request.inputs):
        sprint = backward.sprint = Sprint(backward.device, roots, grads)
        del roots, grads
        at_leaf = backward.ledger.accumulate if backward.captured is None else backward.captured.__setitem__
        try:
            yield from sprint.run(backward.freed, at_leaf)
        except Exception as error:
            return backward.fail(error, sprint.node)
        roots, grads = sprint.take_frontier()
        if not roots:
            return None
    yield from _planning(backward, driver, roots, grads)


def _on_device_of(root: Node, grad: Tensor | None) -> Tensor | None:
    """An implied gradient is made on the host, so that the caller's thread launches nothing."""
    return grad if grad is None or grad._device is root._out_device else wrap(grad._data, root._out_device)


def _planning(backward: Pass, driver: Driver, roots: list[Node], grads: list[Array | None]) -> Routine[None]:
    inputs, is_awaited = backward.request.inputs, backward.loop is not None
    wanted = None if inputs is None else _to_reach(inputs)
    state = PassState(backward.device, wanted, split_by_device=is_awaited, deterministic=backward.engine.deterministic)
    backward.state = state
    for _ in state.plan(roots, grads):
        yield Place.LOOP
    if isinstance(driver, BlockingDriver) and driver.blocks_a_loop:
        _refuse_async_code(backward, state)
    lanes = [driver.lanes[0], *(Lane(backward, device) for device in list(state.devices)[1:])]
    for lane in lanes:
        lane.backlog = ReadyNodes(backward, state, state.devices[lane.device])
    if len(lanes) > 1:
        driver.lanes = lanes
        backward.wake()


def _to_reach(inputs: Sequence[Node]) -> set[Node]:
    """As in PyTorch, asking for one output of a node calls the hooks of all its outputs, which the node does."""
    owners = [node._as_output()[0] for node in inputs]
    return {*inputs, *(owner for owner in owners if owner._extras is not None and owner._extras.of_outputs)}


def _refuse_async_code(backward: Pass, state: PassState) -> None:
    for node in state.with_extras:
        runs_body = state.wanted is None or any(state.needs(node)) or backward.captured is None
        for code in node._user_code() if runs_body else node._ensure_extras().tensor_hooks:
            if is_async(code):
                raise async_code_error(code)


def _cost_of_collecting(captured: dict[Node, Array | None]) -> int:
    cost = 0
    for node in captured:
        if node._out_device.is_cuda or cost > HEAVY:
            return 2 * HEAVY
        cost += 1_000 if is_sole_holder(captured, node) else 1_000 + size_of(captured[node])
    return cost


def _collecting(backward: Pass, captured: dict[Node, Array | None]) -> Routine[None]:
    """Give each gradient that `grad` returns memory of its own."""
    request = backward.request
    assert request.inputs is not None and request.make_result is not None
    results: dict[Node, Tensor | None] = {}
    for node in list(captured):
        if is_sole_holder(captured, node):
            results[node] = wrap(captured.pop(node), node._out_device)
        elif captured[node] is None or isinstance(captured[node], TensorBase):
            results[node] = captured.pop(node)
        else:
            yield Place.KERNEL_THREAD if node._out_device.is_cuda else place_for(size_of(captured[node]))
            results[node] = wrap(copied_to(captured.pop(node), node._out_device), node._out_device)
        yield Place.LOOP
    backward.result = request.make_result([results[node] for node in request.inputs])


def _handing_over(backward: Pass) -> Routine[None]:
    """Leave the commit, and all that follows it, to somebody else."""
    yield Place.KERNEL_THREAD
    request, ledger = backward.request, backward.ledger
    assert request.hand_over_to is not None
    backward.result = [for_user(ledger.commit.withdraw(leaf), leaf._device) for leaf in request.withheld]
    ledger.hand_over(request.hand_over_to)


def _preparing_participants(backward: Pass) -> Routine[None]:
    yield UserCall(tell_all, list(backward.ledger.participants.values()), "prepare")
