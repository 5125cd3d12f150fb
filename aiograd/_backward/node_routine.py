"""One node in full: its hooks, its body and its checks, each run where it belongs."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from aiograd._backward.backward_pass import Pass
from aiograd._backward.state import DeviceState, PassState
from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.anomalies import check_for_nan, note_cause
from aiograd._graph.base import TensorBase
from aiograd._graph.gradients import size_of
from aiograd._graph.hook_calls import call_post_hooks, call_pre_hooks, call_tensor_hook, make_private
from aiograd._graph.node import Extras, Node, Pieces, Port, name_of, next_order
from aiograd._kernels.copying import copied
from aiograd._scheduler import NodeRun, tell
from aiograd._values.dtypes import Array
from aiograd._values.routines import Place, Routine, UserCall, place_for

_NO_EXTRAS = Extras()


def node_routine(backward: Pass, state: PassState, here: DeviceState, node: Node, grad: Array | None) -> Routine[None]:
    extras = node._extras or _NO_EXTRAS
    yield place_for(max(node._cost, size_of(grad)))
    needs = state.needs(node)
    # As in PyTorch, `grad` returns what arrived if the pass goes on below, and what the hooks made of it if not.
    if backward.captured and node in backward.captured:
        backward.captured[node] = grad
    if node._extras is not None and not (isinstance(node, Port) and any(needs)):  # else its owner does this
        held, grad = grad if isinstance(grad, Pieces) else {0: grad}, None
        grad = yield from _arrival(backward, node, extras, held)
    if backward.captured and not any(needs):
        _capture_after_hooks(backward.captured, node, extras, grad)

    if isinstance(node, AccumulateGrad):
        if backward.captured is None:
            if extras.pre_hooks:
                held, grad = {0: (yield from call_pre_hooks(backward.as_tensors, node, extras, grad))}, None
                yield from make_private(backward.as_tensors, held)
                grad = held.pop(0)
            backward.ledger.accumulate(node, grad)
    elif any(needs) or state.wanted is None:
        grad = yield from call_pre_hooks(backward.as_tensors, node, extras, grad)
        started = next_order()
        grads = yield from node._routine(grad, needs, backward.as_tensors)
        if backward.mode.anomaly and backward.as_tensors:
            note_cause(node, grads, started)
        if backward.freed is not None:
            node._release(backward.freed)
        if extras.post_hooks:
            yield place_for(sum(map(size_of, grads)))
            grads = yield from call_post_hooks(backward.as_tensors, node, extras, needs, grads, grad)
        if extras.post_hooks or extras.pre_hooks or node._gives_gradient_to_user:
            held, grads, grad = dict(enumerate(grads)), (), None
            yield from make_private(backward.as_tensors, held)
            grads = list(held.values())
        yield place_for(sum(map(size_of, grads)))
        if backward.mode.anomaly and backward.mode.check_nan:
            check_for_nan(node, needs, grads)
        if backward.as_tensors:  # a bare array belongs to whichever device holds it; a Tensor has to be moved
            grads = [_on_device_of(edge, each) for edge, each in zip(needs, grads)]
        if state.deliver(here, node, needs, grads):
            backward.wake()
    here.done += 1


def _on_device_of(edge: Node | None, grad: Any) -> Any:
    return grad.to(edge._out_device) if edge is not None and isinstance(grad, TensorBase) else grad  # type: ignore[attr-defined]


def _capture_after_hooks(captured: dict[Node, Array | None], node: Node, extras: Extras, grad: Array | None) -> None:
    grads = node._split(grad)
    for index in list(extras.of_outputs) if node._outputs else [0]:
        if (edge := node._edge_of_output(index)) in captured:
            captured[edge] = grads[index]


def observed(backward: Pass, node: Node, routine: Routine[None]) -> Routine[None]:
    """The same routine, reported to the pass's instruments."""
    wish = next(routine)
    result = yield wish  # the node's time starts once it is where it runs
    start, awaited, completed = perf_counter(), False, False
    try:
        while True:
            try:
                wish = routine.send(result)
            except StopIteration:
                completed = True
                return
            awaited |= isinstance(wish, UserCall) and wish.is_async
            result = None if wish is Place.LOOP else (yield wish)
    finally:
        if not isinstance(node, Port):
            report = NodeRun(name_of(node), node._out_device, start, perf_counter(), awaited, completed)
            tell(backward.instruments, "node_finished", backward.info, report)


def _arrival(backward: Pass, node: Node, extras: Extras, held: dict[int, Array]) -> Routine[Array | None]:
    """Run the tensor hooks of each output, and fill in retained gradients. `held` has the gradients by output."""
    if node._gives_gradient_to_user or next(Node._user_code(node), None) is not None:
        yield from make_private(backward.as_tensors, held)
    by_output = list(extras.of_outputs.items()) if node._outputs else [(0, extras)]
    for index, of_output in by_output:
        attributes: dict[str, Any] = {}
        for hook in of_output.tensor_hooks:
            edge = node._edge_of_output(index) or node
            held[index], attributes = yield from call_tensor_hook(
                backward.as_tensors, hook, edge, held.get(index), attributes
            )
            yield from make_private(backward.as_tensors, held)
    for index, of_output in by_output:
        retained = None if of_output.retained is None else of_output.retained()
        if retained is not None and held.get(index) is not None:
            yield place_for(size_of(held[index]))
            backward.ledger.commit.stage(retained, held[index] if backward.as_tensors else copied(held[index]))
    return node._join([held.pop(index, None) for index in range(node._output_count())])
