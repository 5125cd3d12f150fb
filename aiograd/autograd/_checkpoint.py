"""What both kinds of checkpoint need to run a function again, and the reentrant kind."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from aiograd._base import edge_of, requires_grad, wrap
from aiograd._dtypes import Array
from aiograd._engine.backward_pass import current_pass
from aiograd._engine.run import run_blocking
from aiograd._graph.saved import modified_error
from aiograd._graph.version import INFERENCE, Version
from aiograd._mode import changed_mode, current_mode
from aiograd._ops.core.generator import DrawRecorder, DrawReplayer
from aiograd._ops.factories import zeros
from aiograd._tensor import Tensor
from aiograd._tensor.requests import backward_request
from aiograd.autograd.function import Function


def is_checkpoint_valid() -> bool:
    """Whether a reentrant checkpoint can run here: not under `grad` or `inputs=`, whose wishes it cannot see."""
    run = current_pass()
    while run is not None:
        if run.state.wanted is not None:
            return False
        run = run.enclosing_pass()
    return True


class _Read(NamedTuple):
    tensor: weakref.ref[Tensor]
    array: Array
    version: Version
    expected: int


class Conditions:
    """What a function met the first time and must meet again: its random draws, and the arrays of what it read."""

    def __init__(self, replay_draws: bool) -> None:
        self._draws = DrawRecorder(current_mode().draws) if replay_draws else None
        self._reads: dict[int, _Read] = {}
        self.read_a_differentiable = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, this = current_mode(), weakref.ref(self)

        def forget(key: int, _: object) -> None:
            if (conditions := this()) is not None:
                conditions._reads.pop(key, None)

        def note(tensor: Tensor) -> Tensor:
            used = tensor if outer.substitute is None else outer.substitute(tensor)
            key, writes, conditions = id(tensor), used._writes, this()
            if conditions is not None and key not in conditions._reads and writes is not INFERENCE:
                conditions.read_a_differentiable |= requires_grad(tensor)
                # Forgotten when the tensor dies, which is how intermediate results drop out.
                reference = weakref.ref(tensor, partial(forget, key))
                conditions._reads[key] = _Read(reference, used._data, writes, writes.ended)
            return used

        own_writes: list[Version] = []
        with changed_mode(substitute=note, draws=self._draws or outer.draws, own_writes=own_writes):
            yield
        if outer.own_writes is not None:
            outer.own_writes.extend(own_writes)
        # What the function itself writes to, such as running statistics, cannot be held to its first value.
        self._reads = {key: read for key, read in self._reads.copy().items() if read.version not in own_writes}

    @contextmanager
    def replaying(self) -> Iterator[None]:
        reads, used = self._reads, []

        def as_first_read(tensor: Tensor) -> Tensor:
            read = reads.get(id(tensor))
            if read is None or read.tensor() is not tensor:
                return tensor
            used.append(read)
            # Always a stand-in, since the tensor's array may be replaced at any moment.
            stand_in, level = wrap(read.array, tensor._device, edge_of(tensor), read.version), current_mode().dual_level
            if level is not None:
                level.attach(stand_in, level.tangent_of(tensor))
            return stand_in

        draws = None if self._draws is None else DrawReplayer(self._draws)
        try:
            with changed_mode(grad=True, substitute=as_first_read, draws=draws):
                yield
        finally:
            for read in used:
                if read.version.begun != read.expected:
                    what = f"a tensor of shape {read.array.shape} that its function reads"
                    raise modified_error("checkpoint", what, read.version, read.expected)


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


class CheckpointFunction(Function):
    """Runs the function without recording; its backward runs it again, and a nested pass through the result."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], replay_draws: bool, anchor: Tensor, *args: Any) -> Any:
        ctx.function, ctx.conditions = function, Conditions(replay_draws)
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in args])
        ctx.set_materialize_grads(False)
        with ctx.conditions.recording():
            outputs = function(*args)
        results = [each for each in _as_tuple(outputs) if isinstance(each, Tensor)]
        if not (
            ctx.conditions.read_a_differentiable or any(ctx.needs_input_grad[3:]) or any(map(requires_grad, results))
        ):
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
            for saved, other, needed in zip(ctx.saved_tensors, ctx.others, ctx.needs_input_grad[3:])
        ]
        with ctx.conditions.replaying():
            outputs = _as_tuple(ctx.function(*args))
        flowing = [pair for pair in zip(outputs, grads) if isinstance(pair[0], Tensor) and pair[0].requires_grad]
        if not flowing and any(ctx.needs_input_grad[3:]):
            raise RuntimeError(
                "checkpoint: no output of the function has requires_grad=True, so there is nothing to recompute; "
                "call the function directly"
            )
        pairs = [(output, grad) for output, grad in flowing if grad is not None]
        if not pairs:
            return (None,) * (3 + len(args))
        roots, weights = zip(*pairs)
        request = backward_request("checkpoint", roots, weights, outer.request.retain_graph, False, None)
        request.hand_over_to, request.withheld = outer.ledger, [arg for arg in args if isinstance(arg, Tensor)]
        found = iter(run_blocking(request))
        return None, None, None, *(next(found) if isinstance(arg, Tensor) else None for arg in args)


def reentrant_checkpoint(function: Callable[..., Any], args: Sequence[Any], replay_draws: bool) -> Any:
    # The anchor gives the result a history even if only the function's own parameters require grad.
    return CheckpointFunction.apply(
        function, replay_draws, zeros((), requires_grad=not current_mode().inference), *args
    )
