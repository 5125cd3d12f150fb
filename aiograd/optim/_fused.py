"""`fused=True`: an update rule as one native loop for each parameter, and all of those in one call.

The loop rounds as NumPy does, so a step gives the same bits whether or not the compiler has finished.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from aiograd._scheduler import Engine
from aiograd._values.devices import CPU
from aiograd._values.dtypes import Array
from aiograd._values.routines import Place, Routine, place_for
from aiograd.optim._state import working_dtype

if TYPE_CHECKING:
    from aiograd._capture.compiler import Compiled

State: TypeAlias = dict[str, Array]
# By name. A rule may branch on bools and on None. It only computes with floats, which a fused rule gets as arrays.
Factors: TypeAlias = dict[str, Any]

_MOST_PROGRAMS = 512  # for all optimizers; a sparse step has one for each number of rows
_layout_of = attrgetter("shape", "strides", "dtype")


class Columns(NamedTuple):
    """The operands of a rule for several parameters."""

    parameters: list[Array]
    grads: list[Array]
    state: dict[str, list[Array]]
    factors: Factors


class _Fused:
    """The program for some layouts and kinds of factors. It takes the columns, and then the floats among the factors.

    It gives the column of new parameters, and then one for each of `names`.
    """

    def __init__(self, optimizer: Any, columns: Columns, inputs: list[Array]) -> None:
        stages, count = importlib.import_module("aiograd._capture.program"), len(columns.parameters)
        rule = partial(type(optimizer)._rule, object.__new__(type(optimizer)))  # which must keep no optimizer alive
        one = np.ones(1)
        self.names = tuple(rule(one, one, dict.fromkeys(columns.state, one), columns.factors)[1])
        function, program = partial(_on_arrays, rule, tuple(columns.state), columns.factors), stages.Program()
        program.inputs = *values, numbers = [*map(program.value_like, inputs)]
        likes = [*map(np.empty_like, columns.parameters)]
        entries = [np.empty_like(like, working_dtype(like.dtype)) for like in likes]
        program.outputs = [*map(program.value_like, likes + entries * len(self.names))]
        for at, like in enumerate(likes):
            args, results = (*values[at::count], numbers), tuple(program.outputs[at::count])
            program.add(stages.Instruction("update", function, args, results, like.size, several=True))
        self.compiled: Compiled = importlib.import_module("aiograd._capture.compiler").Compiled(program, CPU)


def _on_arrays(
    rule: Callable[..., Any], names: Sequence[str], kinds: Factors, parameter: Array, grad: Array, *rest: Array
) -> list[Array]:
    *state, numbers = rest
    remaining = iter(numbers.astype(working_dtype(parameter.dtype)))
    factors = {name: next(remaining) if type(kind) is float else kind for name, kind in kinds.items()}
    array, entries = rule(parameter, grad, dict(zip(names, state)), factors)
    return [array, *entries.values()]


_programs: dict[Any, _Fused | None] = {}  # None for what has been asked for just once, as a first step is


def fused_results(
    optimizer: Any, columns: Columns, engine: Engine
) -> Routine[tuple[list[Array], dict[str, list[Array]]] | None]:
    """The rule's results in columns; None until native code for them is ready, and if there will be none."""
    parameters, grads, state, factors = columns
    kinds = [float if type(factor) is float else factor for factor in factors.values()]
    numbers = np.array([factor for factor in factors.values() if type(factor) is float])
    inputs = [*parameters, *grads, *chain.from_iterable(state.values()), numbers]
    key = type(optimizer), *kinds, *state, *map(_layout_of, inputs)
    if (fused := _programs.get(key)) is None:
        if len(_programs) >= _MOST_PROGRAMS:
            _programs.pop(next(iter(_programs.copy()), None), None)
        if key not in _programs:
            _programs[key] = None
            return None
        yield Place.KERNEL_THREAD
        fused = _programs[key] = _Fused(optimizer, columns, inputs)
    if (native := fused.compiled.native) is None:
        fused.compiled.compile_later()
        return None
    slots = native.start(inputs, engine)
    for run in native.runs:
        yield place_for(native.cost)
        run(slots)
    outputs, count = list(native.outputs(slots)), len(parameters)
    arrays, *entries = [outputs[start : start + count] for start in range(0, len(outputs), count)]
    return arrays, dict(zip(fused.names, entries))
