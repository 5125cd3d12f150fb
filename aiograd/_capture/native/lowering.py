"""From a program to statements: each instruction's own function is run on traced arrays, or else left as a call."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aiograd._capture.layouts import as_recorded, fit, lie_alike, relaid
from aiograd._capture.native.statements import Buffer, Call, Statement, Untraceable, dense_steps
from aiograd._capture.native.trace import Trace
from aiograd._capture.native.traced import Traced
from aiograd._capture.program import Instruction, Program, Value
from aiograd._kernels.copying import copied
from aiograd._values.dtypes import Array, DType, Shape
from aiograd._values.interrupt import check_cancelled

importlib.import_module("aiograd._capture.native.numpy_functions")  # which fills in a table of `traced`

_WINDOW = 128  # statements
_MOST_STATEMENTS = 20_000  # of one instruction


class Held(NamedTuple):
    """Whatever a call has left in the slot of this buffer. Only other calls can use it."""

    buffer: Buffer


def arrays_in(value: Any) -> Iterator[Traced | Held]:
    if type(value) is Traced or type(value) is Held:
        check_cancelled()
        yield value
    elif type(value) is tuple or type(value) is list:
        for item in value:
            yield from arrays_in(item)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with each traced array or `Held` in it replaced."""
    if type(value) is Traced or type(value) is Held:
        check_cancelled()
        return function(value)
    return type(value)([mapped(function, item) for item in value]) if type(value) in (tuple, list) else value


def _steps_of(value: Value) -> Shape:
    if value.strides is None:
        return dense_steps(value.shape)
    return tuple([step // value.dtype.itemsize for step in value.strides])


def in_row_order(array: Array) -> Array:
    return array if type(array) is np.ndarray and array.flags.c_contiguous else copied(np.asarray(array))


def _dense_gradient(shape: Shape, dtype: DType, grad: Array) -> Array:
    return in_row_order(fit(shape, dtype, grad))


def _as_it_is(value: Any) -> Any:
    return value


class Lowering:
    """`outputs` and `saved` are there once `windows` has ended.

    Args:
        saved: what stands for the first inputs of a backward program.
    """

    def __init__(self, program: Program, saved: Sequence[Any], leaves_large_products: bool) -> None:
        self._program, self.trace = program, Trace(Traced, leaves_large_products)
        inputs = list(map(self.given, program.inputs[len(saved) :]))
        self.inputs: list[Buffer] = [each.buffer for each in inputs]
        self.values: dict[Value, Any] = dict(zip(program.inputs, [*mapped(self._adopted, list(saved)), *inputs]))
        self.values.update((value, self.trace.constant(array)) for value, array in program.constants)

    def _adopted(self, array: Any) -> Any:
        if type(array) is Traced:
            array.trace = self.trace
        return array

    def windows(self) -> Iterator[tuple[list[Statement], set[Buffer]]]:
        """Some statements at a time, with those of their buffers that are needed later.

        All statements of a long program at once would be so many objects that the cycle collector would stall the loop.
        """
        program, statements, last_uses = self._program, self.trace.statements, dict[Any, int]()
        for number, instruction in enumerate(program.instructions):
            check_cancelled()
            last_uses.update([(arg, number) for arg in instruction.args if type(arg) is Value])
        last_uses.update(dict.fromkeys([*program.outputs, *program.saved], len(program.instructions)))
        made: list[Value | None] = []
        for number, instruction in enumerate(program.instructions):
            check_cancelled()
            self.add(instruction)
            made += instruction.results
            if len(statements) > _WINDOW:
                for value in made:
                    if last_uses.get(value, 0) <= number:
                        self.values.pop(value, None)  # type: ignore[arg-type]
                yield statements.copy(), {each.buffer for each in arrays_in([*map(self.values.get, made)])}  # type: ignore[arg-type]
                statements.clear()
                made.clear()
        self.outputs = [None if value is None else self.for_python(self.values[value]) for value in program.outputs]
        self.saved = [mapped(self._to_save, self.values[value]) for value in program.saved]
        self.results = [each.buffer for each in arrays_in([self.outputs, self.saved])]
        self.values.clear()
        yield statements.copy(), set(self.results)
        statements.clear()

    def _to_save(self, array: Any) -> Any:
        array = self.trace.viewable(array)
        array.buffer.is_saved = True
        return array

    def given(self, value: Value) -> Traced:
        return self.trace.given(value.shape, value.dtype, _steps_of(value))  # type: ignore[no-any-return]

    def add(self, instruction: Instruction) -> None:
        args = [self.values[arg] if type(arg) is Value else arg for arg in instruction.args]
        statements = self.trace.statements
        before = len(statements)
        try:
            if instruction.name != "list" and Held in map(type, arrays_in(args)):
                raise Untraceable
            returned = instruction.function(*args)
            given = zip(instruction.results, returned if instruction.several else (returned,), strict=True)
            results = {
                value: self._settled(value, each, instruction.fits) for value, each in given if value is not None
            }
            if len(statements) - before > _MOST_STATEMENTS:
                raise Untraceable
        except Exception:
            del statements[before:]
            results = self._call(instruction, args)
        self.values.update(results)

    def _settled(self, value: Value, result: Any, fits: bool) -> Any:
        """A traced result, with the layout that the recording had: later views were made for that."""
        if value.shape is None:
            return _checked_keep(result)
        if type(result) is not Traced or not result.size:
            raise Untraceable
        result = fit(value.shape, value.dtype, result) if fits else result
        if result.shape != value.shape or result.dtype != value.dtype:
            raise Untraceable
        if value.strides is None or result.steps == (steps := _steps_of(value)):
            return result
        if lie_alike(value.shape, result.steps, steps):
            return result.seen_as(value.shape, steps)
        return relaid(result, value.shape, value.strides)

    def _call(self, instruction: Instruction, args: list[Any]) -> dict[Value, Any]:
        args, results, made = mapped(self.for_python, args), list[Any](), dict[Value, Any]()
        for value in instruction.results:
            if value is None:
                results.append(None)
                continue
            settle: Callable[[Any], Any] = _as_it_is
            if value.shape is None or value.is_sparse:
                made[value] = Held(buffer := Buffer(0, 1))
                buffer.given = ()
            else:
                made[value] = self.given(value)
                settle = partial(_dense_gradient, value.shape, value.dtype)
                if value.strides is not None:
                    settle = partial(as_recorded, value.shape, value.strides)
            results.append((made[value].buffer, settle))
        used = [each.buffer for each in arrays_in(args)]
        name, function, _, _, cost, several, _, is_total = instruction
        self.trace.statements.append(Call(name, function, tuple(args), used, results, several, cost, is_total))
        return made

    def for_python(self, array: Any) -> Any:
        """The same values, in memory that no later statement uses for something else."""
        array = self.trace.viewable(array)
        array.buffer.is_own = True
        return array


def _checked_keep(keep: Any) -> Any:
    if type(keep) in (tuple, list):
        return type(keep)(map(_checked_keep, keep))
    if keep is None or type(keep) in (Traced, Held, bool, int, float):
        return keep
    raise Untraceable
