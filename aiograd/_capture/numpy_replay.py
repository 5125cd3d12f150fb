"""A program run by NumPy. It makes the eager call's own NumPy calls, and so gives the same bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

from aiograd._capture.layouts import as_recorded, fit
from aiograd._capture.program import Deviation, Instruction, Program, Slots, Value
from aiograd._values.interrupt import check_cancelled

# The function, what picks its arguments from the slots, and the slots for what it returns.
_Step: TypeAlias = tuple[Callable[..., Any], Callable[[Slots], Any], int | slice]

_COST_PER_RUN = 100_000
_WORTH_FREEING = 512  # elements; smaller values stay until the end


def _run(steps: list[_Step], slots: Slots) -> None:
    for function, arguments, results in steps:
        slots[results] = function(*arguments(slots))


def _nothing() -> None:
    return None


def _picker(places: list[int]) -> Callable[[Slots], Any]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class NumpyReplay:
    """An `Executable`. Its slots are its inputs, and then its other values and constants in the order of first use."""

    def __init__(self, program: Program) -> None:
        self._places = {value: place for place, value in enumerate(program.inputs)}
        self._first = len(self._places)
        self._rest: list[Any] = [None]
        for value, constant in program.constants:
            self._places[value] = self._new_slot(constant)
        self.cost = sum([instruction.cost for instruction in program.instructions])
        self.runs = self._cut_into_runs(program)
        self.outputs = partial(_picked, [self._places.get(value, self._first) for value in program.outputs])  # type: ignore[arg-type]
        self.kept = partial(_picked, [self._places[value] for value in program.saved])
        del self._places

    def start(self, inputs: list[Any], engine: object) -> Slots:
        return inputs + self._rest

    def saved(self, kept: list[Any]) -> list[Any]:
        return kept

    def _new_slot(self, content: object = None) -> int:
        self._rest.append(content)
        return self._first + len(self._rest) - 1

    def _cut_into_runs(self, program: Program) -> list[Callable[[Slots], None]]:
        last_uses: dict[Any, int] = {}
        for number, instruction in enumerate(program.instructions):
            for value in (*instruction.results, *instruction.args):
                if type(value) is Value and (value.shape is None or math.prod(value.shape) >= _WORTH_FREEING):
                    last_uses[value] = number
        for value in (*program.outputs, *program.saved):
            last_uses.pop(value, None)
        unused_after: dict[int, list[Value]] = {}
        for value, number in last_uses.items():
            unused_after.setdefault(number, []).append(value)

        runs: list[list[_Step]] = []
        spent = math.inf
        for number, instruction in enumerate(program.instructions):
            if (spent := spent + instruction.cost) > _COST_PER_RUN:
                check_cancelled()
                runs.append([])
                spent = instruction.cost
            runs[-1] += self._steps_of(instruction)
            runs[-1] += [(_nothing, _picker([]), self._places[value]) for value in unused_after.get(number, ())]
        return [partial(_run, steps) for steps in runs]

    def _steps_of(self, instruction: Instruction) -> list[_Step]:
        places = self._places
        arguments = _picker([places[arg] if type(arg) is Value else self._new_slot(arg) for arg in instruction.args])
        start = self._first + len(self._rest)
        self._rest += [None] * len(instruction.results)
        results = slice(start, start + len(instruction.results)) if instruction.several else start
        steps: list[_Step] = [(_with_count(instruction), arguments, results)]
        for place, value in enumerate(instruction.results, start):
            if value is None:
                continue
            places[value] = place
            if instruction.fits:
                steps.append((partial(fit, value.shape, value.dtype), _picker([place]), place))
            elif value.strides is not None and not (instruction.is_total and value.shape):
                steps.append((partial(as_recorded, value.shape, value.strides), _picker([place]), place))
        return steps


def _with_count(instruction: Instruction) -> Callable[..., Any]:
    """Assigning another number of results to a slice would move all later slots."""
    if not instruction.several:
        return instruction.function

    def checked(*args: Any) -> Any:
        results = instruction.function(*args)
        if len(results) != len(instruction.results):
            raise Deviation("makes tensors whose number depends on values")
        return results

    return checked


def _picked(places: list[int], slots: Slots) -> list[Any]:
    return [slots[place] for place in places]
