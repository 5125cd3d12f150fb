"""The reentrant checkpoint: one Function, whose backward runs the function again and then a nested pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from aiograd._backward import current_pass, run_pass
from aiograd._graph.base import requires_grad
from aiograd._ops.factories import zeros
from aiograd._tensor import Tensor
from aiograd._tensor.requests import backward_request
from aiograd._values.mode import current_mode
from aiograd.autograd._arguments import as_tuple
from aiograd.autograd._checkpoint_conditions import Conditions
from aiograd.autograd.function import Function

_OWN_ARGUMENTS = 3  # of `forward`, before those of the checkpointed function


def is_checkpoint_valid() -> bool:
    """Whether a reentrant checkpoint can run here: not under `grad` or `inputs=`, whose wishes it cannot see."""
    running = current_pass()
    while running is not None:
        if running.request.inputs is not None:
            return False
        running = running.enclosing_pass()
    return True


class CheckpointFunction(Function):
    """Its nested pass commits nothing, and hands its gradients to the outer one."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], replay_draws: bool, anchor: Tensor, *args: Any) -> Any:
        ctx.function, ctx.conditions = function, Conditions(replay_draws)
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in args])
        ctx.set_materialize_grads(False)
        with ctx.conditions.recording():
            outputs = function(*args)
        results = [each for each in as_tuple(outputs) if isinstance(each, Tensor)]
        is_differentiable = ctx.conditions.read_a_differentiable or any(ctx.needs_input_grad[_OWN_ARGUMENTS:])
        if not (is_differentiable or any(map(requires_grad, results))):
            ctx.mark_non_differentiable(*results)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        outer = current_pass()
        if outer is None or not is_checkpoint_valid() or outer.request.create_graph:
            raise RuntimeError(
                "checkpoint with use_reentrant=True works only under a plain backward(), not with grad(), inputs= or "
                "create_graph; pass use_reentrant=False"
            )
        args = [
            other if saved is None else saved.detach().requires_grad_(needed)
            for saved, other, needed in zip(ctx.saved_tensors, ctx.others, ctx.needs_input_grad[_OWN_ARGUMENTS:])
        ]
        with ctx.conditions.replaying():
            outputs = as_tuple(ctx.function(*args))
        flowing = [pair for pair in zip(outputs, grads) if isinstance(pair[0], Tensor) and pair[0].requires_grad]
        if not flowing and any(ctx.needs_input_grad[_OWN_ARGUMENTS:]):
            raise RuntimeError(
                "checkpoint: no output of the function has requires_grad=True, so there is nothing to recompute; "
                "call the function directly"
            )
        pairs = [(output, grad) for output, grad in flowing if grad is not None]
        if not pairs:
            return (None,) * (_OWN_ARGUMENTS + len(args))
        roots, weights = zip(*pairs)
        request = backward_request("checkpoint", roots, weights, outer.request.retain_graph, False, None)
        request.hand_over_to, request.withheld = outer.ledger, [arg for arg in args if isinstance(arg, Tensor)]
        found = iter(run_pass(request))
        return (None,) * _OWN_ARGUMENTS + tuple(next(found) if isinstance(arg, Tensor) else None for arg in args)


def reentrant_checkpoint(function: Callable[..., Any], args: Sequence[Any], replay_draws: bool) -> Any:
    # The anchor gives the result a history even if only the function's own parameters require grad.
    anchor = zeros((), requires_grad=not current_mode().inference)
    return CheckpointFunction.apply(function, replay_draws, anchor, *args)
