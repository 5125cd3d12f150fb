"""One call, made from a recording in place of the function's Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from aiograd._atomic import INFERENCE, LOCK, Version, array_of, version_of
from aiograd._capture.compiler import Compiled
from aiograd._capture.node import Derivatives, attach
from aiograd._capture.program import Executable
from aiograd._capture.recorder import View
from aiograd._capture.recording import Recording, layouts_of
from aiograd._capture.signature import rebuilt
from aiograd._graph.base import edge_of, memory_of, new, submit, wrap
from aiograd._ops.core.generator import draw
from aiograd._ops.core.inplace import check_writable
from aiograd._scheduler import Engine
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Interpreter, Sampler, Write
from aiograd._values.memory import is_host, place, run_on
from aiograd._values.mode import Mode, changed_mode, current_mode
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

T = TypeVar("T")


class Unfit(Exception):
    """This call is not for the recording, though the next may be. Nothing has changed, but for the draws in `drawn`."""

    def __init__(self, reason: str, drawn: Sequence[Array] = ()) -> None:
        self.reason, self.drawn = reason, drawn


class SameDraws(Interpreter):
    """Gives an eager call the numbers that a replay has drawn in vain."""

    sees_ops = False

    def __init__(self, drawn: Sequence[Array]) -> None:
        self._drawn = list(drawn)

    def draw(self, proceed: Callable[..., T], source: np.random.Generator, sample: Sampler[T]) -> T:
        return self._drawn.pop(0) if self._drawn else proceed(source, sample)


class Inputs:
    """Some tensors as they are at one moment, between two steps."""

    __slots__ = ("arrays", "edges", "layouts", "tensors", "versions")

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        with LOCK:
            self.arrays, self.versions = [*map(array_of, tensors)], [*map(version_of, tensors)]
        self.edges = [tensor._edge if tensor._state is None else edge_of(tensor) for tensor in tensors]
        self.layouts = layouts_of(zip(tensors, self.arrays, self.edges))


def _viewed(tensor: Tensor, steps: Sequence[View]) -> Tensor:
    for step in steps:
        with changed_mode(grad=step.records):
            views: Any = step.op(tensor, *step.args)
        tensor = views[step.index] if step.op.several else views
    return tensor


class Replay:
    """A recording, with all that is made once to replay it."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        program = recording.program
        self.forward = Compiled(program, recording.device)
        values: list[Any] = [*program.inputs[: len(recording.layouts)], *program.outputs]
        self.derivatives = [Derivatives(part, self.forward, values) for part in recording.parts]
        self._written = {number for rewrite in recording.rewrites for number, _ in rewrite.targets}
        lookups = {each.args[0] for each in program.instructions if each.name.startswith("embedding")}
        self._tables = {number for number, value in enumerate(program.inputs) if value in lookups}
        count = len(recording.layouts)
        self._guarded_inputs = {number for part in recording.parts for number in part.guarded if number < count}
        # Their nodes are kept from one call to the next, since making them anew takes a tenth of a small step.
        self._reached_leaves = [n for n in range(count - len(recording.reached), count) if recording.layouts[n][-1]]
        self._leaves: list[object] = []
        self._is_simple = recording.form == 0 and recording.returned == [(len(recording.layouts), [])]

    def programs(self) -> Iterator[Compiled]:
        yield self.forward
        yield from (derivatives.usual for derivatives in self.derivatives)

    def __call__(self, inputs: Inputs, mode: Mode, executable: Executable, engine: Engine) -> tuple[Any, Executable]:
        """The result, and what has run it. Raises `Unfit` for whatever only the eager call gets right, as errors."""
        recording, arrays, versions = self.recording, inputs.arrays, inputs.versions
        device = recording.device
        if mode.replaced:
            self._read_snapshot(inputs)
        if self._written:
            self._check_apart(inputs)
        counts = None if mode.replaced is None else [version.begun for version in versions]
        # Read first, so that a write during the run is noticed too.
        guards = {number: (versions[number], versions[number].ended) for number in self._guarded_inputs}
        drawn = [draw(*each) for each in recording.draws] if recording.draws else ()
        given = arrays + [place(each, device) for each in drawn] if drawn else arrays
        try:
            if device.is_cuda:
                executable, slots = run_on(device, quiet().run, self.forward.run, executable, given, engine)
            else:
                executable, slots = quiet().run(self.forward.run, executable, given, engine)
        except Exception as error:
            raise Unfit("met an error", drawn) from error
        if counts is not None and counts != [version.begun for version in versions]:
            raise Unfit("overlapped a write that a snapshot must not see", drawn)

        outputs, edges, tensors = executable.outputs(slots), inputs.edges, inputs.tensors
        for kind, array in zip(recording.classes, outputs):
            result = new(kind)
            result._data, result._device, result._edge, result._state = array, device, None, None
            result._writes = INFERENCE if mode.inference else Version()
            guards[len(tensors)] = result._writes, 0
            tensors.append(result)
            edges.append(None)
        kept = executable.kept(slots)
        for derivatives in self.derivatives:
            attach(derivatives, executable, engine, kept, tensors, edges, guards)
        self._leaves = [*map(edges.__getitem__, self._reached_leaves)]
        if recording.rewrites:
            self._write_again(tensors, iter(outputs[len(recording.classes) :]))
        if self._is_simple:
            return tensors[-1], executable
        returned = [_viewed(tensors[number], steps) for number, steps in recording.returned]
        return rebuilt(recording.form, returned), executable

    def _read_snapshot(self, inputs: Inputs) -> None:
        for number, tensor in enumerate(inputs.tensors):
            if number in self._tables and id(tensor) in current_mode().replaced:  # type: ignore[operator]
                raise Unfit("looks up rows of a table that has changed since the snapshot")
            inputs.arrays[number], inputs.versions[number] = memory_of(tensor)
        if layouts_of(zip(inputs.tensors, inputs.arrays, inputs.edges)) != inputs.layouts:
            raise Unfit("reads a tensor whose layout has changed since the snapshot")

    def _check_apart(self, inputs: Inputs) -> None:
        """The program takes a write to one input to leave the others as they are."""
        for number in self._written:
            array, version = inputs.arrays[number], inputs.versions[number]
            if inputs.versions.count(version) > 1 or (version.aliased and is_host(array)):
                others = inputs.arrays[:number] + inputs.arrays[number + 1 :]
                if not is_host(array) or any([np.may_share_memory(array, other) for other in others]):
                    raise Unfit("writes to a tensor that shares memory with another")

    def _write_again(self, tensors: list[Tensor], values: Iterator[Array]) -> None:
        with changed_mode(grad=False):
            for op, perform, places, form, operands in self.recording.rewrites:
                targets = [_viewed(tensors[number], steps) for number, steps in places]
                for target in targets:
                    check_writable(op, target, False)
                given = [wrap(next(values), self.recording.device) for _ in operands]
                submit(Write(op, targets, perform, *rebuilt(form, targets + given)))
