"""The interpreters with which both kinds of checkpoint run a function again as it first ran."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from aiograd._atomic import Version
from aiograd._graph.base import memory_of, requires_grad, wrap
from aiograd._graph.pins import Pin, Pins
from aiograd._graph.saved import modified_error
from aiograd._ops.core.generator import resumed
from aiograd._tensor import Tensor
from aiograd._values.interpreters import Interpreter, Memory, Sampler, Write
from aiograd._values.mode import current_mode, interpreting

T = TypeVar("T")


class _FirstReads(Pins):
    """Pins all that the first run uses. Intermediate results drop out as they die."""

    met_a_differentiable = False

    def add(self, tensor: Tensor, memory: Memory) -> Pin:
        self.met_a_differentiable |= requires_grad(tensor)
        return super().add(tensor, memory)


class _SameReads(Pins):
    """Gives a later run the memory that the first one used, and notes which of that it used again."""

    def __init__(self, first: Pins) -> None:
        super().__init__(first, grows=False)
        self.used: dict[int, Pin] = {}

    def operand(self, proceed: Callable[[Tensor], Memory], tensor: Tensor) -> Memory:
        if (pin := self.find(tensor)) is not None:
            self.used.setdefault(id(tensor), pin)
        return super().operand(proceed, tensor)

    def write(self, proceed: Callable[[Write], None], write: Write) -> None:
        """What a step has moved since is written to where it was, so that running again cannot undo the step."""
        targets = write.targets
        write.targets = [
            wrap(pin.array, each._device, None, pin.version)
            if (pin := self.find(each)) and pin.version.stepped
            else each
            for each in targets
        ]
        proceed(write)
        self.follow(targets, write)


class _DrawRecorder(Interpreter):
    """Notes where in its stream each draw began. Other tasks may draw in between, so one state would not do."""

    sees_ops = False
    follows_passes = True

    def __init__(self) -> None:
        self.states: list[Mapping[str, Any]] = []

    def draw(self, proceed: Callable[..., T], source: np.random.Generator, sample: Sampler[T]) -> T:
        def noting(used: np.random.Generator) -> T:
            self.states.append(used.bit_generator.state)
            return sample(used)

        return proceed(source, noting)


class _DrawReplayer(Interpreter):
    """Repeats recorded draws from private copies, so that the shared stream does not move."""

    sees_ops = False
    follows_passes = True

    def __init__(self, recorder: _DrawRecorder) -> None:
        self._states = iter(recorder.states)

    def draw(self, proceed: Callable[..., T], source: np.random.Generator, sample: Sampler[T]) -> T:
        state = next(self._states, None)
        if state is None:
            raise RuntimeError(
                "checkpoint: the recomputation drew more random numbers than the forward pass; "
                "make the function do the same both times"
            )
        return sample(resumed(state))


class Conditions:
    """What a function met the first time and must meet again: its random draws, and the arrays of what it read."""

    def __init__(self, replay_draws: bool) -> None:
        self._draws = [_DrawRecorder()] if replay_draws else []
        self._first = _FirstReads()
        self._evaluating = current_mode().evaluating
        self._arguments: list[Pin] = []
        self._kept = Pins()
        self._overwritten: list[tuple[Version, int]] = []

    @property
    def read_a_differentiable(self) -> bool:
        return self._first.met_a_differentiable

    def pin(self, tensor: Tensor) -> Memory:
        """For an argument, which is saved before the function reads it."""
        pin = self._first.find(tensor) or self._first.add(tensor, memory_of(tensor))
        self._arguments.append(pin)
        return pin.array, pin.version

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._kept = self._first  # for a backward pass inside the function
        try:
            with interpreting(self._first, *self._draws, caches=()):  # which the second run might not have
                yield
        finally:
            self._kept = Pins(self._first)
            # Noted now, since a later run may get a copy of an argument, which shows no writes.
            self._overwritten = [
                (pin.version, count)
                for pin in self._arguments
                if pin.version.begun != (count := self._first.expected(pin))
            ]
            self._first.close()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        for version, expected in self._overwritten:
            raise modified_error("checkpoint", "an input", version, expected)
        reads = _SameReads(self._kept)
        try:
            with interpreting(
                reads, *map(_DrawReplayer, self._draws), grad=True, evaluating=self._evaluating, caches=()
            ):
                yield
        finally:
            reads.close()
            for pin in reads.used.values():
                # What the function itself writes to, such as running statistics, cannot be held to its first value.
                is_own = pin.version in self._first.own_writes and not pin.is_split
                if not is_own and pin.version.begun != (expected := self._first.expected(pin)):
                    what = f"a tensor of shape {np.shape(pin.array)} that its function reads"
                    raise modified_error("checkpoint", what, pin.version, expected)
