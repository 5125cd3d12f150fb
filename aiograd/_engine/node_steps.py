"""One node in full: its hooks, its body and its checks, each a step that runs where it belongs."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from aiograd._base import TensorBase
from aiograd._dtypes import Array
from aiograd._engine.gradients import conform, for_user, from_user, size_of
from aiograd._engine.instruments import NodeRun, tell
from aiograd._graph.accumulator import AccumulateGrad
from aiograd._graph.node import Edges, Extras, Gradients, Node, Port, name_of
from aiograd._graph.steps import Place, Steps, UserCall, place_for

if TYPE_CHECKING:
    from aiograd._engine.backward_pass import Pass, PassLane
    from aiograd._tensor import Tensor

_NO_EXTRAS = Extras()


def node_steps(run: Pass, lane: PassLane, node: Node, grad: Array | None) -> Steps[None]:
    extras = node._extras or _NO_EXTRAS
    yield place_for(max(node._cost, size_of(grad)))
    for hook in extras.tensor_hooks:
        grad = yield from _tensor_hook(run, hook, node, grad)
    retained = None if extras.retained is None else extras.retained()
    if retained is not None and grad is not None:
        run.ledger.commit.stage(retained, grad)
    if run.captured is not None and node in run.captured:
        run.captured[node] = grad

    needs = run.state.needs(node)
    if isinstance(node, AccumulateGrad):
        if run.captured is None:
            grad = yield from _pre_hooks(run, node, extras, grad)
            run.ledger.accumulate(node, grad)
    elif any(needs) or run.state.wanted is None:
        grad = yield from _pre_hooks(run, node, extras, grad)
        grads = yield from node._steps(grad, needs, run.as_tensors)
        run.release(node)
        cost = sum(map(size_of, grads))
        yield place_for(cost)
        if extras.post_hooks:
            grads = yield from _post_hooks(run, node, extras, needs, grads, grad)
            yield place_for(cost)
        if run.mode.anomaly and run.mode.check_nan:
            _check_for_nan(node, grads)
        lane.deliver(node, needs, grads)
    lane.done += 1


def observed(run: Pass, node: Node, steps: Steps[None]) -> Steps[None]:
    """The same steps, reported to the pass's instruments."""
    step = next(steps)
    result = yield step  # the node's time starts once it is where it runs
    start, awaited, completed = perf_counter(), False, False
    try:
        while True:
            try:
                step = steps.send(result)
            except StopIteration:
                completed = True
                return
            awaited |= isinstance(step, UserCall) and step.is_async
            result = None if step is Place.LOOP else (yield step)
    finally:
        if not isinstance(node, Port):
            report = NodeRun(name_of(node), node._out_device, start, perf_counter(), awaited, completed)
            tell(run.instruments, "node_finished", run.info, report)


def _tensor_hook(run: Pass, hook: Callable[..., Any], node: Node, grad: Array | None) -> Steps[Array | None]:
    given = for_user(grad, node._out_device)
    result = yield UserCall(hook, given)
    return from_user(given if result is None else _checked(result, given, node, hook, node), run.as_tensors)


def _outputs_for_user(node: Node, grad: Array | None) -> tuple[Tensor | None, ...]:
    devices = [spec.device if spec else node._out_device for spec in node._outputs()] or [node._out_device]
    return tuple(map(for_user, node._split(grad), devices))


def _pre_hooks(run: Pass, node: Node, extras: Extras, grad: Array | None) -> Steps[Array | None]:
    if not extras.pre_hooks:
        return grad
    grads = _outputs_for_user(node, grad)
    edges = tuple(node._edge_of_output(index) for index in range(len(grads)))
    for hook in extras.pre_hooks:
        grads = _replaced((yield UserCall(hook, grads)), grads, edges, hook, node)
    yield place_for(node._cost)
    return node._join([from_user(each, run.as_tensors) for each in grads])


def _post_hooks(
    run: Pass, node: Node, extras: Extras, needs: Edges, grads: Gradients, grad: Array | None
) -> Steps[Gradients]:
    grad_outputs = _outputs_for_user(node, grad)
    grad_inputs = tuple(
        None if edge is None or each is None else for_user(conform(each, edge, node, index), edge._out_device)
        for index, (edge, each) in enumerate(zip(needs, grads))
    )
    for hook in extras.post_hooks:
        grad_inputs = _replaced((yield UserCall(hook, grad_inputs, grad_outputs)), grad_inputs, needs, hook, node)
    return [from_user(each, run.as_tensors) for each in grad_inputs]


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
    for what, found, expected in (
        ("shape", new._data.shape, edge._out_shape),
        ("dtype", new._data.dtype, edge._out_dtype if old is None else old._data.dtype),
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


def _check_for_nan(node: Node, grads: Gradients) -> None:
    for index, grad in enumerate(grads):
        array = grad._data if isinstance(grad, TensorBase) else grad
        if array is not None and array.shape is not None and np.isnan(array).any():
            raise RuntimeError(
                f"detect_anomaly: {name_of(node)} returned nan values in its gradient at index {index}; "
                "check the inputs of the forward call in the note below"
            )
