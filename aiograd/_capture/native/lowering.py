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

_MOST_STATEMENTS = 20_000  # of one instruction


class Held(NamedTuple):
    """Whatever a call has left in the slot of this buffer. Only other calls can use it."""

    buffer: Buffer


class Lowered(NamedTuple):
    statements: list[Statement]
    inputs: list[Buffer]  # for a backward program, only the gradients'
    outputs: list[Any]
    saved: list[Any]


def arrays_in(value: Any) -> Iterator[Traced | Held]:
    if type(value) is Traced or type(value) is Held:
        yield value
    elif type(value) is tuple or type(value) is list:
        for item in value:
            yield from arrays_in(item)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with each traced array or `Held` in it replaced."""
    if type(value) is Traced or type(value) is Held:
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


class _Lowering:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.values: dict[Value, Any] = {}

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
            results = {value: self._settled(value, each, instruction.fits) for value, each in given if value is not None}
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
        args, results, made = mapped(self.for_python, args), [], dict[Value, Any]()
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


def lowered(program: Program, saved: Sequence[Any], leaves_large_products: bool) -> Lowered:
    """`saved` stands for the first inputs of a backward program."""
    lowering = _Lowering(trace := Trace(Traced, leaves_large_products))

    def in_this_trace(array: Any) -> Any:
        if type(array) is Held:
            return array
        return Traced(trace, array.buffer, array.offset, array.shape, array.steps, array.dtype)

    inputs = list(map(lowering.given, program.inputs[len(saved) :]))
    lowering.values.update(zip(program.inputs, [*mapped(in_this_trace, list(saved)), *inputs]))
    lowering.values.update((value, trace.constant(array)) for value, array in program.constants)
    for instruction in program.instructions:
        check_cancelled()
        lowering.add(instruction)
    outputs = [None if value is None else lowering.for_python(lowering.values[value]) for value in program.outputs]
    kept = [mapped(trace.viewable, lowering.values[value]) for value in program.saved]
    for array in arrays_in(kept):
        array.buffer.is_saved = True
    return Lowered(trace.statements, [each.buffer for each in inputs], outputs, kept)
