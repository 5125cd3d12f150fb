"""The checkpoint that is not reentrant: the graph is recorded as usual, with a slot for each saved tensor."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from aiograd._atomic import INFERENCE
from aiograd._backward import current_pass
from aiograd._graph.base import edge_of
from aiograd._graph.saved import Packed, modified_error
from aiograd._ops.core.op_node import checked_unpacked, pack, reattach
from aiograd._ops.core.view_link import retyped
from aiograd._scheduler import offload
from aiograd._tensor import Tensor
from aiograd._values.interpreters import Memory
from aiograd._values.mode import changed_mode, current_mode
from aiograd._values.routines import abandon, is_async
from aiograd.autograd._checkpoint_conditions import Conditions


class CheckpointError(RuntimeError):
    """A checkpointed function did something else when it was run again."""


class Options(NamedTuple):
    """The keywords of `checkpoint`, checked."""

    replay_draws: bool
    early_stop: bool
    compares: bool  # each recomputed tensor's shape, dtype and device with the first run's
    forward_context: AbstractContextManager[Any]
    replay_context: AbstractContextManager[Any]


class _EnoughRecomputed(BaseException):
    """Ends a recomputation once it has made the last tensor that was saved."""


class _Slot:
    """What a node keeps in place of a saved tensor."""

    __slots__ = ("__weakref__", "description", "frame")

    def __init__(self, frame: _Frame, tensor: Tensor) -> None:
        self.frame = frame
        self.description = _describe(tensor)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"


class _Input:
    """A tensor argument, saved as a node would save it: outer hooks pack it, and a write to it is an error."""

    def __init__(self, tensor: Tensor, memory: Memory) -> None:
        self.edge, self.result_class = edge_of(tensor), tensor._result_class
        self.version, self.expected = memory[1], memory[1].ended
        hooks = current_mode().saved_hooks
        self.kept: Tensor | Packed = (None if hooks is None else pack(tensor, memory, self.expected, hooks)) or tensor

    def fetch(self) -> Any:
        kept = self.kept
        return kept.pins.run(kept.unpack, kept.payload) if isinstance(kept, Packed) else kept

    def restore(self, fetched: Any) -> Tensor:
        tensor: Tensor = fetched
        if isinstance(self.kept, Packed):
            tensor = reattach(checked_unpacked(fetched, self.kept, "checkpoint"), self.edge)
            if type(tensor) is Tensor:
                tensor = retyped(tensor, self.result_class)
        if tensor._writes is self.version and self.version.begun != self.expected:
            raise modified_error("checkpoint", f"an input ({_describe(tensor)})", self.version, self.expected)
        return tensor


class _Frame:
    """One call of the function."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], options: Options) -> None:
        self.conditions = Conditions(options.replay_draws)
        self._function = function
        self._options = options
        pin = self.conditions.pin
        self._args = [
            _Input(arg, pin(arg)) if isinstance(arg, Tensor) and arg._writes is not INFERENCE else arg for arg in args
        ]
        self._inputs = [arg for arg in self._args if isinstance(arg, _Input)]
        self._slots: list[weakref.ref[_Slot]] = []

    def pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(self, tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def unpack(self, slot: _Slot) -> Any:
        """The slot's tensor; an awaitable of it if an input has to be awaited first."""
        # Per pass, so that passes which share the graph do not take each other's tensors.
        running = current_pass()
        recomputed = {} if running is None else running.scratch.setdefault(self, {})
        if slot in recomputed:
            return _take(recomputed, slot)
        if any(isinstance(each.kept, Packed) and is_async(each.kept.unpack) for each in self._inputs):
            return self._unpack_later(recomputed, slot, None)
        fetched = [each.fetch() for each in self._inputs]
        if any(map(inspect.isawaitable, fetched)):
            return self._unpack_later(recomputed, slot, fetched)
        return self._recompute(recomputed, slot, fetched)

    async def _unpack_later(self, recomputed: dict[_Slot, Any], slot: _Slot, fetched: list[Any] | None) -> Tensor:
        fetched = [each.fetch() for each in self._inputs] if fetched is None else fetched
        try:
            ready = [await each if inspect.isawaitable(each) else each for each in fetched]
        finally:
            for each in fetched:
                abandon(each)
        return await offload(self._recompute, recomputed, slot, ready)

    def _recompute(self, recomputed: dict[_Slot, Any], wanted: _Slot, fetched: list[Any]) -> Tensor:
        inputs = iter([each.restore(value) for each, value in zip(self._inputs, fetched)])
        args = [next(inputs) if isinstance(arg, _Input) else arg for arg in self._args]
        made: dict[_Slot, tuple[Tensor, int]] = {}
        remaining, options = self._slots[::-1], self._options

        def keep(tensor: Tensor) -> Tensor:
            slot = remaining.pop()() if remaining else None
            if slot is not None:
                if options.compares and _describe(tensor) != slot.description:
                    raise _differs(f"saved a {_describe(tensor)} in place of a {slot.description}")
                kept = reattach(tensor, None)
                made[slot] = kept, kept._writes.ended
            if options.early_stop and not remaining:
                raise _EnoughRecomputed
            return tensor  # for a backward pass inside the function

        hooks = changed_mode(saved_hooks=(keep, _same))
        with options.replay_context, suppress(_EnoughRecomputed), self.conditions.replaying(), hooks:
            self._function(*args)
        if remaining:
            raise _differs(f"saved {len(self._slots) - len(remaining)} tensors, not {len(self._slots)}")
        tensor = _take(made, wanted)
        recomputed.update(made)
        return tensor


def _take(recomputed: dict[_Slot, tuple[Tensor, int]], slot: _Slot) -> Tensor:
    tensor, expected = recomputed.pop(slot)
    if tensor._writes.begun != expected:
        raise modified_error("checkpoint", f"a saved tensor ({slot.description})", tensor._writes, expected)
    return tensor


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _unpack_slot(slot: _Slot) -> Any:
    return slot.frame.unpack(slot)


def _differs(how: str) -> CheckpointError:
    return CheckpointError(f"checkpoint: when run again, the function {how}; make it do the same both times")


def recording_checkpoint(function: Callable[..., Any], args: Sequence[Any], options: Options) -> Any:
    if not current_mode().records:
        return function(*args)
    frame = _Frame(function, args, options)
    with options.forward_context, frame.conditions.recording(), changed_mode(saved_hooks=(frame.pack, _unpack_slot)):
        return function(*args)
