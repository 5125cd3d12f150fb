"""Starting a pass: blocking, awaited, or as a `GraphTask`; into `.grad`, or returning the gradients."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from aiograd._backward import GraphTask, run_pass, run_pass_async, start_pass
from aiograd._scheduler import BlockingDriver, async_code_error
from aiograd._tensor import Tensor
from aiograd._tensor.requests import Endpoints, GivenGradients, backward_request, grad_request
from aiograd._values.routines import is_async
from aiograd.autograd._transaction import running_pass


def _rows(*arguments: Any) -> Any:
    return importlib.import_module("aiograd.autograd._batch").Rows(*arguments)  # not sooner, as it loads the transforms


def backward(
    tensors: Endpoints,
    grad_tensors: GivenGradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: GivenGradients = None,
    inputs: Endpoints | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of their leaves, or of `inputs`, blocking until done.

    `grad_variables` is an older name for `grad_tensors`.
    """
    if grad_variables is not None:
        if grad_tensors is not None:
            raise RuntimeError("backward: grad_variables is an older name for grad_tensors; pass only grad_tensors")
        grad_tensors = grad_variables
    run_pass(backward_request("backward", tensors, grad_tensors, retain_graph, create_graph, inputs))


async def backward_async(
    tensors: Endpoints,
    grad_tensors: GivenGradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Endpoints | None = None,
    priority: float = 0,
) -> None:
    """`backward`, with the loop alive meanwhile. If it fails or is cancelled, no `.grad` has changed."""
    request = backward_request("backward_async", tensors, grad_tensors, retain_graph, create_graph, inputs, priority)
    del tensors  # so that a graph which only this call holds is freed piece by piece
    await run_pass_async(request)


def start_backward(
    tensors: Endpoints,
    grad_tensors: GivenGradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Endpoints | None = None,
    priority: float = 0,
) -> GraphTask[None]:
    """Start `backward_async` and return its `GraphTask`."""
    request = backward_request("start_backward", tensors, grad_tensors, retain_graph, create_graph, inputs, priority)
    return start_pass(request)


def grad(
    outputs: Endpoints,
    inputs: Endpoints,
    grad_outputs: GivenGradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of `outputs` with respect to `inputs`, leaving `.grad` alone. Blocks until done.

    An input that the outputs do not depend on is an error; with `allow_unused` its gradient is None, and with
    `materialize_grads` zeros. A dict of inputs gives a dict of gradients. With `is_grads_batched`, `grad_outputs`
    and the results have an extra first dimension, as under `vmap`. `only_inputs` changes nothing.
    """
    options = (retain_graph, create_graph, allow_unused, materialize_grads)
    if is_grads_batched:
        return _rows("grad", outputs, inputs, grad_outputs, *options).run()  # type: ignore[no-any-return]
    return run_pass(grad_request("grad", outputs, inputs, grad_outputs, *options))  # type: ignore[no-any-return]


async def grad_async(
    outputs: Endpoints,
    inputs: Endpoints,
    grad_outputs: GivenGradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    priority: float = 0,
) -> tuple[Tensor, ...]:
    """`grad`, with the loop alive meanwhile."""
    options = (retain_graph, create_graph, allow_unused, materialize_grads, priority)
    if is_grads_batched:
        return await _rows("grad_async", outputs, inputs, grad_outputs, *options).run_async()  # type: ignore[no-any-return]
    request = grad_request("grad_async", outputs, inputs, grad_outputs, *options)
    del outputs  # as in `backward_async`
    return await run_pass_async(request)  # type: ignore[no-any-return]


def start_grad(
    outputs: Endpoints,
    inputs: Endpoints,
    grad_outputs: GivenGradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
    priority: float = 0,
) -> GraphTask[tuple[Tensor, ...]]:
    """Start `grad_async` and return its `GraphTask`."""
    options = (retain_graph, create_graph, allow_unused, materialize_grads, priority)
    return start_pass(grad_request("start_grad", outputs, inputs, grad_outputs, *options))


def queue_callback(callback: Callable[[], Any]) -> None:
    """From inside a pass: call `callback()`, a def or async def, after the commit. A failed pass drops it."""
    running = running_pass("queue_callback")
    if not callable(callback):
        raise TypeError(f"queue_callback: expected a function (def or async def), got {callback!r}")
    if is_async(callback) and isinstance(running.driver, BlockingDriver) and running.driver.blocks_a_loop:
        raise async_code_error(callback)
    running.ledger.callbacks.append(callback)
