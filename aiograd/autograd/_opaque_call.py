"""Records a call whose inside is unknown, with Tensors anywhere in nested arguments and results."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiograd._graph.base import link_of, new, set_history
from aiograd._ops.core.inplace import prepare_rebase
from aiograd._ops.core.view_link import NO_DERIVATIVE, restriction_of
from aiograd._tensor import Tensor
from aiograd._values.mode import current_mode
from aiograd._values.routines import is_async
from aiograd.autograd._arguments import as_tuple
from aiograd.autograd._error_nodes import NotImplemented, attach_outputs, edges_of
from aiograd.autograd._function_call import FunctionCall
from aiograd.autograd._function_node import FunctionCtx
from aiograd.autograd._nested import leaves_of, refill, replace_leaves
from aiograd.autograd.function import Function


class _Hole:
    """Marks where a Tensor was, in a structure that must not keep it alive."""


class Derivative:
    """A user's backward on nested arguments, as a Function on the flat list of their Tensors."""

    def __init__(self, name: str, backward: Callable[..., Any], setup_context: Callable[..., Any] | None) -> None:
        self.setup_context = setup_context

        def call(ctx: Any, *flat: Tensor | None) -> Any:
            grads = refill(ctx._output_holes, iter(flat), _Hole)
            return backward(_NestedCtx(ctx), *grads)

        async def flatten_later(ctx: Any, pending: Awaitable[Any]) -> Any:
            return _flatten_gradients(name, ctx._input_holes, await pending)

        async def call_async(ctx: Any, *flat: Tensor | None) -> Any:
            return await flatten_later(ctx, call(ctx, *flat))

        def call_sync(ctx: Any, *flat: Tensor | None) -> Any:
            result = call(ctx, *flat)
            if inspect.isawaitable(result):
                return flatten_later(ctx, result)
            return _flatten_gradients(name, ctx._input_holes, result)

        namespace = {"backward": staticmethod(call_async if is_async(backward) else call_sync)}
        self.node_class: type[FunctionCtx] = type(name, (Function,), namespace)._backward_cls  # type: ignore[attr-defined]


class _NestedCtx:
    """The node as a custom op's code sees it: `needs_input_grad` has an entry per argument, not per Tensor."""

    def __init__(self, ctx: FunctionCtx) -> None:
        self.__dict__["_ctx"] = ctx

    def __getattr__(self, name: str) -> Any:
        if name == "needs_input_grad":
            holes = self._ctx._input_holes
            needs = refill(holes, iter(self._ctx.needs_input_grad), _Hole)
            return tuple(need if _holes_in(argument) else False for need, argument in zip(needs, holes))
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)


def _holes_in(structure: Any) -> int:
    return len(leaves_of(structure, _Hole))


def _flatten_gradients(name: str, holes: Sequence[Any], result: Any) -> tuple[Any, ...]:
    grads = as_tuple(result)
    if len(grads) > len(holes) or any(map(_holes_in, holes[len(grads) :])):
        raise RuntimeError(f"the backward of {name} returned {len(grads)} gradients; return one for each argument")
    flat: list[Any] = []
    for position, (hole, grad) in enumerate(zip(holes, grads)):
        count = _holes_in(hole)
        found = leaves_of(grad, (Tensor, type(None)))
        if grad is not None and len(found) != count:
            raise RuntimeError(
                f"the backward of {name} returned {type(grad).__name__} for argument {position}, which has {count} "
                "Tensor(s); return Tensors or None in the same structure"
            )
        flat += [None] * count if grad is None else found
    return tuple(flat)


def record_opaque(
    name: str,
    run: Callable[[], Any],
    bound: inspect.BoundArguments,
    mutated: list[Tensor],
    derivative: Derivative | None,
) -> Any:
    """Call `run`, and give its float outputs and the tensors that it mutated a history."""
    mode = current_mode()
    inputs = leaves_of((bound.args, bound.kwargs))
    if derivative is not None:
        return _record_with(derivative, run, bound, inputs, mutated)
    edges = edges_of(inputs) if mode.records else ()
    result = run()
    fresh = [output for output in leaves_of(result) if not any(output is tensor for tensor in mutated)]
    for link in filter(None, map(link_of, fresh)):
        link.restriction = restriction_of(mode, NO_DERIVATIVE)
    if any(edges):
        node = new(NotImplemented)
        node._message = f"the derivative of {name} is not implemented; add one with register_autograd, or detach()"
        new_edges = attach_outputs(node, edges, [*fresh, *mutated])
        for output, edge in zip(fresh, new_edges):
            set_history(output, edge)
        for tensor, edge in zip(mutated, new_edges[len(fresh) :]):
            if edge is not None:
                prepare_rebase(tensor)(edge)
    return result


def _record_with(
    derivative: Derivative,
    run: Callable[[], Any],
    bound: inspect.BoundArguments,
    inputs: list[Tensor],
    mutated: list[Tensor],
) -> Any:
    call = FunctionCall(derivative.node_class, inputs)
    ctx: Any = call.ctx
    with call:
        result = run()
        outputs = leaves_of(result)
        # A mutated argument that is not returned is an output all the same, after the returned ones.
        hidden = [tensor for tensor in mutated if not any(tensor is output for output in outputs)]
        shown = () if result is None else as_tuple(result)
        ctx._input_holes = replace_leaves((*bound.args, *bound.kwargs.values()), lambda _: _Hole())
        ctx._output_holes = replace_leaves((*shown, *hidden), lambda _: _Hole())
        if derivative.setup_context is not None:
            keywords = [bound.kwargs] if bound.kwargs else []
            derivative.setup_context(_NestedCtx(ctx), bound.args, *keywords, result)
    ctx.mark_dirty(*mutated)
    return refill(result, iter(call.finish((*outputs, *hidden), writes_are_counted=True)))
