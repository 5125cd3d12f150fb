"""A program as native code: runs of kernels, with the calls of what has no native form between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import call, itemgetter
from typing import Any, NamedTuple

import numpy as np

from aiograd._capture.native import loops, products
from aiograd._capture.native.fusion import Loop, fused
from aiograd._capture.native.jit import Launch, Unavailable, check_host, ensure_compiled
from aiograd._capture.native.lowering import Held, Lowering, arrays_in, in_row_order, mapped
from aiograd._capture.native.memory_plan import ALIGNMENT, Plan, planned
from aiograd._capture.native.simplify import Simplifier
from aiograd._capture.native.statements import Buffer, Call, dense_steps
from aiograd._capture.native.table import COST_PER_RUN, Run, cores, functions_in
from aiograd._capture.native.traced import Traced
from aiograd._capture.program import Deviation, Program, Slots
from aiograd._kernels.blocks import SMALLEST, host_array
from aiograd._values.dtypes import Array, DType, Shape, float16, uint8
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import address
from aiograd._values.quiet import quiet

_COST_PER_CALL = 2_000


class _Stage(NamedTuple):
    """A run or a call, with the arrays that are made before it and those that are let go after it."""

    made: list[tuple[int, Callable[[], Array]]]
    run: Callable[[Slots], None]
    dropped: list[int]

    def carry_out(self, slots: Slots) -> None:
        made, run, dropped = self
        for slot, make in made:
            slots[slot] = make()
        run(slots)
        for slot in dropped:
            slots[slot] = None


def _maker(shape: Shape, dtype: DType) -> Callable[[], Array]:
    return partial(host_array if math.prod(shape) * dtype.itemsize >= SMALLEST else np.empty, shape, dtype)


def _view(slot: int, start: int | None, offset: int, shape: Shape, dtype: DType, strides: Shape, slots: Slots) -> Array:
    memory = slots[slot]
    if 0 in shape:
        return np.empty(shape, dtype)
    if start is not None:
        offset += start + -address(memory) % ALIGNMENT
    return np.ndarray(shape, dtype, memory, offset, strides)


def _call(statement: Call, fetch: Callable[[Slots], Any], slots: Slots) -> None:
    returned = statement.function(*fetch(slots))
    if statement.several and len(returned) != len(statement.results):
        raise Deviation("makes tensors whose number depends on values")
    for result, value in zip(statement.results, returned if statement.several else (returned,)):
        if result is not None:
            slots[result[0].slot] = result[1](value)


class NativeReplay:
    """An `Executable`. Its slots are its inputs, and then its arenas and other arrays, and last the engine.

    Args:
        forward: for a backward program, the executable whose `kept` its inputs start with.
        threads: how many it will probably get.
    """

    _kept: list[int]  # the slots that a backward program needs

    def __init__(self, program: Program, forward: NativeReplay | None, threads: int) -> None:
        check_host()
        lowering = Lowering(program, [] if forward is None else forward._for_backward(), cores() > threads)
        steps = quiet().run(_steps_of, program, lowering)
        inputs, outputs, self._saved = lowering.inputs, lowering.outputs, lowering.saved
        plan = planned(steps, lowering.results)
        ensure_compiled(each for step in steps if type(step) is not Call for each in functions_in(step))
        self._labels = [f"call {step.name}" if type(step) is Call else step.label for step in steps]

        self._first_gradient = None if forward is None else len(forward._kept)
        self._first = (self._first_gradient or 0) + len(inputs)
        for slot, buffer in enumerate(inputs, self._first - len(inputs)):
            buffer.slot = slot
        self._rest: list[Any] = [None, None]  # the scratch arena and the saved one
        self._shapes: dict[Buffer, tuple[Shape, DType]] = {}  # of own arrays
        for array in arrays_in([outputs, [step.args for step in steps if type(step) is Call]]):
            if (
                type(array) is Traced
                and array.buffer.given is None
                and array.buffer.is_own
                and _fills_in_row_order(array)
            ):
                self._shapes.setdefault(array.buffer, (array.shape, array.dtype))
        self._give_slots(plan)
        stages, spans = self._stages(steps)
        self._time_arrays(stages, spans, plan)
        self.runs = [stage.carry_out for stage in stages]
        self._outputs = list(map(self._fetcher, outputs))
        self._kept = list(dict.fromkeys(each.buffer.slot for each in arrays_in(self._saved)))

    def _give_slots(self, plan: Plan) -> None:
        for buffer in plan.first:
            check_cancelled()
            if buffer.offset is not None and buffer.given is None:
                buffer.slot = self._first + buffer.is_saved
            elif not hasattr(buffer, "slot"):
                buffer.slot = self._first + len(self._rest)
                self._rest.append(buffer.constant)

    def _stages(self, steps: Sequence[Launch | Call]) -> tuple[list[_Stage], list[list[int]]]:
        """With the numbers of each step's stages, and last that of the stage after which the results are read."""
        stages: list[_Stage] = []
        spans: list[list[int]] = [[] for _ in range(len(steps) + 1)]
        pending: list[tuple[Launch, int, int]] = []
        self.cost = spent = 0.0

        def end_run() -> None:
            if pending:
                stages.append(_Stage([], run := Run(pending), []))
                self.cost += run.cost + _COST_PER_CALL
                pending.clear()

        for at, step in enumerate(steps):
            check_cancelled()
            if isinstance(step, Call):
                end_run()
                spans[at].append(len(stages))
                stages.append(_Stage([], partial(_call, step, self._fetcher(step.args)), []))
                self.cost += step.cost + _COST_PER_CALL
                continue
            parts = min(step.items, max(1, round(step.cost / COST_PER_RUN)))
            for part in range(parts):
                if pending and spent + step.cost / parts > COST_PER_RUN:
                    end_run()
                spent = (spent if pending else 0) + step.cost / parts
                spans[at].append(len(stages))
                pending.append((step, step.items * part // parts, step.items * (part + 1) // parts))
        end_run()
        for stage, following in itertools.pairwise(stages):
            if isinstance(stage.run, Run) and isinstance(following.run, Run):
                stage.run.keeps_helpers = following.run.is_shared
        stages = stages or [_Stage([], lambda slots: None, [])]  # the results still have to be made
        spans[-1].append(len(stages) - 1)
        return stages, spans

    def _time_arrays(self, stages: list[_Stage], spans: list[list[int]], plan: Plan) -> None:
        """Each array is made before the first stage that uses it, and let go after the last."""
        for slot, size in enumerate((plan.scratch_bytes, plan.saved_bytes), self._first):
            stages[0].made.extend([(slot, _maker((size + ALIGNMENT,), uint8))] if size else [])
        for buffer, first in plan.first.items():
            check_cancelled()
            last = plan.last[buffer]
            if buffer.given is None and buffer.is_own:
                shape = self._shapes.get(buffer, ((buffer.size * buffer.itemsize,), uint8))
                stages[spans[first][0]].made.append((buffer.slot, _maker(*shape)))
            if buffer.offset is None and buffer.slot >= self._first and last < len(spans) - 1:
                stages[spans[last][-1]].dropped.append(buffer.slot)

    def _fetcher(self, value: Any) -> Callable[[Slots], Any]:
        """What gives `value` with real arrays in it."""
        if type(value) in (tuple, list):
            parts = list(map(self._fetcher, value))
            return lambda slots: type(value)([part(slots) for part in parts])
        if type(value) is not Traced:
            return itemgetter(value.buffer.slot) if type(value) is Held else lambda slots: value
        buffer = value.buffer
        is_given = buffer.given == (value.shape, value.steps, value.dtype) and buffer.offset is None
        is_made = self._shapes.get(buffer) == (value.shape, value.dtype) and value.steps == dense_steps(value.shape)
        if (is_given or is_made) and not value.offset:
            return itemgetter(buffer.slot)
        offset = value.offset * value.itemsize
        return partial(_view, buffer.slot, buffer.offset, offset, value.shape, value.dtype, value.strides)

    def _for_backward(self) -> list[Any]:
        """The saved values, on buffers that say where in `kept` they are."""
        buffers: dict[Buffer, Buffer] = {}
        places = {slot: place for place, slot in enumerate(self._kept)}

        def moved(array: Any) -> Any:
            if (buffer := buffers.get(old := array.buffer)) is None:
                buffer = buffers[old] = Buffer(old.size, old.itemsize)
                buffer.slot, buffer.offset = places[old.slot], old.offset
                buffer.given = old.given or ((old.size,), (1,), None)
            if type(array) is Held:
                return Held(buffer)
            return Traced(array.trace, buffer, array.offset, array.shape, array.steps, array.dtype)

        return mapped(moved, self._saved)  # type: ignore[no-any-return]

    def start(self, inputs: list[Any], engine: object) -> Slots:
        if (first := self._first_gradient) is not None:
            inputs[first:] = map(in_row_order, inputs[first:])
        return [*inputs, *self._rest, engine]

    def outputs(self, slots: Slots) -> list[Array]:
        return [*map(call, self._outputs, itertools.repeat(slots))]

    def kept(self, slots: Slots) -> list[Any]:
        return [*map(slots.__getitem__, self._kept)]

    def saved(self, kept: list[Any]) -> list[Any]:
        return self._fetcher(self._for_backward())(kept)  # type: ignore[no-any-return]

    def lines(self) -> Iterator[str]:
        return iter(self._labels)


def _steps_of(program: Program, lowering: Lowering) -> list[Any]:
    for instruction in program.instructions:
        check_cancelled()
        if any([value is not None and value.dtype is float16 for value in instruction.results]):
            raise Unavailable("native code is for float32 and float64, and the program has float16")
    steps: list[Launch | Call] = []
    simplifier = Simplifier()
    for statements, needed in lowering.windows():
        for step in fused(simplifier.simplified(statements, needed), needed):
            check_cancelled()
            steps.append(
                step if isinstance(step, Call) else (loops if type(step) is Loop else products).launch_of(step)
            )
    return steps


def _fills_in_row_order(array: Traced) -> bool:
    return array.size == array.buffer.size and not array.offset and array.steps == dense_steps(array.shape)
