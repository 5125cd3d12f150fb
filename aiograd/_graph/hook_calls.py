"""Calling a node's hooks on gradients, which are Tensors if `as_tensors`, and checking what they return."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiograd._graph.base import TensorBase
from aiograd._graph.gradients import conform, for_user, from_user, is_sole_holder, size_of
from aiograd._graph.node import Edges, Extras, Gradients, Node, name_of
from aiograd._kernels.copying import copied
from aiograd._values.dtypes import Array
from aiograd._values.memory import compute, is_host
from aiograd._values.routines import Place, Routine, UserCall, place_for

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def make_private(as_tensors: bool, held: dict[int, Array]) -> Routine[None]:
    """Copy the gradients that something else refers to, before and after user code has them.

    That code may write to one that a sibling edge shares, or return a buffer which it goes on using.
    """
    if as_tensors:
        return
    yield Place.LOOP  # after which the lane no longer holds what a call returned
    for index in held:
        if size_of(held[index]) and not is_sole_holder(held, index):
            yield place_for(size_of(held[index])) if is_host(held[index]) else Place.KERNEL_THREAD
            held[index] = compute(copied, held[index])


def call_tensor_hook(
    as_tensors: bool, hook: Callable[..., Any], node: Node, grad: Array | None, attributes: dict[str, Any]
) -> Routine[tuple[Array | None, dict[str, Any]]]:
    """The gradient for the next hook, and the attributes that hooks have put on it.

    Each hook gets a Tensor of its own where PyTorch passes one along, so these share a `__dict__`.
    """
    given = for_user(grad, node._out_device)
    if given is not None and given is not grad:
        given.__dict__ = attributes
    result = yield UserCall(hook, given)
    if result is None or result is given:
        return from_user(given, as_tensors, node), attributes
    return from_user(_checked(result, given, node, hook, node), as_tensors, node), dict(vars(result))


def _outputs_for_user(node: Node, grad: Array | None) -> tuple[Tensor | None, ...]:
    devices = [spec.device if spec else node._out_device for spec in node._outputs] or [node._out_device]
    return tuple(map(for_user, node._split(grad), devices))


def call_pre_hooks(as_tensors: bool, node: Node, extras: Extras, grad: Array | None) -> Routine[Array | None]:
    if not extras.pre_hooks:
        return grad
    grads = _outputs_for_user(node, grad)
    edges = tuple(node._edge_of_output(index) for index in range(len(grads)))
    for hook in extras.pre_hooks:
        grads = _replaced((yield UserCall(hook, grads)), grads, edges, hook, node)
    yield place_for(node._cost)
    return node._join([from_user(each, as_tensors, edge) for each, edge in zip(grads, edges)])


def call_post_hooks(
    as_tensors: bool, node: Node, extras: Extras, needs: Edges, grads: Gradients, grad: Array | None
) -> Routine[Gradients]:
    grad_outputs = _outputs_for_user(node, grad)
    grad_inputs = tuple(
        None if edge is None or each is None else for_user(conform(each, edge, node, index), edge._out_device)
        for index, (edge, each) in enumerate(zip(needs, grads))
    )
    for hook in extras.post_hooks:
        grad_inputs = _replaced((yield UserCall(hook, grad_inputs, grad_outputs)), grad_inputs, needs, hook, node)
    return [from_user(each, as_tensors, edge) for each, edge in zip(grad_inputs, needs)]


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
