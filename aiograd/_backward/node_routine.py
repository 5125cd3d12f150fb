"""One node in full: its hooks, its body and its checks, each run where it belongs."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._backward.backward_pass import Pass
from aiograd._backward.gradients import conform, for_user, from_user, is_sole_holder, size_of
from aiograd._backward.state import DeviceState, PassState
from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.base import TensorBase
from aiograd._graph.node import Edges, Extras, Gradients, Node, Pieces, Port, name_of, next_order
from aiograd._scheduler import NodeRun, tell
from aiograd._values.dtypes import Array
from aiograd._values.memory import compute, current_for, is_host
from aiograd._values.steps import Place, Routine, UserCall, place_for

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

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
                held, grad = {0: (yield from _pre_hooks(backward, node, extras, grad))}, None
                yield from _make_private(backward, held)
                grad = held.pop(0)
            backward.ledger.accumulate(node, grad)
    elif any(needs) or state.wanted is None:
        grad = yield from _pre_hooks(backward, node, extras, grad)
        started = next_order()
        grads = yield from node._routine(grad, needs, backward.as_tensors)
        if backward.mode.anomaly and backward.as_tensors:
            _note_cause(node, grads, started)
        if backward.freed is not None:
            node._release(backward.freed)
        if extras.post_hooks:
            yield place_for(sum(map(size_of, grads)))
            grads = yield from _post_hooks(backward, node, extras, needs, grads, grad)
        if extras.post_hooks or extras.pre_hooks or node._gives_gradient_to_user:
            held, grads, grad = dict(enumerate(grads)), (), None
            yield from _make_private(backward, held)
            grads = list(held.values())
        yield place_for(sum(map(size_of, grads)))
        if backward.mode.anomaly and backward.mode.check_nan:
            _check_for_nan(node, needs, grads)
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
        yield from _make_private(backward, held)
    by_output = list(extras.of_outputs.items()) if node._outputs else [(0, extras)]
    for index, of_output in by_output:
        for hook in of_output.tensor_hooks:
            edge = node._edge_of_output(index) or node
            held[index] = yield from _tensor_hook(backward, hook, edge, held.get(index))
            yield from _make_private(backward, held)
    for index, of_output in by_output:
        retained = None if of_output.retained is None else of_output.retained()
        if retained is not None and held.get(index) is not None:
            yield place_for(size_of(held[index]))
            backward.ledger.commit.stage(retained, held[index] if backward.as_tensors else held[index].copy())
    return node._join([held.pop(index, None) for index in range(node._output_count())])


def _make_private(backward: Pass, held: dict[int, Array]) -> Routine[None]:
    """Copy the gradients that something else refers to, before and after user code has them.

    That code may write to one that a sibling edge shares, or return a buffer which it goes on using.
    """
    if backward.as_tensors:
        return
    yield Place.LOOP  # after which the lane no longer holds what a call returned
    for index in held:
        if size_of(held[index]) and not is_sole_holder(held, index):
            yield place_for(size_of(held[index])) if is_host(held[index]) else Place.KERNEL_THREAD
            held[index] = compute(_copy, held[index])


def _copy(array: Array) -> Array:
    return array.copy()


def _tensor_hook(backward: Pass, hook: Callable[..., Any], node: Node, grad: Array | None) -> Routine[Array | None]:
    given = for_user(grad, node._out_device)
    result = yield UserCall(hook, given)
    return from_user(given if result is None else _checked(result, given, node, hook, node), backward.as_tensors)


def _outputs_for_user(node: Node, grad: Array | None) -> tuple[Tensor | None, ...]:
    devices = [spec.device if spec else node._out_device for spec in node._outputs] or [node._out_device]
    return tuple(map(for_user, node._split(grad), devices))


def _pre_hooks(backward: Pass, node: Node, extras: Extras, grad: Array | None) -> Routine[Array | None]:
    if not extras.pre_hooks:
        return grad
    grads = _outputs_for_user(node, grad)
    edges = tuple(node._edge_of_output(index) for index in range(len(grads)))
    for hook in extras.pre_hooks:
        grads = _replaced((yield UserCall(hook, grads)), grads, edges, hook, node)
    yield place_for(node._cost)
    return node._join([from_user(each, backward.as_tensors) for each in grads])


def _post_hooks(
    backward: Pass, node: Node, extras: Extras, needs: Edges, grads: Gradients, grad: Array | None
) -> Routine[Gradients]:
    grad_outputs = _outputs_for_user(node, grad)
    grad_inputs = tuple(
        None if edge is None or each is None else for_user(conform(each, edge, node, index), edge._out_device)
        for index, (edge, each) in enumerate(zip(needs, grads))
    )
    for hook in extras.post_hooks:
        grad_inputs = _replaced((yield UserCall(hook, grad_inputs, grad_outputs)), grad_inputs, needs, hook, node)
    return [from_user(each, backward.as_tensors) for each in grad_inputs]


def _replaced(
    result: Any, given: tuple[Tensor | None, ...], edges: Edges, hook: object, node: Node
) -> tuple[Tensor | None, ...]:
    if result is None:
        return given
    if not isinstance(result, tuple | list):
        raise TypeError(f"{_describe(hook, node)} returned {type(result).__name__}; return a tuple, or None")
    if len(result) != len(given):
        raise RuntimeError(f"{_describe(hook, node)} returned {len(result)} gradients; return {len(given)}, or None")
    return tuple(
        None if new is None or edge is None else _checked(new, old, edge, hook, node)
        for new, old, edge in zip(result, given, edges)
    )


def _checked(new: Any, old: Tensor | None, edge: Node, hook: object, node: Node) -> Tensor:
    if not isinstance(new, TensorBase):
        raise TypeError(f"{_describe(hook, node)} returned {type(new).__name__}; return a Tensor, or None")
    if old is None:
        raise RuntimeError(f"{_describe(hook, node)} replaced a None gradient with a tensor; return None for None")
    for what, found, expected in (
        ("shape", new._data.shape, edge._out_shape),
        ("dtype", new._data.dtype, old._data.dtype),
        ("device", new._device, edge._out_device),
    ):
        if expected is not None and found != expected:
            raise RuntimeError(
                f"{_describe(hook, node)} changed the gradient's {what} from {expected} to {found}; "
                "return a tensor like the one that it was given"
            )
    return new  # type: ignore[return-value]


def _describe(hook: object, node: Node) -> str:
    return f"hook {getattr(hook, '__name__', type(hook).__name__)!r} on {name_of(node)}"


def _note_cause(node: Node, grads: Gradients, started: int) -> None:
    """The nodes that a recorded backward step made show the forward call behind that step too."""
    site = None if node._extras is None else node._extras.call_site
    unvisited = [grad._edge for grad in grads if isinstance(grad, TensorBase)] if site else []
    seen = set()
    while unvisited:
        made = unvisited.pop()
        if made is not None and made._order < started and made not in seen:
            seen.add(made)
            unvisited += made._edges
            if made._extras is not None and made._extras.call_site is not None:
                made._extras.call_site += f"in the backward step of {name_of(node)}, made by this call:\n{site}"


def _has_nan(array: Array) -> bool:
    with current_for(array):
        return bool(np.isnan(array).any())


def _check_for_nan(node: Node, needs: Edges, grads: Gradients) -> None:
    for index, (edge, grad) in enumerate(zip(needs, grads)):
        array = grad._data if isinstance(grad, TensorBase) else grad
        if edge is not None and array is not None and array.shape is not None and _has_nan(array):
            raise RuntimeError(
                f"detect_anomaly: {name_of(node)} returned nan values in its gradient at index {index}; "
                "check the inputs of the forward call in the note below"
            )
